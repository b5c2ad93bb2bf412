"""Memory: the public face of a run folder."""

import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np

from blast_agent.core import tuning as tuner
from blast_agent.core.intake import gather
from blast_agent.core.training import train
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.errors import BlastError, FolderBusyError, unknown
from blast_agent.pipeline import retraining
from blast_agent.pipeline.boundaries import absorb, admit
from blast_agent.pipeline.environments import TaskEnvFactory
from blast_agent.pipeline.owner import owner_of
from blast_agent.policy import export
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.reporting import video
from blast_agent.reporting.summary import Summary, heuristic_names, summarise
from blast_agent.runtime.cluster import ray_workers
from blast_agent.runtime.workers import Listener
from blast_agent.schema import given
from blast_agent.seeds import derive, generator
from blast_agent.selection.methods import find_pruner
from blast_agent.selection.weights import Weights
from blast_agent.settings import RECIPES, Settings
from blast_agent.store.files import unlinked
from blast_agent.store.records import PolicyRecord, TaskRecord
from blast_agent.tuning.posterior import DEFAULT_BETA, Posterior

DEFAULT_ROLLOUT_STEPS = 50_000
_CONSOLIDATION_ONLY = {
    "prune",
    "keep",
    "pool",
    "probes",
    "budget",
    "window",
    "archive",
    "heuristics",
    "local_policy",
    "eval_every",
    "retrain",
}


