"""Which job comes next, as a pure function of the state of the folder and of this process."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto

from blast_agent.core.pieces import are_enough, goes_on
from blast_agent.store.records import InboxEntry


class Job(Enum):
    SAVE = auto()  # write entries that the disk refused earlier
    NOTE_FAILURES = auto()
    RECOGNISE = auto()  # decide which task a visit with a detected boundary belongs to
    CONSOLIDATE = auto()
    RETRAIN = auto()
    SEARCH = auto()  # one round of the search over blends, or of that for λ
    CURVE = auto()  # play one snapshot of the live learner
    COMMAND = auto()  # `add`, `retrain`, `tune` or `compact`, in the caller's own thread


INBOX_JOBS = frozenset({Job.RECOGNISE, Job.CONSOLIDATE})
IMPROVING_JOBS = frozenset({Job.RETRAIN, Job.SEARCH})
# These depend on the tasks and λ, or change them, so only one of them runs at a time.
EXCLUSIVE_JOBS = INBOX_JOBS | IMPROVING_JOBS | {Job.COMMAND}


@dataclass(frozen=True)
class ReadyEntry:
    """An entry of the inbox that this process can work on."""

    entry: InboxEntry
    visit_is_over: bool
    needs_recognition: bool


@dataclass(frozen=True)
class State:
    running: Set[Job] = frozenset()
    unsaved: bool = False
    unwritten_failures: bool = False
    inbox: Sequence[ReadyEntry] = ()  # oldest first
    inbox_awaited: bool = False  # a caller needs every entry, even those of open visits
    command_waiting: bool = False
    improvement: Job | None = None  # RETRAIN or SEARCH, if a boundary has left that to do
    curve_waiting: bool = False


def without_open_pieces(ready: Sequence[ReadyEntry], open_tasks: Set[str]) -> list[ReadyEntry]:
    """A few rows of a task that is still being learned wait for more, as they are safe on disk."""
    waiting = set()
    for name in open_tasks:
        entries = [item.entry for item in ready if item.entry.task.name == name]
        are_pieces = all(entry.ends_visit and goes_on(entries[0], entry) for entry in entries)
        if are_pieces and not are_enough(entries):
            waiting.add(name)
    return [item for item in ready if item.entry.task.name not in waiting]


def _exclusive_job(state: State) -> Job | None:
    # Steps saved in mid-visit are safe in the inbox. Consolidating them at once would make the
    # last boundary's retraining stale again and again.
    urgent = state.inbox_awaited or any(ready.visit_is_over for ready in state.inbox)
    if state.inbox and (urgent or state.improvement is None):
        return Job.RECOGNISE if state.inbox[0].needs_recognition else Job.CONSOLIDATE
    return state.improvement


def next_job(state: State) -> Job | None:
    """Save, consolidate, retrain, then search, with curves in the gaps."""
    if state.unsaved:
        return None if Job.SAVE in state.running else Job.SAVE
    if state.unwritten_failures and Job.NOTE_FAILURES not in state.running:
        return Job.NOTE_FAILURES
    exclusive = _exclusive_job(state)
    if exclusive and not (state.running & EXCLUSIVE_JOBS or state.command_waiting):
        return exclusive
    consolidating = exclusive in INBOX_JOBS or state.running & INBOX_JOBS
    if state.curve_waiting and not consolidating and Job.CURVE not in state.running:
        return Job.CURVE
    return None
