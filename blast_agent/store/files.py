"""Writing files so that no failure leaves half of one, and none lies outside the folder."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from blast_agent.errors import BlastError, StorageError

STAGING_PREFIX = ".writing-"
# What Windows and some network file systems answer. A real failure, such as EIO, still counts.
_CANNOT_SYNC_DIRECTORIES = (errno.EACCES, errno.EINVAL, errno.ENOTSUP)


def unlinked(path: Path) -> Path:
    """`path`, which must not be a symbolic link."""
    if path.is_symlink():
        raise BlastError(f"{path} is a link, which could lead out of the run folder")
    return path


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(directory: Path, label: str = "") -> Iterator[Path]:
    """A scratch folder whose files all move into `directory` if the block succeeds.

    Each is synced to disk first, so it appears whole or not at all.
    """
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX + label, dir=directory) as scratch:
            yield Path(scratch)
            files = sorted(Path(scratch).iterdir())
            for file in files:
                _sync(file, os.O_RDWR)
            for file in files:
                file.replace(directory / file.name)
        try:
            _sync(directory, os.O_RDONLY)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC_DIRECTORIES:
                raise
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"cannot write to {directory}: {reason}") from error
    finally:
        for path in new_directories:
            with suppress(OSError):  # which is what happens unless a failure has left it empty
                path.rmdir()


def write_durably(path: Path, content: bytes) -> None:
    """Afterwards `path` holds its old content or all of the new, whatever happens meanwhile."""
    with staged(path.parent) as scratch:
        (scratch / path.name).write_bytes(content)
