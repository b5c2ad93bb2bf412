"""What a `Memory` shows of its folder, and what its other parts share."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from blast_agent.core.tasks import (
    CopiedFactory,
    TaskEnvFactory,
)
from blast_agent.core.tuning import read_history
from blast_agent.data.transitions import Transitions
from blast_agent.errors import BlastError, FolderBusyError, ReadOnlyError, unknown
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.precision import require_device
from blast_agent.progress import waiting
from blast_agent.reporting.diagnosis import verdict
from blast_agent.reporting.summary import Summary, problems_in, summarise, why_pending
from blast_agent.runtime.jobs import Jobs
from blast_agent.runtime.lock import writer_of
from blast_agent.runtime.registry import scheduler_of
from blast_agent.schema import given
from blast_agent.settings import ConsolidationSettings, Settings
from blast_agent.store.records import PolicyRecord, TaskRecord
from blast_agent.task_names import spelled_as
from blast_agent.tuning.posterior import DEFAULT_BETA, Posterior


class Reading:
    def __init__(self, folder: str | os.PathLike[str], env_factory: TaskEnvFactory | None = None):
        self._scheduler = scheduler_of(folder)
        self._folder = self._scheduler.folder
        self._env_factory = env_factory
        if env_factory and not self._scheduler.supplies.factory:
            self._scheduler.supplies.set_factory(env_factory)

    @property
    def path(self) -> Path:
        """The run folder."""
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
        """A record of each consolidated task.

        It has `name`, `revision`, `rows_seen`, `rows_kept`, `reference`, `learned` and `params`.
        """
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
            except FolderBusyError, ReadOnlyError:  # the caller still gets a policy
                return retrying(partial(jobs.train_without_committing, settings))

    def posterior(self, beta: float = DEFAULT_BETA) -> Posterior:
        """What the trials so far say about λ.

        :param beta: β in the likelihood exp(β(retention − 1)).
        :return: Its `.summary()` gives means and intervals, and `.sample(count, seed)` gives
            values that `retrain` takes as `weights`.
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
        """`status()`, with a policy played on new episodes. A task with none gets an estimate.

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
        with waiting(f"Playing policy {record.id}"):
            if jobs.lacks_baselines(settings):
                # If the folder cannot be written now, those tasks show only their raw returns.
                with suppress(FolderBusyError, ReadOnlyError), self._scheduler.command():
                    self._scheduler.retrying(partial(jobs.measure_baselines, settings))
            returns = self._scheduler.retrying(partial(jobs.evaluate, loaded, settings))
            assessment = jobs.assess(loaded, settings)
        return self._summary(record.updated(returns=returns, **vars(assessment)))

    # Helpers

    def _summary(self, policy: PolicyRecord | None = None) -> Summary:
        with self._folder.read() as catalog:
            summary = summarise(catalog, writer_of(self.path), policy)
        summary["problems"] = self.problems
        return summary | {"verdict": verdict(summary)}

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
            record = catalog.policy(policy_id)
            return record, catalog.load_policy(record)
