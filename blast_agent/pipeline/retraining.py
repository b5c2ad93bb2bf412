"""Training a memory policy, and deciding whether it replaces the promoted one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from blast_agent.core.retention import PROMOTION_MARGIN, beats, normalised, regressions
from blast_agent.core.training import Candidate, TaskRows, TrainingJob, play, train
from blast_agent.envs.description import EnvFactory
from blast_agent.errors import BlastError
from blast_agent.pipeline.owner import Owner, log
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.policy.transformer import TransformerPolicy
from blast_agent.reporting.summary import heuristic_names
from blast_agent.runtime.workers import Executor
from blast_agent.seeds import derive
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import Measurement, PolicyRecord, Returns, coverage_of


@dataclass(frozen=True)
class Retrained:
    policy: MemoryPolicy  # the candidate; its `id` is None unless it was promoted
    returns: dict[str, Returns]
    promoted: bool
    reason: str
    regressions: list[str] = field(default_factory=list)
    steps: int = 0  # of the simulator


def load_policy(catalog: Catalog, record: PolicyRecord) -> MemoryPolicy:
    arrays = catalog.load(record.file, f"policy {record.id}")
    kind = TransformerPolicy if record.recipe.algo == "dt" else MemoryPolicy
    return kind(catalog.spaces, record.recipe.context, record.tasks, arrays, record.id)


def read_problem(
    owner: Owner, catalog: Catalog, settings: Settings, pruner: str | None = None
) -> TrainingJob:
    """`pruner` replaces each task's own."""
    records = catalog.tasks
    if not records:
        raise BlastError(f"{owner.folder.path} holds no task yet")
    tasks = []
    for record in records:
        if pruner and not record.frozen:
            record = record.model_copy(update={"pruner": pruner})
        function = None if record.frozen else owner.pruners.get(record.pruner)
        tasks.append(TaskRows(record, catalog.pool(record), catalog.kept(record), function))
    environments = owner.environments.of(records)
    return TrainingJob(catalog.spaces, tasks, environments, settings.training, settings.seed)


def measure(
    workers: Executor,
    policy: MemoryPolicy,
    environments: Mapping[str, EnvFactory],
    episodes: int,
    seed: int,
) -> dict[str, Returns]:
    """Tasks are played in parallel."""
    jobs = {
        name: workers.submit(play, policy, name, make_env, episodes, seed)
        for name, make_env in environments.items()
        if policy.context != "task" or name in policy.tasks
    }
    return {name: workers.result(job) for name, job in jobs.items()}


def _contest(
    played: Callable[[MemoryPolicy, int], dict[str, Returns]],
    problem: TrainingJob,
    candidate: MemoryPolicy,
    incumbent: MemoryPolicy,
) -> tuple[bool, str]:
    seed = derive(problem.seed, "promotion", incumbent.id)
    stand_ins = [problem.stand_ins(policy) for policy in (candidate, incumbent)]
    new, old = (
        normalised(played(policy, seed), problem.records) | offline
        for policy, offline in zip((candidate, incumbent), stand_ins, strict=True)
    )
    if not new:
        return False, f"it cannot be compared with policy {incumbent.id}: no task was learned"
    basis = "on the same episodes"
    if stand_ins[0]:
        basis = f"with an offline stand-in for {', '.join(stand_ins[0])}"
    if lost := regressions(new, old):
        where = f"on {', '.join(lost)}, {basis}"
        return False, f"it loses over {PROMOTION_MARGIN} to policy {incumbent.id} {where}"
    won = beats(new, old)
    return won, f"it {'beats' if won else 'is no better than'} policy {incumbent.id} {basis}"


def retrain(
    owner: Owner,
    settings: Settings,
    *,
    weights: Weights | None = None,
    pruner: str | None = None,
    force: bool = False,
) -> Retrained:
    """New `weights` or a new `pruner` reselect the rows, and take effect only with promotion."""
    with owner.writing(), owner.retraining:
        with owner.folder.read() as catalog:
            problem = read_problem(owner, catalog, settings, pruner)
            previous, current = catalog.promoted, catalog.current
            incumbent = load_policy(catalog, current) if current and not force else None
            reselect = weights or (catalog.weights if pruner else None)
        workers = owner.trainers(settings.workers)
        candidate = workers.run(train, problem, reselect)
        steps = candidate.steps

        def played(policy: MemoryPolicy, seed: int) -> dict[str, Returns]:
            nonlocal steps
            returns = measure(workers, policy, problem.environments, problem.recipe.episodes, seed)
            steps += sum(task.steps for task in returns.values())
            return returns

        won, reason = True, "promotion was forced" if current else "it covers every task"
        if incumbent:
            won, reason = _contest(played, problem, candidate.policy, incumbent)
        returns = played(candidate.policy, derive(problem.seed, "report"))
        outcome = Retrained(candidate.policy, returns, False, reason, steps=steps)
        if not won:
            return outcome
        record = _promote(owner, problem, candidate, reselect, returns)
    if record is None:
        return replace(outcome, reason="new rows arrived while it trained")
    before = normalised(previous.returns, problem.records) if previous else {}
    lost = regressions(normalised(returns, problem.records), before)
    if lost and not incumbent:
        log.warning(
            "blast-agent: policy %d does worse than the last on %s", record.id, ", ".join(lost)
        )
    return Retrained(replace(candidate.policy, id=record.id), returns, True, reason, lost, steps)


def _promote(
    owner: Owner,
    problem: TrainingJob,
    candidate: Candidate,
    weights: Weights | None,
    returns: dict[str, Returns],
) -> PolicyRecord | None:
    """One transaction for the policy, its λ and its selection; None if it is already stale."""
    tasks, stand_ins = problem.records, problem.stand_ins(candidate.policy)
    with owner.folder.write() as catalog:
        if coverage_of(catalog.tasks) != coverage_of(tasks):
            return None
        last = catalog.promoted
        record = PolicyRecord(
            id=last.id + 1 if last else 1,
            file=catalog.save(candidate.policy.arrays),
            tasks=candidate.policy.tasks,
            covers=coverage_of(tasks),
            weights=weights or catalog.weights,
            recipe=problem.recipe,
            seed=problem.seed,
            returns=returns,
            stand_ins=stand_ins,
        )
        catalog.append(record)
        if budget := catalog.budget:
            catalog.forget_old_policies()
        catalog.set("weights", record.weights)
        for task in tasks:
            catalog.put_task(task, candidate.kept[task.name])
        live, drawn = map(catalog.latest_measurement, ("live_learner", "memory_policy"))
        # One step on if need be: a curve has one value at each step.
        step = max(catalog.steps, live.step if live else 0, drawn.step + 1 if drawn else 0)
        draw_policy(owner, catalog, record, step)
        owner.dashboard.weights(step, record.weights, heuristic_names(tasks))
    if budget:
        owner.folder.sweep()
    return record


def draw_policy(owner: Owner, catalog: Catalog, policy: PolicyRecord, step: int) -> None:
    point = Measurement(
        source="memory_policy", step=step, current_task=policy.tasks[-1], returns=policy.returns
    )
    catalog.append(point)
    owner.dashboard.measurement(point, catalog.tasks)


def ensure_policy(owner: Owner, settings: Settings) -> None:
    """Retrain unless the promoted policy covers every task."""
    with owner.retraining:
        with owner.folder.read() as catalog:
            if catalog.current:
                return
        retrain(owner, settings)
