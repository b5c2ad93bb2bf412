"""The methods of `Memory` that add tasks and improve the policy."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from blast_agent.core.adapting import DEFAULT_STEPS, Adapted, Limit
from blast_agent.core.exported import additions
from blast_agent.core.intake import DEFAULT_ROLLOUT_STEPS, Sources
from blast_agent.core.promotion import Retrained
from blast_agent.core.tasks import (
    PlannedTask,
    plan_task,
)
from blast_agent.core.tuning import Tuned
from blast_agent.data.datasets import Dataset
from blast_agent.errors import BlastError
from blast_agent.memory.reading import Reading
from blast_agent.precision import require_device
from blast_agent.progress import waiting
from blast_agent.recipe import PAPER
from blast_agent.runtime import blending, consolidating
from blast_agent.runtime.cluster import ray_workers
from blast_agent.schema import given
from blast_agent.selection.methods import find_heuristics, find_pruner, resolve
from blast_agent.selection.weights import Weights
from blast_agent.store.records import TaskRecord, heuristic_names


class Learning(Reading):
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
        :return: The task's record, as in `tasks`.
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
        :return: The new `.task`, the `.blend` and its `.blend_return`, and the simulator's
            `.steps`, of which `.learning_steps` were spent learning.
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
        :return: The `.policy`, its `.returns`, whether it was `.promoted` and the `.reason`, and
            the tasks that are `.regressions`.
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
        :return: Of λ, the `.trials`, the `.weights`, whether they were `.adopted` and the
            `.reason`. Of blends, `.blends.adopted` and `.blends.reason`. The simulator's `.steps`.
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
                improving = partial(blending.improve_tasks, jobs, resolved, budget, deadline)
                blends, deadline = retrying(improving)
                search = retrying(partial(jobs.search, resolved, budget, deadline, cluster))
            tuned = retrying(partial(jobs.adopt, resolved, search))
        return replace(tuned, blends=blends, steps=tuned.steps + blends.steps)
