"""Removing, renaming and merging tasks, and going back to a policy. Each is one transaction."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from blast_agent.core.budget import check_budget, enforce_budget
from blast_agent.core.tasks import under_folder_budget
from blast_agent.data.columns import widened_for
from blast_agent.errors import BlastError, unknown
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import (
    Archived,
    Failure,
    Measurement,
    PolicyRecord,
    Task,
    TaskRecord,
    TrialRecord,
)
from blast_agent.store.widening import widen_actions
from blast_agent.task_names import spelled_as


def known_name(catalog: Catalog, name: str) -> str:
    """As the folder spells it, among the tasks and the pending ones."""
    names = [*dict.fromkeys([*catalog.revisions, *(entry.task.name for entry in catalog.pending)])]
    if (spelled := spelled_as(name, names)) not in names:
        raise BlastError(unknown("task", name, names))
    return spelled


def remove(catalog: Catalog, name: str) -> list[int]:
    """Delete all that the folder holds of a task. Returns the ids of the policies that knew it."""
    policies = [policy.id for policy in catalog.policies if name in policy.tasks]
    catalog.set("last_policy_id", catalog.last_policy_id)  # so that no id is used twice
    catalog.set("train_from_scratch", True)
    catalog.mark_consolidated([entry for entry in catalog.pending if entry.task.name == name])

    def other_task(task: TaskRecord) -> TaskRecord | None:
        if task.split_from == name:
            return task.model_copy(update={"split_from": None})
        return None if task.name == name else task

    def other_returns(point: Measurement) -> Measurement | None:
        returns = {task: played for task, played in point.returns.items() if task != name}
        return None if point.current_task == name else point.updated(returns=returns)

    catalog.rewrite(TaskRecord, other_task)
    catalog.rewrite(Measurement, other_returns)
    catalog.rewrite(PolicyRecord, lambda policy: None if policy.id in policies else policy)
    catalog.rewrite(TrialRecord, lambda trial: None if name in trial.covers else trial)
    catalog.rewrite(Failure, lambda failure: None if failure.task == name else failure)
    catalog.set_events(Archived, [one for one in catalog.events(Archived) if one.task != name])
    catalog.rename_recognised(name, None)
    catalog.set("early_stop", None)
    position, checkpoint = catalog.stream_position, catalog.checkpoint
    if position.task == name:
        catalog.set("stream_position", position.model_copy(update={"task": None}))
        if checkpoint and checkpoint.visit == position.visits:  # it holds that visit's rows
            catalog.set("checkpoint", None)
    return policies


def rename(catalog: Catalog, old: str, new: str) -> str:
    """Returns the new name, without its outer spaces."""
    new = Task.parse({"name": new}).name.strip()
    pending = [entry.task.name for entry in catalog.pending]
    if old in pending:
        raise BlastError(f"task {old!r} has pending rows: `blast-agent consolidate` them first")
    others = [name for name in (*catalog.revisions, *pending) if name != old]
    if (taken := spelled_as(new, others)) in others:
        raise BlastError(f"there is already a task {taken!r}")

    def name(task: Any) -> Any:
        return new if task == old else task

    def keys(by_task: Mapping[str, Any]) -> dict[str, Any]:
        return {name(task): value for task, value in by_task.items()}

    def of_task(task: TaskRecord) -> TaskRecord:
        blend = task.blend and task.blend.updated(shares=keys(task.blend.shares))
        return task.updated(name=name(task.name), split_from=name(task.split_from), blend=blend)

    def of_policy(policy: PolicyRecord) -> PolicyRecord:
        by_task = ("covers", "kept_for", "returns", "estimates", "choosing_scores")
        return policy.updated(
            tasks=[name(task) for task in policy.tasks],
            confusions=[(name(one), name(other)) for one, other in policy.confusions],
            **{field: keys(getattr(policy, field)) for field in by_task},
        )

    def of_point(point: Measurement) -> Measurement:
        return point.updated(current_task=name(point.current_task), returns=keys(point.returns))

    if stop := catalog.early_stop:
        catalog.set("early_stop", stop.updated(covers=keys(stop.covers)))
    catalog.rewrite(TaskRecord, of_task)
    catalog.rewrite(PolicyRecord, of_policy)
    catalog.rewrite(Measurement, of_point)
    catalog.rewrite(TrialRecord, lambda trial: trial.updated(covers=keys(trial.covers)))
    catalog.rewrite(Failure, lambda failure: failure.updated(task=name(failure.task)))
    catalog.set_events(Archived, [a.updated(task=name(a.task)) for a in catalog.events(Archived)])
    catalog.rename_recognised(old, new)
    if (position := catalog.stream_position).task == old:
        catalog.set("stream_position", position.updated(task=new))
    return new


def require_finished(other: Catalog) -> None:
    """Refuse to merge a memory that would lose rows on the way, or has none."""
    if other.pending:
        raise BlastError(f"{other.path} has pending rows: `blast-agent consolidate` them first")
    if not other.tasks:
        raise BlastError(f"{other.path} holds no task yet")


def _new_tasks(catalog: Catalog, other: Catalog) -> list[TaskRecord]:
    """Those of `other` that `catalog` lacks. Every clash of names is refused at once."""
    own = {task.name: task for task in catalog.tasks}
    names, new, clashes = [*own, *(entry.task.name for entry in catalog.pending)], [], []
    for task in other.tasks:
        name = spelled_as(task.name, names)
        if name not in names:
            new.append(task)
        elif name not in own or not _holds_rows_of(own[name], task):
            clashes.append(name)
    if clashes:
        raise BlastError(
            f"both memories have {', '.join(map(repr, clashes))}, with different rows: "
            "rename or remove one of each pair first"
        )
    return new


def _holds_rows_of(own: TaskRecord, other: TaskRecord) -> bool:
    return own.pool == other.pool or (bool(other.digests) and {*other.digests} <= {*own.digests})


def merge(catalog: Catalog, other: Catalog) -> list[str]:
    """Copy the tasks of `other`, with their selections and archives. Returns their names."""
    new, theirs = _new_tasks(catalog, other), other.spaces
    if not catalog.tasks:
        catalog.set("spaces", theirs)
        if catalog.get("settings") is None:
            catalog.set("settings", other.settings)
    elif catalog.spaces.actions_inferred and theirs.actions_inferred:
        joined = widened_for(catalog.spaces, theirs.extreme_actions)
        theirs.require(joined, str(catalog.path))
        widen_actions(catalog, joined)
    elif theirs.actions_inferred:
        theirs.require(catalog.spaces, str(catalog.path))
    else:
        catalog.spaces.require(theirs, str(other.path))
        widen_actions(catalog, theirs)
    spaces, settings = catalog.spaces, under_folder_budget(catalog, catalog.settings)
    names = [task.name for task in new]
    check_budget(settings, spaces, [*catalog.revisions, *names])

    for task in new:
        pool = other.pool(task)
        if spaces != theirs:
            pool = replace(pool, probe_actions=spaces.converted_probes(pool.probe_actions, theirs))
        catalog.put_task(task.updated(pool=catalog.arrays.save_rows(pool)), other.kept(task))
        catalog.set("steps", catalog.steps + task.rows_seen)
    for entry in other.events(Archived):
        if entry.task in names:
            for file in filter(None, (entry.rows, entry.agent)):
                catalog.arrays.save(other.arrays.load(file, f"the archive of {entry.task!r}"))
            catalog.note(entry)
    for failure in other.failures:
        if failure.task in names:
            catalog.append(failure)
    enforce_budget(catalog, settings.training)
    return names


def roll_back(catalog: Catalog, policy_id: int) -> PolicyRecord:
    """Promote a stored policy again. If it knows every task, it stays until their rows change."""
    record = catalog.policy(policy_id)
    catalog.load_policy(record)  # a damaged one must not displace a sound one
    if set(record.tasks) == catalog.revisions.keys():
        record = record.updated(kept_for=catalog.revisions)
    catalog.rewrite(PolicyRecord, lambda policy: None if policy.id == policy_id else policy)
    catalog.append(record)
    return record
