"""Keeping a memory within its budget, at the expense of the tasks that it retains best."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from blast_agent.core.consolidation import selection_rng
from blast_agent.core.retention import normalised
from blast_agent.data.episodes import windows
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError, DamagedError
from blast_agent.policy.memory_policy import policy_bytes
from blast_agent.recipe import Recipe
from blast_agent.selection.pruners import rare_rows, select, tilted
from blast_agent.settings import Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import TaskRecord

NEED_OF_FORGOTTEN = 5.0  # a task that is wholly forgotten, beside 1 for one that is retained
_NEW_TASK_RETENTION = 0.9  # assumed until measured: rows given up do not come back
_LEAST_ROWS = 100
_LEAST_ROW_BYTES = 60_000
_HEADER_BYTES = 4096  # more than that of a pool's file


def check_budget(settings: Settings, spaces: Spaces) -> None:
    if settings.budget and (settings.budget.rows or math.inf) < _LEAST_ROWS:
        raise BlastError(
            f"a budget of {settings.budget} could not retain a task: "
            f"give at least {_LEAST_ROWS} rows, or bytes such as 50MB"
        )
    least = policy_bytes(spaces, settings.training, 1) + _LEAST_ROW_BYTES
    if settings.budget and (settings.budget.bytes or math.inf) < least:
        raise BlastError(
            f"a budget of {settings.budget} leaves too little beside the memory policy, which "
            f"counts too: give at least {math.ceil(least / 1000)}kB, or a number of rows"
        )


def shares(sizes: Array, needs: Array, total: float) -> Array:
    """Split `total` by need. What a task is too small to use goes to the others."""
    given = np.zeros(len(sizes))
    order = np.argsort(sizes / needs)
    for position, task in enumerate(order):
        given[task] = min(sizes[task], total * needs[task] / needs[order[position:]].sum())
        total -= given[task]
    return given


def _needs(catalog: Catalog, tasks: Sequence[TaskRecord]) -> Array:
    retained: dict[str, float] = {}
    if policy := catalog.promoted:
        retained = policy.stand_ins | normalised(policy.returns, tasks)
    retention = np.array([retained.get(task.name, _NEW_TASK_RETENTION) for task in tasks])
    return np.asarray(1 + (NEED_OF_FORGOTTEN - 1) * (1 - retention))


def _shrink(catalog: Catalog, task: TaskRecord, count: int) -> None:
    """Cut a pool to `count` rows. Unselected rows go first, then those that λ likes least."""
    pool, kept = catalog.pool(task), catalog.kept(task)
    if count >= len(kept):
        staying, at_risk = kept, np.setdiff1d(np.arange(len(pool)), kept)
    else:
        staying, at_risk = kept[:0], kept
    if count > len(staying):
        rows = pool[at_risk]
        rng, groups = selection_rng(task.seed, task.name), windows(rows, task.window)
        room = count - len(staying)
        rare = rare_rows(rows, task.rows_seen, room, tilted)
        spared = select(rows.scores, catalog.weights, tilted, room, rng, groups, rare)
        staying = np.union1d(staying, at_risk[spared])
    kept = np.flatnonzero(np.isin(staying, kept))
    file = catalog.arrays.save_rows(pool[staying])
    catalog.put_task(task.updated(pool=file, pool_rows=count, rows_kept=len(kept)), kept)


def enforce_budget(catalog: Catalog, recipe: Recipe) -> int:
    """Shrink the pools, within a consolidation's transaction. Returns the rows deleted."""
    budget, tasks = catalog.budget, catalog.tasks
    if budget is None:
        return 0
    catalog.forget_old_policies()
    rows = np.array([task.pool_rows for task in tasks])
    if budget.bytes:
        row_cost = np.array([catalog.arrays.size(task.pool) or 1 for task in tasks]) / rows
        # A later call may train with the default recipe, whose policy must fit too.
        policy = max(policy_bytes(catalog.spaces, r, len(tasks)) for r in (recipe, Recipe()))
        room = budget.bytes - policy - _HEADER_BYTES * len(tasks)
    else:
        row_cost, room = np.ones(len(tasks)), budget.rows or 0
    # Every task keeps its first row whatever happens.
    spare = shares((rows - 1) * row_cost, _needs(catalog, tasks), max(room - row_cost.sum(), 0))
    counts = 1 + (spare / row_cost + 1e-6).astype(int)
    deleted = 0
    for task, count in zip(tasks, counts.tolist(), strict=True):
        if count < task.pool_rows:
            with suppress(DamagedError):  # reading that task says so; the new rows must be saved
                _shrink(catalog, task, count)
                deleted += task.pool_rows - count
    return deleted
