"""What the owner does with a task's experience and with snapshots of the live learner."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from blast_agent.core.budget import check_budget, enforce_budget
from blast_agent.core.consolidation import Experience, consolidate
from blast_agent.core.evaluation import returns_of
from blast_agent.core.tuning import adopt, best_weights
from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvFactory
from blast_agent.errors import BlastError, DamagedError, StorageError
from blast_agent.pipeline.owner import Owner, default_workers
from blast_agent.pipeline.retraining import draw_policy, ensure_policy
from blast_agent.seeds import derive
from blast_agent.selection.agent import AgentSource
from blast_agent.selection.methods import BUILT_IN
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.records import Boundary, Measurement, Returns, Start, Task, TaskRecord


def require_fit(settings: Settings, spaces: Spaces) -> None:
    check_budget(settings, spaces)
    settings.training.require_actions(spaces.discrete)


def admit(owner: Owner, task: Task, spaces: Spaces, settings: Settings) -> None:
    """Refuse a task that does not fit the folder, before any work goes into it."""
    require_fit(settings, spaces)
    if not owner.folder.exists():
        return
    with owner.folder.read() as catalog:
        tasks = catalog.tasks
        if known_spaces := catalog.spaces if tasks else owner.spaces:
            known_spaces.require(spaces, f"task {task.name!r}")
    for known in (t for t in tasks if t.name == task.name):
        for old, new in ((known.env, task.env), (known.params, task.params)):
            if None not in (old, new) and old != new:
                raise BlastError(f"task {task.name!r} is already ({old}), not ({new}): rename one")


def absorb(owner: Owner, job: Experience, step: int | None = None) -> TaskRecord:
    """Consolidate and commit. Without a `step`, the rows themselves advance the folder's clock."""
    weights, earlier, name = Weights(), None, job.task.name
    if owner.folder.exists():
        with owner.folder.read() as catalog:
            weights = catalog.weights
            if job.settings.budget is None:  # a folder's budget lasts until another is given
                job = replace(job, settings=job.settings.updated(budget=catalog.budget))
            earlier = next(((t, catalog.pool(t)) for t in catalog.tasks if t.name == name), None)
    done = owner.recorder.run(consolidate, job, weights, earlier)

    with owner.writing():
        admit(owner, job.task, job.spaces, job.settings)
        with owner.folder.write() as catalog:
            if earlier is None and any(task.name == name for task in catalog.tasks):
                raise BlastError(f"another process has just added task {name!r}")
            if step is None:
                step = owner.clock = owner.clock + done.new_rows
            if catalog.get("settings") is None:
                catalog.set("settings", job.settings)
            record = TaskRecord(**done.record, pool=catalog.save_pool(done.pool))
            catalog.put_task(record, done.kept)
            if done.archived_rows:
                catalog.archive(name, step, done.archived_rows, done.archived_agent)
            catalog.set("spaces", job.spaces)
            if job.settings.budget:
                catalog.set("budget", job.settings.budget)
            enforce_budget(catalog, job.settings.training)
            catalog.set("steps", step)
            tasks = catalog.tasks
            record = next(task for task in tasks if task.name == name)
            undrawn = [] if earlier else [m for m in catalog.measurements if m.current_task == name]
        with suppress(StorageError):  # the rows are saved, and a later sweep will do
            owner.folder.sweep()
        owner.pruners[job.methods.pruner_name] = job.methods.pruner
        owner.dashboard.buffer(step, tasks)
        owner.dashboard.scores(step, name, done.pool.scores)
        for point in undrawn:
            owner.dashboard.measurement(point, tasks, only=name)
    return record


def absorb_or_salvage(owner: Owner, job: Experience, step: int) -> None:
    """In the background nobody can try again, so rows are saved without whatever part failed."""
    unmeasured = replace(job, make_env=None)
    attempts = [
        (job, "with the built-in heuristics and pruner"),
        (replace(job, methods=BUILT_IN), "without its environment"),
        (replace(unmeasured, methods=BUILT_IN), "without its agent"),
    ]
    for attempt, next_way in attempts:
        try:
            absorb(owner, attempt, step)
            return
        except StorageError:
            raise  # nothing is wrong with the rows, which the owner keeps for another try
        except DamagedError as error:
            name = f"{job.task.name[:180]}-{step}"
            owner.report(f"{job.task.name!r} cannot be extended; its new rows are {name!r}", error)
            return absorb_or_salvage(owner, replace(job, task=job.task.updated(name=name)), step)
        except Exception as error:
            owner.report(f"consolidating {job.task.name!r} failed; trying again {next_way}", error)
    absorb(owner, replace(job, methods=BUILT_IN, agent=None, make_env=None), step)


def play_agent(
    source: AgentSource,
    spaces: Spaces,
    environments: Mapping[str, EnvFactory],
    episodes: int,
    seed: int,
) -> dict[str, Returns]:
    agent = source(spaces, "cpu")
    return {
        name: returns_of(agent, make_env, episodes, derive(seed, name))
        for name, make_env in environments.items()
    }


def record_live(owner: Owner, step: int, task: str, returns: dict[str, Returns]) -> None:
    point = Measurement(source="live_learner", step=step, current_task=task, returns=returns)
    with owner.folder.write() as catalog:
        catalog.append(point)
        owner.dashboard.measurement(point, catalog.tasks)
        policy, drawn = catalog.current, catalog.latest_measurement("memory_policy")
        if policy and (drawn is None or drawn.step < step):
            draw_policy(owner, catalog, policy, step)  # unchanged, but a curve needs points


def record_event(owner: Owner, event: Boundary | Start) -> None:
    with owner.folder.write() as catalog:
        catalog.note(event)


def improve(owner: Owner, settings: Settings, boundary: int) -> None:
    """Retrain and tune in the background, unless a later boundary is about to do so."""
    if settings.retrain != "boundary" or owner.unsaved:
        return

    def refresh() -> None:
        if owner.boundaries == boundary:
            ensure_policy(owner, settings)

    def search() -> None:
        if owner.boundaries == boundary:
            parallel = settings.workers or max(default_workers() - 1, 1)
            workers = owner.trainers(settings.workers)
            found = best_weights(owner, settings, workers, parallel, settings.trials, in_all=True)
            adopt(owner, settings, found)

    owner.improving.submit("retraining", refresh)
    if settings.trials:
        owner.improving.submit("tuning", search)
