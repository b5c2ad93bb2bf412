"""Starting the learner of a stream or of `adapt` from the memory policy."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from blast_agent.data.spaces import laid_out
from blast_agent.data.transitions import Observations, Transitions, each, rows_of
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.sb3.protected_actor import StreamSAC
from blast_agent.sb3.warm_start import distil
from blast_agent.seeds import generator
from blast_agent.selection.probes import probed_observations, spread_of

_REHEARSED_ROWS = 5000
_DISTILLED_STATES = 50_000
_DISTILLING_UPDATES = 4000
_LEAST_INHERITED = 0.25
_LOG_STD = -1.5
_TEMPERATURE = 0.02  # of a typical reward; SAC's usual start of 1 would drown a good policy


def _rehearse(model: Any, rows: Transitions, rng: np.random.Generator) -> None:
    """Stored rows join the empty replay buffer, where new ones soon outnumber them."""
    count = model.n_envs

    def model_input(observations: Observations) -> Any:
        return each(
            lambda a, space: laid_out(a, space.shape), observations, model.observation_space
        )

    chosen = rng.permutation(len(rows))[:_REHEARSED_ROWS]
    for index in chosen[: len(chosen) // count * count].reshape(-1, count):
        actions = rows.actions[index]
        model.replay_buffer.add(
            model_input(rows_of(rows.observations, index)),
            model_input(rows_of(rows.next_observations, index)),
            model.policy.scale_action(actions) if isinstance(model, StreamSAC) else actions,
            rows.rewards[index],
            np.ones(count, bool),  # rows stand alone, so a return over several steps ends at each
            [{"TimeLimit.truncated": not terminal} for terminal in rows.terminals[index]],
        )


def inherit(model: Any, policy: MemoryPolicy, rows: Transitions, seed: int) -> None:
    """Make a new learner act as `policy` does around `rows`, some of which it will rehearse."""
    rng = generator(seed, "inherit")
    # A history would show the displacement as a jolt, so such a policy teaches on the rows alone.
    spread = () if policy.context == "history" else spread_of(rows, policy.spaces)
    count = _DISTILLED_STATES // len(rows) if spread else 0
    around = probed_observations(rows.observations, policy.spaces, spread, count)
    states = Transitions.concatenate([rows, *(replace(rows, observations=o) for o in around)])
    distil(model, policy, states, _DISTILLING_UPDATES, rng)
    _rehearse(model, rows, rng)
    if isinstance(model, StreamSAC) and model.log_ent_coef is not None:
        log_std: Any = model.actor.log_std
        with torch.no_grad():
            log_std.weight.zero_()
            log_std.bias.fill_(_LOG_STD)
            model.log_ent_coef.fill_(math.log(_TEMPERATURE * (np.abs(rows.rewards).mean() or 1)))


def protect(model: Any, normalised_return: float | None) -> None:
    """Keep an inherited actor from its new critics, and for longer if it is good."""
    if isinstance(model, StreamSAC):
        model.inherited = max(normalised_return or 0, _LEAST_INHERITED)
