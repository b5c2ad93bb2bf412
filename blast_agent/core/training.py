"""Select, train, evaluate: the one path that `retrain` and a tuning trial both take in a worker."""

from collections.abc import Mapping
from dataclasses import dataclass

from blast_agent.core.consolidation import selection_rng
from blast_agent.core.evaluation import returns_of
from blast_agent.core.retention import forgetting_loss, imitation, normalised
from blast_agent.data.episodes import windows
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.envs.description import EnvFactory
from blast_agent.errors import BlastError
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.runtime.workers import report_progress
from blast_agent.seeds import derive, global_seed
from blast_agent.selection.pruners import Pruner, select
from blast_agent.selection.weights import Weights
from blast_agent.settings import TRANSFORMER_WINDOW, Recipe
from blast_agent.store.records import Returns, TaskRecord

CHOOSING_EPISODES = 10  # on each task, for a trial or a checkpoint
GOOD_ENOUGH_LOSS = 0.03


@dataclass(frozen=True)
class TaskRows:
    record: TaskRecord
    pool: Transitions
    kept: Array
    pruner: Pruner | None  # None when the kept rows must stay as they are

    def selected(self, weights: Weights | None) -> Array:
        if weights is None or self.pruner is None:
            return self.kept
        rng = selection_rng(self.record.seed, self.record.name)
        groups = windows(self.pool, self.record.window)
        return select(self.pool.scores, weights, self.pruner, self.record.rows_kept, rng, groups)


@dataclass(frozen=True)
class TrainingJob:
    """All that a worker needs to know of a memory."""

    spaces: Spaces
    tasks: list[TaskRows]
    environments: Mapping[str, EnvFactory]
    recipe: Recipe
    seed: int

    @property
    def records(self) -> list[TaskRecord]:
        return [task.record for task in self.tasks]

    def stand_ins(self, policy: MemoryPolicy) -> dict[str, float]:
        """For tasks without an environment or a reference, on a sample of their whole pools."""
        return {
            task.record.name: imitation(
                policy.for_task(task.record.name), task.pool[:: len(task.pool) // 4096 + 1]
            )
            for task in self.tasks
            if task.record.name not in self.environments or task.record.learned is None
        }

    def loss(self, returns: Mapping[str, Returns]) -> float:
        """χ_T; 1 if nothing could be measured."""
        loss = forgetting_loss(normalised(returns, self.records))
        return 1.0 if loss is None else loss


@dataclass(frozen=True)
class Candidate:
    policy: MemoryPolicy
    kept: dict[str, Array]
    steps: int = 0  # of the simulator, spent on choosing it


def play(
    policy: MemoryPolicy, task: str, make_env: EnvFactory, episodes: int, seed: int
) -> Returns:
    return returns_of(policy.for_task(task), make_env, episodes, derive(seed, task))


def train(problem: TrainingJob, weights: Weights | None, shown: bool = True) -> Candidate:
    """From scratch, on the rows that `weights` select, or on those already kept.

    Policies of equal training loss can settle into different gaits, so one that falls short is
    shaken by a brief warm restart, and the best is kept.
    """
    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining, TransformerTraining

    for task in problem.records if problem.recipe.algo == "dt" else ():
        if task.window == 1 and task.rows_kept < task.rows_seen:
            raise BlastError(
                f"the Decision Transformer needs consecutive rows, and {task.name!r} kept single "
                f"ones: consolidate it with --window {TRANSFORMER_WINDOW}"
            )
    progress = report_progress if shown else lambda *_: None
    measurable = any(t.learned and t.name in problem.environments for t in problem.records)
    losses: dict[MemoryPolicy, float] = {}
    steps = 0

    def audition(policy: MemoryPolicy) -> None:
        nonlocal steps
        seed = derive(problem.seed, "checkpoint")
        returns = {
            name: play(policy, name, make_env, CHOOSING_EPISODES, seed)
            for name, make_env in problem.environments.items()
        }
        losses[policy] = problem.loss(returns)
        steps += sum(played.steps for played in returns.values())

    with global_seed(derive(problem.seed, "train")):
        kept = {task.record.name: task.selected(weights) for task in problem.tasks}
        lessons = {
            task.record.name: TrainingTask(
                task.pool[kept[task.record.name]], task.record.probe_spread
            )
            for task in problem.tasks
        }
        kind = TransformerTraining if problem.recipe.algo == "dt" else ActorTraining
        training = kind(lessons, problem.spaces, problem.recipe)
        policies = list(training.checkpoints(progress))
        if not measurable or (len(policies) == 1 and not problem.recipe.restarts):
            return Candidate(policies[-1], kept)
        for policy in reversed(policies):
            audition(policy)
        for _ in range(problem.recipe.restarts):
            if isinstance(training, ActorTraining) and min(losses.values()) > GOOD_ENOUGH_LOSS:
                audition(training.restart(progress))
    return Candidate(min(losses, key=losses.__getitem__), kept, steps)
