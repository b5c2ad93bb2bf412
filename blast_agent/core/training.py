"""Selecting rows and training a policy on them, as both retraining and a trial of λ do."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from blast_agent.core.baselines import CHOOSING_EPISODES
from blast_agent.core.consolidation import selection_rng
from blast_agent.core.evaluation import Environments, play_tasks, steps_in, try_out
from blast_agent.core.experience import Revision
from blast_agent.core.retention import forgetting_loss, imitated
from blast_agent.data.episodes import windows
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError, DamagedError
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.progress import report_progress
from blast_agent.recipe import Recipe
from blast_agent.seeds import derive, global_seed
from blast_agent.selection.pruners import Pruner, rare_rows, select
from blast_agent.selection.weights import Weights
from blast_agent.settings import TRANSFORMER_WINDOW, Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import Returns, TaskRecord, on_cpu

if TYPE_CHECKING:
    from blast_agent.offline.batches import TrainingTask

GOOD_ENOUGH_LOSS = 0.03
_LARGE_BODY_EPISODES = 30  # enough to see a fast gait that fails in one episode of eight
_LEAST_KNOWN_TASKS = 3  # with fewer, starting from the last policy would save little
_REPAIRS = 2  # further trainings of a continued policy, on the tasks where it falls short
_LOSS_FOR_SCRATCH = 0.1  # above it, a continued policy gives way to one from scratch
_TASKS_PLAYED_IN_FULL = 4  # after a boundary, more tasks share the episodes of this many
_LEAST_EPISODE_SHARE = 0.25


@dataclass(frozen=True)
class TaskRows(Revision):
    pruner: Pruner | None  # None when the kept rows must stay as they are

    def selected(self, weights: Weights | None) -> Array:
        if weights is None or self.pruner is None:
            return self.kept
        rng = selection_rng(self.record.seed, self.record.name)
        groups = windows(self.pool, self.record.window)
        keep = self.record.rows_kept
        rare = rare_rows(self.pool, self.record.rows_seen, keep, self.pruner)
        return select(self.pool.scores, weights, self.pruner, keep, rng, groups, rare)


@dataclass(frozen=True)
class Previous:
    """The policy that a training starts from."""

    policy: MemoryPolicy
    efforts: Mapping[str, float]  # the share of a task's usual training, where that is under 1


def _sharing_one_effort(tasks: Sequence[str]) -> dict[str, float]:
    return dict.fromkeys(tasks, 1 / max(len(tasks), 1))


@dataclass(frozen=True)
class TrainingJob:
    """All that a worker needs to know of a memory."""

    spaces: Spaces
    tasks: list[TaskRows]
    environments: Environments
    recipe: Recipe
    seed: int
    previous: Previous | None = None  # None trains from scratch
    episode_share: float = 1  # of the usual episodes on each task

    @classmethod
    def read(
        cls,
        catalog: Catalog,
        settings: Settings,
        environments: Environments,
        pruners: Mapping[str, Pruner],
        new_pruner: str | None = None,
    ) -> Self:
        """`pruners` are those at hand, by name. `new_pruner` replaces each task's own."""
        tasks = []
        for record in catalog.tasks:
            if new_pruner and not record.frozen:
                record = record.model_copy(update={"pruner": new_pruner})
            pruner = None if record.frozen else pruners.get(record.pruner)
            tasks.append(TaskRows(record, catalog.pool(record), catalog.kept(record), pruner))
        return cls(catalog.spaces, tasks, environments, settings.training, settings.seed)

    def from_last_policy(self, catalog: Catalog, settings: Settings, always: bool = False) -> Self:
        """The same job, from the promoted policy if that fits, and unless `always` saves time."""
        last, names = catalog.promoted, tuple(task.name for task in self.records)
        can_be_checked = self.measurable and set(names) <= self.environments.keys()
        if last is None or self.spaces.has_images or not can_be_checked:
            return self
        if catalog.get("train_from_scratch"):  # a task has been removed
            return self
        fits = last.recipe == on_cpu(self.recipe) and last.tasks == names[: len(last.tasks)]
        if not (fits and self.recipe.anchor and last.spaces is None):
            return self
        known = [task.name for task in self.records if last.covers.get(task.name) == task.revision]
        if len(known) < _LEAST_KNOWN_TASKS and not always:
            return self
        try:
            previous = Previous(catalog.load_policy(last), _sharing_one_effort(known))
        except DamagedError:  # the rows are all that a new policy needs
            return self
        is_recurrent = any(task.recurrent for task in self.records)
        if previous.policy.for_task(names[0]).sees_history != is_recurrent:
            return self
        job = replace(self, previous=previous)
        if settings.episodes:
            return job
        share = min(max(_TASKS_PLAYED_IN_FULL / len(names), _LEAST_EPISODE_SHARE), 1)
        return replace(job, episode_share=share)

    def episodes(self, usual: int) -> int:
        return math.ceil(usual * self.episode_share)

    def in_memory(self) -> Self:
        """A copy that reads no file, for workers that cannot count on the run folder."""
        tasks = [replace(task, pool=task.pool.in_memory()) for task in self.tasks]
        return replace(self, tasks=tasks)

    def for_other_machines(self) -> Self:
        environments = {}
        for name, env in self.environments.items():
            state = env.snapshot.process_state.for_other_machines()
            environments[name] = replace(env, snapshot=replace(env.snapshot, process_state=state))
        # Ray shows each job only the GPU that it was given.
        recipe = self.recipe.updated(device=self.recipe.device.partition(":")[0])
        return replace(self.in_memory(), environments=environments, recipe=recipe)

    @property
    def records(self) -> list[TaskRecord]:
        return [task.record for task in self.tasks]

    @property
    def measurable(self) -> bool:
        return any(task.learned and task.name in self.environments for task in self.records)

    def loss(self, returns: Mapping[str, Returns]) -> float:
        """How far a policy falls short of what the rows teach; 1 if nothing could be measured."""
        loss = forgetting_loss(imitated(returns, self.records))
        return 1.0 if loss is None else loss


