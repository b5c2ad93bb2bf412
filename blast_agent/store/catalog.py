"""The catalog within one transaction, and the array files that it names."""

import json
import sqlite3
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions, nested_columns
from blast_agent.errors import BlastError
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.policy.transformer import TransformerPolicy
from blast_agent.schema import Schema
from blast_agent.selection.weights import Weights
from blast_agent.settings import Budget, Settings
from blast_agent.store.arrays import ArrayFiles
from blast_agent.store.inbox import Inbox
from blast_agent.store.migrations import upgraded_checkpoint, upgraded_policy
from blast_agent.store.records import (
    Archived,
    Boundary,
    Checkpoint,
    Coverage,
    EarlyStop,
    Failure,
    InboxEntry,
    Measurement,
    PolicyRecord,
    Start,
    StreamPosition,
    TaskRecord,
    TrialRecord,
    on_cpu,
)

CATALOG = "catalog.sqlite"

_TABLE_OF: dict[type[Schema], str] = {
    TaskRecord: "tasks",
    PolicyRecord: "policies",
    TrialRecord: "trials",
    Measurement: "measurements",
    Failure: "failures",
}
_EVENTS: dict[type[Schema], str] = {Boundary: "boundaries", Start: "starts", Archived: "archive"}
_DURING_TASK = "WHERE json_extract(record, '$.current_task') = ? ORDER BY id"


