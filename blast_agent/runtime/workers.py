"""Worker processes: they take arrays, return results, and never touch the run folder."""

import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from loky import ProcessPoolExecutor
from loky.backend import get_context
from loky.process_executor import BrokenProcessPool, ShutdownExecutorError

from blast_agent.errors import BlastError

P = ParamSpec("P")
T = TypeVar("T")
Listener = Callable[[str, int, int], None]

_IDLE_SECONDS = 300
ENVIRONMENT = {
    # One thread each: workers fill the cores between them, and results do not depend on how many.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # glibc otherwise hands every large tensor back to the kernel and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    # loky takes the import of torch for a leak, and would restart the worker after it.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e12",
}
_progress_queue: Any = None


def silence_gym_notice() -> None:
    """d3rlpy depends on the old Gym, which prints a notice that our users can do nothing about."""
    from gym_notices.notices import notices

    notices.clear()


def report_progress(stage: str, done: int, total: int) -> None:
    """Called by jobs; reaches the listener of the pool that runs them."""
    if _progress_queue is not None and (done == total or done % max(total // 200, 1) == 0):
        _progress_queue.put((stage, done, total))


def _start_worker(parent: int, niceness: int, progress_queue: Any) -> None:
    global _progress_queue
    _progress_queue = progress_queue
    os.nice(niceness)
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, but the parent decides
        signal.signal(stop, signal.SIG_IGN)
    silence_gym_notice()

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


class Executor(ABC):
    """Runs `count` jobs at a time, here or on a cluster."""

    count: int

    @abstractmethod
    def submit(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "Future[T]": ...

    @abstractmethod
    def result(self, future: "Future[T]") -> T: ...

    def run(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.result(self.submit(job, *args, **kwargs))


class Workers(Executor):
    """A pool that starts on first use, and again after a worker dies."""

    def __init__(
        self, count: int, niceness: int, listener: Listener, before_exit: Callable[[], None]
    ):
        self.count, self._niceness = count, niceness
        self._listener, self._before_exit = listener, before_exit
        self._lock = threading.Lock()
        self._pool: Any = None
        self._queue: Any = None
        self._closed = False

    def submit(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "Future[T]":
        with self._lock:
            if self._closed:
                raise CancelledError
            try:
                future: Future[T] = (self._pool or self._start()).submit(job, *args, **kwargs)
            except BrokenProcessPool:
                future = self._start().submit(job, *args, **kwargs)
        return future

    def start(self) -> None:
        self.submit(int)

    def result(self, future: "Future[T]") -> T:
        try:
            return future.result()
        except (BrokenProcessPool, ShutdownExecutorError) as error:
            if self._closed:
                raise CancelledError from None
            raise BlastError(f"a worker process was lost: {error}") from error

    def _start(self) -> Any:
        self._queue = queue = get_context().SimpleQueue()
        self._pool = ProcessPoolExecutor(
            self.count,
            timeout=_IDLE_SECONDS,
            initializer=_start_worker,
            initargs=(os.getpid(), self._niceness, queue),
            env=ENVIRONMENT,
        )
        # With its first job loky registers an exit hook that waits for all work. Hooks run last
        # to first, and `atexit` handlers after them, so only one registered now can cancel work.
        self._pool.submit(int)
        with suppress(RuntimeError):  # already exiting
            threading._register_atexit(self._before_exit)  # type: ignore[attr-defined]
        self._relaying = threading.Thread(target=self._relay, args=(queue,), daemon=True)
        self._relaying.start()
        return self._pool

    def _relay(self, queue: Any) -> None:
        try:
            while True:
                self._listener(*queue.get())
        except (EOFError, OSError):
            return

    def close(self) -> None:
        """End the workers now, whatever they are doing."""
        with self._lock:
            self._closed = True
        if self._pool:
            self._pool.shutdown(kill_workers=True)
            self._queue._writer.close()  # the relay then reads the end of the pipe
            self._relaying.join(1)  # or it may drop the queue's lock while Python is exiting