class Memory:
    """The tasks, global buffer and memory policy in `folder`.

    `env_factory(task_params)` rebuilds the environments of tasks that another process recorded.
    Every method first waits for consolidations that this process has under way.
    """

    def __init__(self, folder: str | os.PathLike[str], env_factory: TaskEnvFactory | None = None):
        self._owner = owner_of(folder)
        self._folder = self._owner.folder
        if env_factory:
            self._owner.environments.factory = env_factory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def problems(self) -> list[str]:
        """Failures of this process's background work."""
        return list(self._owner.problems)

    def on_progress(self, listener: Listener) -> None:
        """`listener(stage, done, total)` is called from other threads as work proceeds."""
        self._owner.listener = listener

    @property
    def tasks(self) -> list[TaskRecord]:
        self._owner.settle()
        with self._folder.read() as catalog:
            return catalog.tasks

    def status(self) -> Summary:
        self._owner.settle()
        with self._folder.read() as catalog:
            return summarise(catalog)

    def transitions(self, task: str | None = None) -> Transitions:
        """The global buffer in task order, or one task's part of it."""
        self._owner.settle()
        with self._folder.read() as catalog:
            tasks = catalog.tasks
            parts = [catalog.kept_rows(t) for t in tasks if task in (None, t.name)]
        if not tasks:
            raise BlastError(f"{self.path} holds no task yet")
        if not parts:
            raise BlastError(unknown("task", task, [t.name for t in tasks]))
        return Transitions.concatenate(parts)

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
        **settings: Any,
    ) -> TaskRecord:
        """Consolidate `data`, or without it a rollout of `agent` in `env`. A known name extends."""
        owner = self._owner
        owner.settle()
        # A new folder appears only with its first task, so that bad input leaves nothing behind.
        with owner.writing() if self._folder.exists() else nullcontext():
            task = {"name": name, "params": task_params, "reference": reference}
            job = gather(
                owner, task, data, env, agent, vec_normalize, rollout_steps, trust_pickle, settings
            )
            admit(owner, job.task, job.spaces, job.settings)
            record = absorb(owner, job)
        owner.boundaries += 1
        if job.make_env:
            owner.environments[name] = job.make_env
        return record

    def _prepare(self, options: Mapping[str, Any]) -> Settings:
        """The folder's settings with `options` on top; also rebuilds the tasks' environments."""
        options = given(dict(options))
        if misplaced := sorted(options.keys() & _CONSOLIDATION_ONLY):
            raise BlastError(f"{misplaced[0]} is set when a task is consolidated, not afterwards")
        self._owner.settle()
        with self._folder.read() as catalog:
            settings, tasks = catalog.settings, catalog.tasks
        if not tasks:
            raise BlastError(f"{self.path} holds no task yet")
        if "recipe" in options:  # a recipe asked for by name is taken whole
            settings = Settings(
                seed=settings.seed, workers=settings.workers, retrain=settings.retrain
            )
        settings = settings.updated(**options)
        self._owner.rebuild_environments()
        return settings

    def retrain(
        self,
        *,
        force: bool = False,
        pruner: Any = None,
        weights: Weights | Mapping[str, float] | None = None,
        tilt: float | None = None,
        **settings: Any,
    ) -> retraining.Retrained:
        """Train a policy from scratch. It is promoted if it is the best to cover every task.

        A `pruner`, `weights` (λ by heuristic) or a `tilt` first select the rows again.
        """
        resolved = self._prepare(settings)
        if pruner is None and settings.get("recipe"):
            pruner = RECIPES[resolved.recipe].get("pruner")
        if pruner is not None:
            pruner, function = find_pruner(pruner)
            self._owner.pruners[pruner] = function
        chosen = None
        if weights is not None or tilt is not None:
            with self._folder.read() as catalog:
                chosen = catalog.weights.changed(heuristic_names(catalog.tasks), weights, tilt)
        return retraining.retrain(self._owner, resolved, weights=chosen, pruner=pruner, force=force)

    def tune(
        self,
        trials: int | None = None,
        *,
        minutes: float | None = None,
        ray: str | None = None,
        **settings: Any,
    ) -> tuner.Tuned:
        """Search for a better λ. One that wins reselects the rows and gives a new policy.

        It ends after `trials` or `minutes`, whichever come first. `ray` is a cluster's address.
        """
        if minutes is not None and not 0 < minutes < math.inf:
            raise BlastError(f"minutes must be a number above 0, not {minutes}")
        deadline = time.monotonic() + 60 * (minutes or math.inf)
        resolved, owner = self._prepare({"trials": trials, **settings}), self._owner
        count = math.inf if minutes and trials is None else resolved.trials
        if not count:
            raise BlastError("trials: give at least 1")
        with owner.writing():
            with self._folder.read() as catalog:
                if reason := tuner.obstacle(retraining.read_problem(owner, catalog, resolved)):
                    raise BlastError(f"cannot tune λ: {reason}")
            local = nullcontext(owner.trainers(resolved.workers))
            with local if ray is None else ray_workers(ray) as workers:
                owner.improving.wait()
                retraining.ensure_policy(owner, resolved)
                parallel = settings.get("workers") or workers.count
                found = tuner.best_weights(owner, resolved, workers, parallel, count, deadline)
                return tuner.adopt(owner, resolved, found)

    def posterior(self, beta: float = DEFAULT_BETA) -> Posterior:
        """What the trials so far say about λ."""
        self._owner.settle()
        with self._folder.read() as catalog:
            latest = [trial.recipe for trial in catalog.trials[-1:]] or [catalog.settings.training]
            evidence = tuner.read_evidence(catalog, latest[0])
        return Posterior.of(evidence, beta)

    def _stored(self, policy_id: int | None) -> tuple[PolicyRecord, MemoryPolicy]:
        self._owner.settle()
        with self._folder.read() as catalog:
            policies = {policy.id: policy for policy in catalog.policies}
            if not policies:
                raise BlastError(f"{self.path} has no memory policy yet: retrain makes one")
            record = policies.get(max(policies) if policy_id is None else policy_id)
            if record is None:
                ids = f"{min(policies)} to {max(policies)}"
                raise BlastError(f"there is no policy {policy_id}; the ids run from {ids}")
            return record, retraining.load_policy(catalog, record)

    def policy(self, id: int | None = None) -> MemoryPolicy:
        """A policy that covers every task, trained now if need be; or the one with this `id`."""
        if id is not None:
            return self._stored(id)[1]
        while True:
            self._owner.settle()
            with self._folder.read() as catalog:
                if current := catalog.current:
                    return retraining.load_policy(catalog, current)
            settings = self._prepare({})
            if settings.retrain == "never":
                raise BlastError(
                    "no policy covers every task, and retrain is 'never': call retrain()"
                )
            try:
                retraining.ensure_policy(self._owner, settings)
            except FolderBusyError:  # the caller still gets a policy, though the folder does not
                with self._folder.read() as catalog:
                    problem = retraining.read_problem(self._owner, catalog, settings)
                return self._owner.trainers(1).run(train, problem, None).policy

    def evaluate(
        self, policy: int | None = None, *, episodes: int | None = None, seed: int | None = None
    ) -> Summary:
        """`status()`, with the promoted or the given policy played on new episodes."""
        record, loaded = self._stored(policy)
        settings = self._prepare({"episodes": episodes, "seed": seed})
        environments = self._owner.environments.of(self.tasks)
        if not environments:
            raise BlastError(
                "no task has an environment to play in: pass env_factory or --env-factory"
            )
        workers, count = self._owner.trainers(settings.workers), settings.training.episodes
        returns = retraining.measure(
            workers, loaded, environments, count, derive(settings.seed, "eval")
        )
        with self._folder.read() as catalog:
            return summarise(catalog, record, returns)

    def record_videos(
        self, directory: str | os.PathLike[str], policy: int | None = None, seed: int = 0
    ) -> list[Path]:
        """Film one episode on each task that has an environment."""
        loaded, files = self._stored(policy)[1], []
        workers = self._owner.trainers(self._prepare({}).workers)
        for position, (name, make_env) in enumerate(
            self._owner.environments.of(self.tasks).items(), 1
        ):
            files.append(video.video_path(Path(directory).absolute(), position, name))
            workers.run(
                video.record, loaded.for_task(name), make_env, files[-1], derive(seed, "video")
            )
        return files

    def export(
        self,
        out: str | os.PathLike[str],
        formats: Sequence[str] = tuple(export.FILES),
        *,
        policy: int | None = None,
        task: str | None = None,
    ) -> dict[str, Any]:
        """Write the policy, the global buffer and a manifest, which is also returned.

        Unless an id is given, the policy covers every task. `task` is for `context="task"`.
        """
        out = Path(out)
        export.check_request(formats, out)
        manifest: dict[str, Any] = {"files": {name: export.FILES[name] for name in formats}}
        tasks = self.tasks
        # Staged, so that a failure leaves nothing that looks like a finished export.
        with tempfile.TemporaryDirectory() as staging:
            if set(formats) != {"hdf5"}:
                chosen = self.policy(policy)
                chosen = chosen.for_task(task) if task else chosen
                export.write_policy(chosen, formats, Path(staging))
                manifest |= export.describe_policy(chosen)
            if "hdf5" in formats:
                export.write_buffer(
                    {t.name: self.transitions(t.name) for t in tasks}, Path(staging)
                )
            (Path(staging) / export.MANIFEST).write_text(json.dumps(manifest, indent=2))
            out.mkdir(parents=True, exist_ok=True)
            for file in (*manifest["files"].values(), export.MANIFEST):
                shutil.move(Path(staging) / file, out / file)
        return manifest

    def report(
        self,
        out: str | os.PathLike[str] | None = None,
        comparison: str | os.PathLike[str] | None = None,
    ) -> Path:
        """Write the HTML page, by default into the folder. `comparison` is `compare`'s `out`."""
        from blast_agent.reporting.page import page

        if not self.tasks:
            raise BlastError(f"{self.path} holds no task yet")
        file = Path(out).expanduser() if out else unlinked(self.path / "report.html")
        if file.suffix.lower() not in (".html", ".htm"):
            raise BlastError(f"{file} should end in .html")
        posterior = self.posterior() if self.status()["trials"] else None
        with self._folder.read() as catalog:
            text = page(
                self.path.name, catalog, posterior, Path(comparison) if comparison else None
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
        return file

    def initialise(
        self, model: Any, *, task: str | None = None, updates: int = 2000, seed: int = 0
    ) -> None:
        """Train an SB3 model's actor to act as the memory policy does, on every task or on one."""
        from blast_agent.sb3.warm_start import distil

        policy = self.policy()
        policy.spaces.in_sb3.require(Spaces.of(model, policy.spaces.frame_stack), "the model")
        rows = self.transitions(task)
        distil(model, policy.for_task(task) if task else policy, rows, updates, generator(seed))

    def compact(self) -> None:
        """Drop the pools' unselected rows for good. λ can then no longer change those tasks."""
        self.tasks  # noqa: B018 - refuses a folder that is not a memory
        with self._owner.writing():
            self._owner.wait()
            with self._folder.write() as catalog:
                for task in catalog.tasks:
                    rows = catalog.kept_rows(task)
                    changes = {
                        "pool": catalog.save_pool(rows),
                        "pool_rows": len(rows),
                        "frozen": True,
                    }
                    catalog.put_task(task.model_copy(update=changes), np.arange(len(rows)))
            self._folder.sweep()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for background work. False if some is left after `timeout` seconds."""
        return self._owner.wait(timeout)

    def close(self, timeout: float = 0) -> None:
        """Finish consolidating, give retraining and tuning `timeout` seconds, then stop."""
        self._owner.deadline = time.monotonic() + timeout
        try:
            self._owner.wait(timeout if math.isfinite(timeout) else None)
        finally:
            self._owner.close()
