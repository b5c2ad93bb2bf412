"""The state of a run folder as plain data: what `--json` prints and the tables show."""

from collections.abc import Mapping, Sequence
from typing import Any

from blast_agent.core.retention import (
    forgetting_loss,
    normalised,
    retention,
    sequential_forgetting,
)
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import (
    Boundary,
    PolicyRecord,
    Returns,
    Start,
    TaskRecord,
    coverage_of,
)

Summary = dict[str, Any]


def heuristic_names(tasks: Sequence[TaskRecord]) -> list[str]:
    return sorted({name for task in tasks for name in task.heuristics})


def performance(
    returns: Mapping[str, Returns], tasks: Sequence[TaskRecord], current: str
) -> Summary:
    scores = normalised(returns, tasks)
    return {
        "returns": {n: r.model_dump() | {"normalised": scores.get(n)} for n, r in returns.items()},
        "retention": retention(scores),
        "chi_T": forgetting_loss(scores),
        "chi_j": sequential_forgetting(scores, current),
    }


def summarise(
    catalog: Catalog,
    policy: PolicyRecord | None = None,
    returns: Mapping[str, Returns] | None = None,
) -> Summary:
    """`policy` and its `returns` default to the promoted one and those measured at promotion."""
    tasks, policy = catalog.tasks, policy or catalog.promoted
    live = catalog.latest_measurement("live_learner")
    names, weights = heuristic_names(tasks), catalog.weights
    memory_policy = policy and {
        "id": policy.id,
        "tasks": list(policy.tasks),
        "stale": policy.covers != coverage_of(tasks),
        "stand_ins": policy.stand_ins,
        "recipe": policy.recipe.model_dump(mode="json"),
        **performance(policy.returns if returns is None else returns, tasks, policy.tasks[-1]),
    }
    return {
        "format": catalog.version,
        "steps": catalog.steps,
        "tasks": [
            task.model_dump(mode="json", exclude={"probe_spread"})
            | {"reference": task.reference, "learned": task.learned}
            for task in tasks
        ],
        "memory_policy": memory_policy,
        "live_learner": live
        and {"step": live.step, **performance(live.returns, tasks, live.current_task)},
        "weights": dict(zip(names, weights.over(names).tolist(), strict=True)) if names else {},
        "tilt": weights.tilt_over(names),
        "trials": [
            {
                "weights": t.weights.shares,
                "tilt": t.weights.tilt,
                "loss": t.loss,
                "covers": t.covers,
                "screening": t.screening,
                "steps": t.steps,
            }
            for t in catalog.trials
        ],
        "tuning_steps": catalog.tuning_steps,
        "boundaries": [event.model_dump() for event in catalog.events(Boundary)],
        "starts": [event.model_dump() for event in catalog.events(Start)],
        "budget": budget.model_dump(exclude_none=True) if (budget := catalog.budget) else None,
        "bytes": {
            "pools": sum(catalog.size(task.pool) for task in tasks),
            "policies": sum(map(catalog.size, {policy.file for policy in catalog.policies})),
            "checkpoint": catalog.size(saved.file) if (saved := catalog.checkpoint) else 0,
            "archive": sum(map(catalog.size, catalog.archive_files)),
            "logs": catalog.log_bytes,
        },
        "settings": catalog.settings.model_dump(mode="json"),
        "stream": catalog.get("stream"),
    }
