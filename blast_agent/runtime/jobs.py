"""Each job reads the folder, has workers do the core's work on what it read, and commits."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from blast_agent.core import loop, tuning
from blast_agent.core.commit import Basis, SavedRevision, add_trials, consolidate_to_files
from blast_agent.core.consolidation import Experience, Revision
from blast_agent.core.curves import CurvePoint, measure_point
from blast_agent.core.evaluation import Environments, play_tasks
from blast_agent.core.exported import Addition, check_restorable, restore_to_files
from blast_agent.core.intake import gather
from blast_agent.core.promotion import Retrained, Verdict
from blast_agent.core.retention import normalised, regressions
from blast_agent.core.tasks import check_same_task, known_spaces, stored_env
from blast_agent.core.training import TrainingJob, train
from blast_agent.core.tuning import Search, Tuned
from blast_agent.core.workers import Workers
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import BlastError, DamagedError, DivergedError, NameTakenError
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.reporting import video
from blast_agent.runtime.failures import log
from blast_agent.runtime.saving import Attachment, snapshots_of
from blast_agent.runtime.supplies import Supplies
from blast_agent.runtime.writer import Writer
from blast_agent.seeds import derive
from blast_agent.selection.methods import Methods
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import InboxEntry, Returns, Task, heuristic_names
from blast_agent.store.widening import widen_actions

_LONGEST_NAME_STEM = 180  # leaves room for a step within a task's name


def _recognise(
    spaces: Spaces, seed: int, dynamics: dict[str, Array], pools: Sequence[tuple[str, Transitions]]
) -> str | None:
    from blast_agent.detection.recognition import recognise

    def one_at_a_time() -> Iterator[tuple[str, Transitions]]:
        for name, pool in pools:
            yield name, pool.in_memory()

    return recognise(spaces, seed, dynamics, one_at_a_time())


def _earlier_revision(catalog: Catalog, task: Task) -> Revision | None:
    record = catalog.task(task.name)
    if record is None:
        return None
    check_same_task(record, task)
    return Revision(record, catalog.pool(record), catalog.kept(record))


def _under_folder_budget(catalog: Catalog, settings: Settings) -> Settings:
    """A folder's budget lasts until another is given."""
    return settings if settings.budget else settings.updated(budget=catalog.budget)


