"""Putting a visit's steps into the inbox, in the learner's own process."""

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from blast_agent.core.curves import Visit
from blast_agent.core.local_policy import Snapshot
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.errors import BlastError
from blast_agent.progress import report_progress
from blast_agent.runtime.lock import OwnerLock
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.stored_agents import restored, stored
from blast_agent.seeds import global_seed
from blast_agent.selection.agent import AgentSource
from blast_agent.selection.methods import Methods
from blast_agent.store.folder import RunFolder
from blast_agent.store.inbox import EntryArrays
from blast_agent.store.records import Boundary, InboxEntry, StoredSnapshot, StreamPosition

_ROWS_PER_PASS = 1024


@dataclass(frozen=True)
class Recorded:
    """The steps of a visit since it began or was last saved."""

    visit: Visit
    rows: Transitions
    last: Snapshot  # the learner at the last of these steps
    methods: Methods
    ends_visit: bool
    rollout_steps: int = 0
    dynamics: Mapping[str, Array] = field(default_factory=dict)  # the detector's model, if any
    change: Boundary | None = None
    stream: StreamPosition | None = None


@dataclass(frozen=True)
class Attachment:
    """What an entry needs of the user's code, which only the process that saved it has."""

    methods: Methods
    snapshots: Sequence[Snapshot] = ()  # of a policy whose classes cannot be stored


def snapshots_of(entry: InboxEntry, content: EntryArrays) -> list[Snapshot]:
    return [
        Snapshot(saved.step, restored(saved.description, dict(arrays), entry.spaces), saved.score)
        for saved, arrays in zip(entry.snapshots, content.snapshots, strict=True)
    ]


def _with_local_actions(rows: Transitions, source: AgentSource, spaces: Spaces) -> Transitions:
    """Opening a folder imports nothing, so a custom policy is kept as its actions."""
    with global_seed(0):  # building a network draws from the learner's generator
        agent = source(spaces, "cpu")
        actions = np.empty_like(rows.actions)
        for start in range(0, len(rows), _ROWS_PER_PASS):
            report_progress("labelling rows", start, len(rows))
            part = slice(start, start + _ROWS_PER_PASS)
            actions[part] = agent.act(rows[part].in_memory().observations)
    report_progress("labelling rows", len(rows), len(rows))
    return replace(rows, local_actions=actions) if np.isfinite(actions).all() else rows


class Saver:
    """Entries that the disk refuses stay here, in order, until it takes them."""

    def __init__(self, folder: RunFolder):
        self._folder = folder
        self._lock = OwnerLock(folder.inbox.directory)
        self._writing = threading.Lock()
        self._unsaved: deque[tuple[InboxEntry, EntryArrays]] = deque()
        self._attachments: dict[int, Attachment] = {}  # by the entry's `saved_at`
        self._last_saved_at = 0

    @property
    def owner(self) -> str:
        return self._lock.owner

    @property
    def unsaved(self) -> list[InboxEntry]:
        return [entry for entry, _ in self._unsaved.copy()]

    def add(self, recorded: Recorded, snapshots: Sequence[Snapshot]) -> None:
        """Queue an entry with the learner's `snapshots`, oldest first. `write` saves it."""
        visit, rows = recorded.visit, recorded.rows
        attachment, described, weights = Attachment(recorded.methods), [], []
        try:
            for snapshot in snapshots:
                assert isinstance(snapshot.agent, AgentSnapshot)
                description, arrays = stored(snapshot.agent)
                described.append(
                    StoredSnapshot(
                        step=snapshot.step, score=snapshot.score, description=description
                    )
                )
                weights.append(arrays)
        except BlastError:
            attachment = Attachment(recorded.methods, snapshots)
            with suppress(BlastError):  # a policy that has diverged, which consolidation reports
                rows = _with_local_actions(rows, recorded.last.agent, visit.spaces)
        self._last_saved_at = max(time.time_ns(), self._last_saved_at + 1)
        entry = InboxEntry(
            task=visit.task,
            spaces=visit.spaces,
            settings=visit.settings,
            visit=visit.id,
            owner=self.owner,
            saved_at=self._last_saved_at,
            step=recorded.last.step,
            rows=len(rows),
            ends_visit=recorded.ends_visit,
            rollout_steps=recorded.rollout_steps,
            snapshots=tuple(described),
            detected=bool(recorded.dynamics),
            change=recorded.change,
            stream=recorded.stream,
        )
        self._attachments[entry.saved_at] = attachment
        self._unsaved.append((entry, EntryArrays(rows, weights, recorded.dynamics)))

    def write(self) -> None:
        """Raises `StorageError` if the disk refuses."""
        with self._writing:
            while self._unsaved:
                self._folder.create()
                self._lock.acquire()
                self._folder.inbox.put(*self._unsaved[0])
                self._unsaved.popleft()

    def attachment(self, entry: InboxEntry) -> Attachment | None:
        return self._attachments.get(entry.saved_at) if entry.owner == self.owner else None

    def detach(self, entry: InboxEntry) -> None:
        self._attachments.pop(entry.saved_at, None)

    def give_up_ownership(self) -> None:
        """Let other processes finish whatever this one has left in the inbox."""
        if not self._unsaved:
            self._lock.release()
