"""The scheduler of a run folder: all of a process's mutable state for it, and its two threads."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from blast_agent.core.commit import Basis
from blast_agent.core.curves import CurvePoint, Visit
from blast_agent.core.local_policy import Snapshot
from blast_agent.core.tasks import PlannedTask
from blast_agent.core.tuning import Search
from blast_agent.data.spaces import Spaces
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import (
    BlastError,
    EnvError,
    FolderBusyError,
    ReadOnlyError,
    StaleError,
    StorageError,
    WorkerLostError,
    describe,
)
from blast_agent.progress import waiting
from blast_agent.reporting.tensorboard import Dashboard
from blast_agent.runtime.agenda import (
    EXCLUSIVE_JOBS,
    IMPROVING_JOBS,
    Job,
    ReadyEntry,
    State,
    next_job,
)
from blast_agent.runtime.curve_queue import CurveQueue
from blast_agent.runtime.executors import Executor, default_workers
from blast_agent.runtime.failures import FailureLog, write_failures
from blast_agent.runtime.jobs import Jobs
from blast_agent.runtime.lock import owner_is_alive
from blast_agent.runtime.saving import Attachment, Recorded, Saver
from blast_agent.runtime.supplies import Supplies
from blast_agent.runtime.writer import Writer
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Failure, InboxEntry

T = TypeVar("T")

_THREADS = 2  # one for the exclusive job, and one for curves beside it
_POLL_SECONDS = 0.25
_IDLE_SECONDS = 300  # after which the threads and workers end
_BUSY_PAUSE = 0.5  # seconds between tries at a lock that another process holds
_LONGEST_PAUSE = 30.0  # between tries at a disk that refuses
_PATIENCE_WITH_LOCK = 10.0  # seconds, for callers who can leave their entries in the inbox


class Recording(Protocol):
    """One call of `learn()`, which tells its callbacks nothing if it ends with an exception."""

    @property
    def cut_off(self) -> bool: ...

    def finish(self) -> None: ...


@dataclass
class _Improvement:
    """The retraining and search that a boundary has asked for."""

    settings: Settings
    handle: object  # whose `close` cancels it
    stage: Job = Job.RETRAIN
    search: tuple[Basis, Search] | None = None
    deadline: float = math.inf


class Scheduler:
    """Holds the folder's lock only while it has work, so that other processes get their turn."""

    def __init__(self, path: Path, executor: Executor):
        self.folder = RunFolder(path)
        self.supplies = Supplies()
        self.log = FailureLog()
        self.dashboard = Dashboard(path / "tensorboard", self._report_dashboard)
        self.writer = Writer(self.folder, self.dashboard)
        self._executor = executor
        self._saver = Saver(self.folder)
        self._curves = CurveQueue()
        self._changed = threading.Condition()  # guards all that follows
        self._running: dict[Job, threading.Event] = {}  # setting an event cancels its job
        self._recordings: list[Recording] = []
        self._improvement: _Improvement | None = None
        self._failed_entries: set[str] = set()
        self._reservations = 0
        self._inbox_waiters = 0
        self._command_waiters = 0
        self._refusal: StorageError | None = None  # why the last job could not write
        self._pause = 0.0
        self._paused_until = 0.0
        self._interrupted = False
        self._threads = 0

    # Failures

    def report(
        self, task: str | None, what: str, error: Exception, entry: str | None = None
    ) -> None:
        failure = Failure(task=task, message=f"{what}: {describe(error)}", entry=entry)
        with self._changed:
            # A process that only reads keeps its failures to itself.
            self.log.add(failure, error, for_folder=self.writer.has_lock or bool(self._recordings))
            self._changed.notify_all()

    def _report_dashboard(self, error: Exception) -> None:
        self.report(None, "TensorBoard's logs are incomplete", error)

    def retrying(self, job: Callable[[], T]) -> T:
        """Run `job` again without each environment that fails in it, and once if a worker dies."""
        lost_a_worker = False
        while True:
            try:
                return job()
            except WorkerLostError as error:
                if lost_a_worker:
                    raise
                lost_a_worker = True
                self.report(None, "a job is run again", error)
            except EnvError as error:
                self.supplies.withdraw_environment(error.task)
                cause = BlastError(f"its environment {error.cause}")
                self.report(error.task, "it is left unmeasured", cause)

    # Events from learners

    def begin_recording(self, recording: Recording) -> None:
        self.supplies.copy_factory()
        with self._changed:
            self._recordings.append(recording)
            self._interrupted = False
            with suppress(StorageError):  # the first job tries again, and says what is wrong
                self.folder.create()
                self.writer.acquire()
            self._executor.give_way()
            self._wake()

    def end_recording(self, recording: Recording) -> None:
        with self._changed:
            self._recordings.remove(recording)
            self._changed.notify_all()
            self._let_go_if_idle()

    def finish_cut_off_recordings(self) -> bool:
        """Save the steps of every `learn()` that an exception ended. True if there was one."""
        cut_off = [recording for recording in list(self._recordings) if recording.cut_off]
        for recording in cut_off:
            recording.finish()
        return bool(cut_off)

    def _known_entries_and_tasks(self) -> tuple[int, set[str]]:
        entries, step, names = self._saver.unsaved, 0, set()
        if self.folder.exists():
            with suppress(StorageError), self.folder.read() as catalog:
                entries += catalog.pending
                step, names = catalog.steps, {task.name for task in catalog.tasks}
        steps = [step, *(entry.step for entry in entries)]
        return max(steps), names | {entry.task.name for entry in entries}

    def clock(self) -> int:
        """The environment steps behind everything that has been saved."""
        return self._known_entries_and_tasks()[0]

    def open_visit(
        self,
        planned: PlannedTask,
        spaces: Spaces,
        settings: Settings,
        snapshots: Sequence[Snapshot] = (),
    ) -> Visit:
        """`snapshots` are those of a visit that is being resumed."""
        earlier_tasks = self._known_entries_and_tasks()[1]
        visit = Visit(uuid.uuid4().hex, planned.task, spaces, settings, earlier_tasks)
        if planned.env:
            self.supplies.add_environment(planned.task.name, planned.env)
        with self._changed:
            self._curves.open(visit.id, snapshots)
        return visit

    def snapshots(self, visit: Visit) -> list[Snapshot]:
        with self._changed:
            return self._curves.snapshots(visit.id)

    def measure(self, visit: Visit, snapshot: Snapshot) -> None:
        with self._changed:
            self._curves.add(CurvePoint(visit, snapshot, at_boundary=False))
            self._wake()

    def save(self, recorded: Recorded) -> None:
        """Write steps to the inbox before returning. If the disk refuses, they are kept here."""
        visit, methods = recorded.visit, recorded.methods
        self.supplies.add_functions(methods.heuristics, {methods.pruner_name: methods.pruner})
        with self._changed:
            snapshots = [*self._curves.snapshots(visit.id), recorded.last]
            self._curves.forget_unscored(visit.id)
        with waiting(f"Saving {visit.task.name!r}"):
            self._saver.add(recorded, snapshots)
            try:
                self._saver.write()
            except StorageError as error:
                self._refused(error)
        with self._changed:
            self._wake()

    def close_visit(self, visit: Visit, last: Snapshot | None, handle: object) -> None:
        """End a visit whose steps are saved, or without its `last` snapshot, abandon it."""
        with self._changed:
            self._curves.close(visit.id)
            if last:
                self._curves.add(CurvePoint(visit, last, at_boundary=True))
                self.improve(visit.settings, handle)

    def improve(self, settings: Settings, handle: object) -> None:
        """Retrain and search in the background, if the settings say so, in place of older work."""
        with self._changed:
            self._cancel(IMPROVING_JOBS)
            wanted = settings.retrain == "boundary"
            self._improvement = _Improvement(settings, handle) if wanted else None
            self._wake()

    # Choosing jobs

    def _attachment(self, entry: InboxEntry) -> Attachment | None:
        if own := self._saver.attachment(entry):
            return own
        methods = self.supplies.methods(entry.settings)
        return Attachment(methods) if methods else None

    def _belongs_to_another(self, entry: InboxEntry) -> bool:
        inbox = self.folder.inbox.directory
        return entry.owner != self._saver.owner and owner_is_alive(inbox, entry.owner)

    def _ready_entries(self) -> list[ReadyEntry]:
        if not self.folder.inbox.ids():
            return []
        with self.folder.read() as catalog:
            pending = [(entry, catalog.recognised_as(entry.visit)) for entry in catalog.pending]
        ready = []
        for entry, recognised in pending:
            over = entry.visit not in self._curves.open_visits
            unrecognised = entry.detected and recognised is None
            held_back = entry.id in self._failed_entries or (unrecognised and not over)
            if not held_back and self._attachment(entry) and not self._belongs_to_another(entry):
                ready.append(ReadyEntry(entry, over, unrecognised))
        # What other processes have left is taken up only when this one has need of it.
        own = any(item.entry.owner == self._saver.owner for item in ready)
        needed = own or self._recordings or self._reservations or self._inbox_waiters
        return ready if needed else []

    def _state(self) -> State:
        state = State(
            running=set(self._running),
            unsaved=bool(self._saver.unsaved),
            inbox_awaited=self._inbox_waiters > 0,
            command_waiting=self._command_waiters > 0,
        )
        if not self.folder.exists():  # it is not made yet, or was deleted
            self._improvement = self._improvement if state.unsaved else None
            self._curves.points.clear()
            return state
        return replace(
            state,
            unwritten_failures=bool(self.log.unwritten),
            inbox=self._ready_entries(),
            improvement=self._improvement.stage if self._improvement else None,
            curve_waiting=bool(self._curves.points),
        )

    def _claim(self) -> Callable[[], None] | None:
        """Mark the next job as running, and return a function that runs it."""
        if self._interrupted or time.monotonic() < self._paused_until:
            return None
        try:
            state = self._state()
            job = next_job(state)
            if job is None:
                return None
            if job is not Job.SAVE:
                self.writer.acquire()
        except (BlastError, OSError) as error:
            self._refused(error if isinstance(error, StorageError) else StorageError(str(error)))
            return None
        self._running[job] = threading.Event()
        entry = state.inbox[0].entry if state.inbox else None
        improvement = self._improvement
        point = self._curves.points[0] if self._curves.points else None
        return lambda: self._run(job, entry, improvement, point)

    def run_next_job(self) -> bool:
        """Run one job in the calling thread. False if there is none to run."""
        with self._changed:
            run = self._claim()
        if run:
            run()
        return run is not None

    def _wake(self) -> None:
        while self._executor.in_background and self._threads < _THREADS:
            threading.Thread(target=self._serve, name="blast-agent", daemon=True).start()
            self._threads += 1
        self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                while not (run := self._claim()):
                    pause = self._paused_until - time.monotonic()
                    woken = self._changed.wait(pause if pause > 0 else _IDLE_SECONDS)
                    if not woken and pause <= 0 and self._let_go_if_idle():
                        self._threads -= 1
                        self._executor.stop_idle()
                        return
            run()

    def _let_go_if_idle(self) -> bool:
        """Release the locks if nothing is running or left to do."""
        if self._running or self._recordings or self._reservations:
            return False
        with suppress(BlastError, OSError):  # with a folder that cannot be read, nothing is left
            if not self._interrupted and next_job(self._state()):
                return False
        self._saver.give_up_ownership()
        self.writer.release()
        return True

    def _cancel(self, jobs: frozenset[Job]) -> None:
        for job in jobs & self._running.keys():
            self._running[job].set()

    def _refused(self, error: StorageError) -> None:
        """Pause, and then try the same job again."""
        with self._changed:
            self._refusal = error
            busy = isinstance(error, FolderBusyError)
            self._pause = _BUSY_PAUSE if busy else min(2 * self._pause + 1, _LONGEST_PAUSE)
            self._paused_until = time.monotonic() + self._pause
            if not isinstance(error, FolderBusyError | ReadOnlyError) or self._saver.unsaved:
                unsaved = self._saver.unsaved
                what = "its rows are kept in memory" if unsaved else "work will be tried again"
                self.report(unsaved[0].task.name if unsaved else None, what, error)

    # Running jobs

    def jobs(
        self,
        workers: int | None = None,
        cancelled: threading.Event | None = None,
        factory: EnvSnapshot | None = None,
    ) -> Jobs:
        running = self._executor.workers(workers or default_workers(), cancelled)
        return Jobs(self.writer, self.supplies, running, self.report, factory)

    def _run(
        self,
        job: Job,
        entry: InboxEntry | None,
        improvement: _Improvement | None,
        point: CurvePoint | None,
    ) -> None:
        cancelled = self._running[job]
        try:
            if job is Job.SAVE:
                self._saver.write()
            elif job is Job.NOTE_FAILURES:
                failures = list(self.log.unwritten)
                self.writer.commit(lambda catalog: write_failures(catalog, failures))
                del self.log.unwritten[: len(failures)]
            elif job is Job.CURVE and point:
                self._play_curve_point(point, self.jobs(1, cancelled))
            elif job in IMPROVING_JOBS and improvement:
                self._improve(improvement, cancelled)
            elif entry:
                self._work_on_entry(job, entry, self.jobs(1, cancelled))
            self._refusal, self._pause = None, 0.0
        except (CancelledError, StaleError):
            pass  # if the job is still called for, it will be chosen again
        except (BlastError, OSError) as error:
            self._refused(error if isinstance(error, StorageError) else StorageError(str(error)))
        finally:
            self._end(job)

    def _end(self, job: Job) -> None:
        with self._changed:
            del self._running[job]
            if self._improvement and job in EXCLUSIVE_JOBS - IMPROVING_JOBS:
                self._improvement.search = None  # its rows may have changed
            self._let_go_if_idle()
            self._changed.notify_all()

    @contextmanager
    def _reporting(self, task: str | None, what: str, entry: str | None = None) -> Iterator[None]:
        """Report whatever ends a job for good, and go on."""
        try:
            yield
        except (CancelledError, StaleError, StorageError):
            raise
        except Exception as error:
            if entry:
                self._failed_entries.add(entry)
            self.report(task, what, error, entry)

    def _work_on_entry(self, job: Job, entry: InboxEntry, jobs: Jobs) -> None:
        attachment = self._attachment(entry)
        assert attachment is not None
        with self._reporting(entry.task.name, "consolidation failed", entry.id):
            if job is Job.RECOGNISE:
                self.supplies.merge_environment(entry.task.name, jobs.recognise(entry))
            else:
                self.retrying(lambda: jobs.consolidate(entry, attachment))
                self._saver.detach(entry)

    def _play_curve_point(self, point: CurvePoint, jobs: Jobs) -> None:
        with self._changed:
            all_tasks = self._curves.is_last_boundary(point)
        score, playable = None, True
        with self._reporting(point.visit.task.name, "the learner could not be measured"):
            score = self.retrying(lambda: jobs.measure(point, all_tasks))
            playable = score is not None
        with self._changed:
            self._curves.finish(point, score, playable)

    def _improve(self, improvement: _Improvement, cancelled: threading.Event) -> None:
        settings, more = improvement.settings, False
        if improvement.stage is Job.RETRAIN:
            jobs = self.jobs(settings.workers, cancelled)
            with self._reporting(None, "retraining failed"):
                self.retrying(lambda: jobs.retrain_if_stale(settings))
                improvement.stage, more = Job.SEARCH, settings.trials > 0
        else:
            # By default the search leaves a core to the learner.
            jobs = self.jobs(settings.workers or max(default_workers() - 1, 1), cancelled)
            with self._reporting(None, "the search for λ failed"):
                more = self.retrying(lambda: self._search(improvement, jobs))
        with self._changed:
            if self._improvement is improvement and not more:
                self._improvement = None

    def _search(self, improvement: _Improvement, jobs: Jobs) -> bool:
        """Run one round. False when the search is over."""
        settings = improvement.settings
        under_way, improvement.search = improvement.search, None  # a failed round starts afresh
        if under_way:
            basis, search = under_way
        else:
            basis, search = jobs.begin_search(settings, settings.trials, in_all=True)
        search = jobs.search_round(basis, search, improvement.deadline - time.monotonic())
        if search.winner is None:
            improvement.search = (basis, search)
            return True
        jobs.adopt(settings, search)
        return False

    # For callers who wait

    def _wait(
        self,
        what: str,
        done: Callable[[State], bool],
        timeout: float = math.inf,
        patience_with_lock: float = math.inf,
    ) -> bool:
        """False if the time runs out. Raises `StorageError` if the disk refuses the work."""
        start = time.monotonic()
        with self._changed, waiting(what) as wait:
            if done(self._state()):
                return True
            self._interrupted, self._refusal = False, None
            self._pause = self._paused_until = 0.0
            self._wake()
            while not done(self._state()):
                seconds, refusal = time.monotonic() - start, self._refusal
                if refusal and not isinstance(refusal, FolderBusyError):
                    raise refusal
                if seconds >= timeout or (refusal and seconds >= patience_with_lock):
                    return False
                wait.what = f"{what}, but {refusal}" if refusal else what
                if self._executor.in_background or not self.run_next_job():
                    self._changed.wait(_POLL_SECONDS)
        return True

    def _consolidating(self) -> str:
        names = [entry.task.name for entry in self._saver.unsaved + self.pending()]
        return f"Consolidating {', '.join(map(repr, dict.fromkeys(names))) or 'tasks'}"

    def pending(self) -> list[InboxEntry]:
        if not self.folder.exists():
            return []
        with self.folder.read() as catalog:
            return catalog.pending

    def stuck_entries(self) -> list[InboxEntry]:
        """Pending entries that failed, or that need functions which this process lacks."""
        unowned = [entry for entry in self.pending() if not self._belongs_to_another(entry)]
        return [e for e in unowned if e.id in self._failed_entries or not self._attachment(e)]

    def retry_entries(self) -> None:
        with self._changed:
            self._failed_entries.clear()

    def finish_own_work(self) -> None:
        """Wait for the consolidations and curve points that this process's learners have left."""
        self.finish_cut_off_recordings()
        points = list(self._curves.points)

        def consolidated(state: State) -> bool:
            finished_visits = [ready for ready in state.inbox if ready.visit_is_over]
            return not (state.unsaved or finished_visits or Job.CONSOLIDATE in state.running)

        def measured(state: State) -> bool:
            waiting_points = any(point in self._curves.points for point in points[-1:])
            return not (waiting_points or state.unwritten_failures or Job.CURVE in state.running)

        if self._wait(self._consolidating(), consolidated, math.inf, _PATIENCE_WITH_LOCK):
            self._wait("Measuring the learner", measured, math.inf, _PATIENCE_WITH_LOCK)

    def finish_inbox(self, wait_for_others: bool = False) -> None:
        """Consolidate every entry that this process can, whichever process saved it.

        Entries that need another process's turn are waited for only with `wait_for_others`.
        """
        self.finish_cut_off_recordings()
        pending = self.pending()
        if not (pending or self._saver.unsaved or Job.CONSOLIDATE in self._running):
            return
        own = self._saver.unsaved or any(entry.owner == self._saver.owner for entry in pending)
        awaited = {entry.id for entry in pending if entry.ends_visit and wait_for_others}

        def done(state: State) -> bool:
            if state.inbox:
                self._cancel(IMPROVING_JOBS)  # the new rows would make it stale
            if state.unsaved or state.inbox or Job.CONSOLIDATE in state.running:
                return False
            return not (awaited and self._others_are_working_on(awaited))

        self.supplies.copy_factory()
        patience = math.inf if own or wait_for_others else 0
        with self._changed:
            self._inbox_waiters += 1
            try:
                self._wait(self._consolidating(), done, math.inf, patience)
            except ReadOnlyError:
                if own or wait_for_others:
                    raise
            finally:
                self._inbox_waiters -= 1
                self._let_go_if_idle()

    def _others_are_working_on(self, ids: set[str]) -> bool:
        with self.folder.read() as catalog:
            ids = ids - {failure.entry for failure in catalog.failures}
            return any(e.id in ids and self._belongs_to_another(e) for e in catalog.pending)

    def wait(self, timeout: float = math.inf) -> bool:
        """Wait for all background work. False if some is left after `timeout` seconds."""
        self.finish_cut_off_recordings()

        def idle(state: State) -> bool:
            return not state.running and next_job(state) is None

        return self._wait("Finishing background work", idle, timeout)

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep the folder's lock throughout. Raises `FolderBusyError` if another process has it."""
        with self._changed:
            self._reservations += 1
        try:
            with self._changed:
                self.writer.acquire()
            yield
        finally:
            with self._changed:
                self._reservations -= 1
                self._let_go_if_idle()

    @contextmanager
    def command(self, after_retraining: bool = False) -> Iterator[None]:
        """The caller's turn to run an exclusive job. Background work starts again afterwards."""
        with self._changed, waiting("Waiting for background work"):
            self._command_waiters += 1
            try:
                self._cancel(frozenset({Job.SEARCH}) if after_retraining else IMPROVING_JOBS)
                while EXCLUSIVE_JOBS & self._running.keys():
                    self._changed.wait()
                self._running[Job.COMMAND] = threading.Event()
            finally:
                self._command_waiters -= 1
                self._wake()  # the threads also end the workers once those are idle
        try:
            with self._changed:
                self.writer.acquire()
            yield
        finally:
            self._end(Job.COMMAND)

    # Stopping

    def close(self, handle: object, timeout: float) -> None:
        """Give the improvement that `handle` asked for `timeout` seconds, and finish the rest."""
        self.finish_cut_off_recordings()
        if self._improvement and self._improvement.handle is handle:
            self.finish_improvement(timeout)
        self.finish_own_work()
        with self._changed:
            if self._let_go_if_idle():
                self._executor.stop_idle()

    def finish_improvement(self, timeout: float) -> None:
        """Give retraining and tuning `timeout` seconds, and then cancel them."""
        try:
            if self._improvement and timeout > 0:
                self._improvement.deadline = time.monotonic() + timeout
                self._wait("Retraining and tuning", lambda state: not state.improvement, timeout)
        finally:
            with self._changed:
                self._improvement = None
                self._cancel(IMPROVING_JOBS)
                self._changed.wait_for(lambda: not IMPROVING_JOBS & self._running.keys(), 2)

    def interrupt(self) -> None:
        """The process has been told to stop: start nothing more unless it goes on after all."""
        with self._changed:
            self._interrupted = True
            self._cancel(frozenset(Job))
            self._let_go_if_idle()

    @property
    def interrupted(self) -> bool:
        return self._interrupted

    def write_unsaved(self) -> None:
        """Raises `StorageError` if the disk still refuses."""
        self._saver.write()

    def stop(self) -> None:
        """End the workers and release the locks. Whatever is in the inbox stays there."""
        self.interrupt()
        self._executor.stop()
        with self._changed:
            self._changed.wait_for(lambda: not self._running, 2)
            self._let_go_if_idle()
