"""Meeting a new world: a blend of old tasks, and then learning from it if it is not enough."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from blast_agent.core.blends import CONFIRMING_EPISODES, BlendAgent, FoundBlend, find_blend
from blast_agent.core.evaluation import returns_of
from blast_agent.core.intake import MAX_ROLLOUT_STEPS
from blast_agent.core.local_policy import Snapshot, still_needed
from blast_agent.data.columns import to_transitions
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.step_log import StepLog
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.progress import report_progress
from blast_agent.schema import PositiveCount, Schema
from blast_agent.seeds import derive, global_seed
from blast_agent.settings import Settings
from blast_agent.store.records import TaskRecord

DEFAULT_STEPS = 50_000
_SEARCH_EPISODES = 12
_SEARCH_SHARE = 0.25  # of the steps, at most
_STEPS_BETWEEN_CHECKS = 2500


class Limit(Schema):
    steps: Annotated[PositiveCount, Field(le=MAX_ROLLOUT_STEPS)]


@dataclass(frozen=True)
class Adapted:
    """What `Memory.adapt` returns."""

    task: TaskRecord
    blend: dict[str, float]  # the best that the search found
    blend_return: float
    steps: int  # of the simulator, in searching, learning and checking the learner
    learning_steps: int  # 0 if the blend was enough


@dataclass(frozen=True)
class Adaptation:
    """All that consolidation needs of it: every step that it took, and its best policies."""

    columns: dict[str, Any]
    snapshots: list[Snapshot]
    found: FoundBlend
    steps: int
    learning_steps: int


def adapt(
    policy: MemoryPolicy,
    records: Sequence[TaskRecord],
    env: TaskEnv,
    settings: Settings,
    steps: int,
    reference: float | None,
) -> Adaptation:
    """It ends once a policy earns `reference`, or about as much as similar tasks' own do."""
    log, seed = StepLog(env), derive(settings.seed, "adapt", env.task)
    with global_seed(seed):
        search_steps = _SEARCH_SHARE * steps
        found = find_blend(policy, records, log, seed, _SEARCH_EPISODES, search_steps, reference)
        blend = policy.for_blend(found.shares)
        snapshots, learning_steps = [Snapshot(0, BlendAgent(blend), found.mean_return)], 0
        if found.mean_return < found.enough and len(log) < steps:
            similar = next(task for task in records if task.name == found.largest_task)
            model = _learner_from(blend, log, settings, steps, seed)
            snapshots += _learn(model, similar, found, log, steps, seed)
            learning_steps = model.num_timesteps
    return Adaptation(log.columns(), still_needed(snapshots), found, len(log), learning_steps)


def _learner_from(
    blend: MemoryPolicy, log: StepLog, settings: Settings, steps: int, seed: int
) -> Any:
    """The search's own steps are of this world, so they are the rows to rehearse."""
    from blast_agent.sb3.initialising import start_from
    from blast_agent.sb3.learner_config import Learner
    from blast_agent.sb3.learners import learner_for

    rows = to_transitions(log.columns(), blend.spaces)
    model = learner_for(log, Learner(start="memory"), settings, steps, seed)
    start_from(model, blend, rows, seed)
    return model


def _learn(
    model: Any, similar: TaskRecord, found: FoundBlend, log: StepLog, steps: int, seed: int
) -> list[Snapshot]:
    from blast_agent.sb3.agents import AgentSnapshot
    from blast_agent.sb3.inheritance import protect
    from blast_agent.sb3.learners import DeterministicModel

    def check(episodes: int) -> float:
        return returns_of(DeterministicModel(model), log, episodes, derive(seed, len(log))).mean

    protect(model, similar.normalise(found.mean_return))
    snapshots: list[Snapshot] = []
    while len(log) < steps:
        report_progress("learning", len(log), steps)
        model.learn(min(_STEPS_BETWEEN_CHECKS, steps - len(log)), reset_num_timesteps=False)
        earned = check(1)
        if earned >= found.enough:
            earned = check(CONFIRMING_EPISODES)
        latest = Snapshot(model.num_timesteps, AgentSnapshot.of(model), earned)
        snapshots = still_needed([*snapshots, latest])
        if earned >= found.enough:
            break
    report_progress("learning", steps, steps)
    model.env.close()
    return snapshots