@dataclass(frozen=True)
class Candidate:
    policy: MemoryPolicy
    kept: dict[str, Array]  # the rows of each task's pool that it learned from
    steps: int = 0  # of the simulator, spent on choosing it
    scores: dict[str, float] = field(default_factory=dict)  # on the episodes that chose it

    @property
    def loss(self) -> float:
        return forgetting_loss(self.scores) or 0.0


def _require_windows(job: TrainingJob) -> None:
    for task in job.records:
        if task.window == 1 and task.rows_kept < task.rows_seen:
            raise BlastError(
                f"the Decision Transformer needs consecutive rows, and {task.name!r} kept single "
                f"ones: consolidate it with --window {TRANSFORMER_WINDOW}"
            )


def _choosing_returns(
    job: TrainingJob, policy: MemoryPolicy, episodes: int = CHOOSING_EPISODES
) -> dict[str, Returns]:
    episodes = job.episodes(episodes)
    return play_tasks(policy, job.environments, episodes, derive(job.seed, "checkpoint"))


def _training_tasks(job: TrainingJob, kept: Mapping[str, Array]) -> dict[str, TrainingTask]:
    from blast_agent.offline.batches import TrainingTask

    tasks, efforts = {}, job.previous.efforts if job.previous else {}
    for task in job.tasks:
        record = task.record
        rows = task.pool[kept[record.name]].in_memory()
        tasks[record.name] = TrainingTask(
            rows,
            record.probe_spread,
            unlearned=record.learned is False,
            effort=efforts.get(record.name, 1),
            recurrent=record.recurrent,
        )
    return tasks


