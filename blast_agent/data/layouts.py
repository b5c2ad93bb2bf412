"""Datasets that are stored episode by episode, joined into columns."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from blast_agent.data.loading import load_columns, read_columns, value_count
from blast_agent.data.names import LABELS, entries_of, has_rewards, listed
from blast_agent.data.transitions import each, flat_columns, length, rows_of
from blast_agent.errors import BlastError

Episodes = Iterable[tuple[object, Mapping[str, Any]]]  # each with its name, for messages

_DEEPEST_GROUP = 3


def columns_of(source: Mapping[Any, Any], what: str) -> dict[str, Any]:
    """The columns of a file or a dictionary, whether it holds them whole or by episode."""
    entries = entries_of(source)
    for _ in range(_DEEPEST_GROUP):
        if has_rewards(entries):
            break
        if "num_episodes" in entries and "rewards_0" in entries:
            return joined_episodes(_d3rlpy_episodes(entries), what)
        groups = {name: entry for name, entry in entries.items() if isinstance(entry, Mapping)}
        episodes = [name for name, group in groups.items() if has_rewards(group)]
        if len(episodes) > 1 or any(re.search(r"\d", name) for name in episodes):
            return joined_episodes(_episode_groups(groups, episodes), what)
        # Everything may lie within one group, such as `data`.
        outer = episodes or [name for name, group in groups.items() if _holds_episodes(group)]
        if len(outer) != 1:
            break
        entries = entries_of(groups[outer[0]])
    return load_columns(entries, what)


def _holds_episodes(group: Mapping[str, Any]) -> bool:
    return any(has_rewards(entry) for entry in entries_of(group).values())


def _episode_groups(groups: Mapping[str, Any], with_rewards: list[str]) -> Episodes:
    """In the order of their numbers. One that lacks rewards is among them, to be refused."""

    def stem(name: str) -> str:
        return re.sub(r"\d+", "", name)

    def numbers(name: str) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d+", name)]

    stems = {stem(name) for name in with_rewards}
    names = sorted((name for name in groups if stem(name) in stems), key=numbers)
    return [(name, groups[name]) for name in names]


def _d3rlpy_episodes(entries: Mapping[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    """d3rlpy writes `COLUMN_EPISODE`, and `observations_EPISODE_PART` for tuples."""
    episodes: dict[int, dict[str, Any]] = {}
    for name, entry in entries.items():
        if match := re.fullmatch(r"([a-z]+)_(\d+)(?:_(\d+))?", name):
            column, number, part = match.groups()
            key = column if part is None else f"{column}/{part}"
            episodes.setdefault(int(number), {})[key] = entry
    for number in sorted(episodes):
        yield number, episodes[number]


def joined_episodes(episodes: Episodes, what: str) -> dict[str, Any]:
    """The columns of all `episodes`, one after another."""
    parts: list[dict[str, Any]] = []
    values_read = 0
    for name, episode in episodes:
        where = f"{what}, episode {name}"
        columns = read_columns(episode, where, values_read)
        values_read += value_count(columns)
        if columns["rewards"].size == 0:
            continue
        part = _episode_rows(columns, where)
        if parts and flat_columns(part).keys() != flat_columns(parts[0]).keys():
            odd = sorted(flat_columns(part).keys() ^ flat_columns(parts[0]).keys())
            raise BlastError(f"{where} and the first episode do not both have {listed(odd)}")
        parts.append(part)
    if not parts:
        raise BlastError(f"{what} has no episodes")
    return dict(each(lambda *arrays: np.concatenate(arrays), *parts))


def _episode_rows(columns: dict[str, Any], what: str) -> dict[str, Any]:
    index = np.arange(len(np.atleast_1d(columns["rewards"])))
    is_last = index == index[-1]
    rows = {name: column for name, column in columns.items() if name not in LABELS}
    for name in ("terminals", "timeouts", "dones"):
        if name in rows and rows[name].size == 1:  # one flag says how the whole episode ended
            rows[name] = is_last * rows[name].item()

    observations = rows["observations"]
    count = length(observations)
    if "next_observations" not in rows and count in (len(index), len(index) + 1):
        # The observation after the last step is there in some datasets, and missing in others.
        rows["observations"] = rows_of(observations, index)
        rows["next_observations"] = rows_of(observations, np.minimum(index + 1, count - 1))
        rows["next_observed"] = index < count - 1
    if "terminals" in rows and "timeouts" not in rows:
        rows["timeouts"] = is_last & ~rows["terminals"].any()
    return load_columns(rows | {"breaks": index == 0}, what)
