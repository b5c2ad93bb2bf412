"""The names that libraries and people give to the columns of a dataset."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from blast_agent.data.transitions import Transitions, nested_columns

_OPTIONAL = {"scores", "probe_actions", "action_masks"}
# The columns of rows that already have their history and returns, as an export's do.
COMPLETE = frozenset(column.name for column in fields(Transitions)) - _OPTIONAL
# These say where a row belongs. Only their order and equality matter.
LABELS = ("envs", "episodes", "steps")

_OTHER_NAMES = {
    "observations": "observation obs",
    "next_observations": "next_observation next_obs new_obs obs_next observations_next",
    "actions": "action acts act",
    "rewards": "reward rews rew",
    "terminals": "terminal terminated terminateds termination terminations is_terminal",
    "timeouts": "timeout truncated truncateds truncation truncations timelimit.truncated",
    "dones": "done episode_terminals episode_ends",
    "episode_starts": "episode_start is_first",
    "envs": "env env_id env_ids env_index env_idx",
    "episodes": "episode episode_id episode_ids episode_index eps_id traj_id trajectory_id",
    "steps": "step step_index timestep timesteps time_step",
    "next_observed": "",
    "action_masks": "",
    "breaks": "",
    "fragment_starts": "",
}
# These often mean something else, such as a simulator's state, so any name above comes first.
_LAST_RESORTS = {
    "state": "observations",
    "states": "observations",
    "next_state": "next_observations",
    "next_states": "next_observations",
    "t": "steps",
}
_MEANINGS = {
    name: meaning for meaning, others in _OTHER_NAMES.items() for name in (meaning, *others.split())
}
_MOST_NAMES_LISTED = 8
_LONGEST_NAME_LISTED = 30


def plain(name: object) -> str:
    """`name` in lower case, with underscores between its words."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def meaning_of(name: object) -> str | None:
    """The name in D4RL's layout of a column called `name`, if it is a known one."""
    return _MEANINGS.get(plain(name)) or _LAST_RESORTS.get(plain(name))


def wanted_names(names: Iterable[str]) -> dict[str, list[str]]:
    """For each meaning, those of `names` that have it."""
    usual: dict[str, list[str]] = {}
    last_resorts: dict[str, list[str]] = {}
    for name in names:
        if meaning := meaning_of(name):
            found = last_resorts if plain(name) in _LAST_RESORTS else usual
            found.setdefault(meaning, []).append(name)
    # Next states do not follow from observations that are not those states.
    if "observations" in usual and "observations" in last_resorts:
        last_resorts.pop("next_observations", None)
    return last_resorts | usual


def entries_of(source: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries of `source`, unread, with `name/key` gathered under `name`."""
    return nested_columns({str(name): entry for name, entry in source.items()})


def has_rewards(source: Any) -> bool:
    return isinstance(source, Mapping) and "rewards" in wanted_names(map(str, source))


def listed(names: Iterable[object]) -> str:
    """The first few of `names`, for a message."""
    texts = [str(name) for name in names]
    shown = [repr(text[:_LONGEST_NAME_LISTED]) for text in texts[:_MOST_NAMES_LISTED]]
    hidden = len(texts) - len(shown)
    if hidden:
        return f"{', '.join(shown)} and {hidden:,} more"
    return ", ".join(shown) or "nothing"


def usual_names(meaning: str) -> str:
    """The commonest names of a column, for a message."""
    first, second, *_ = _OTHER_NAMES[meaning].split()
    return f"{meaning!r} (or {first!r}, {second!r})"
