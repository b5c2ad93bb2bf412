"""Errors whose message is meant for the user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class BlastError(ValueError):
    """Bad input, or a folder that cannot do what was asked of it."""


class StorageError(BlastError):
    """The run folder cannot be read or written, as when the disk is full."""


class FolderBusyError(StorageError):
    """Another process is using the run folder."""


class ReadOnlyError(StorageError):
    """This process may not write to the run folder."""


class DamagedError(BlastError):
    """An array file of the run folder is missing, or is not what was written."""


class StaleError(BlastError):
    """The rows or λ that a job started from have changed since."""


class DivergedError(BlastError):
    """A network's numbers stopped being finite."""


class NameTakenError(BlastError):
    """A task of that name exists, and is described differently or is of another world."""


class WorkerLostError(BlastError):
    """A worker process ended in the middle of a job."""


class EnvError(BlastError):
    """A task's environment raised an exception, ran out of time or ended its process."""

    def __init__(self, task: str, cause: str):
        super().__init__(task, cause)
        self.task = task
        self.cause = cause

    def __str__(self) -> str:
        return f"the environment of task {self.task!r} {self.cause}"


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the likeliest fix."""
    names = list(known)
    close = get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}: {hint}"


def describe(error: BaseException) -> str:
    """An error's message, with its type unless the message was written for the user."""
    return str(error) if isinstance(error, BlastError) else f"{type(error).__name__}: {error}"


@contextmanager
def explained(context: str) -> Iterator[None]:
    """Turn whatever a user's file or code raises into one message that says where."""
    try:
        yield
    except BlastError:
        raise
    except Exception as error:
        raise BlastError(f"{context}: {describe(error)}") from error
