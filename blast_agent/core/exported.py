"""Adding an export of the global buffer to a folder, as the tasks that it holds."""

import logging
from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np

from blast_agent.core.commit import SavedRevision
from blast_agent.core.consolidation import UNSAVED_POOL
from blast_agent.core.experience import Experience
from blast_agent.core.intake import Sources
from blast_agent.core.tasks import PlannedTask
from blast_agent.data.datasets import Dataset
from blast_agent.data.exports import ExportedTask
from blast_agent.data.names import listed
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import rows_of
from blast_agent.errors import BlastError
from blast_agent.settings import ConsolidationSettings, Settings
from blast_agent.store.arrays import ArrayFiles
from blast_agent.store.records import Task, TaskRecord

_SELECTING = {*ConsolidationSettings.model_fields, "heuristics", "pruner"}


@dataclass(frozen=True)
class Restorable:
    """What an export holds of a task beside its rows. `spaces` encode its probes."""

    record: TaskRecord
    exported: ExportedTask
    spaces: Spaces


@dataclass(frozen=True)
class Addition:
    """One task that a call of `add` brings."""

    planned: PlannedTask
    sources: Sources
    settings: Settings
    restorable: Restorable | None = None  # if nothing calls for consolidating its rows again


def additions(
    planned: PlannedTask, sources: Sources, settings: Settings, chosen: Set[str]
) -> list[Addition]:
    """Read the data: it is one task, unless it is an export.

    `chosen` names the settings that the caller gave.
    """
    dataset = sources.dataset()
    if dataset is None or not dataset.tasks:
        return [Addition(planned, replace(sources, data=dataset), settings)]

    names = _names(planned.task.name, dataset)
    told = {key: value for key, value in planned.task if key != "name" and value is not None}
    is_described = bool(told or planned.env or sources.agent is not None)
    if len(names) > 1:
        if is_described:
            raise BlastError(
                f"this export holds the tasks {listed(names)}, which one env, agent, reference or "
                "task_params cannot describe: leave that out"
            )
        logging.getLogger("blast_agent").warning(
            "blast-agent: this export holds several tasks, which are added as %s", listed(names)
        )
    if not chosen & {"prune", "keep"}:
        settings = settings.updated(prune=0.0)  # these rows have been pruned once already

    found = []
    for name, exported in zip(names, dataset.tasks, strict=True):
        task, restorable = Task.parse({"name": name}), None
        if exported.record and dataset.spaces:
            record = TaskRecord.parse({**exported.record, "name": name, "pool": UNSAVED_POOL})
            task = Task.parse({key: getattr(record, key) for key in Task.model_fields})
            if not is_described and not chosen & _SELECTING:
                restorable = Restorable(record, exported, dataset.spaces)
        if planned.env:  # it takes the place of the environment that the export describes
            task = planned.task.updated(own_reference=task.own_reference)
        rows = Dataset(rows_of(dataset.columns, exported.positions), dataset.spaces)
        part = PlannedTask(task.updated(**told), planned.env)
        found.append(Addition(part, replace(sources, data=rows), settings, restorable))
    return found


def _names(given: str, dataset: Dataset) -> list[str]:
    if len(dataset.tasks) == 1:
        return [given]
    return [task.name or f"{given}-{number}" for number, task in enumerate(dataset.tasks)]


def check_restorable(restorable: Restorable, experience: Experience) -> None:
    """Refuse probes that do not belong to the rows, as when an export has been edited."""
    record, probes, spaces = restorable.record, restorable.exported.probe_actions, experience.spaces
    fits = spaces.discrete == restorable.spaces.discrete
    fits = fits and spaces.action_choices == restorable.spaces.action_choices
    if probes is not None:
        rows_and_width = (len(restorable.exported.positions), restorable.spaces.action_size)
        fits = fits and probes.dtype == np.int8 and probes.ndim == 3
        fits = fits and probes.shape[::2] == rows_and_width
        fits = fits and len(record.probe_spread) == spaces.feature_size
    if not fits:
        raise BlastError(
            f"the probes that were exported with task {record.name!r} do not fit its rows or this "
            "folder: pass --prune 0 (prune=0) to consolidate its rows again"
        )


def restore_to_files(
    restorable: Restorable, experience: Experience, files: ArrayFiles
) -> SavedRevision:
    """The task as `compact` would have left it, with its labels, scores and reference."""
    record, exported = restorable.record, restorable.exported
    assert experience.rows is not None
    scores = {name: values.astype(np.float32) for name, values in exported.scores.items()}
    pool = replace(experience.rows, scores=scores)
    if exported.probe_actions is not None:
        probes = experience.spaces.converted_probes(exported.probe_actions, restorable.spaces)
        pool = replace(pool, probe_actions=probes)
    record = record.updated(
        revision=1,
        blends_adopted=0,
        rows_kept=len(pool),
        pool_rows=len(pool),
        heuristics=tuple(name for name in record.heuristics if name in scores),
        frozen=True,
        pool=files.save_rows(pool),
    )
    return SavedRevision(record, np.arange(len(pool)), scores, len(pool), None)