class Catalog:
    """`version` is the format on disk; the connection is always to today's."""

    def __init__(
        self,
        path: Path,
        connection: sqlite3.Connection,
        version: int,
        arrays: ArrayFiles,
        inbox: Inbox,
    ):
        self.path = path
        self.version = version
        self.arrays = arrays
        self.inbox = inbox
        self._sql = connection.execute

    # Values by key

    def get(self, key: str, default: Any = None) -> Any:
        row = self._sql("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else default

    def set(self, key: str, value: Any) -> None:
        text = value.model_dump_json() if isinstance(value, Schema) else json.dumps(value)
        self._sql("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, text))

    @property
    def spaces(self) -> Spaces:
        return Spaces.model_validate(self.get("spaces"))

    @property
    def settings(self) -> Settings:
        return on_cpu(Settings.model_validate(self.get("settings", {})))

    @property
    def weights(self) -> Weights:
        return Weights.model_validate(self.get("weights", {}))

    @property
    def budget(self) -> Budget | None:
        saved = self.get("budget")
        return Budget.model_validate(saved) if saved else None

    @property
    def steps(self) -> int:
        """Environment steps behind everything consolidated: the x-axis of the curves."""
        return int(self.get("steps", 0))

    @property
    def tuning_steps(self) -> int:
        return int(self.get("tuning_steps", 0))

    @property
    def early_stop(self) -> EarlyStop | None:
        """That of the search on today's rows."""
        saved = self.get("early_stop")
        stop = EarlyStop.model_validate(saved) if saved else None
        return stop if stop and stop.covers == self.revisions else None

    def note(self, event: Boundary | Start | Archived) -> None:
        key = _EVENTS[type(event)]
        self.set(key, [*self.get(key, []), event.model_dump()])

    def events[R: Schema](self, kind: type[R]) -> list[R]:
        return [kind.model_validate(event) for event in self.get(_EVENTS[kind], [])]

    def set_events[R: Schema](self, kind: type[R], events: Sequence[R]) -> None:
        self.set(_EVENTS[kind], [event.model_dump() for event in events])

    # Tables of records

    def _select[R: Schema](
        self, kind: type[R], clause: str = "ORDER BY id", *values: Any
    ) -> list[R]:
        rows = self._sql(f"SELECT record FROM {_TABLE_OF[kind]} {clause}", values)
        return [kind.model_validate_json(text) for (text,) in rows]

    def _latest[R: Schema](self, kind: type[R], condition: str = "1", *values: Any) -> R | None:
        found = self._select(kind, f"WHERE {condition} ORDER BY id DESC LIMIT 1", *values)
        return found[0] if found else None

    def append(self, record: PolicyRecord | TrialRecord | Measurement | Failure) -> None:
        table = _TABLE_OF[type(record)]
        self._sql(f"INSERT INTO {table} (record) VALUES (?)", (record.model_dump_json(),))

    def rewrite[R: Schema](self, kind: type[R], change: Callable[[R], R | None]) -> None:
        """Replace each record of a table with `change(record)`, or for None delete it."""
        table = _TABLE_OF[kind]
        for number, text in self._sql(f"SELECT id, record FROM {table}").fetchall():
            new = change(kind.model_validate_json(text))
            if new is None:
                self._sql(f"DELETE FROM {table} WHERE id = ?", (number,))
                continue
            self._sql(
                f"UPDATE {table} SET record = ? WHERE id = ?", (new.model_dump_json(), number)
            )
            if isinstance(new, TaskRecord):
                self._sql("UPDATE tasks SET name = ? WHERE id = ?", (new.name, number))

    @property
    def trials(self) -> list[TrialRecord]:
        return self._select(TrialRecord)

    @property
    def failures(self) -> list[Failure]:
        return self._select(Failure)

    # Tasks

    @property
    def tasks(self) -> list[TaskRecord]:
        return self._select(TaskRecord)

    @property
    def revisions(self) -> Coverage:
        """Of each task. Like `named_files`, it is asked for often, so it parses no record."""
        return dict(self._sql("SELECT name, json_extract(record, '$.revision') FROM tasks"))

    def task(self, name: str) -> TaskRecord | None:
        return self._latest(TaskRecord, "name = ?", name)

    def split_from(self, name: str) -> list[TaskRecord]:
        """The tasks that were given this name but are of other worlds, latest first."""
        clause = "WHERE json_extract(record, '$.split_from') = ? ORDER BY id DESC"
        return self._select(TaskRecord, clause, name)

    def put_task(self, task: TaskRecord, kept: Array) -> None:
        mask = np.zeros(task.pool_rows, bool)
        mask[kept] = True
        self._sql(
            "INSERT INTO tasks (name, record, kept) VALUES (?, ?, ?) ON CONFLICT (name) "
            "DO UPDATE SET record = excluded.record, kept = excluded.kept",
            (task.name, task.model_dump_json(), np.packbits(mask).tobytes()),
        )

    def kept(self, task: TaskRecord) -> Array:
        """Which rows of the task's pool are in the global buffer."""
        (mask,) = self._sql("SELECT kept FROM tasks WHERE name = ?", (task.name,)).fetchone()
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8)))

    def pool(self, task: TaskRecord) -> Transitions:
        """The task's pool, whose observations stay on disk until `in_memory` is called."""
        return self.arrays.load_rows(task.pool, f"task {task.name!r}")

    def kept_rows(self, task: TaskRecord) -> Transitions:
        return self.pool(task)[self.kept(task)].in_memory()

    def archived_rows(self, entry: Archived) -> Transitions:
        return self.arrays.load_rows(entry.rows, f"the archive of {entry.task!r}").in_memory()

    # The inbox

    @property
    def consolidated_entries(self) -> Set[str]:
        """Entries that are done with, but whose files a crash may have left in the inbox."""
        return {*self.get("consolidated", [])} & {*self.inbox.ids()}

    def mark_consolidated(self, entries: Sequence[InboxEntry]) -> None:
        self.set("consolidated", sorted({*self.consolidated_entries, *(e.id for e in entries)}))

    @property
    def pending(self) -> list[InboxEntry]:
        """The entries that wait to be consolidated, oldest first."""
        done = self.get("consolidated", [])
        entries, _ = self.inbox.read()
        return [entry for entry in entries if entry.id not in done]

    def recognised_as(self, visit: str) -> str | None:
        """The task that a visit belongs to, if that had to be decided and has been."""
        row = self._sql("SELECT task FROM recognised WHERE visit = ?", (visit,)).fetchone()
        return str(row[0]) if row else None

    def put_recognised(self, visit: str, provisional: str, task: str, after_step: int = -1) -> None:
        """Give a visit its task, and rename the points that were measured meanwhile."""
        self._sql("INSERT OR REPLACE INTO recognised VALUES (?, ?)", (visit, task))
        query = f"SELECT id, record FROM measurements {_DURING_TASK}"
        for number, text in self._sql(query, (provisional,)).fetchall():
            point = Measurement.model_validate_json(text)
            if point.step > after_step and point.source == "live_learner":
                renamed = point.of_task(task).model_dump_json()
                self._sql("UPDATE measurements SET record = ? WHERE id = ?", (renamed, number))

    def rename_recognised(self, old: str, new: str | None) -> None:
        """None forgets the visits of that task."""
        if new is not None:
            self._sql("UPDATE recognised SET task = ? WHERE task = ?", (new, old))
        self._sql("DELETE FROM recognised WHERE task = ? AND task IS NOT ?", (old, new))

    # Policies

    @property
    def policies(self) -> list[PolicyRecord]:
        return self._select(PolicyRecord)

    @property
    def promoted(self) -> PolicyRecord | None:
        return self._latest(PolicyRecord)

    @property
    def current(self) -> PolicyRecord | None:
        """The promoted policy, if it covers today's rows or a rollback chose it for them."""
        policy = self.promoted
        return policy if policy and self.revisions in (policy.covers, policy.kept_for) else None

    @property
    def last_policy_id(self) -> int:
        return max([self.get("last_policy_id", 0), *(policy.id for policy in self.policies)])

    def policy(self, policy_id: int | None) -> PolicyRecord:
        """None is the promoted one."""
        policies = {policy.id: policy for policy in self.policies}
        if not policies:
            raise BlastError(f"{self.path} has no memory policy yet: retrain makes one")
        if policy_id is not None and policy_id not in policies:
            ids = ", ".join(map(str, sorted(policies)))
            raise BlastError(f"there is no policy {policy_id}; the ids are {ids}")
        return [*policies.values()][-1] if policy_id is None else policies[policy_id]

    def load_policy(self, record: PolicyRecord) -> MemoryPolicy:
        arrays = upgraded_policy(self.arrays.load(record.file, f"policy {record.id}"))
        kind = TransformerPolicy if record.recipe.algo == "dt" else MemoryPolicy
        spaces = record.spaces or self.spaces
        return kind(spaces, record.recipe.context, record.tasks, arrays, record.id)

    def put_policy(self, record: PolicyRecord) -> None:
        """Replace the record of the policy with this id."""
        self._sql(
            "UPDATE policies SET record = ? WHERE json_extract(record, '$.id') = ?",
            (record.model_dump_json(), record.id),
        )

    def forget_old_policies(self) -> None:
        self._sql("DELETE FROM policies WHERE id < (SELECT max(id) FROM policies)")

    # Curves

    @property
    def measurements(self) -> list[Measurement]:
        return self._select(Measurement)

    def measurements_during(self, task: str) -> list[Measurement]:
        return self._select(Measurement, _DURING_TASK, task)

    def latest_measurement(self, source: str, complete: bool = False) -> Measurement | None:
        """With `complete`, the latest one that was played on all the tasks of its time."""
        condition = "json_extract(record, '$.source') = ?"
        if complete:
            condition += " AND json_extract(record, '$.partial') IS NOT 1"
        return self._latest(Measurement, condition, source)

    # Streams

    @property
    def stream_position(self) -> StreamPosition:
        """How far the stream has got, counting the visits that are still in the inbox."""
        positions = [StreamPosition.model_validate(self.get("stream_position", {}))]
        positions += [entry.stream for entry in self.pending if entry.stream]
        return max(positions, key=lambda position: position.visits)

    @property
    def checkpoint(self) -> Checkpoint | None:
        saved = self.get("checkpoint")
        return Checkpoint.model_validate(saved) if saved else None

    def load_checkpoint(self, checkpoint: Checkpoint) -> dict[str, Any]:
        arrays = self.arrays.load(checkpoint.file, "the checkpoint")
        return upgraded_checkpoint(nested_columns(arrays))

    def rewind(self, step: int) -> None:
        """Forget what a resumed run is about to see again."""
        self._sql("DELETE FROM measurements WHERE json_extract(record, '$.step') > ?", (step,))
        self.set_events(Start, [start for start in self.events(Start) if start.step < step])

    # Files

    @property
    def archive_files(self) -> Set[str]:
        entries = self.events(Archived)
        return {file for entry in entries for file in (entry.rows, entry.agent) if file}

    @property
    def named_files(self) -> Set[str]:
        rows = self._sql(
            "SELECT json_extract(record, '$.pool') FROM tasks "
            "UNION SELECT json_extract(record, '$.file') FROM policies"
        )
        files = {file for (file,) in rows}
        if checkpoint := self.checkpoint:
            files.add(checkpoint.file)
        return files | self.archive_files

    @property
    def log_bytes(self) -> int:
        """The catalog, which is mostly curves and trials, and TensorBoard's files."""
        files = [self.path / CATALOG, *self.path.glob("tensorboard/*/events.out.*")]
        return sum(file.lstat().st_size for file in files)
