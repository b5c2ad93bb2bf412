"""The jobs that search blends: for the folder's own tasks, and for a new world."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from blast_agent.core import adapting, blend_tuning, loop
from blast_agent.core.adapting import Adaptation
from blast_agent.core.blend_tuning import BlendTuning
from blast_agent.core.commit import Basis, add_trials
from blast_agent.core.tasks import PlannedTask, check_env_spaces, check_room, check_task
from blast_agent.core.tuning import Blended
from blast_agent.envs.guard import TaskEnv
from blast_agent.errors import BlastError
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.runtime.jobs import Jobs
from blast_agent.schema import MAX_COUNT
from blast_agent.seeds import derive
from blast_agent.settings import Settings

NO_TIME = "there was no time to adopt one"
_TRAININGS = 3  # the most for one set of winning blends
_FRUITLESS_SEARCHES = 2  # in a row, after which the search for λ gets the rest of the time
_SPARE_ROUNDS = 5  # as each round also changes how long adoption is expected to take
_SEARCH_SHARE = 0.25  # of the time; adoption and the search for λ need the rest
_CALIBRATION_SHARE = 0.5  # of the time that is then left


def begin(jobs: Jobs, settings: Settings, trials: float) -> tuple[Basis, BlendTuning]:
    """The promoted policy must cover every task."""
    with jobs.writer.folder.read() as catalog:
        job, methods = jobs.training_job(catalog, settings), {}
        for task in job.records:
            own = settings.updated(heuristics=task.heuristics or None, pruner=task.pruner)
            if found := jobs.supplies.methods(own):
                methods[task.name] = found
        assert catalog.current is not None
        policy = catalog.load_policy(catalog.current)
        return Basis.of(catalog), BlendTuning.begin(job, policy, methods, trials)


def next_round(jobs: Jobs, tuning: BlendTuning) -> BlendTuning:
    after = blend_tuning.next_round(tuning, jobs.workers)
    _count_steps(jobs, after.steps - tuning.steps)
    return after


def adopt(
    jobs: Jobs, settings: Settings, basis: Basis, tuning: BlendTuning, deadline: float = 0
) -> Blended:
    """The winning blends' rows are committed only together with a policy that wins promotion.

    One unlucky gait can cost that, so a policy is trained again if there is time before `deadline`.
    """
    job, steps = blend_tuning.with_winning_blends(tuning, settings, basis.weights, jobs.workers)
    winners = [task for task in job.records if task.revision != basis.revisions[task.name]]
    if not winners:
        _count_steps(jobs, steps)
        reason = "none clearly beat a task's own actions" if tuning.episodes else "none was tried"
        return Blended({}, reason, tuning.steps + steps)
    with jobs.writer.folder.read() as catalog:
        job = job.from_last_policy(catalog, settings, always=True)
    # Promotion plays every episode, so those that are reported might as well be as many.
    job = replace(job, episode_share=1)
    for _ in range(_TRAININGS):
        start = time.monotonic()
        result = loop.retrain(job, None, tuning.policy, jobs.workers)
        steps, now = steps + result.steps, time.monotonic()
        if result.verdict.won or now + (now - start) > deadline:
            break
        job = replace(job, seed=derive(job.seed, "another training"))
    _count_steps(jobs, steps)
    if not result.verdict.won:
        reason = f"their policy was not promoted, as {result.verdict.reason}"
        return Blended({}, reason, tuning.steps + steps)
    jobs.writer.promote(basis, job, result, None)
    adopted = {task.name: task.blend.shares for task in winners if task.blend}
    reason = f"their policy was promoted, as {result.verdict.reason}"
    return Blended(adopted, reason, tuning.steps + steps)


def improve_tasks(
    jobs: Jobs, settings: Settings, trials: float, deadline: float
) -> tuple[Blended, float]:
    """Search and adopt, by about `deadline` on the monotonic clock. Also gives the deadline for λ.

    Without a limit on `trials` it goes on, as improved tasks make better blends for each other.
    """
    total = latest = _search_and_adopt(jobs, settings, trials, deadline)
    fruitless = 0 if latest.adopted else 1
    while trials == math.inf and fruitless < _FRUITLESS_SEARCHES and latest.reason != NO_TIME:
        settings = settings.updated(seed=derive(settings.seed, "another search") % MAX_COUNT)
        latest = _search_and_adopt(jobs, settings, trials, deadline)
        fruitless = 0 if latest.adopted else fruitless + 1
        reason = latest.reason if latest.adopted else total.reason
        total = Blended(total.adopted | latest.adopted, reason, total.steps + latest.steps)
    # Adopting a λ takes longer than adopting blends again, if there is no time even for that.
    is_time_up = total.adopted and latest.reason == NO_TIME
    return total, time.monotonic() if is_time_up else deadline


def _search_and_adopt(jobs: Jobs, settings: Settings, trials: float, deadline: float) -> Blended:
    basis, tuning = begin(jobs, settings, trials)

    def spare_seconds() -> float:
        return deadline - time.monotonic() - tuning.adoption_seconds / jobs.workers.count

    def turns(share: float) -> Iterator[None]:
        """Yields for as long as another round fits into this share of the spare time."""
        end, round_seconds = time.monotonic() + share * spare_seconds(), 0.0
        while (start := time.monotonic()) < end:
            if spare_seconds() < _SPARE_ROUNDS * round_seconds:
                return
            yield
            round_seconds = time.monotonic() - start

    for _ in turns(_SEARCH_SHARE):
        if not tuning.promising:
            break
        tuning = next_round(jobs, tuning)
    if trials == math.inf:  # it takes several times the episodes of the search for blends
        tuning = tuning.with_calibrations()
    for _ in turns(_CALIBRATION_SHARE):
        if not tuning.calibrating:
            break
        steps, tuning = tuning.steps, blend_tuning.next_generations(tuning, jobs.workers)
        _count_steps(jobs, tuning.steps - steps)
    if spare_seconds() < 0:
        return Blended({}, NO_TIME, tuning.steps)
    return adopt(jobs, settings, basis, tuning, deadline)


def _count_steps(jobs: Jobs, steps: int) -> None:
    if steps:
        jobs.writer.commit(partial(add_trials, trials=(), other_steps=steps))


def adapt(
    jobs: Jobs, policy: MemoryPolicy, planned: PlannedTask, settings: Settings, steps: int
) -> Adaptation:
    """It changes nothing, and refuses a task that the folder could not take before any step."""
    folder, task = jobs.writer.folder, planned.task
    assert planned.env is not None
    with folder.read() as catalog:
        records, spaces = catalog.tasks, catalog.spaces
        check_task(catalog, task, spaces)
    if policy.takes_masks or any(record.recurrent for record in records):
        raise BlastError("adapt cannot start from the tasks of a maskable or recurrent agent")
    check_env_spaces(planned.env, spaces, task.name)
    check_room(folder, [task.name], spaces, settings)
    env = TaskEnv(task.name, planned.env, spaces, settings.episode_seconds)
    call = partial(adapting.adapt, policy, records, env, settings, steps, task.own_reference)
    return jobs.workers.run(call)