def train(job: TrainingJob, weights: Weights | None) -> Candidate:
    """Train on the rows that `weights` select or else on those already kept.

    A large body first gets a small one's training, which often suffices. Policies of equal training
    loss can settle into different gaits, so one that falls short gets brief warm restarts, and the
    best is kept.
    """
    from blast_agent.offline.training import ActorTraining, Training, TransformerTraining

    if job.recipe.algo == "dt":
        _require_windows(job)
    try_out(job.environments)
    played: dict[MemoryPolicy, dict[str, Returns]] = {}
    steps, episodes = 0, CHOOSING_EPISODES

    def best() -> MemoryPolicy:
        return min(played, key=lambda policy: job.loss(played[policy]))

    with global_seed(derive(job.seed, "train"), job.recipe.device):
        kept = {task.record.name: task.selected(weights) for task in job.tasks}
        tasks = _training_tasks(job, kept)
        training: Training
        if job.recipe.algo == "dt":
            training = TransformerTraining(tasks, job.spaces, job.recipe)
        else:
            previous = job.previous.policy if job.previous else None
            training = ActorTraining(tasks, job.spaces, job.recipe, previous)
            if job.measurable and job.recipe.anchor and training.quick_share < 1:
                *_, quick = training.candidates(report_progress, training.quick_share)
                episodes = _LARGE_BODY_EPISODES
                returns = _choosing_returns(job, quick, episodes)
                steps = steps_in(returns)
                if job.loss(returns) <= GOOD_ENOUGH_LOSS:
                    return Candidate(quick, kept, steps, imitated(returns, job.records))
        policies = list(training.candidates(report_progress))
        if not job.measurable or (len(policies) == 1 and not job.recipe.restarts):
            return Candidate(policies[-1], kept, steps)
        for policy in reversed(policies):  # so that the later of two equal policies wins
            played[policy] = _choosing_returns(job, policy, episodes)
        for _ in range(job.recipe.restarts):
            if isinstance(training, ActorTraining) and job.loss(played[best()]) > GOOD_ENOUGH_LOSS:
                policy = training.restart(report_progress)
                played[policy] = _choosing_returns(job, policy, episodes)
    steps += sum(map(steps_in, played.values()))
    return Candidate(best(), kept, steps, imitated(played[best()], job.records))


def _train_and_score(job: TrainingJob, weights: Weights | None) -> Candidate:
    candidate = train(job, weights)
    if job.measurable and not candidate.scores:  # a budget is shared out by them
        returns = _choosing_returns(job, candidate.policy)
        steps, scores = candidate.steps + steps_in(returns), imitated(returns, job.records)
        candidate = replace(candidate, steps=steps, scores=scores)
    return candidate


def _continue_last_policy(job: TrainingJob, weights: Weights | None) -> Candidate:
    """Small losses would add up from one policy to the next, so they are repaired at once."""
    job = replace(job, recipe=job.recipe.updated(restarts=0))
    latest = best = _train_and_score(job, weights)
    steps = best.steps
    for number in range(_REPAIRS):
        if best.loss <= GOOD_ENOUGH_LOSS:
            break
        short = [name for name, score in latest.scores.items() if score < 1 - GOOD_ENOUGH_LOSS]
        others = [name for name in latest.policy.tasks if name not in short]
        efforts = _sharing_one_effort(short) | _sharing_one_effort(others)
        seed = derive(job.seed, "repair", number)
        repair = replace(job, previous=Previous(latest.policy, efforts), seed=seed)
        latest = _train_and_score(repair, weights)
        best, steps = min(latest, best, key=lambda candidate: candidate.loss), steps + latest.steps
    return replace(best, steps=steps)


def train_for_use(job: TrainingJob, weights: Weights | None) -> Candidate:
    """`train`, and then what only a policy that is handed out needs."""
    from blast_agent.offline.training import ActorTraining

    candidate = (_continue_last_policy if job.previous else _train_and_score)(job, weights)
    if job.previous and candidate.loss > _LOSS_FOR_SCRATCH:
        job, steps = replace(job, previous=None, episode_share=1), candidate.steps
        candidate = _train_and_score(job, weights)
        candidate = replace(candidate, steps=candidate.steps + steps)
    if candidate.policy.takes_task or len(job.tasks) == 1:
        return candidate
    with global_seed(derive(job.seed, "told"), job.recipe.device):
        tasks = _training_tasks(job, candidate.kept)
        previous = job.previous.policy.for_task(job.records[0].name) if job.previous else None
        training = ActorTraining(tasks, job.spaces, job.recipe.told_task, previous)
        (told,) = training.candidates(report_progress)
    return replace(candidate, policy=candidate.policy.with_actor_for_tasks(told))
