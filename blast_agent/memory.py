"""Memory: the public face of a run folder."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from blast_agent.core.adapting import DEFAULT_STEPS, Adapted, Limit
from blast_agent.core.commit import compact
from blast_agent.core.exported import additions
from blast_agent.core.intake import DEFAULT_ROLLOUT_STEPS, Sources
from blast_agent.core.promotion import Retrained
from blast_agent.core.tasks import (
    CopiedFactory,
    PlannedTask,
    TaskEnvFactory,
    known_spaces,
    plan_task,
)
from blast_agent.core.tuning import Tuned, read_history
from blast_agent.data.datasets import Dataset
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.errors import BlastError, FolderBusyError, ReadOnlyError, unknown
from blast_agent.policy import export
from blast_agent.policy.export import Buffer
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.precision import require_device
from blast_agent.progress import waiting
from blast_agent.recipe import PAPER
from blast_agent.reporting.summary import Summary, problems_in, summarise, why_pending
from blast_agent.runtime import blending, consolidating
from blast_agent.runtime.cluster import ray_workers
from blast_agent.runtime.jobs import Jobs
from blast_agent.runtime.lock import writer_of
from blast_agent.runtime.registry import scheduler_of
from blast_agent.schema import given
from blast_agent.seeds import generator
from blast_agent.selection.methods import find_heuristics, find_pruner, resolve
from blast_agent.selection.weights import Weights
from blast_agent.settings import ConsolidationSettings, Settings
from blast_agent.store.files import staged, unlinked, write_durably
from blast_agent.store.records import PolicyRecord, Returns, TaskRecord, heuristic_names
from blast_agent.store.widening import widen_actions
from blast_agent.task_names import spelled_as
from blast_agent.tuning.posterior import DEFAULT_BETA, Posterior


class Memory:
    """The tasks, global buffer and memory policy in a run folder.

    A method that needs the tasks first consolidates those that are pending. Handles on the same
    folder are independent: closing one leaves the others, and any `learn()`, as they are.

    :param folder: The run folder. It is made by the first task that is added.
    :param env_factory: Makes the environment of any task that has none at hand, from its
        `task_params` or `{}`. It is also given the task's `name`, if it has such a parameter.
    """

    def __init__(self, folder: str | os.PathLike[str], env_factory: TaskEnvFactory | None = None):
        self._scheduler = scheduler_of(folder)
        self._folder = self._scheduler.folder
        self._env_factory = env_factory
        if env_factory and not self._scheduler.supplies.factory:
            self._scheduler.supplies.set_factory(env_factory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        signalled = isinstance(error, SystemExit) and error.code in (130, 143)
        if signalled or isinstance(error, KeyboardInterrupt):
            self._scheduler.interrupt()  # finished tasks are on disk, so nothing is waited for
        else:
            self.close()

    # Reading

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def problems(self) -> list[str]:
        """Every failure of background work on this folder, oldest first."""
        written = []
        if self._folder.exists():
            with self._folder.read() as catalog:
                written = problems_in(catalog)
        return list(dict.fromkeys([*written, *map(str, self._scheduler.log.failures)]))

    @property
    def tasks(self) -> list[TaskRecord]:
        """A record of each consolidated task."""
        self._scheduler.finish_inbox()
        for reason in self._why_stuck():
            self._scheduler.log.say_once(reason)
        with self._folder.read() as catalog:
            return catalog.tasks

    def status(self) -> Summary:
        """What `status --json` prints. It waits for this process's work, and starts none."""
        self._scheduler.finish_own_work()
        return self._summary()

    def transitions(self, task: str | None = None) -> Transitions:
        """The global buffer, in the order of the tasks.

        :param task: Gives only the rows of the task with this name.
        """
        self._scheduler.finish_inbox()
        self._require_consolidated(task)
        with self._folder.read() as catalog:
            tasks = self._require_tasks(catalog.tasks)
            task = task and spelled_as(task, catalog.revisions)
            parts = [catalog.kept_rows(t) for t in tasks if task in (None, t.name)]
        if not parts:
            raise BlastError(unknown("task", task, [t.name for t in tasks]))
        return Transitions.concatenate(parts)

    def policy(self, id: int | None = None) -> MemoryPolicy:
        """A policy that covers every task, which is trained now if need be.

        :param id: Gives the stored policy with this id instead.
        """
        if id is not None:
            return self._stored_policy(id)[1]
        self._scheduler.finish_inbox(wait_for_others=True)
        self._require_consolidated()
        with self._folder.read() as catalog:
            if current := catalog.current:
                return catalog.load_policy(current)
        settings = self._settings({})
        if settings.retrain == "never":
            raise BlastError("no policy covers every task, and retrain is 'never': call retrain()")
        jobs, retrying = self._jobs(settings), self._scheduler.retrying
        with waiting("Training the memory policy"):
            try:
                with self._scheduler.command(after_retraining=True):
                    retrying(partial(jobs.retrain_if_stale, settings))
                    return self._stored_policy(None)[1]
            except (FolderBusyError, ReadOnlyError):  # the caller still gets a policy
                return retrying(partial(jobs.train_without_committing, settings))

    def posterior(self, beta: float = DEFAULT_BETA) -> Posterior:
        """What the trials so far say about λ.

        :param beta: β in the likelihood exp(β(retention − 1)).
        """
        with self._folder.read() as catalog:
            trials = catalog.trials
            recipe = trials[-1].recipe if trials else catalog.settings.training
            history = read_history(catalog, recipe)
        with waiting("Fitting the posterior"):
            return Posterior.of(history, beta)

    def evaluate(
        self,
        policy: int | None = None,
        *,
        episodes: int | None = None,
        episode_seconds: float | None = None,
        seed: int | None = None,
    ) -> Summary:
        """`status()`, with a policy played on new episodes.

        :param policy: The id of the policy; by default the promoted one.
        :param episodes: How many to play on each task.
        :param episode_seconds: The time limit of an episode.
        :param seed: Seeds the episodes.
        """
        record, loaded = self._stored_policy(policy)
        options = {"episodes": episodes, "episode_seconds": episode_seconds, "seed": seed}
        settings = self._settings(options)
        jobs = self._jobs(settings)
        self._scheduler.supplies.retry_environments()
        if not jobs.environments(settings):
            raise BlastError(
                "no task has an environment to play in: pass env_factory or --env-factory"
            )
        with waiting(f"Playing policy {record.id}"):
            if jobs.lacks_baselines(settings):
                # If the folder cannot be written now, those tasks show only their raw returns.
                with suppress(FolderBusyError, ReadOnlyError), self._scheduler.command():
                    self._scheduler.retrying(partial(jobs.measure_baselines, settings))
            returns = self._scheduler.retrying(partial(jobs.evaluate, loaded, settings))
        return self._summary(record, returns)

    # Changing the memory

    def add(
        self,
        data: Any = None,
        *,
        name: str,
        env: Any = None,
        agent: Any = None,
        vec_normalize: str | os.PathLike[str] | None = None,
        rollout_steps: int = DEFAULT_ROLLOUT_STEPS,
        task_params: Mapping[str, Any] | None = None,
        reference: float | None = None,
        trust_pickle: bool = False,
        scaled_actions: bool | None = None,
        **settings: Any,
    ) -> TaskRecord:
        """Consolidate a dataset, or an agent's rollout, as a task. Bad input changes nothing.

        :param data: A path, arrays, a table, episodes or a replay buffer, as in docs/data.md.
            Without it, `agent` is rolled out in `env`. Without either, a known task only gains its
            `env`, `task_params` or `reference`, and the folder its `budget`.
        :param name: The task's name. A known name extends that task. The tasks of an export that
            holds several keep their own names, and the last one is returned.
        :param env: What the task is measured on: an id, an `EnvDescription`, an environment or a
            function that makes one.
        :param agent: An SB3 model or its file. Without one, CQL is fitted to the data.
        :param vec_normalize: The file of the agent's `VecNormalize` statistics.
        :param rollout_steps: Without `data`, the rows for the agent to generate.
        :param task_params: JSON that is stored with the task, and given to `env_factory`.
        :param reference: The return that counts as 1.
        :param trust_pickle: Allows a `.pkl` as `data`, or an agent's file with classes of its own,
            although loading either can run any code.
        :param scaled_actions: Whether a replay buffer holds its actions scaled to [-1, 1], as SB3's
            learners store them. By default their range tells.
        :param settings: Those of docs/settings.md.
        """
        resolved, _ = resolve(settings)
        factory = self._env_factory or self._scheduler.supplies.factory
        planned = plan_task(name, env, task_params, reference, factory)
        sources = Sources(data, agent, vec_normalize, rollout_steps, trust_pickle, scaled_actions)
        if not any(
            one is not None for one in (data, agent, env, task_params, reference, resolved.budget)
        ):
            raise BlastError("give data, or an agent and an environment to roll it out in")
        return self._add(planned, sources, settings)

    def adapt(
        self,
        env: Any = None,
        *,
        name: str,
        steps: int | str = DEFAULT_STEPS,
        task_params: Mapping[str, Any] | None = None,
        reference: float | None = None,
        **settings: Any,
    ) -> Adapted:
        """Meet a new world with a blend of old tasks, learn on if need be, and add it as a task.

        :param env: The world: an id, an `EnvDescription`, an environment or a function.
        :param name: The task's name. A known name extends that task.
        :param steps: The most steps to take, but for the last few episodes.
        :param task_params: JSON that is stored with the task, and given to `env_factory`.
        :param reference: The return to stop at, which also counts as 1. By default it stops at
            0.9 of the references of the tasks that the world is most like.
        :param settings: Those of docs/settings.md.
        """
        resolved, _ = resolve(settings)
        factory = self._env_factory or self._scheduler.supplies.factory
        planned = plan_task(name, env, task_params, reference, factory)
        if planned.env is None:
            raise BlastError("give the environment to adapt to")
        steps = Limit.parse({"steps": steps}).steps
        policy = self.policy()
        with self._scheduler.reserved():  # so that no other process can make it lose its steps
            with waiting(f"Adapting to {name!r}"):
                done = blending.adapt(self._jobs(resolved), policy, planned, resolved, steps)
            sources = Sources(Dataset(done.columns), None, None, 1, False, snapshots=done.snapshots)
            task = self._add(planned, sources, settings)
        if resolved.retrain == "boundary":
            self.policy()
        found = done.found
        return Adapted(task, found.shares, found.mean_return, done.steps, done.learning_steps)

    def _add(self, planned: PlannedTask, sources: Sources, settings: dict[str, Any]) -> TaskRecord:
        scheduler, supplies = self._scheduler, self._scheduler.supplies
        resolved, methods = resolve(settings)
        require_device(resolved.device)
        jobs = self._jobs(resolved)
        scheduler.finish_inbox()
        with scheduler.command(), waiting(f"Adding {planned.task.name!r}"):
            added = additions(planned, sources, resolved, given(settings).keys())
            name = consolidating.add(jobs, added, methods)
            supplies.add_functions(methods.heuristics, {methods.pruner_name: methods.pruner})
            if planned.env:
                supplies.add_environment(name, planned.env)
                supplies.retry_environment(name)
            if planned.env and jobs.lacks_baselines(resolved):
                scheduler.retrying(partial(jobs.measure_baselines, resolved))
            with self._folder.read() as catalog:
                return next(task for task in catalog.tasks if task.name == name)

    def consolidate(self, *, heuristics: Any = None, pruner: Any = None) -> list[TaskRecord]:
        """Finish every pending task, trying again those that failed, and return `tasks`.

        :param heuristics: Functions of your own that a pending task names, or `file.py:function`.
        :param pruner: Likewise, its pruner.
        """
        self._scheduler.supplies.add_functions(
            find_heuristics(heuristics) if heuristics else {},
            dict([find_pruner(pruner)]) if pruner else {},
        )
        self._scheduler.backlog.retry()
        self._scheduler.finish_inbox(wait_for_others=True)
        self._require_consolidated()
        return self.tasks

    def retrain(
        self,
        *,
        force: bool = False,
        pruner: Any = None,
        weights: Weights | Mapping[str, float] | None = None,
        tilt: float | None = None,
        **settings: Any,
    ) -> Retrained:
        """Train a policy from scratch. It is promoted if it is the best to cover every task.

        A `pruner`, `weights` or a `tilt` first select the rows again, which lasts only with
        promotion.

        :param force: Promotes the policy even if it is no better.
        :param pruner: A pruner's name, `file.py:function`, or a function.
        :param weights: λ, as a share for each heuristic's name.
        :param tilt: How strongly the tilted pruner follows λ; 0 is uniform sampling.
        :param settings: Those of docs/settings.md, for this call alone.
        """
        resolved = self._settings(settings)
        if pruner is None and settings.get("recipe") and resolved.recipe == "paper":
            pruner = PAPER.pruner
        if pruner is not None:
            pruner, function = find_pruner(pruner)
            self._scheduler.supplies.add_functions({}, {pruner: function})
        jobs = self._jobs(resolved)
        self._scheduler.supplies.retry_environments()
        with self._scheduler.command(), waiting("Retraining"):
            chosen = None
            if weights is not None or tilt is not None:
                with self._folder.read() as catalog:
                    chosen = catalog.weights.changed(heuristic_names(catalog.tasks), weights, tilt)
            return self._scheduler.retrying(partial(jobs.retrain, resolved, chosen, pruner, force))

    def tune(
        self,
        trials: int | None = None,
        *,
        minutes: float | None = None,
        ray: str | None = None,
        **settings: Any,
    ) -> Tuned:
        """Search for blends that improve old tasks, and then for a better λ.

        What wins changes the rows and gives a new policy.

        :param trials: How many more trials of λ to run, and episodes of blends for each task.
        :param minutes: Ends the search by then. Without `trials`, it uses all of that time.
        :param ray: The address of a Ray cluster to run the trials on.
        :param settings: Those of docs/settings.md, for this call alone.
        """
        if minutes is not None and not 0 < minutes < math.inf:
            raise BlastError(f"minutes must be a number above 0, not {minutes}")
        deadline = time.monotonic() + 60 * (minutes or math.inf)
        resolved = self._settings({"trials": trials, **settings})
        budget = math.inf if minutes and trials is None else resolved.trial_count
        if not budget:
            raise BlastError("trials: give at least 1")
        jobs, retrying = self._jobs(resolved), self._scheduler.retrying
        with self._scheduler.command(after_retraining=True), waiting("Tuning"):
            retrying(partial(jobs.require_tunable, resolved))
            cluster_workers = resolved.workers if settings.get("workers") else None
            with (
                ray_workers(ray, cluster_workers, resolved.device)
                if ray
                else nullcontext() as cluster
            ):
                retrying(partial(jobs.retrain_if_stale, resolved))
                blends = retrying(partial(blending.improve_tasks, jobs, resolved, budget, deadline))
                search = retrying(partial(jobs.search, resolved, budget, deadline, cluster))
            tuned = retrying(partial(jobs.adopt, resolved, search))
        return replace(tuned, blends=blends, steps=tuned.steps + blends.steps)

    def compact(self) -> int:
        """Drop the pools' unselected rows for good, and return how many they were.

        λ can then no longer change those tasks.
        """
        self._require_tasks(self.tasks)
        with self._scheduler.command(), waiting("Compacting"):
            return self._scheduler.writer.commit(compact)

    # Taking it elsewhere

    def export(
        self,
        out: str | os.PathLike[str],
        formats: Sequence[str] = tuple(export.FILES),
        *,
        policy: int | None = None,
        task: str | None = None,
    ) -> dict[str, Any]:
        """Write the policy, the global buffer and a manifest, which is also returned.

        :param out: A folder that holds no export yet. A failure leaves no file in it.
        :param formats: Any of `onnx`, `torch` and `hdf5`.
        :param policy: The id of the policy; by default one that covers every task.
        :param task: Tells the policy its task, as `for_task` does.
        """
        export.check_request(formats, Path(out))
        chosen, buffer = None, None
        if set(formats) != {"hdf5"}:
            chosen = self.policy(policy)
            chosen = chosen.for_task(task) if task else chosen
        if "hdf5" in formats:
            buffer = self._exported_buffer()
        with waiting("Exporting"), staged(Path(out)) as scratch:
            return export.write_all(scratch, formats, chosen, buffer)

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
        """Train an SB3 model's actor to act as the memory policy does.

        :param model: The model, whose critic is left as it is.
        :param task: Uses only this task's rows; by default those of every task.
        :param updates: The number of gradient steps.
        :param seed: Seeds the choice of rows.
        """
        from blast_agent.sb3.warm_start import distil

        policy = self.policy()
        self._take_spaces_of(model)
        rows = self.transitions(task)
        with waiting("Teaching the model"):
            distil(model, policy.for_task(task) if task else policy, rows, updates, generator(seed))

    # Background work

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for background work, and return whether it has all ended.

        :param timeout: The most seconds to wait.
        """
        return self._scheduler.wait(math.inf if timeout is None else timeout)

    def close(self, timeout: float = 0) -> None:
        """Finish consolidating, and end the workers unless another handle needs them.

        :param timeout: Seconds for the retraining and tuning that this handle's callback began.
        """
        self._scheduler.close(self, timeout)

    # Helpers

    def _summary(
        self, policy: PolicyRecord | None = None, returns: Mapping[str, Returns] | None = None
    ) -> Summary:
        with self._folder.read() as catalog:
            summary = summarise(catalog, writer_of(self.path), policy, returns)
        return summary | {"problems": self.problems}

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

    def _require_tasks(self, tasks: list[TaskRecord]) -> list[TaskRecord]:
        if not tasks:
            raise BlastError(f"{self.path} holds no task yet")
        return tasks

    def _why_stuck(self, task: str | None = None) -> list[str]:
        """What keeps pending tasks, or the one called `task`, from being consolidated here."""
        entries = [e for e in self._scheduler.backlog.stuck() if task in (None, e.task.name)]
        return [why_pending(entry, self._scheduler.log.failures) for entry in entries]

    def _require_consolidated(self, task: str | None = None) -> None:
        if reasons := self._why_stuck(task):
            raise BlastError(reasons[0])

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        """The folder's settings, with one call's `options` on top."""
        options = given(dict(options))
        if misplaced := sorted(options.keys() & ConsolidationSettings.model_fields.keys()):
            raise BlastError(f"{misplaced[0]} is set when a task is consolidated, not afterwards")
        self._require_tasks(self.tasks)
        with self._folder.read() as catalog:
            settings = catalog.settings
        if "recipe" in options:  # a recipe that is asked for by name is taken whole
            kept = settings.model_dump(include={"seed", "workers", "retrain", "episode_seconds"})
            settings = Settings(**kept)
        settings = settings.updated(device=self._scheduler.supplies.device).chosen(**options)
        require_device(settings.device)
        return settings

    def _jobs(self, settings: Settings) -> Jobs:
        self._scheduler.supplies.copy_factory()
        factory = CopiedFactory.of(self._env_factory) if self._env_factory else None
        return self._scheduler.jobs(settings.workers, factory=factory)

    def _stored_policy(self, policy_id: int | None) -> tuple[PolicyRecord, MemoryPolicy]:
        with self._folder.read() as catalog:
            policies = {policy.id: policy for policy in catalog.policies}
            if not policies:
                raise BlastError(f"{self.path} has no memory policy yet: retrain makes one")
            record = policies.get(max(policies) if policy_id is None else policy_id)
            if record is None:
                ids = f"{min(policies)} to {max(policies)}"
                raise BlastError(f"there is no policy {policy_id}; the ids run from {ids}")
            return record, catalog.load_policy(record)
