"""The state of a run folder as plain data: what `--json` prints and the tables show."""

from collections.abc import Mapping, Sequence
from typing import Any

from blast_agent.core.retention import (
    forgetting_loss,
    normalised,
    relative,
    retention,
    sequential_forgetting,
)
from blast_agent.reporting.diagnosis import diagnosis, verdict
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import (
    Boundary,
    Failure,
    InboxEntry,
    PolicyRecord,
    Returns,
    Start,
    TaskRecord,
    TrialRecord,
    coverage_of,
    heuristic_names,
)

Summary = dict[str, Any]


def performance(
    returns: Mapping[str, Returns], tasks: Sequence[TaskRecord], current: str
) -> Summary:
    scores, unclipped = normalised(returns, tasks), relative(returns, tasks)
    return {
        "returns": {
            name: played.model_dump()
            | {"normalised": scores.get(name), "relative": unclipped.get(name)}
            for name, played in returns.items()
        },
        "retention": retention(scores),
        "relative_return": retention(unclipped),
        "chi_T": forgetting_loss(scores),
        "chi_j": sequential_forgetting(scores, current),
    }


def why_pending(entry: InboxEntry, failures: Sequence[Failure]) -> str:
    """One sentence on an entry of the inbox, with what the user can do about it."""
    opening = f"{entry.rows:,} rows of task {entry.task.name!r} are pending"
    errors = [failure.message for failure in failures if failure.entry == entry.id]
    if errors:
        opening += f" ({errors[-1]})"
    if functions := entry.settings.user_functions:
        return (
            f"{opening}. They need your {' and '.join(functions)}: pass "
            f"{'them' if len(functions) > 1 else 'it'} to `blast-agent consolidate` or "
            "`Memory.consolidate`."
        )
    if errors:
        return (
            f"{opening}. `blast-agent consolidate` tries again; to give them up, "
            f"delete inbox/{entry.id}.safetensors."
        )
    return f"{opening}. They are consolidated by the writer, or by the next command to need them."


def _pending(catalog: Catalog) -> list[Summary]:
    failures = catalog.failures
    return [
        {
            "name": entry.task.name,
            "rows": entry.rows,
            "needs": entry.settings.user_functions,
            "note": why_pending(entry, failures),
        }
        for entry in catalog.pending
    ]


def problems_in(catalog: Catalog) -> list[str]:
    _, damaged = catalog.inbox.read()
    unreadable = [f"inbox/{path.name} is damaged, and its rows cannot be read" for path in damaged]
    return [*map(str, catalog.failures), *unreadable]


def _policy(policy: PolicyRecord, tasks: Sequence[TaskRecord], stale: bool) -> Summary:
    return {
        "id": policy.id,
        "tasks": list(policy.tasks),
        "stale": stale,
        "rolled_back": policy.kept_for == coverage_of(tasks),
        "estimates": {
            name: one.model_dump() | {"low": one.is_low} for name, one in policy.estimates.items()
        },
        "confusions": [list(pair) for pair in policy.confusions],
        "recipe": policy.recipe.model_dump(mode="json"),
        **performance(policy.returns, tasks, policy.tasks[-1]),
    }


def _policies(catalog: Catalog, tasks: Sequence[TaskRecord]) -> list[Summary]:
    stored = catalog.policies
    return [
        {
            "id": policy.id,
            "tasks": list(policy.tasks),
            "retention": retention(normalised(policy.returns, tasks)),
            "promoted": policy is stored[-1],
        }
        for policy in sorted(stored, key=lambda policy: policy.id)
    ]


def _trial(trial: TrialRecord) -> Summary:
    figures = trial.model_dump(include={"loss", "surplus", "covers", "screening", "steps"})
    return {"weights": trial.weights.shares, "tilt": trial.weights.tilt, **figures}


def _bytes(catalog: Catalog) -> dict[str, int]:
    size, checkpoint = catalog.arrays.size, catalog.checkpoint
    return {
        "pools": sum(size(task.pool) for task in catalog.tasks),
        "policies": sum(map(size, {policy.file for policy in catalog.policies})),
        "inbox": sum(catalog.inbox.files.size(entry.id) for entry in catalog.pending),
        "checkpoint": size(checkpoint.file) if checkpoint else 0,
        "archive": sum(map(size, catalog.archive_files)),
        "logs": catalog.log_bytes,
    }


def summarise(
    catalog: Catalog,
    writer: str | None = None,
    policy: PolicyRecord | None = None,
) -> Summary:
    """`policy` defaults to the promoted one, with what was measured at its promotion."""
    tasks, pending, policy = catalog.tasks, _pending(catalog), policy or catalog.promoted
    names, weights, budget = heuristic_names(tasks), catalog.weights, catalog.budget
    memory_policy, live_learner = None, None
    if policy:
        stale = bool(pending) or policy.covers != coverage_of(tasks)
        memory_policy = _policy(policy, tasks, stale)
    if live := catalog.latest_measurement("live_learner", complete=True):
        live_learner = {"step": live.step, **performance(live.returns, tasks, live.current_task)}
    covered, failures = policy.covers if policy else {}, catalog.failures
    summary = {
        "format": catalog.version,
        "steps": catalog.steps,
        "writer": writer,
        "pending": pending,
        "problems": problems_in(catalog),
        "tasks": [
            task.model_dump(mode="json", exclude={"probe_spread", "digests", "signature"})
            | {
                "reference": task.reference,
                "learned": task.learned,
                "shortfall": diagnosis(
                    task, memory_policy, failures, covered.get(task.name) != task.revision
                ),
            }
            for task in tasks
        ],
        "memory_policy": memory_policy,
        "confusions": memory_policy["confusions"] if memory_policy else [],
        "policies": _policies(catalog, tasks),
        "live_learner": live_learner,
        "weights": dict(zip(names, weights.over(names).tolist(), strict=True)) if names else {},
        "tilt": weights.tilt_over(names),
        "trials": [_trial(trial) for trial in catalog.trials],
        "tuning_steps": catalog.tuning_steps,
        "early_stop": stop.reason if (stop := catalog.early_stop) else None,
        "boundaries": [event.model_dump() for event in catalog.events(Boundary)],
        "starts": [event.model_dump() for event in catalog.events(Start)],
        "budget": budget.model_dump(exclude_none=True) if budget else None,
        "bytes": _bytes(catalog),
        "settings": catalog.settings.model_dump(mode="json"),
        "stream": catalog.get("stream"),
    }
    return {"verdict": verdict(summary), **summary}
