"""The commands that keep a memory tidy."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from blast_agent.cli.opening import opened
from blast_agent.cli.options import Folder, Json
from blast_agent.cli.output import show


def remove(
    folder: Folder,
    task: Annotated[str, Argument(metavar="TASK", help="The task's name.")],
    as_json: Json = False,
) -> None:
    """Delete a task and every policy that knows it. This cannot be undone. Exports stay."""
    with opened(folder) as memory:
        policies = memory.remove(task)
    deleted = f"Policies deleted with it: {', '.join(map(str, policies)) or 'none'}."
    show(memory.status() | {"deleted_policies": policies}, as_json, f"Removed {task}. {deleted}")


def rename(
    folder: Folder,
    old: Annotated[str, Argument(metavar="OLD", help="The task's name.")],
    new: Annotated[str, Argument(metavar="NEW", help="A name that no other task has.")],
    as_json: Json = False,
) -> None:
    """Give a task another name, in its policies and curves too. Nothing is retrained."""
    with opened(folder) as memory:
        memory.rename(old, new)
    show(memory.status(), as_json)


def merge(
    folder: Folder,
    other: Annotated[Path, Argument(metavar="OTHER", help="A run folder, which is only read.")],
    as_json: Json = False,
) -> None:
    """Copy another memory's tasks into this one. A clash of names changes nothing."""
    with opened(folder) as memory:
        names = memory.merge(other)
    show(memory.status() | {"merged": names}, as_json, f"Added {', '.join(names) or 'no task'}.")


def rollback(
    folder: Folder,
    policy_id: Annotated[int, Argument(metavar="POLICY_ID", help="As `status` lists them.")],
    as_json: Json = False,
) -> None:
    """Make an earlier policy the promoted one again. The rows and λ stay as they are."""
    with opened(folder) as memory:
        memory.rollback(policy_id)
    show(memory.status(), as_json)


def compact(folder: Folder, as_json: Json = False) -> None:
    """Keep only the selected rows. This cannot be undone, and ends tuning for these tasks."""
    with opened(folder) as memory:
        deleted = memory.compact()
    show(memory.status() | {"deleted_rows": deleted}, as_json, f"Deleted {deleted:,} rows.")
