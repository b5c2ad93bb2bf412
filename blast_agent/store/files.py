"""Writing files so that no crash damages one, and none lies outside the folder."""

import os
from pathlib import Path

from blast_agent.errors import BlastError, StorageError


def unlinked(path: Path) -> Path:
    if path.is_symlink():
        raise BlastError(f"{path} is a link, which could lead out of the run folder")
    return path


def write_durably(path: Path, content: bytes) -> None:
    """Afterwards `path` holds its old content or all of the new, whatever happens meanwhile."""
    partial = path.with_name("writing.partial")
    try:
        path.parent.mkdir(exist_ok=True)
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        directory = os.open(path.parent, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise StorageError(f"cannot write to {path.parent}: {error.strerror}") from error
