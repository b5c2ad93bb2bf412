"""Each job reads the folder, has workers do the core's work on what it read, and commits."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from blast_agent.core import loop, tuning
from blast_agent.core.baselines import with_baselines
from blast_agent.core.blend_tuning import can_improve
from blast_agent.core.commit import Basis, add_baselines, add_trials
from blast_agent.core.curves import CurvePoint, measure_point
from blast_agent.core.env_check import disagreement
from blast_agent.core.evaluation import Environments, play_tasks
from blast_agent.core.promotion import Assessment, Retrained, Verdict, assess
from blast_agent.core.retention import regressions, relative
from blast_agent.core.tasks import CopiedFactory
from blast_agent.core.training import TrainingJob, train_for_use
from blast_agent.core.tuning import Search, Tuned
from blast_agent.core.workers import Workers
from blast_agent.errors import BlastError
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.reporting import video
from blast_agent.runtime.failures import log
from blast_agent.runtime.supplies import Supplies
from blast_agent.runtime.writer import Writer
from blast_agent.seeds import derive
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import DISAGREEMENT, EarlyStop, Returns, heuristic_names


@dataclass(frozen=True)
class Jobs:
    """The jobs of one folder, on one set of workers. It changes nothing but the folder.

    `report(task, what, error)` is told of failures that a job works around.
    """

    writer: Writer
    supplies: Supplies
    workers: Workers
    report: Callable[[str | None, str, Exception], None]
    factory: CopiedFactory | None = None  # the caller's own, in place of the process's

    def environments(self, settings: Settings) -> Environments:
        with self.writer.folder.read() as catalog:
            return self._environments(catalog, settings)

    def _environments(self, catalog: Catalog, settings: Settings) -> Environments:
        return self.supplies.environments(catalog.tasks, catalog.spaces, settings, self.factory)

    # Environments that came after their tasks' rows

    def report_disagreement(self, task: str, cause: str) -> None:
        self.report(task, DISAGREEMENT, BlastError(cause))

    def check_factory(self, settings: Settings) -> None:
        """Name the tasks for which the factory makes another world than their rows came from."""
        with self.writer.folder.read() as catalog:
            environments, calls = self._environments(catalog, settings), {}
            for task in catalog.tasks:
                env = environments.get(task.name)
                if env and self.supplies.is_unchecked(env):
                    calls[task.name] = partial(disagreement, catalog.pool(task), env, task.seed)
        for name, cause in zip(calls, self.workers.run_all([*calls.values()]), strict=True):
            if cause:
                self.supplies.refute(environments[name])
                self.report_disagreement(name, cause)

    def _without_baselines(self, catalog: Catalog, settings: Settings) -> Environments:
        lacking = [task for task in catalog.tasks if task.random_returns is None]
        return self.supplies.environments(lacking, catalog.spaces, settings, self.factory)

    def lacks_baselines(self, settings: Settings) -> bool:
        with self.writer.folder.read() as catalog:
            return bool(self._without_baselines(catalog, settings))

    def measure_baselines(self, settings: Settings) -> None:
        """For the tasks that had no environment until now. The promoted policy plays them too."""
        self.check_factory(settings)
        with self.writer.folder.read() as catalog:
            basis, environments = Basis.of(catalog), self._without_baselines(catalog, settings)
            if not environments:
                return
            calls = [
                partial(with_baselines, task, catalog.pool(task), environments[task.name], settings)
                for task in catalog.tasks
                if task.name in environments
            ]
            policy = catalog.load_policy(promoted) if (promoted := catalog.promoted) else None
        records, returns = self.workers.run_all(calls), {}
        if policy:
            known = {name: env for name, env in environments.items() if name in policy.tasks}
            episodes, seed = settings.training.episodes, derive(settings.seed, "report")
            returns = play_tasks(policy, known, episodes, seed, self.workers)
        self.writer.commit(partial(add_baselines, records=records, policy_returns=returns), basis)

    # From the global buffer to the memory policy

    def training_job(
        self, catalog: Catalog, settings: Settings, pruner: str | None = None
    ) -> TrainingJob:
        environments = self._environments(catalog, settings)
        return TrainingJob.read(catalog, settings, environments, self.supplies.pruners, pruner)

    def retrain(
        self,
        settings: Settings,
        weights: Weights | None = None,
        pruner: str | None = None,
        force: bool = False,
        from_scratch: bool = True,
    ) -> Retrained:
        """New `weights` or a new `pruner` select the rows again, if the policy is promoted."""
        self.measure_baselines(settings)
        with self.writer.folder.read() as catalog:
            basis, job = Basis.of(catalog), self.training_job(catalog, settings, pruner)
            if not from_scratch:
                job = job.from_last_policy(catalog, settings)
            previous, current = catalog.promoted, catalog.current
            incumbent = catalog.load_policy(current) if current and not force else None
        if pruner and not weights:
            weights = basis.weights
        result = loop.retrain(job, weights, incumbent, self.workers)
        policy = result.candidate.policy
        verdict = Verdict(True, "promotion was forced") if current and force else result.verdict
        if not verdict.won:
            return Retrained(policy, result.returns, False, verdict.reason, steps=result.steps)

        record = self.writer.promote(basis, job, result, weights)
        before = relative(previous.returns, job.records) if previous else {}
        lost = regressions(relative(result.returns, job.records), before)
        if lost and not incumbent:
            tasks = ", ".join(lost)
            log.warning("blast-agent: policy %d does worse than the last on %s", record.id, tasks)
        policy = replace(policy, id=record.id)
        return Retrained(policy, result.returns, True, verdict.reason, lost, result.steps)

    def retrain_if_stale(self, settings: Settings) -> bool:
        """Whether there is then a policy that covers every task."""
        with self.writer.folder.read() as catalog:
            stale = bool(catalog.tasks) and catalog.current is None
        if stale:
            self.retrain(settings, from_scratch=False)
        with self.writer.folder.read() as catalog:
            return catalog.current is not None

    def train_without_committing(self, settings: Settings) -> MemoryPolicy:
        """For a process that may only read, and whose files the writer may delete meanwhile."""
        with self.writer.folder.read() as catalog:
            job = self.training_job(catalog, settings).in_memory()
        return self.workers.run(partial(train_for_use, job, None)).policy

    # The search for λ

    def require_tunable(self, settings: Settings) -> None:
        self.measure_baselines(settings)
        with self.writer.folder.read() as catalog:
            job = self.training_job(catalog, settings)
        reason = tuning.obstacle(job)
        if reason and not can_improve(job):
            raise BlastError(f"cannot tune λ: {reason}")

    def begin_search(
        self, settings: Settings, trials: float, in_all: bool = False
    ) -> tuple[Basis, Search]:
        with self.writer.folder.read() as catalog:
            job = self.training_job(catalog, settings)
            return Basis.of(catalog), Search.begin(catalog, job, trials, in_all)

    def still_applies(self, basis: Basis, job: TrainingJob, settings: Settings) -> bool:
        """Whether a search's tasks, λ and environments are still the folder's."""
        with self.writer.folder.read() as catalog:
            same_rows = basis == Basis.of(catalog) and catalog.tasks == job.records
            playable = self._environments(catalog, settings)
        return same_rows and playable.keys() == job.environments.keys()

    def note_early_stop(self, basis: Basis, reason: str) -> None:
        stop = EarlyStop(covers=basis.revisions, reason=reason)
        self.writer.commit(lambda catalog: catalog.set("early_stop", stop), basis)

    def search_round(self, basis: Basis, search: Search, seconds_left: float = math.inf) -> Search:
        after = tuning.next_round(search, self.workers, seconds_left)
        if new_trials := after.trials[len(search.trials) :]:
            self.writer.add_trials(basis, search.job, new_trials)
        return after

    def search(
        self,
        settings: Settings,
        trials: float,
        deadline: float = math.inf,
        cluster: Workers | None = None,
        in_all: bool = False,
    ) -> Search:
        """A whole search, which ends by `deadline` on the monotonic clock."""
        basis, search = self.begin_search(settings, trials, in_all)
        jobs = self
        if cluster:
            jobs = replace(self, workers=cluster)
            search = replace(search, job=search.job.for_other_machines())
        while search.winner is None:
            search = jobs.search_round(basis, search, deadline - time.monotonic())
        return search

    def adopt(self, settings: Settings, search: Search) -> Tuned:
        """End a search. Its winner is adopted only if the winner's policy wins promotion."""
        trials = list(search.trials)
        steps = sum(trial.steps for trial in trials)
        if search.winner == search.incumbent:
            reason = "none is likely enough to beat the current λ"
            if not trials:
                reason = tuning.obstacle(search.job) or "there was no time for a trial"
            return Tuned(trials, search.incumbent, False, reason, steps)
        outcome = self.retrain(settings, search.winner)
        self.writer.commit(partial(add_trials, trials=(), other_steps=outcome.steps))
        with self.writer.folder.read() as catalog:
            weights = catalog.weights.spelled_out(heuristic_names(catalog.tasks))
        fate = "promoted" if outcome.promoted else "not promoted"
        reason = f"its policy was {fate}, as {outcome.reason}"
        return Tuned(trials, weights, outcome.promoted, reason, steps + outcome.steps)

    # Playing

    def _playable(self, policy: MemoryPolicy, settings: Settings) -> Environments:
        """A policy that must be told its task cannot play one that came after it."""
        environments = self.environments(settings).items()
        return {n: env for n, env in environments if policy.context != "task" or n in policy.tasks}

    def evaluate(self, policy: MemoryPolicy, settings: Settings) -> dict[str, Returns]:
        self.check_factory(settings)
        episodes, seed = settings.training.episodes, derive(settings.seed, "eval")
        return play_tasks(policy, self._playable(policy, settings), episodes, seed, self.workers)

    def assess(self, policy: MemoryPolicy, settings: Settings) -> Assessment:
        with self.writer.folder.read() as catalog:
            return assess(self.training_job(catalog, settings), policy)

    def film(
        self, policy: MemoryPolicy, settings: Settings, directory: Path, seed: int
    ) -> list[Path]:
        files = []
        for position, (name, env) in enumerate(self._playable(policy, settings).items(), 1):
            files.append(video.video_path(directory, position, name))
            player = policy.as_deployed_in(name)
            self.workers.run(partial(video.record, player, env, files[-1], derive(seed, "video")))
        return files

    def measure(self, point: CurvePoint, all_tasks: bool) -> float | None:
        """Add a point to the curves. Returns the mean return on the visit's own task, if any."""
        visit = point.visit
        with self.writer.folder.read() as catalog:
            name = catalog.recognised_as(visit.id) or visit.task.name
            tasks = [t for t in catalog.tasks if t.name in {*visit.earlier_tasks, name}]
        supplies, spaces, settings = self.supplies, visit.spaces, visit.settings
        environments = dict(supplies.environments(tasks, spaces, settings, guess=False))
        task = next((known for known in tasks if known.name == name), visit.task)
        # The visit's own environment may be of another world than the task of its name.
        if name == visit.task.name and (
            own := supplies.environment(task, visit.env, spaces, settings)
        ):
            environments[name] = own
        if not environments:
            return None
        measurement = measure_point(point, name, environments, all_tasks, self.workers)
        self.writer.add_curve_point(measurement, visit.id)
        returns = measurement.returns.get(name)
        return returns.mean if returns else None
