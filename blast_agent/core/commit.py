"""Writing a job's result to the folder, unless what the job started from has changed."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from blast_agent.core import loop
from blast_agent.core.budget import Shrunk, enforce_budget
from blast_agent.core.consolidation import UNSAVED_POOL
from blast_agent.core.experience import Experience
from blast_agent.core.promotion import Evaluated
from blast_agent.core.training import TrainingJob
from blast_agent.data.transitions import Array
from blast_agent.errors import FolderBusyError, StaleError
from blast_agent.sb3.agents import AgentFile, AgentSnapshot
from blast_agent.sb3.stored_agents import stored
from blast_agent.selection.weights import Weights
from blast_agent.store.arrays import ArrayFiles
from blast_agent.store.catalog import Catalog
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import (
    Archived,
    Coverage,
    InboxEntry,
    Measurement,
    PolicyRecord,
    Returns,
    TaskRecord,
    TrialRecord,
    coverage_of,
)


@dataclass(frozen=True)
class Basis:
    """The task revisions and the λ that a job started from."""

    revisions: Coverage
    weights: Weights

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        return cls(catalog.revisions, catalog.weights)


def commit[T](
    folder: RunFolder,
    change: Callable[[Catalog], T],
    basis: Basis | None = None,
    patience: float = 0,
) -> T:
    """Apply `change` in one transaction. Raises `StaleError` if `basis` no longer holds.

    While readers are in the way, it tries again for `patience` seconds.
    """
    deadline = time.monotonic() + patience
    while True:
        try:
            with folder.write() as catalog:
                if basis is not None and basis != Basis.of(catalog):
                    raise StaleError("the rows or λ changed while the job ran")
                return change(catalog)
        except FolderBusyError:
            if time.monotonic() >= deadline:
                raise


@dataclass(frozen=True)
class SavedRevision:
    """A consolidated task whose files are written, but not yet named by the catalog."""

    record: TaskRecord
    kept: Array
    scores: dict[str, Array]
    new_rows: int
    archived: Archived | None
    disagreement: str | None = None


def consolidate_to_files(
    experience: Experience, weights: Weights, files: ArrayFiles
) -> SavedRevision:
    """Run in a worker, which writes the pool itself so that no copy of it has to travel."""
    done = loop.consolidate(experience, weights)
    archived = None
    if experience.settings.archive and done.local_buffer:
        agent = done.local_policy
        if isinstance(agent, AgentFile):
            agent = agent.snapshot(experience.spaces)
        description, agent_file = None, None
        if isinstance(agent, AgentSnapshot):
            description, weights_by_name = stored(agent)
            agent_file = files.save(weights_by_name)
        archived = Archived(
            task=experience.task.name,
            step=0,  # known at the commit
            rows=files.save_rows(done.local_buffer),
            agent=agent_file,
            description=description,
        )
    pool = done.revision.pool
    record = done.revision.record.updated(pool=files.save_rows(pool))
    kept, new_rows = done.revision.kept, len(done.local_buffer)
    return SavedRevision(record, kept, pool.scores, new_rows, archived, done.disagreement)


def add_revision(
    catalog: Catalog, experience: Experience, saved: SavedRevision, entries: Sequence[InboxEntry]
) -> tuple[int, Shrunk]:
    """Add a task from `entries` of the inbox, or without any from `add`.

    Returns its step, and what the budget did to make room.
    """
    settings, name = experience.settings, saved.record.name
    entry = entries[-1] if entries else None
    for piece in entries:
        if piece.task.name != name and not piece.detected:
            catalog.put_recognised(piece.visit, piece.task.name, name, after_step=catalog.steps)
    step = entry.step if entry else catalog.steps + saved.new_rows
    catalog.put_task(saved.record, saved.kept)
    catalog.set("spaces", experience.spaces)
    catalog.set("steps", max(step, catalog.steps))
    if entry or catalog.get("settings") is None:
        catalog.set("settings", entry.settings if entry else settings)
    if saved.archived:
        catalog.note(saved.archived.updated(step=step))
    if settings.budget:
        catalog.set("budget", settings.budget if settings.budget.is_limit else None)
    shrunk = enforce_budget(catalog, settings.training)
    if entry:
        if entry.change:
            catalog.note(entry.change)
        if entry.stream and entry.stream.visits >= catalog.stream_position.visits:
            catalog.set("stream_position", entry.stream.updated(task=name))
        catalog.mark_consolidated(entries)
    return step, shrunk


def _policy_point(policy: PolicyRecord, step: int) -> Measurement:
    return Measurement(
        source="memory_policy", step=step, current_task=policy.tasks[-1], returns=policy.returns
    )


def promote(
    catalog: Catalog, job: TrainingJob, evaluated: Evaluated, weights: Weights | None
) -> tuple[PolicyRecord, Measurement]:
    """Add the policy together with its λ and its selection of rows, and a point of its curve."""
    candidate = evaluated.candidate
    record = PolicyRecord(
        id=catalog.last_policy_id + 1,
        file=catalog.arrays.save(candidate.policy.arrays),
        tasks=candidate.policy.tasks,
        covers=coverage_of(job.records),
        weights=weights or catalog.weights,
        recipe=job.recipe,
        seed=job.seed,
        returns=evaluated.returns,
        estimates=evaluated.assessment.estimates,
        confusions=evaluated.assessment.confusions,
        choosing_scores=candidate.scores,
    )
    catalog.append(record)
    catalog.set("train_from_scratch", False)
    if catalog.budget:
        catalog.forget_old_policies()
    catalog.set("weights", record.weights)
    has_new_pools = any(task.pool == UNSAVED_POOL for task in job.records)
    for task in job.tasks:
        stored = task.record
        if stored.pool == UNSAVED_POOL:  # a blend has labelled it anew
            stored = stored.updated(pool=catalog.arrays.save_rows(task.pool))
        catalog.put_task(stored, candidate.kept[stored.name])
    if has_new_pools:
        enforce_budget(catalog, job.recipe)

    steps = [catalog.steps]
    if live := catalog.latest_measurement("live_learner"):
        steps.append(live.step)
    if previous := catalog.latest_measurement("memory_policy"):
        steps.append(previous.step + 1)  # a curve has one value at each step
    point = _policy_point(record, max(steps))
    catalog.append(point)
    return record, point


def add_trials(catalog: Catalog, trials: Sequence[TrialRecord], other_steps: int = 0) -> int:
    """Add trials, and count their simulator steps. Returns how many trials there now are."""
    for trial in trials:
        catalog.append(trial)
    steps = other_steps + sum(trial.steps for trial in trials)
    catalog.set("tuning_steps", catalog.tuning_steps + steps)
    return len(catalog.trials)


def add_curve_point(catalog: Catalog, point: Measurement, visit: str) -> list[Measurement]:
    """Add a point of the live learner, and repeat the memory policy's figures beside it."""
    points = [point.of_task(catalog.recognised_as(visit) or point.current_task)]
    policy, previous = catalog.current, catalog.latest_measurement("memory_policy")
    if policy and (previous is None or previous.step < point.step):
        points.append(_policy_point(policy, point.step))
    for added in points:
        catalog.append(added)
    return points


def add_baselines(
    catalog: Catalog, records: Sequence[TaskRecord], policy_returns: dict[str, Returns]
) -> None:
    """Replace the records of tasks that have been measured late, and the policy's returns."""
    for record in records:
        catalog.put_task(record, catalog.kept(record))
    if policy := catalog.promoted:
        estimates = {
            name: one for name, one in policy.estimates.items() if name not in policy_returns
        }
        catalog.put_policy(
            policy.updated(returns=policy.returns | policy_returns, estimates=estimates)
        )


def compact(catalog: Catalog) -> int:
    """Replace each pool with its kept rows. Returns how many rows that deletes."""
    deleted = sum(task.pool_rows - task.rows_kept for task in catalog.tasks)
    for task in catalog.tasks:
        rows = catalog.kept_rows(task)
        task = task.updated(pool=catalog.arrays.save_rows(rows), pool_rows=len(rows), frozen=True)
        catalog.put_task(task, np.arange(len(rows)))
    return deleted
