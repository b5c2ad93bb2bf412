"""Commits under the folder's lock, each followed by its TensorBoard points."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from blast_agent.core import commit as changes
from blast_agent.core.budget import Shrunk
from blast_agent.core.commit import Basis, SavedRevision
from blast_agent.core.experience import Experience
from blast_agent.core.promotion import Evaluated
from blast_agent.core.training import TrainingJob
from blast_agent.progress import waiting
from blast_agent.reporting.tensorboard import Dashboard
from blast_agent.runtime.lock import WriterLock, sweep_inbox
from blast_agent.selection.weights import Weights
from blast_agent.store.catalog import Catalog
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import (
    InboxEntry,
    Measurement,
    PolicyRecord,
    TrialRecord,
    heuristic_names,
)

_PATIENCE_WITH_READERS = 120.0  # seconds


class Writer:
    def __init__(self, folder: RunFolder, dashboard: Dashboard):
        self.folder = folder
        self._dashboard = dashboard
        self._lock = WriterLock(folder.path)
        self._turn = threading.RLock()  # so that points are drawn in the order of their commits

    @property
    def has_lock(self) -> bool:
        return self._lock.held

    def acquire(self) -> None:
        """Take the folder's lock, unless it is held already, and clear up after any crash."""
        if self._lock.held:
            return
        self._lock.acquire()
        if self.folder.exists():
            with suppress(OSError):  # leftovers do no harm
                self.folder.sweep()
                sweep_inbox(self.folder.inbox.directory)

    def release(self) -> None:
        if self._lock.held:
            self._dashboard.close()
            self._lock.release()

    def commit[T](self, change: Callable[[Catalog], T], basis: Basis | None = None) -> T:
        with self._turn:
            return changes.commit(self.folder, change, basis, _PATIENCE_WITH_READERS)

    def commit_if_free[T](self, change: Callable[[Catalog], T]) -> T:
        """For a learner's thread, which must not wait for readers: raises `FolderBusyError`."""
        with waiting("Writing to the run folder"):
            return changes.commit(self.folder, change)

    def add_revision(
        self,
        basis: Basis,
        experience: Experience,
        saved: SavedRevision,
        entries: Sequence[InboxEntry],
    ) -> Shrunk:
        name = saved.record.name
        change = partial(changes.add_revision, experience=experience, saved=saved, entries=entries)
        with self._turn:
            step, shrunk = self.commit(change, basis)
            if not saved.new_rows and not shrunk.deleted:
                return shrunk
            with self.folder.read() as catalog:
                if shrunk.deleted:
                    message = f"the budget of {catalog.budget} deleted {shrunk.deleted:,} rows"
                    logging.getLogger("blast_agent").warning("blast-agent: %s", message)
                tasks = catalog.tasks
                # A task's points had no reference to be normalised by until now.
                earlier_points = [] if experience.earlier else catalog.measurements_during(name)
            if saved.new_rows and (not entries or entries[-1].ends_visit):
                self._dashboard.boundary(step)
            self._dashboard.buffer(step, tasks)
            self._dashboard.scores(step, name, saved.scores)
            for point in earlier_points:
                self._dashboard.measurement(point, tasks, only=name)
        return shrunk

    def promote(
        self, basis: Basis, job: TrainingJob, evaluated: Evaluated, weights: Weights | None
    ) -> PolicyRecord:
        change = partial(changes.promote, job=job, evaluated=evaluated, weights=weights)
        with self._turn:
            record, point = self.commit(change, basis)
            self._dashboard.measurement(point, job.records)
            self._dashboard.weights(point.step, record.weights, heuristic_names(job.records))
        return record

    def add_trials(self, basis: Basis, job: TrainingJob, trials: Sequence[TrialRecord]) -> None:
        count = self.commit(partial(changes.add_trials, trials=trials), basis)
        for number, trial in enumerate(trials, count - len(trials) + 1):
            self._dashboard.trial(number, trial, heuristic_names(job.records))

    def add_curve_point(self, point: Measurement, visit: str) -> None:
        with self._turn:
            points = self.commit(partial(changes.add_curve_point, point=point, visit=visit))
            with self.folder.read() as catalog:
                tasks = catalog.tasks
            for added in points:
                self._dashboard.measurement(added, tasks)
