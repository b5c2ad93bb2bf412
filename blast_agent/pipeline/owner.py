"""The one object in a process that may write to a run folder, and its background work."""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from loky import cpu_count

from blast_agent.data.spaces import Spaces
from blast_agent.errors import BlastError, FolderBusyError, StorageError
from blast_agent.pipeline.environments import Environments
from blast_agent.reporting.tensorboard import Dashboard
from blast_agent.runtime.workers import Listener, Workers
from blast_agent.selection.pruners import PRUNERS
from blast_agent.store.files import unlinked
from blast_agent.store.folder import RunFolder

log = logging.getLogger("blast_agent")

_DEFAULT_WORKER_LIMIT = 4


def default_workers() -> int:
    return min(int(cpu_count()), _DEFAULT_WORKER_LIMIT)


class Lane:
    """Jobs that run one at a time, in order, on a thread that mostly waits for workers."""

    def __init__(self, owner: "Owner"):
        self._owner = owner
        self._thread = futures.ThreadPoolExecutor(1, "blast-agent")
        self._last: futures.Future[None] | None = None

    def submit(self, what: str, job: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                job()
            except futures.CancelledError:
                pass
            except Exception as error:
                self._owner.report(f"{what} failed", error)
            finally:
                self._owner.release()

        self._owner.acquire()
        self._owner.recorder.start()  # a script may end right now, and then no pool can start
        self._last = self._thread.submit(guarded)

    def wait(self, timeout: float | None = None) -> bool:
        return self._last is None or not futures.wait([self._last], timeout).not_done


class Owner:
    """Holds the folder's lock only while it has work, so that other processes get their turn."""

    def __init__(self, path: Path):
        self.folder = RunFolder(path)
        self.dashboard = Dashboard(path / "tensorboard", self.say_once)
        self.environments = Environments()
        self.spaces: Spaces | None = None  # of a learner whose rows may not be in the folder yet
        self.pruners = dict(PRUNERS)
        self.problems: list[str] = []
        self.listener: Listener = lambda *_: None
        self.niceness = 0  # of new workers; raised when there is a learner to give way to
        self.clock = 0  # environment steps so far
        self.boundaries = 0  # consolidations asked for; a change makes older work pointless
        self.deadline = math.inf  # when tuning should be over
        self.retraining = threading.RLock()
        # Two lanes with their own workers: rows never wait for a long training to be saved.
        self.recording, self.improving = Lane(self), Lane(self)
        self.unsaved: deque[Callable[[], None]] = deque()  # consolidations, oldest first
        self.unfinished: Callable[[], None] | None = None  # ends a `learn()` that was cut off
        self._pools: dict[str, Workers] = {}
        self._said: set[str] = set()
        self._mutex = threading.RLock()
        self._holds = 0
        self._closing = False
        self._lock = FileLock(path / "writer.lock", blocking=False, thread_local=False)

    def acquire(self) -> None:
        with self._mutex:
            if not self._holds:
                self._lock_folder()
            self._holds += 1

    def _lock_folder(self) -> None:
        path, name_file = self.folder.path, self.folder.path / "writer.pid"
        try:
            path.mkdir(parents=True, exist_ok=True)
            unlinked(Path(self._lock.lock_file))
            unlinked(name_file)
            self._lock.acquire()
        except Timeout:
            holder = name_file.read_text()[:20] if name_file.is_file() else "?"
            raise FolderBusyError(f"process {holder} is already writing to {path}") from None
        except OSError as error:
            raise FolderBusyError(f"cannot write to {path}: {error.strerror}") from error
        try:
            with suppress(OSError):  # only a courtesy, which a full disk may refuse
                name_file.write_text(str(os.getpid()))
            self.clock = 0
            if self.folder.exists():
                with self.folder.read() as catalog:
                    self.clock = catalog.steps
        except BaseException:
            self._lock.release()
            raise

    def release(self) -> None:
        with self._mutex:
            self._holds -= 1
            if not self._holds:
                self.dashboard.close()
                self._lock.release()

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    def _pool(self, name: str, count: int) -> Workers:
        with self._mutex:
            if name not in self._pools:
                self._pools[name] = Workers(
                    count, self.niceness, lambda *news: self.listener(*news), _close_all
                )
            return self._pools[name]

    @property
    def recorder(self) -> Workers:
        return self._pool("recording", 1)

    def trainers(self, count: int | None = None) -> Workers:
        if self._closing:
            raise futures.CancelledError
        count = count or default_workers()
        return self._pool(f"training {count}", count)

    def rebuild_environments(self) -> None:
        if self.folder.exists():
            with self.folder.read() as catalog:
                tasks, spaces = catalog.tasks, catalog.spaces
            self.environments.rebuild(tasks, spaces)

    def report(self, what: str, error: Exception) -> None:
        self.problems.append(f"{what}: {error}")
        log.error(
            "blast-agent: %s: %s",
            what,
            error,
            exc_info=None if isinstance(error, BlastError) else error,
        )

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("blast-agent: %s", message)

    def save_in_order(self) -> None:
        """A consolidation that the folder refuses stays in line, ahead of later ones."""
        while self.unsaved:
            job = self.unsaved.popleft()
            try:
                job()
            except StorageError:
                self.unsaved.appendleft(job)
                raise

    def settle(self) -> None:
        """Return once every consolidation so far is in the folder."""
        self.recording.wait()
        if self.unsaved:
            self.recording.submit("saving rows", self.save_in_order)
            self.recording.wait()
        if self.unsaved:
            raise StorageError(f"rows are still waiting to be saved: {self.problems[-1]}")

    def wait(self, timeout: float | None = None) -> bool:
        start = time.monotonic()
        if not self.recording.wait(timeout):
            return False
        return self.improving.wait(timeout and max(timeout - (time.monotonic() - start), 0))

    def close(self) -> None:
        """Finish consolidating, cancel everything else, and end the workers."""
        with self._mutex:
            self._closing = True
            training = [self._pools.pop(name) for name in list(self._pools) if name != "recording"]
        try:
            for pool in training:
                pool.close()
            if self.unfinished:
                self.unfinished()
            self.wait()
            self.settle()
        finally:
            if "recording" in self._pools:
                self._pools.pop("recording").close()
            self._closing, self.deadline = False, math.inf


_OWNERS: dict[Path, Owner] = {}


def _close_all() -> None:
    for owner in _OWNERS.values():
        with suppress(StorageError):  # already reported, and other folders may fare better
            owner.close()


def owner_of(folder: str | os.PathLike[str]) -> Owner:
    path = Path(folder).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise BlastError(f"{path} is a file, not a run folder")
    if path not in _OWNERS:
        _OWNERS[path] = Owner(path)
    elif not _OWNERS[path].folder.exists():
        _OWNERS[path].environments.clear()  # the folder was deleted, and its tasks with it
        _OWNERS[path].spaces = None
    return _OWNERS[path]
