"""Where jobs run: in worker processes, or for tests in the calling thread."""

import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
from loky import cpu_count

from blast_agent.core.workers import Workers
from blast_agent.runtime.worker import Worker

_DEFAULT_WORKER_LIMIT = 4
_POLL_SECONDS = 0.1
# Enough to leave a learner its core, but not to starve a job that someone is waiting for.
_BACKGROUND_NICENESS = 5


def default_workers() -> int:
    return min(int(cpu_count()), _DEFAULT_WORKER_LIMIT)


class Executor(ABC):
    in_background: bool  # whether jobs go on while their caller does something else
    background_seconds = 0.0  # of the workers' processor time, spent on background jobs

    @abstractmethod
    def workers(self, count: int, cancelled: threading.Event | None = None) -> Workers:
        """Workers for one job. A background job has `cancelled`: setting it ends the job."""

    def give_way(self) -> None:  # noqa: B027 - optional
        """A learner is about to train: get a worker ready, at a lower priority than it has."""

    def stop_idle(self) -> None:  # noqa: B027
        """End the workers that have nothing to do."""

    def stop(self) -> None:  # noqa: B027
        """End every worker for good."""


class _InlineWorkers(Workers):
    _turn = threading.RLock()  # jobs seed the global random generators

    def run_all[T](self, calls: Sequence[Callable[[], T]]) -> list[T]:
        with self._turn:
            return [pickle.loads(cloudpickle.dumps(call))() for call in calls]


class InlineExecutor(Executor):
    """Runs a copy of each job in the thread that waits for it, and nothing in the background."""

    in_background = False

    def workers(self, count: int, cancelled: threading.Event | None = None) -> Workers:
        workers = _InlineWorkers()
        workers.count = count
        return workers


class ProcessExecutor(Executor):
    """Worker processes that start when they are needed, and stay for later jobs."""

    in_background = True

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._idle: list[Worker] = []
        self._in_use: set[Worker] = set()
        self._niceness = 0
        self.stopped = False

    def workers(self, count: int, cancelled: threading.Event | None = None) -> Workers:
        return _ProcessWorkers(self, count, cancelled)

    def borrow(self) -> Worker:
        with self._mutex:
            if self.stopped:
                raise CancelledError
            self._idle = [worker for worker in self._idle if worker.alive]
            # The last one used is the likeliest to have imported what the job needs.
            worker = self._idle.pop() if self._idle else Worker(self._niceness)
            self._in_use.add(worker)
        return worker

    def give_back(self, worker: Worker, background: bool = True) -> None:
        seconds = worker.new_cpu_seconds()
        if worker.busy:
            worker.kill()
        with self._mutex:
            if background:
                self.background_seconds += seconds
            self._in_use.discard(worker)
            if not worker.busy:
                self._idle.append(worker)

    def give_way(self) -> None:
        self._niceness = _BACKGROUND_NICENESS
        if not self._in_use:
            self.give_back(self.borrow())

    def stop_idle(self) -> None:
        with self._mutex:
            while self._idle:
                self._idle.pop().kill()

    def stop(self) -> None:
        with self._mutex:
            self.stopped = True
            for worker in self._in_use:
                worker.kill()
        self.stop_idle()


class _ProcessWorkers(Workers):
    def __init__(self, executor: ProcessExecutor, count: int, cancelled: threading.Event | None):
        self._executor = executor
        self.count = count
        self._background = cancelled is not None
        self._cancelled = cancelled or threading.Event()

    def run_all[T](self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """If one call fails, or the caller is interrupted, the others are killed."""
        results: list[Any] = [None] * len(calls)
        queue = deque(enumerate(calls))
        running: dict[Worker, int] = {}
        try:
            while (queue or running) and not self._is_cancelled():
                while queue and len(running) < self.count:
                    worker = self._executor.borrow()
                    running[worker], call = queue.popleft()
                    worker.start(call)
                self._listen(list(running))
                for worker in [worker for worker in running if not worker.busy]:
                    results[running.pop(worker)], worker.result = worker.result, None
                    self._executor.give_back(worker, self._background)
        except Exception:
            if not self._is_cancelled():  # otherwise it is only that the workers were killed
                raise
        finally:
            for worker in running:
                self._executor.give_back(worker, self._background)
        if self._is_cancelled():
            raise CancelledError
        return results

    def _is_cancelled(self) -> bool:
        return self._cancelled.is_set() or self._executor.stopped

    def _listen(self, workers: list[Worker]) -> None:
        start = time.monotonic()
        ready = wait([worker.connection for worker in workers], _POLL_SECONDS)
        # Capped, so that a suspended process does not take its environments for hanging.
        silent_seconds = min(time.monotonic() - start, _POLL_SECONDS)
        for worker in workers:
            if worker.connection in ready:
                worker.receive()
            else:
                worker.check(silent_seconds)
