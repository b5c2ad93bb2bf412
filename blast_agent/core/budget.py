"""Keeping a memory within its budget, at the expense of the tasks that it retains best."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from blast_agent.core.consolidation import selection_rng
from blast_agent.data.episodes import windows
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError, DamagedError
from blast_agent.policy.memory_policy import policy_bytes
from blast_agent.recipe import Recipe
from blast_agent.schema import MAX_COUNT
from blast_agent.selection.pruners import rare_rows, select, tilted
from blast_agent.settings import Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import TaskRecord
from blast_agent.task_names import name_key

NEED_OF_FORGOTTEN = 5.0  # a task that is wholly forgotten, beside 1 for one that is retained
_NEW_TASK_RETENTION = 0.9  # assumed until measured: rows given up do not come back
LEAST_ROWS = 100  # for each task; fewer were not measured to retain one
_HEADER_BYTES = 4096  # more than that of a pool's file
_SMALL_COLUMNS_BYTES = 42  # of a row: its reward, returns, flags, counters and scores


@dataclass(frozen=True)
class Shrunk:
    deleted: int = 0  # rows
    exceeded: str | None = None  # why, if the pools are still over the budget


def _row_bytes(spaces: Spaces, settings: Settings) -> int:
    """A row has three observations and three actions."""
    observation = sum(math.prod(p.shape) * np.dtype(p.dtype).itemsize for p in spaces.parts)
    action = math.prod(spaces.action_shape) * np.dtype(spaces.action_dtype).itemsize
    probes = 0 if spaces.has_images else settings.probes_for(MAX_COUNT, spaces.motors)
    return 3 * (observation + action) + probes * spaces.action_size + _SMALL_COLUMNS_BYTES


def _policy_bytes(spaces: Spaces, recipe: Recipe, tasks: int) -> int:
    """A later call may train with the default recipe, whose policy must fit too."""
    return max(policy_bytes(spaces, one, tasks) for one in (recipe, Recipe()))


def check_budget(settings: Settings, spaces: Spaces, task_names: Iterable[str]) -> None:
    """Refuse a budget that leaves too few rows for each of these tasks."""
    budget, count = settings.budget, len({name_key(name) for name in task_names})
    if budget is None or not budget.is_limit:
        return
    tasks = "a task" if count == 1 else f"{count} tasks"
    refusal = f"a budget of {budget} could not retain {tasks}: give at least"
    if (budget.rows or math.inf) < LEAST_ROWS * count:
        raise BlastError(f"{refusal} {LEAST_ROWS * count:,} rows, bytes such as 50MB, or none")
    least = _policy_bytes(spaces, settings.training, count)
    least += count * (LEAST_ROWS * _row_bytes(spaces, settings) + _HEADER_BYTES)
    if (budget.bytes or math.inf) < least:
        raise BlastError(
            f"{refusal} {math.ceil(least / 1000)}kB, as the memory policy counts too; "
            "or a number of rows, or none"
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
        retained = {name: one.retention for name, one in policy.estimates.items()}
        retained |= policy.choosing_scores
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


def enforce_budget(catalog: Catalog, recipe: Recipe) -> Shrunk:
    """Shrink the pools, within a consolidation's transaction.

    Tasks that arrive during training cannot be refused, so each keeps `LEAST_ROWS` regardless.
    """
    budget = catalog.budget
    if budget is None:
        return Shrunk()
    catalog.forget_old_policies()
    tasks = catalog.tasks
    rows = np.array([task.pool_rows for task in tasks])
    if budget.bytes:
        row_cost = np.array([catalog.arrays.size(task.pool) or 1 for task in tasks]) / rows
        policy = _policy_bytes(catalog.spaces, recipe, len(tasks))
        room = budget.bytes - policy - _HEADER_BYTES * len(tasks)
    else:
        row_cost, room = np.ones(len(tasks)), budget.rows or 0
    least = np.minimum(rows, LEAST_ROWS)
    spare_room = room - least @ row_cost
    spare = shares((rows - least) * row_cost, _needs(catalog, tasks), max(spare_room, 0))
    counts = least + (spare / row_cost + 1e-6).astype(int)
    deleted = 0
    for task, count in zip(tasks, counts.tolist(), strict=True):
        if count < task.pool_rows:
            with suppress(DamagedError):  # reading that task says so; the new rows must be saved
                _shrink(catalog, task, count)
                deleted += task.pool_rows - count
    if spare_room >= 0:
        return Shrunk(deleted)
    return Shrunk(deleted, f"{budget} cannot hold the {LEAST_ROWS} rows that each task needs")
