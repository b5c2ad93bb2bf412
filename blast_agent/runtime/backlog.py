"""The inbox as one process sees it: what it has yet to save, and what it can consolidate."""

import threading
import time
from collections import deque
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace

from blast_agent.core import pieces
from blast_agent.core.local_policy import Snapshot
from blast_agent.errors import StorageError
from blast_agent.runtime.agenda import ReadyEntry
from blast_agent.runtime.lock import OwnerLock, owner_is_alive
from blast_agent.runtime.saving import Attachment, Recorded, prepare_entry
from blast_agent.runtime.supplies import Supplies
from blast_agent.store.folder import RunFolder
from blast_agent.store.inbox import EntryArrays
from blast_agent.store.records import InboxEntry


class Backlog:
    def __init__(self, folder: RunFolder, supplies: Supplies):
        self._folder = folder
        self._supplies = supplies
        self._lock = OwnerLock(folder.inbox.directory)
        self._writing = threading.Lock()
        self._unsaved: deque[tuple[InboxEntry, EntryArrays]] = deque()
        self._attachments: dict[int, Attachment] = {}  # by the entry's `saved_at`
        self._last_saved_at = 0
        self._failed: set[str] = set()

    # Saving

    def add(self, recorded: Recorded, snapshots: Sequence[Snapshot]) -> None:
        """Queue an entry. It stays in memory, behind earlier ones, until `write` succeeds."""
        self._last_saved_at = max(time.time_ns(), self._last_saved_at + 1)
        entry, content, attachment = prepare_entry(
            recorded, snapshots, self._lock.owner, self._last_saved_at
        )
        self._attachments[entry.saved_at] = attachment
        self._unsaved.append((entry, content))

    def write(self) -> None:
        """Raises `StorageError` if the disk refuses."""
        with self._writing:
            while self._unsaved:
                self._folder.create()
                self._lock.acquire()
                self._folder.inbox.put(*self._unsaved[0])
                self._unsaved.popleft()

    def give_up_ownership(self) -> None:
        """Let other processes finish whatever this one has left in the inbox."""
        if not self._unsaved:
            self._lock.release()

    # What is waiting

    @property
    def unsaved(self) -> list[InboxEntry]:
        return [entry for entry, _ in self._unsaved.copy()]

    def pending(self) -> list[InboxEntry]:
        if not self._folder.inbox.ids():
            return []
        with self._folder.read() as catalog:
            return catalog.pending

    def clock_and_names(self) -> tuple[int, set[str]]:
        """The steps behind everything that was recorded, and the names of all its tasks."""
        entries, step, names = self.unsaved, 0, set()
        if self._folder.exists():
            with suppress(StorageError), self._folder.read() as catalog:
                entries += catalog.pending
                step, names = catalog.steps, set(catalog.revisions)
        steps = [step, *(entry.step for entry in entries)]
        return max(steps), names | {entry.task.name for entry in entries}

    def is_own(self, entry: InboxEntry) -> bool:
        return entry.owner == self._lock.owner

    def _belongs_to_another(self, entry: InboxEntry) -> bool:
        return not self.is_own(entry) and owner_is_alive(self._folder.inbox.directory, entry.owner)

    def attachment(self, entry: InboxEntry) -> Attachment | None:
        """None if the entry names a function that this process has not been given."""
        if self.is_own(entry) and entry.saved_at in self._attachments:
            return self._attachments[entry.saved_at]
        methods = self._supplies.methods(entry.settings)
        return Attachment(methods) if methods else None

    def _is_stuck(self, entry: InboxEntry) -> bool:
        return entry.id in self._failed or self.attachment(entry) is None

    def stuck(self) -> list[InboxEntry]:
        """Pending entries that no other process will finish, and this one cannot."""
        return [e for e in self.pending() if self._is_stuck(e) and not self._belongs_to_another(e)]

    def ready(self, open_visits: Set[str]) -> list[ReadyEntry]:
        """The entries that this process can work on now, oldest first."""
        if not self._folder.inbox.ids():
            return []
        with self._folder.read() as catalog:
            pending = [(entry, catalog.recognised_as(entry.visit)) for entry in catalog.pending]
        ready = []
        for entry, recognised_as in pending:
            visit_is_over = entry.visit not in open_visits
            unrecognised = entry.detected and recognised_as is None
            if unrecognised and not visit_is_over:  # recognition needs the whole visit
                continue
            if not self._is_stuck(entry) and not self._belongs_to_another(entry):
                ready.append(ReadyEntry(entry, visit_is_over, unrecognised))
        return ready

    def joinable(self, ready: Sequence[ReadyEntry]) -> list[tuple[InboxEntry, Attachment]]:
        """The first of the entries, and the later ones of its task that are more of the same."""
        found: list[tuple[InboxEntry, Attachment]] = []
        for entry in (item.entry for item in ready):
            attachment, so_far = self.attachment(entry), [one for one, _ in found]
            assert attachment is not None
            if found and entry.task.name != so_far[0].task.name:
                continue
            if found and (pieces.are_enough(so_far) or not pieces.goes_on(so_far[0], entry)):
                break
            found.append((entry, attachment))
        return found

    def others_are_working_on(self, ids: Set[str]) -> bool:
        """Whether a live process has yet to consolidate one of these entries, or to fail at it."""
        with self._folder.read() as catalog:
            hopeful = ids - {failure.entry for failure in catalog.failures}
            return any(e.id in hopeful and self._belongs_to_another(e) for e in catalog.pending)

    # Outcomes

    def finish(self, entries: Sequence[InboxEntry]) -> None:
        for entry in entries:
            self._attachments.pop(entry.saved_at, None)

    def fail(self, entry: InboxEntry) -> None:
        """The entry stays in the inbox, and is left alone until `retry`."""
        self._failed.add(entry.id)

    def retry(self) -> None:
        """Try failed entries again, with the functions that were supplied last."""
        for entry in self.pending():
            methods = self._supplies.methods(entry.settings)
            if entry.id in self._failed and entry.saved_at in self._attachments and methods:
                attachment = self._attachments[entry.saved_at]
                self._attachments[entry.saved_at] = replace(attachment, methods=methods)
        self._failed.clear()
