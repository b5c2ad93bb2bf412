"""The tasks in a `buffer.hdf5` that `export` wrote."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from blast_agent.data.loading import MAX_VALUES, value_count
from blast_agent.data.names import COMPLETE
from blast_agent.data.transitions import Array, each, rows_of
from blast_agent.errors import BlastError


@dataclass(frozen=True)
class ExportedTask:
    """One task of an export. Those of 0.3.0 and before have no record and no probes."""

    name: str | None  # None if the columns were copied out of the file without its attributes
    positions: Array  # of its rows in the file
    record: dict[str, Any] | None
    scores: dict[str, Array]
    probe_actions: Array | None


def is_export(source: Mapping[str, Any]) -> bool:
    return source.keys() >= {*COMPLETE, "task_ids"}


def exported_tasks(source: Mapping[str, Any], row_count: int, what: str) -> list[ExportedTask]:
    attributes = getattr(source, "attrs", {})
    names = json.loads(attributes.get("tasks", "null"))
    records = json.loads(attributes.get("records", "null"))
    extras = {"task_ids": source["task_ids"]}
    if records:
        extras |= {name: source.get(name, {}) for name in ("scores", "probe_actions")}
    if value_count(extras) > MAX_VALUES:
        raise BlastError(f"{what} holds more than {MAX_VALUES:,} values")
    extras = each(np.asarray, extras)

    task_ids, scores = extras["task_ids"], extras.get("scores", {})
    for name, array in {"task_ids": task_ids, **scores}.items():
        if array.shape != (row_count,) or not np.isfinite(array).all():
            raise BlastError(f"{what}: {name} should hold one number for each row")
    if names and not np.isin(task_ids, np.arange(len(names))).all():
        raise BlastError(f"{what}: task_ids should be from 0 to {len(names) - 1}")

    tasks = []
    for number in np.unique(task_ids).astype(int).tolist():
        positions = np.flatnonzero(task_ids == number)
        task = ExportedTask(
            name=names[number] if names else None,
            positions=positions,
            record=records[number] if records else None,
            scores=rows_of(scores, positions),
            probe_actions=extras.get("probe_actions", {}).get(str(number)),
        )
        tasks.append(task)
    return tasks
