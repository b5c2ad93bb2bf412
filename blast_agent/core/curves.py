"""Points of the live learner's retention curves."""

from collections.abc import Set
from dataclasses import dataclass

from blast_agent.core.evaluation import Environments, play_tasks
from blast_agent.core.local_policy import CURVE_EPISODES, Snapshot, curve_seed
from blast_agent.core.workers import Workers
from blast_agent.data.spaces import Spaces
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.seeds import derive
from blast_agent.settings import Settings
from blast_agent.store.records import Measurement, Task

# Playing every earlier task at every point would make a stream's cost quadratic in its tasks.
EARLIER_TASKS_PER_POINT = 7


@dataclass(frozen=True)
class Visit:
    """A learner's stay on one task."""

    id: str
    task: Task
    env: EnvSnapshot | None
    spaces: Spaces
    settings: Settings
    earlier_tasks: Set[str]


@dataclass(frozen=True, eq=False)
class CurvePoint:
    """A snapshot of the learner that waits to be played."""

    visit: Visit
    snapshot: Snapshot
    at_boundary: bool
    unless_it_goes_on: bool = False  # it is dropped if its task turns out to go on


def measure_point(
    point: CurvePoint, task: str, environments: Environments, all_tasks: bool, workers: Workers
) -> Measurement:
    """Play the learner on its own `task`, and on all the others or on the next few in turn."""
    settings, step = point.visit.settings, point.snapshot.step
    others = [name for name in environments if name != task]
    partial = not all_tasks and len(others) > EARLIER_TASKS_PER_POINT
    if partial:
        first = step // settings.eval_every * EARLIER_TASKS_PER_POINT
        turn = [others[(first + i) % len(others)] for i in range(EARLIER_TASKS_PER_POINT)]
        environments = {n: env for n, env in environments.items() if n == task or n in turn}
    episodes, seed = CURVE_EPISODES, curve_seed(settings)
    if point.at_boundary:
        episodes, seed = settings.training.episodes, derive(settings.seed, "report")
    returns = play_tasks(point.snapshot.agent, environments, episodes, seed, workers)
    return Measurement(
        source="live_learner", step=step, current_task=task, returns=returns, partial=partial
    )
