"""The scheduler of a run folder: all of a process's mutable state for it, and its two threads."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from blast_agent.core import pieces
from blast_agent.core.curves import CurvePoint, Visit
from blast_agent.core.local_policy import Snapshot
from blast_agent.core.tasks import CopiedFactory, PlannedTask
from blast_agent.data.spaces import Spaces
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
from blast_agent.runtime import consolidating
from blast_agent.runtime.agenda import (
    EXCLUSIVE_JOBS,
    IMPROVING_JOBS,
    INBOX_JOBS,
    Job,
    ReadyEntry,
    State,
    next_job,
    without_open_pieces,
)
from blast_agent.runtime.backlog import Backlog
from blast_agent.runtime.curve_queue import CurveQueue
from blast_agent.runtime.executors import Executor, default_workers
from blast_agent.runtime.failures import FailureLog
from blast_agent.runtime.improvement import Improvement
from blast_agent.runtime.jobs import Jobs
from blast_agent.runtime.saving import Recorded
from blast_agent.runtime.supplies import Supplies
from blast_agent.runtime.writer import Writer
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Failure, InboxEntry
from blast_agent.task_names import spelled_as

_THREADS = 2  # one for the exclusive job, and one for curves beside it
_POLL_SECONDS = 0.25
_IDLE_SECONDS = 300  # after which the threads and workers end
_BUSY_PAUSE = 0.5  # seconds between tries at a lock that another process holds
_PIECE_PAUSE = 2.0  # after a short visit, in case the next `learn()` goes on with its task
_LONGEST_PAUSE = 30.0  # between tries at a disk that refuses
_PATIENCE_WITH_LOCK = 10.0  # seconds, for callers who can leave their entries in the inbox


class Recording(Protocol):
    """One call of `learn()`, which tells its callbacks nothing if it ends with an exception."""

    @property
    def cut_off(self) -> bool: ...

    def finish(self) -> None: ...


class Scheduler:
    """Holds the folder's lock only while it has work, so that other processes get their turn."""

    def __init__(self, path: Path, executor: Executor):
        self.folder = RunFolder(path)
        self.supplies = Supplies()
        self.log = FailureLog()
        self.dashboard = Dashboard(path / "tensorboard", self._report_dashboard)
        self.writer = Writer(self.folder, self.dashboard)
        self._executor = executor
        self.backlog = Backlog(self.folder, self.supplies)
        self._curves = CurveQueue()
        self._changed = threading.Condition()  # guards all that follows
        self._running: dict[Job, threading.Event] = {}  # setting an event cancels its job
        self._recordings: list[Recording] = []
        self._improvement: Improvement | None = None
        self._improvement_deadline = math.inf
        self._last_piece: str | None = None  # the task of the last visit, if that was short
        self._next_piece_until = 0.0
        self._reservations = 0
        self._inbox_waiters = 0
        self._command_waiters = 0
        self._refusal: StorageError | None = None  # why the last job could not write
        self._pause = 0.0
        self._paused_until = 0.0
        self._interrupted = False
        self._threads = 0
        self._first_cpu_seconds = time.process_time()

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

    def retrying[T](self, job: Callable[[], T]) -> T:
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
            self._curves.end_turns()
            self._changed.notify_all()
            self._let_go_if_idle()

    def finish_cut_off_recordings(self) -> bool:
        """Save the steps of every `learn()` that an exception ended. True if there was one."""
        cut_off = [recording for recording in list(self._recordings) if recording.cut_off]
        for recording in cut_off:
            recording.finish()
        return bool(cut_off)

    def clock(self) -> int:
        """The environment steps behind everything that has been saved."""
        return self.backlog.clock_and_names()[0]

    def open_visit(
        self,
        planned: PlannedTask,
        spaces: Spaces,
        settings: Settings,
        snapshots: Sequence[Snapshot] = (),
    ) -> Visit:
        """`snapshots` are those of a visit that is being resumed."""
        earlier_tasks = self.backlog.clock_and_names()[1]
        self.supplies.device = settings.device
        with self._changed:
            names = [*sorted(earlier_tasks), *self._curves.open_tasks]
            task = planned.named(spelled_as(planned.task.name, names)).task
            visit = Visit(uuid.uuid4().hex, task, planned.env, spaces, settings, earlier_tasks)
            if planned.env:
                self.supplies.retry_environment(task.name)
            self._curves.open(visit, snapshots)
            self._next_piece_until = 0.0
            self._changed.notify_all()
        return visit

    def is_being_learned(self, task: str) -> bool:
        with self._changed:
            return task in self._curves.open_tasks

    def snapshots(self, visit: Visit) -> list[Snapshot]:
        with self._changed:
            return self._curves.snapshots(visit.id)

    def measure(self, visit: Visit, snapshot: Snapshot) -> None:
        with self._changed:
            self._curves.end_turns()  # this visit has lasted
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
            self.backlog.add(recorded, snapshots)
            try:
                self.backlog.write()
            except StorageError as error:
                self._refused(error)
        with self._changed:
            self._wake()

    def close_visit(self, visit: Visit, last: Snapshot | None, steps: int, handle: object) -> None:
        """End a visit whose steps are saved, or without its `last` snapshot, abandon it."""
        with self._changed:
            is_piece = steps < pieces.JOINED_ROWS
            self._curves.close(visit.id, is_piece)
            if last is None:
                return
            on_curve = pieces.passes_curve_point(last.step - steps, last.step, visit.settings)
            self._curves.add(CurvePoint(visit, last, True, unless_it_goes_on=not on_curve))
            self.improve(visit.settings, handle)
            self._last_piece = visit.task.name if is_piece else None
            if is_piece and self._executor.in_background:
                self._next_piece_until = time.monotonic() + _PIECE_PAUSE

    def improve(self, settings: Settings, handle: object) -> None:
        """Retrain and search in the background, if the settings say so, in place of older work."""
        with self._changed:
            self._cancel(IMPROVING_JOBS)
            wanted = settings.retrain == "boundary"
            self._improvement = Improvement(settings, handle) if wanted else None
            self._improvement_deadline = math.inf
            self._wake()

    # Choosing jobs

    def _ready_entries(self) -> list[ReadyEntry]:
        ready = self.backlog.ready(self._curves.open_visits)
        if not self._inbox_waiters:
            ready = without_open_pieces(ready, self._curves.unfinished_tasks)
        # What other processes have left is taken up only when this one has need of it.
        own = any(self.backlog.is_own(item.entry) for item in ready)
        needed = own or self._recordings or self._reservations or self._inbox_waiters
        return ready if needed else []

    def _state(self) -> State:
        state = State(
            running=set(self._running),
            unsaved=bool(self.backlog.unsaved),
            inbox_awaited=self._inbox_waiters > 0,
            command_waiting=self._command_waiters > 0,
        )
        if not self.folder.exists():  # it is not made yet, or was deleted
            self._improvement = self._improvement if state.unsaved else None
            self._curves.points.clear()
            return state
        improving = self._improvement and self._last_piece not in self._curves.unfinished_tasks
        if self._recordings and not self._can_afford_improvement():
            improving = False  # until the learner has run for longer
        return replace(
            state,
            unwritten_failures=bool(self.log.unwritten),
            inbox=self._ready_entries(),
            improvement=self._improvement.next_job if self._improvement and improving else None,
            curve_waiting=bool(self._curves.points),
        )

    def _can_afford_improvement(self) -> bool:
        if self._improvement is None or not self._executor.in_background:
            return True
        learner_seconds = time.process_time() - self._first_cpu_seconds
        return self._improvement.is_affordable(learner_seconds, self._executor.background_seconds)

    @property
    def _resumes_at(self) -> float:
        return max(self._paused_until, self._next_piece_until)

    def _claim(self) -> Callable[[], None] | None:
        """Mark the next job as running, and return a function that runs it."""
        if self._interrupted or time.monotonic() < self._resumes_at:
            return None
        try:
            state = self._state()
            job = next_job(state)
            if job is None:
                return None
            if job is not Job.SAVE:
                self.writer.acquire()
        except (BlastError, OSError) as error:
            self._refused(error)
            return None
        self._running[job] = cancelled = threading.Event()
        return partial(self._run, job, self._work_for(job, state, cancelled))

    def _work_for(self, job: Job, state: State, cancelled: threading.Event) -> Callable[[], None]:
        if job is Job.SAVE:
            return self.backlog.write
        if job is Job.NOTE_FAILURES:
            return partial(self.log.write, self.writer)
        if job is Job.CURVE:
            return partial(self._play_curve_point, self._curves.points[0], self.jobs(1, cancelled))
        if job in INBOX_JOBS:
            return partial(self._work_on_entry, job, state.inbox, self.jobs(1, cancelled))
        assert self._improvement is not None
        jobs = self.jobs(self._improvement.workers, cancelled)
        return partial(self._improve, self._improvement, jobs, self._can_afford_improvement())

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
        while run := self._wait_for_job():
            run()

    def _wait_for_job(self) -> Callable[[], None] | None:
        """None after a long time with nothing to do, which ends the thread."""
        with self._changed:
            while True:
                now = time.monotonic()
                if run := self._claim():
                    return run
                if self._resumes_at > now:
                    self._changed.wait(self._resumes_at - now)
                elif not self._changed.wait(_IDLE_SECONDS) and self._let_go_if_idle():
                    self._threads -= 1
                    self._executor.stop_idle()
                    return None

    def _let_go_if_idle(self) -> bool:
        """Release the locks if nothing is running or left to do."""
        if self._running or self._recordings or self._reservations:
            return False
        with suppress(BlastError, OSError):  # with a folder that cannot be read, nothing is left
            if not self._interrupted and next_job(self._state()):
                return False
        self.backlog.give_up_ownership()
        self.writer.release()
        return True

    def _cancel(self, jobs: frozenset[Job]) -> None:
        for job in jobs & self._running.keys():
            self._running[job].set()

    def _refused(self, error: Exception) -> None:
        """The folder cannot be used for now: pause, and then try the same job again."""
        refusal = error if isinstance(error, StorageError) else StorageError(str(error))
        busy = isinstance(refusal, FolderBusyError)
        with self._changed:
            self._refusal = refusal
            self._pause = _BUSY_PAUSE if busy else min(2 * self._pause + 1, _LONGEST_PAUSE)
            self._paused_until = time.monotonic() + self._pause
            if unsaved := self.backlog.unsaved:
                self.report(unsaved[-1].task.name, "its rows are kept in memory for now", refusal)
            elif not isinstance(refusal, FolderBusyError | ReadOnlyError):
                self.report(None, "work will be tried again", refusal)

    # Running jobs

    def jobs(
        self,
        workers: int | None = None,
        cancelled: threading.Event | None = None,
        factory: CopiedFactory | None = None,
    ) -> Jobs:
        running = self._executor.workers(workers or default_workers(), cancelled)
        return Jobs(self.writer, self.supplies, running, self.report, factory)

    def _run(self, job: Job, work: Callable[[], None]) -> None:
        try:
            work()
            self._refusal, self._pause = None, 0.0
        except CancelledError, StaleError:
            pass  # if the job is still called for, it will be chosen again
        except (BlastError, OSError) as error:
            self._refused(error)
        finally:
            self._end(job)

    def _end(self, job: Job) -> None:
        with self._changed:
            del self._running[job]
            self._let_go_if_idle()
            self._changed.notify_all()

    @contextmanager
    def _reporting(
        self, task: str | None, what: str, entries: Sequence[InboxEntry] = ()
    ) -> Iterator[None]:
        """Report whatever ends a job for good, and go on."""
        try:
            yield
        except CancelledError, StaleError, StorageError:
            raise
        except Exception as error:
            for entry in entries:
                self.backlog.fail(entry)
                self.report(task, what, error, entry.id)
            if not entries:
                self.report(task, what, error)

    def _work_on_entry(self, job: Job, ready: Sequence[ReadyEntry], jobs: Jobs) -> None:
        first, what = ready[0].entry, "consolidation failed"
        with self._reporting(first.task.name, what, [first]):
            if job is Job.RECOGNISE:
                self.retrying(partial(consolidating.recognise, jobs, first))
                return
            joinable = self.backlog.joinable(ready)
            joined = self.retrying(partial(consolidating.leading_pieces, jobs, joinable))
            entries = [piece.entry for piece in joined]
            with self._reporting(first.task.name, what, entries):
                self.retrying(partial(consolidating.consolidate, jobs, joined))
                self.backlog.finish(entries)

    def _play_curve_point(self, point: CurvePoint, jobs: Jobs) -> None:
        with self._changed:
            all_tasks = self._curves.is_last_boundary(point)
        score, playable = None, True
        with self._reporting(point.visit.task.name, "the learner could not be measured"):
            score = self.retrying(partial(jobs.measure, point, all_tasks))
            playable = score is not None
        with self._changed:
            self._curves.finish(point, score, playable)

    def _improve(self, improvement: Improvement, jobs: Jobs, affordable: bool) -> None:
        left = None
        what = "retraining" if improvement.next_job is Job.RETRAIN else "tuning"
        with self._reporting(None, f"{what} failed"):
            deadline = self._improvement_deadline
            left = self.retrying(partial(improvement.advance, jobs, deadline, affordable))
        with self._changed:
            if self._improvement is improvement:  # or a later boundary has replaced it
                self._improvement = left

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
            self._pause = self._paused_until = self._next_piece_until = 0.0
            self._wake()
            while not done(state := self._state()):
                seconds, refusal = time.monotonic() - start, self._refusal
                if refusal and not isinstance(refusal, FolderBusyError):
                    raise refusal
                if seconds >= timeout or (refusal and seconds >= patience_with_lock):
                    return False
                wait.what = f"{what}, but {refusal}" if refusal else what
                if next_job(state):  # another process's death, say, has made it possible
                    self._changed.notify_all()
                if self._executor.in_background or not self.run_next_job():
                    self._changed.wait(_POLL_SECONDS)
        return True

    def _consolidating(self) -> str:
        names = [entry.task.name for entry in self.backlog.unsaved + self.backlog.pending()]
        return f"Consolidating {', '.join(map(repr, dict.fromkeys(names))) or 'tasks'}"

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

        with suppress(StorageError):  # it has been reported, and the work is tried again later
            if self._wait(self._consolidating(), consolidated, math.inf, _PATIENCE_WITH_LOCK):
                self._wait("Measuring the learner", measured, math.inf, _PATIENCE_WITH_LOCK)

    def finish_inbox(self, wait_for_others: bool = False) -> None:
        """Consolidate every entry that this process can, whichever process saved it.

        Entries that need another process's turn are waited for only with `wait_for_others`.
        """
        self.finish_cut_off_recordings()
        pending = self.backlog.pending()
        if not (pending or self.backlog.unsaved or Job.CONSOLIDATE in self._running):
            return
        own = self.backlog.unsaved or any(map(self.backlog.is_own, pending))
        awaited = {entry.id for entry in pending if entry.ends_visit and wait_for_others}

        def done(state: State) -> bool:
            if state.inbox:
                self._cancel(IMPROVING_JOBS)  # the new rows would make it stale
            if state.unsaved or state.inbox or state.unwritten_failures:
                return False
            if Job.CONSOLIDATE in state.running:
                return False
            return not (awaited and self.backlog.others_are_working_on(awaited))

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
                self._improvement_deadline = time.monotonic() + timeout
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
        self.finish_cut_off_recordings()

    @property
    def interrupted(self) -> bool:
        return self._interrupted

    def stop(self) -> None:
        """End the workers and release the locks. Whatever is in the inbox stays there."""
        self.interrupt()
        self._executor.stop()
        with self._changed:
            self._changed.wait_for(lambda: not self._running, 2)
            self._let_go_if_idle()
