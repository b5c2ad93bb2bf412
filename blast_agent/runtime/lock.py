"""The folder's two kinds of lock. The system releases both when their process dies."""

import errno
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from blast_agent.errors import FolderBusyError, ReadOnlyError, StorageError
from blast_agent.store.catalog import CATALOG
from blast_agent.store.files import STAGING_PREFIX, unlinked

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LOCK_FILE, _PID_FILE = "writer.lock", "writer.pid"
# Looking at a lock takes it for an instant, so whoever wants to keep it has to wait that out.
_PATIENCE = 0.2  # seconds


def _file_lock(path: Path, timeout: float) -> BaseFileLock:
    from filelock import FileLock  # which takes a tenth of the time of `status` to import

    return FileLock(path, timeout=timeout, thread_local=False)


def _is_held(path: Path) -> bool:
    if not unlinked(path).exists():
        return False
    try:
        with _file_lock(path, timeout=0):
            return False
    except TimeoutError:
        return True
    except OSError:  # a read-only folder
        return False


def _writer_id(folder: Path) -> str:
    with suppress(OSError, ValueError):
        return str(int(unlinked(folder / _PID_FILE).read_text()))
    return "?"


def writer_of(folder: Path) -> str | None:
    """The id of the process that is writing to the folder, if one is."""
    if (folder / _PID_FILE).exists() and _is_held(folder / _LOCK_FILE):
        return _writer_id(folder)
    return None


class WriterLock:
    """Held by the one process that may commit to the catalog."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._lock = _file_lock(folder / _LOCK_FILE, _PATIENCE)
        self._made_folder = False

    @property
    def held(self) -> bool:
        return self._lock.is_locked

    def acquire(self) -> None:
        folder = self._folder
        try:
            self._made_folder = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            unlinked(folder / _LOCK_FILE)
            unlinked(folder / _PID_FILE)
            self._lock.acquire()
        except TimeoutError:
            holder = _writer_id(folder)
            raise FolderBusyError(f"process {holder} is already writing to {folder}") from None
        except OSError as error:
            is_read_only = isinstance(error, PermissionError) or error.errno == errno.EROFS
            kind = ReadOnlyError if is_read_only else StorageError
            raise kind(f"cannot write to {folder}: {error.strerror}") from error
        with suppress(OSError):  # only a courtesy, which a full disk may refuse
            (folder / _PID_FILE).write_text(str(os.getpid()))

    def release(self) -> None:
        with suppress(OSError):
            (self._folder / _PID_FILE).unlink(missing_ok=True)
        self._lock.release()
        if not (self._folder / CATALOG).exists():  # refused input leaves nothing behind
            with suppress(OSError):
                (self._folder / _LOCK_FILE).unlink(missing_ok=True)
                if self._made_folder:
                    self._folder.rmdir()


class OwnerLock:
    """Held by a process that will consolidate its own inbox entries, so that no other does.

    Only the process that recorded a task is sure to have its environment and functions.
    """

    def __init__(self, inbox: Path):
        self.owner = uuid.uuid4().hex
        self._path = inbox / f"{self.owner}.lock"
        self._lock = _file_lock(self._path, 10 * _PATIENCE)

    def acquire(self) -> None:
        if self._lock.is_locked:
            return
        try:
            unlinked(self._path.parent).mkdir(exist_ok=True)
            self._lock.acquire()
        except OSError as error:
            raise StorageError(f"cannot write to {self._path.parent}: {error.strerror}") from error

    def release(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):
                self._path.unlink()
            self._lock.release()


def owner_is_alive(inbox: Path, owner: str) -> bool:
    return _is_held(inbox / f"{owner}.lock")


def sweep_inbox(inbox: Path) -> None:
    """Delete the locks and half-written entries of processes that have died."""
    for lock in unlinked(inbox).glob("*.lock"):
        if not _is_held(lock):
            for partial in inbox.glob(f"{STAGING_PREFIX}{lock.stem}*"):
                shutil.rmtree(partial, ignore_errors=True)
            lock.unlink(missing_ok=True)
