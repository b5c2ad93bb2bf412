"""The methods of `Memory` that keep it tidy. Each changes all that it should, or nothing."""

import os
from functools import partial
from pathlib import Path

from blast_agent.core import housekeeping
from blast_agent.core.commit import compact
from blast_agent.errors import BlastError
from blast_agent.memory.reading import Reading
from blast_agent.progress import waiting
from blast_agent.store.folder import RunFolder


class Housekeeping(Reading):
    def remove(self, task: str) -> list[int]:
        """Delete a task for good, and return the ids of the policies that were deleted with it.

        Its rows, curves and archive go too, and the next policy is trained from scratch.

        :param task: The task's name.
        """
        name, scheduler = self._idle_task(task), self._scheduler
        with scheduler.command(), waiting(f"Removing {name!r}"):
            scheduler.log.forget(name)
            policies = scheduler.writer.commit(partial(housekeeping.remove, name=name))
            scheduler.supplies.rename(name, None)
            scheduler.dashboard.rename(name, None)
        return policies

    def rename(self, old: str, new: str) -> None:
        """Give a task another name, in its policies and curves too.

        :param old: The task's name.
        :param new: A name that no other task has.
        """
        old, scheduler = self._idle_task(old), self._scheduler
        with scheduler.command(), waiting(f"Renaming {old!r}"):
            new = scheduler.writer.commit(partial(housekeeping.rename, old=old, new=new))
            scheduler.log.forget(old)  # the folder has them, under the new name
            scheduler.supplies.rename(old, new)
            scheduler.dashboard.rename(old, new)

    def merge(self, other: str | os.PathLike[str] | Reading) -> list[str]:
        """Copy another memory's tasks into this one, and return their names.

        A name that both have, with different rows, is refused.

        :param other: A run folder or its `Memory`, which is only read.
        """
        path = other.path if isinstance(other, Reading) else Path(other).expanduser().resolve()
        if path == self.path:
            raise BlastError("a memory cannot be merged with itself")
        if isinstance(other, Reading):
            other._scheduler.finish_inbox()
        self._scheduler.finish_inbox()
        with RunFolder(path).read() as theirs, self._scheduler.command(), waiting("Merging"):
            housekeeping.require_finished(theirs)
            return self._scheduler.writer.commit(partial(housekeeping.merge, other=theirs))

    def rollback(self, id: int) -> None:
        """Make an earlier policy the promoted one again. The rows and λ stay as they are.

        If it knows every task, `policy()` gives it until their rows change.

        :param id: The policy's id, as `status()["policies"]` lists them.
        """
        self._require_tasks(self.tasks)
        with self._scheduler.command():
            self._scheduler.writer.commit(partial(housekeeping.roll_back, policy_id=id))

    def compact(self) -> int:
        """Drop the pools' unselected rows for good, and return how many they were.

        λ can then no longer change those tasks.
        """
        self._require_tasks(self.tasks)
        with self._scheduler.command(), waiting("Compacting"):
            return self._scheduler.writer.commit(compact)

    def _idle_task(self, task: str) -> str:
        """The folder's spelling of a task, once no work of this process can bring it back."""
        self._scheduler.finish_inbox()
        self._scheduler.finish_own_work()
        with self._folder.read() as catalog:
            name = housekeeping.known_name(catalog, task)
        if self._scheduler.is_being_learned(name):
            raise BlastError(f"task {name!r} is being learned: wait for its boundary")
        return name
