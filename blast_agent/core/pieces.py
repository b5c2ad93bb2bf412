"""A task that arrives in pieces, from many short calls of `learn()`, is consolidated as one."""

from collections.abc import Sequence

from blast_agent.core.env_check import signature_of, signatures_differ
from blast_agent.core.local_policy import Snapshot
from blast_agent.data.episodes import joined
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.detection.worlds import LEAST_EPISODES, worlds_differ
from blast_agent.envs.guard import TaskEnv
from blast_agent.settings import Settings
from blast_agent.store.records import InboxEntry

JOINED_ROWS = 20_000  # pieces are joined, and wait for each other, until they have this many
JOINED_ENTRIES = 64  # or are this many


def goes_on(first: InboxEntry, later: InboxEntry) -> bool:
    """Whether `later` is more of the same task, to be consolidated in the same way."""
    if first.stream or first.detected or first.settings.archive:  # these count each visit
        return False
    fields = ("task", "spaces", "settings", "owner", "detected", "stream")
    return all(getattr(first, name) == getattr(later, name) for name in fields)


def are_enough(entries: Sequence[InboxEntry]) -> bool:
    return sum(entry.rows for entry in entries) >= JOINED_ROWS or len(entries) >= JOINED_ENTRIES


def _count_of_one_env(envs: Sequence[TaskEnv | None]) -> int:
    last_env, first = envs[0], None
    for count, env in enumerate(envs):
        if env is None or env == last_env:
            continue
        first = first or signature_of(last_env)
        if signatures_differ(first, signature_of(env)):
            return count
        last_env = env
    return len(envs)


def count_of_one_world(
    spaces: Spaces, pieces: Sequence[Transitions], envs: Sequence[TaskEnv | None]
) -> int:
    """How many pieces there are before the world clearly changes. Each has its entry in `envs`."""
    pieces, start = pieces[: _count_of_one_env(envs)], 1
    for end in range(2, len(pieces) + 1):
        later = joined(pieces[start:end])
        if len(set(later.episodes)) >= LEAST_EPISODES:  # fewer could contradict nothing
            if worlds_differ(spaces, joined(pieces[:start]), later):
                return start
            start = end
    return len(pieces)


def passes_curve_point(first_step: int, last_step: int, settings: Settings) -> bool:
    return first_step // settings.eval_every != last_step // settings.eval_every


def contenders(
    entries: Sequence[InboxEntry], snapshots: Sequence[Sequence[Snapshot]]
) -> list[Snapshot]:
    """Of each piece's snapshots, about those that one long visit would have had."""
    by_step: dict[int, Snapshot] = {}
    for entry, own in zip(entries, snapshots, strict=True):
        is_due = passes_curve_point(entry.step - entry.rows, entry.step, entry.settings)
        if entry is entries[-1] or (is_due and entry.settings.local_policy == "best"):
            by_step |= {snapshot.step: snapshot for snapshot in own}
    return [by_step[step] for step in sorted(by_step)]
