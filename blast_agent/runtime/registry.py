"""The process's one scheduler for each run folder, and what becomes of their work at exit."""

import atexit
import multiprocessing.util  # noqa: F401 - its exit hook waits for workers, so ours must come later
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from blast_agent.errors import BlastError, StorageError
from blast_agent.progress import waiting
from blast_agent.runtime.executors import Executor, ProcessExecutor
from blast_agent.runtime.failures import log
from blast_agent.runtime.scheduler import Scheduler

# Tests replace this with `InlineExecutor`.
make_executor: Callable[[], Executor] = ProcessExecutor

_SECONDS_FOR_ROOM_AT_EXIT = 60.0
_SECONDS_BETWEEN_TRIES = 2.0
_schedulers: dict[Path, Scheduler] = {}
_creating = threading.Lock()


def scheduler_of(folder: str | os.PathLike[str]) -> Scheduler:
    path = Path(folder).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise BlastError(f"{path} is a file, not a run folder")
    with _creating:
        if path not in _schedulers:
            _schedulers[path] = Scheduler(path, make_executor())
        elif not path.exists():  # the folder was deleted, and its tasks with it
            _schedulers[path].supplies.forget_environments()
        return _schedulers[path]


def once_there_is_room[T](write: Callable[[], T], timeout: float = float("inf")) -> T:
    """Call `write` until the disk takes it, or `timeout` seconds have passed."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return write()
        except StorageError as error:
            if time.monotonic() >= deadline:
                raise
            with waiting(f"Waiting for room: {error}"):
                time.sleep(_SECONDS_BETWEEN_TRIES + 0.5)


def stop_all() -> None:
    """Stop and forget every scheduler, as the end of the process would."""
    while _schedulers:
        _schedulers.popitem()[1].stop()


def _finish(scheduler: Scheduler) -> bool:
    """Save, and unless the process was told to stop, consolidate. False if rows are lost."""
    uncaught = getattr(sys, "last_value", None)
    # A `learn()` that ended with no uncaught error was most likely left through `sys.exit`.
    cut_off = scheduler.finish_cut_off_recordings() and uncaught is None
    in_a_hurry = scheduler.interrupted or cut_off or isinstance(uncaught, KeyboardInterrupt)
    scheduler.finish_improvement(timeout=0)
    try:
        once_there_is_room(scheduler.backlog.write, 0 if in_a_hurry else _SECONDS_FOR_ROOM_AT_EXIT)
    except StorageError as error:
        log.error("blast-agent: rows that were never saved are lost: %s", error)
        return False
    if not in_a_hurry:
        with suppress(BlastError):  # as when the folder has been deleted
            scheduler.finish_own_work()
    return True


@atexit.register
def _at_exit() -> None:
    # Python ignores what an exit hook raises, so only `os._exit` can still set the status.
    status = None
    try:
        for scheduler in list(_schedulers.values()):
            if not _finish(scheduler):
                status = 1
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as stop:  # from a handler of SIGTERM
        status = stop.code if isinstance(stop.code, int) else 1
    finally:
        stop_all()
    if status is not None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


if sys.platform != "win32":  # which never forks
    os.register_at_fork(after_in_child=_schedulers.clear)  # their threads are the parent's