@dataclass(frozen=True)
class Jobs:
    """The jobs of one folder, on one set of workers. It changes nothing but the folder.

    `report(task, what, error)` is told of failures that a job works around.
    """

    writer: Writer
    supplies: Supplies
    workers: Workers
    report: Callable[[str, str, Exception], None]
    factory: EnvSnapshot | None = None  # the caller's own, in place of the process's

    def environments(self, settings: Settings) -> Environments:
        with self.writer.folder.read() as catalog:
            return self._environments(catalog, settings)

    def _environments(self, catalog: Catalog, settings: Settings) -> Environments:
        return self.supplies.environments(catalog.tasks, catalog.spaces, settings, self.factory)

    # From the inbox or from `add` to the global buffer

    def recognise(self, entry: InboxEntry) -> str:
        """Decide which task a finished visit belongs to, by its last entry's model."""
        folder = self.writer.folder
        with folder.read() as catalog:
            basis = Basis.of(catalog)
            last = [other for other in catalog.pending if other.visit == entry.visit][-1]
            pools = []
            for task in catalog.tasks:
                try:
                    pools.append((task.name, catalog.pool(task)))
                except DamagedError as error:
                    self.report(task.name, "it cannot be recognised", error)
        name = entry.task.name
        if pools:
            dynamics = dict(folder.inbox.load(last).dynamics)
            call = partial(_recognise, entry.spaces, entry.settings.seed, dynamics, pools)
            name = self.workers.run(call) or name
        self.writer.commit(lambda c: c.put_recognised(entry.visit, entry.task.name, name), basis)
        return name

    def consolidate(self, entry: InboxEntry, attachment: Attachment) -> None:
        content = self.writer.folder.inbox.load(entry)
        with self.writer.folder.read() as catalog:
            basis, task = Basis.of(catalog), entry.task
            if basis.revisions:
                catalog.spaces.require(entry.spaces, f"task {task.name!r}")
            name = catalog.recognised_as(entry.visit) or task.name
            if name != task.name:
                task = Task(name=name)
            try:
                earlier = _earlier_revision(catalog, task)
            except (DamagedError, NameTakenError) as error:
                task, earlier = task.updated(name=f"{name[:_LONGEST_NAME_STEM]}-{entry.step}"), None
                self.report(
                    name, f"it cannot be extended, so its new rows are {task.name!r}", error
                )
            settings = _under_folder_budget(catalog, entry.settings)
        # The later description wins where both give an environment.
        described = [earlier.record, task] if earlier else [task]
        experience = Experience(
            task,
            entry.spaces,
            settings,
            attachment.methods,
            content.rows,
            snapshots=attachment.snapshots or snapshots_of(entry, content),
            env=self.supplies.environments(described, entry.spaces, settings).get(task.name),
            rollout_steps=entry.rollout_steps,
            earlier=earlier,
        )
        try:
            self._add_revision(basis, experience, entry)
        except DivergedError as error:
            if not experience.snapshots:
                raise
            self.report(task.name, "its rows are consolidated without its agent", error)
            self._add_revision(basis, replace(experience, snapshots=()), entry)

    def add(self, additions: Sequence[Addition], methods: Methods) -> None:
        for addition in additions[1:]:  # a fault in any of them is found before the first commit
            self._gather(addition, methods)
        for addition in additions:
            basis, experience = self._gather(addition, methods)
            if addition.restorable and not experience.earlier:
                saved = restore_to_files(addition.restorable, experience, self.writer.folder.arrays)
                self._commit_revision(basis, experience, saved, None)
            else:
                self._add_revision(basis, experience, None)

    def _gather(self, addition: Addition, methods: Methods) -> tuple[Basis, Experience]:
        folder, planned, settings = self.writer.folder, addition.planned, addition.settings
        basis, earlier, spaces = Basis({}, Weights()), None, None
        if folder.exists():
            with folder.read() as catalog:
                basis, earlier = Basis.of(catalog), _earlier_revision(catalog, planned.task)
                settings, spaces = _under_folder_budget(catalog, settings), known_spaces(catalog)
        if earlier and not planned.env:
            planned = replace(planned, env=self.supplies.snapshot(earlier.record, self.factory))
        elif not planned.env and not addition.restorable:  # an export may describe one
            planned = replace(planned, env=stored_env(planned.task, self.factory))
        experience = gather(planned, addition.sources, settings, methods, spaces)
        if addition.restorable:
            check_restorable(addition.restorable, experience)
        return basis, replace(experience, earlier=earlier)

    def _inferred_spaces(self) -> Spaces | None:
        """The folder's spaces, if a new task may still widen their actions."""
        if not self.writer.folder.exists():
            return None
        with self.writer.folder.read() as catalog:
            return catalog.spaces if catalog.tasks and catalog.spaces.actions_inferred else None

    def _add_revision(self, basis: Basis, experience: Experience, entry: InboxEntry | None) -> None:
        earlier = experience.earlier
        if earlier and (inferred := self._inferred_spaces()):
            probes = experience.spaces.converted_probes(earlier.pool.probe_actions, inferred)
            pool = replace(earlier.pool, probe_actions=probes)
            experience = replace(experience, earlier=replace(earlier, pool=pool))
        files = self.writer.folder.arrays
        saved = self.workers.run(partial(consolidate_to_files, experience, basis.weights, files))
        self._commit_revision(basis, experience, saved, entry)

    def _commit_revision(
        self, basis: Basis, experience: Experience, saved: SavedRevision, entry: InboxEntry | None
    ) -> None:
        # Only now, so that a task that fails to consolidate widens nothing.
        if self._inferred_spaces() not in (None, experience.spaces):
            self.writer.commit(partial(widen_actions, spaces=experience.spaces), basis)
        self.writer.add_revision(basis, experience, saved, entry)

    # From the global buffer to the memory policy

    def _training_job(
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
    ) -> Retrained:
        """New `weights` or a new `pruner` select the rows again, if the policy is promoted."""
        with self.writer.folder.read() as catalog:
            basis, job = Basis.of(catalog), self._training_job(catalog, settings, pruner)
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
        before = normalised(previous.returns, job.records) if previous else {}
        lost = regressions(normalised(result.returns, job.records), before)
        if lost and not incumbent:
            tasks = ", ".join(lost)
            log.warning("blast-agent: policy %d does worse than the last on %s", record.id, tasks)
        policy = replace(policy, id=record.id)
        return Retrained(policy, result.returns, True, verdict.reason, lost, result.steps)

    def retrain_if_stale(self, settings: Settings) -> None:
        with self.writer.folder.read() as catalog:
            stale = bool(catalog.tasks) and catalog.current is None
        if stale:
            self.retrain(settings)

    def train_without_committing(self, settings: Settings) -> MemoryPolicy:
        """For a process that may only read, and whose files the writer may delete meanwhile."""
        with self.writer.folder.read() as catalog:
            job = self._training_job(catalog, settings).in_memory()
        return self.workers.run(partial(train, job, None)).policy

    # The search for λ

    def require_tunable(self, settings: Settings) -> None:
        with self.writer.folder.read() as catalog:
            reason = tuning.obstacle(self._training_job(catalog, settings))
        if reason:
            raise BlastError(f"cannot tune λ: {reason}")

    def begin_search(
        self, settings: Settings, trials: float, in_all: bool = False
    ) -> tuple[Basis, Search]:
        with self.writer.folder.read() as catalog:
            job = self._training_job(catalog, settings)
            return Basis.of(catalog), Search.begin(catalog, job, trials, in_all)

    def still_applies(self, basis: Basis, search: Search, settings: Settings) -> bool:
        """Whether a search's tasks, λ and environments are still the folder's."""
        with self.writer.folder.read() as catalog:
            same_rows = basis == Basis.of(catalog) and catalog.tasks == search.job.records
            playable = self._environments(catalog, settings)
        return same_rows and playable.keys() == search.job.environments.keys()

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
            jobs, search = (
                replace(self, workers=cluster),
                replace(search, job=search.job.in_memory()),
            )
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
        episodes, seed = settings.training.episodes, derive(settings.seed, "eval")
        return play_tasks(policy, self._playable(policy, settings), episodes, seed, self.workers)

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
            tasks: list[Task] = [t for t in catalog.tasks if t.name in {*visit.earlier_tasks, name}]
        if name == visit.task.name:
            tasks.append(visit.task)
        environments = self.supplies.environments(tasks, visit.spaces, visit.settings)
        if not environments:
            return None
        measurement = measure_point(point, name, environments, all_tasks, self.workers)
        self.writer.add_curve_point(measurement, visit.id)
        own = measurement.returns.get(name)
        return own.mean if own else None
