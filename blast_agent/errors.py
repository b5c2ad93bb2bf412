"""Errors whose message is meant for the user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class BlastError(ValueError):
    """Bad input, or a folder that cannot do what was asked of it."""


class StorageError(BlastError):
    """The run folder cannot be read or written, as when the disk is full."""


class FolderBusyError(StorageError):
    """Another process is writing to the run folder, or nobody may."""


class DamagedError(BlastError):
    """An array file of the run folder is missing, or is not what was written."""


class DivergedError(BlastError):
    """A network's numbers stopped being finite."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the likeliest fix."""
    names = list(known)
    close = get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}: {hint}"


@contextmanager
def explained(context: str) -> Iterator[None]:
    """Turn whatever a user's file or code raises into one message that says where."""
    try:
        yield
    except BlastError:
        raise
    except Exception as error:
        raise BlastError(f"{context}: {type(error).__name__}: {error}") from error
