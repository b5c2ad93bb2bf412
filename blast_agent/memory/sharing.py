"""The methods of `Memory` that take it elsewhere: into files, pages and SB3 models."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from blast_agent.core.tasks import (
    known_spaces,
)
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.envs.vectorised import is_a
from blast_agent.errors import BlastError, FolderBusyError, ReadOnlyError
from blast_agent.memory.reading import Reading
from blast_agent.policy import export
from blast_agent.policy.export import Buffer
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.progress import waiting
from blast_agent.store.files import staged, unlinked, write_durably
from blast_agent.store.widening import widen_actions

_CRITIC_ROWS = 20_000


def _stock_model(*arguments: Any) -> bytes:
    from blast_agent.sb3.stock_export import stock_model  # in the worker, which then imports torch

    return stock_model(*arguments)


class Sharing(Reading):
    def export(
        self,
        out: str | os.PathLike[str],
        formats: Sequence[str] = export.USUAL_FORMATS,
        *,
        policy: int | None = None,
        task: str | None = None,
    ) -> dict[str, Any]:
        """Write the policy, the global buffer and a manifest, which is also returned.

        :param out: A folder that holds no export yet. A failure leaves no file in it.
        :param formats: Any of `onnx`, `torch`, `hdf5` and `sb3`.
        :param policy: The id of the policy; by default one that covers every task.
        :param task: Tells the policy its task, as `for_task` does and as `sb3` needs.
        """
        export.check_request(formats, Path(out))
        chosen, buffer, sb3_model = None, None, None
        if set(formats) != {"hdf5"}:
            chosen = self.policy(policy)
            chosen = chosen.for_task(task) if task else chosen
            if "sb3" in formats:
                sb3_model = self._sb3_model(chosen)
        if "hdf5" in formats:
            buffer = self._exported_buffer()
        with waiting("Exporting"), staged(Path(out)) as scratch:
            return export.write_all(scratch, formats, chosen, buffer, sb3_model)

    def _sb3_model(self, policy: MemoryPolicy) -> bytes:
        if policy.task is None and len(policy.tasks) > 1:
            tasks = ", ".join(policy.tasks)
            raise BlastError(f"an SB3 model plays one task: give task (--task), one of {tasks}")
        task, settings = policy.task or policy.tasks[0], self._settings({})
        jobs, rows = self._jobs(settings), (self.transitions(task), self._pool_sample([task]))
        is_recurrent = any(one.recurrent for one in self.tasks if one.name == task)
        if is_recurrent or rows[0].masks is not None:
            raise BlastError(
                f"task {task!r} needs action masks or the last step, which a stock SB3 model does "
                "not get: export it as onnx or torch"
            )

        def export_in_worker() -> bytes:
            env = jobs.environments(settings).get(task)
            return jobs.workers.run(partial(_stock_model, policy.for_task(task), *rows, env))

        with waiting("Making the SB3 model"):
            return self._scheduler.retrying(export_in_worker)

    def _pool_sample(self, tasks: Sequence[str]) -> Transitions:
        """Critics need the falls and poor actions that the kept rows mostly lack."""
        with self._folder.read() as catalog:
            pools = [catalog.pool(task) for task in catalog.tasks if task.name in tasks]
            share = _CRITIC_ROWS // len(pools)
            samples = [pool[:: math.ceil(len(pool) / share)].in_memory() for pool in pools]
        return Transitions.concatenate(samples)

    def _exported_buffer(self) -> Buffer:
        self._require_tasks(self.tasks)
        self._require_consolidated()
        with self._folder.read() as catalog:
            rows = {task.name: catalog.kept_rows(task) for task in catalog.tasks}
            records = [task.model_dump(mode="json", exclude={"pool"}) for task in catalog.tasks]
            return Buffer(catalog.spaces, rows, records)

    def report(
        self,
        out: str | os.PathLike[str] | None = None,
        comparison: str | os.PathLike[str] | None = None,
    ) -> Path:
        """Write one HTML page about the memory, and return its path.

        :param out: The page's file; by default `report.html` in the folder.
        :param comparison: The `out` folder of a `compare`, whose results are shown too.
        """
        from blast_agent.reporting.page import page

        self._require_tasks(self.tasks)
        file = Path(out).expanduser() if out else unlinked(self.path / "report.html")
        if file.suffix.lower() not in (".html", ".htm"):
            raise BlastError(f"{file} should end in .html")
        posterior = self.posterior() if self.status()["trials"] else None
        with waiting("Drawing the report"):
            text = page(self._folder, posterior, Path(comparison) if comparison else None)
        write_durably(file, text.encode())
        return file

    def record_videos(
        self, directory: str | os.PathLike[str], policy: int | None = None, seed: int = 0
    ) -> list[Path]:
        """Film one episode on each task that has an environment, and return the files.

        :param directory: Where to write them.
        :param policy: The id of the policy; by default the promoted one.
        :param seed: Seeds the episodes.
        """
        loaded, settings = self._stored_policy(policy)[1], self._settings({})
        jobs = self._jobs(settings)
        with waiting("Filming"):
            filming = partial(jobs.film, loaded, settings, Path(directory).absolute(), seed)
            return self._scheduler.retrying(filming)

    def initialise(
        self, model: Any, *, task: str | None = None, updates: int = 2000, seed: int = 0
    ) -> None:
        """Start an SB3 model from the memory, so that it plays well and goes on doing so.

        It gets an actor, critics, gentle exploration and rows to rehearse. A cloning loss that
        fades over the next 100,000 steps keeps further training from undoing the actor.

        :param model: The model, which is changed in place.
        :param task: Teaches only this task; by default every task.
        :param updates: The number of gradient steps for the actor, and again for the critics.
        :param seed: Seeds the choice of rows.
        """
        from blast_agent.sb3.initialising import initialise

        if updates < 1:
            raise BlastError(f"updates must be at least 1, not {updates}")
        if is_a(model.policy, "RecurrentActorCriticPolicy"):
            raise BlastError("a recurrent model needs whole episodes, and stored rows stand alone")
        policy = self.policy()
        self._take_spaces_of(model)
        told = [policy.for_task(name) for name in ([task] if task else policy.tasks)]
        teachers = [(one, self.transitions(one.task)) for one in told]
        pool = self._pool_sample([str(one.task) for one in told])
        with waiting("Teaching the model"):
            initialise(model, teachers, pool, updates, seed)

    def _take_spaces_of(self, model: Any) -> None:
        """Refuse a model with other spaces. Its actions replace any that were inferred."""
        with self._folder.read() as catalog:
            spaces = known_spaces(catalog) or catalog.spaces
        own = Spaces.of(model, spaces.frame_stack)
        spaces.in_sb3.require(own, "the model")
        if spaces.actions_inferred:
            # If the folder cannot be written now, the model's first task widens it.
            with suppress(FolderBusyError, ReadOnlyError), self._scheduler.command():
                self._scheduler.writer.commit(partial(widen_actions, spaces=own))
