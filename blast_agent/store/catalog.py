"""The catalog within one transaction, and the immutable array files that it names by checksum."""

import hashlib
import json
import sqlite3
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions, flat_columns, nested_columns, no_probes
from blast_agent.errors import BlastError, DamagedError
from blast_agent.schema import Schema
from blast_agent.selection.weights import Weights
from blast_agent.settings import Budget, Settings
from blast_agent.store.files import unlinked, write_durably
from blast_agent.store.records import (
    Archived,
    Boundary,
    Checkpoint,
    Measurement,
    PolicyRecord,
    Start,
    TaskRecord,
    TrialRecord,
    coverage_of,
)

FORMAT_VERSION = 3
CATALOG = "catalog.sqlite"

_TABLES = (
    "meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "tasks (id INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL, record TEXT NOT NULL, kept BLOB)",
    "policies (id INTEGER PRIMARY KEY, record TEXT NOT NULL)",
    "trials (id INTEGER PRIMARY KEY, record TEXT NOT NULL)",
    "measurements (id INTEGER PRIMARY KEY, record TEXT NOT NULL)",
)
_TABLE_OF: dict[type[Schema], str] = {
    TaskRecord: "tasks",
    PolicyRecord: "policies",
    TrialRecord: "trials",
    Measurement: "measurements",
}
_EVENTS: dict[type[Schema], str] = {Boundary: "boundaries", Start: "starts", Archived: "archive"}
R = TypeVar("R", bound=Schema)


class Catalog:
    def __init__(self, path: Path, connection: sqlite3.Connection):
        self._path, self._sql = path, connection.execute

    def create_tables(self) -> None:
        if not self._sql("SELECT 1 FROM sqlite_master").fetchone():
            for table in _TABLES:
                self._sql(f"CREATE TABLE {table}")
            self._sql(f"PRAGMA user_version = {FORMAT_VERSION}")

    @property
    def version(self) -> int:
        return int(self._sql("PRAGMA user_version").fetchone()[0])

    def upgrade(self) -> None:
        """Later formats only add fields, which releases that lack them must not stumble on."""
        if self.version < FORMAT_VERSION:
            self._sql(f"PRAGMA user_version = {FORMAT_VERSION}")

    def check_version(self) -> None:
        version = self.version
        if version > FORMAT_VERSION:
            raise BlastError(
                f"{self._path} has format {version}, and this blast-agent reads up to "
                f"{FORMAT_VERSION}: upgrade it"
            )
        if version < 1:
            raise BlastError(f"{self._path} is not a run folder")

    def get(self, key: str, default: Any = None) -> Any:
        row = self._sql("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else default

    def set(self, key: str, value: Any) -> None:
        text = value.model_dump_json() if isinstance(value, Schema) else json.dumps(value)
        self._sql("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, text))

    def _all(self, kind: type[R]) -> list[R]:
        rows = self._sql(f"SELECT record FROM {_TABLE_OF[kind]} ORDER BY id")
        return [kind.model_validate_json(text) for (text,) in rows]

    def append(self, record: PolicyRecord | TrialRecord | Measurement) -> None:
        table = _TABLE_OF[type(record)]
        self._sql(f"INSERT INTO {table} (record) VALUES (?)", (record.model_dump_json(),))

    @property
    def spaces(self) -> Spaces:
        return Spaces.model_validate(self.get("spaces"))

    @property
    def settings(self) -> Settings:
        return Settings.model_validate(self.get("settings", {}))

    @property
    def weights(self) -> Weights:
        return Weights.model_validate(self.get("weights", {}))

    @property
    def steps(self) -> int:
        """Environment steps behind everything consolidated: the x-axis of the curves."""
        return int(self.get("steps", 0))

    @property
    def tuning_steps(self) -> int:
        return int(self.get("tuning_steps", 0))

    def spend(self, tuning_steps: int) -> None:
        self.set("tuning_steps", self.tuning_steps + tuning_steps)

    @property
    def tasks(self) -> list[TaskRecord]:
        return self._all(TaskRecord)

    @property
    def policies(self) -> list[PolicyRecord]:
        return self._all(PolicyRecord)

    @property
    def trials(self) -> list[TrialRecord]:
        return self._all(TrialRecord)

    @property
    def measurements(self) -> list[Measurement]:
        return self._all(Measurement)

    def latest_measurement(self, source: str) -> Measurement | None:
        rows = self._sql("SELECT record FROM measurements ORDER BY id DESC")
        points = (Measurement.model_validate_json(text) for (text,) in rows)
        return next((point for point in points if point.source == source), None)

    @property
    def promoted(self) -> PolicyRecord | None:
        row = self._sql("SELECT record FROM policies ORDER BY id DESC").fetchone()
        return PolicyRecord.model_validate_json(row[0]) if row else None

    @property
    def current(self) -> PolicyRecord | None:
        """The promoted policy, unless it is stale."""
        policy = self.promoted
        return policy if policy and policy.covers == coverage_of(self.tasks) else None

    @property
    def checkpoint(self) -> Checkpoint | None:
        saved = self.get("checkpoint")
        return Checkpoint.model_validate(saved) if saved else None

    def note(self, event: Boundary | Start | Archived) -> None:
        key = _EVENTS[type(event)]
        self.set(key, [*self.get(key, []), event.model_dump()])

    def events(self, kind: type[R]) -> list[R]:
        return [kind.model_validate(event) for event in self.get(_EVENTS[kind], [])]

    def archive(
        self,
        task: str,
        step: int,
        rows: Transitions,
        agent: tuple[dict[str, Any], Mapping[str, Array]] | None,
    ) -> None:
        entry = Archived(task=task, step=step, rows=self.save_pool(rows))
        self.note(
            entry.updated(description=agent[0], agent=self.save(agent[1])) if agent else entry
        )

    def archived_rows(self, entry: Archived) -> Transitions:
        return Transitions(
            **nested_columns(self.load(entry.rows, f"the archive of {entry.task!r}"))
        )

    @property
    def archive_files(self) -> Set[str]:
        return {
            file for entry in self.events(Archived) for file in (entry.rows, entry.agent) if file
        }

    @property
    def budget(self) -> Budget | None:
        return Budget.model_validate(saved) if (saved := self.get("budget")) else None

    def forget_old_policies(self) -> None:
        self._sql("DELETE FROM policies WHERE id < (SELECT max(id) FROM policies)")

    def rename_in_measurements(self, old: str, new: str) -> None:
        """A visit that turns out to be to a known task had a name of its own meanwhile."""
        for number, text in self._sql(
            "SELECT id, record FROM measurements WHERE json_extract(record, '$.current_task') = ?",
            (old,),
        ).fetchall():
            point = Measurement.model_validate_json(text)
            returns = {new if name == old else name: r for name, r in point.returns.items()}
            renamed = point.updated(current_task=new, returns=returns).model_dump_json()
            self._sql("UPDATE measurements SET record = ? WHERE id = ?", (renamed, number))

    def rewind(self, step: int) -> None:
        """Forget what a resumed run is about to see again."""
        self._sql("DELETE FROM measurements WHERE json_extract(record, '$.step') > ?", (step,))
        boundaries = [event for event in self.events(Boundary) if event.began <= self.steps]
        self.set(_EVENTS[Boundary], [event.model_dump() for event in boundaries])
        self.set(_EVENTS[Start], [e.model_dump() for e in self.events(Start) if e.step < step])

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
        columns = nested_columns(self.load(task.pool, f"task {task.name!r}"))
        columns.setdefault("probe_actions", no_probes(task.pool_rows))  # format 1 has none
        return Transitions(**columns)

    def kept_rows(self, task: TaskRecord) -> Transitions:
        return self.pool(task)[self.kept(task)]

    def save_pool(self, pool: Transitions) -> str:
        return self.save(flat_columns(pool.columns()))

    @property
    def arrays(self) -> Path:
        return unlinked(self._path / "arrays")

    def file(self, checksum: str) -> Path:
        return unlinked(self.arrays / f"{checksum}.safetensors")

    def size(self, checksum: str) -> int:
        file = self.file(checksum)
        return file.stat().st_size if file.is_file() else 0

    @property
    def log_bytes(self) -> int:
        """The catalog, which is mostly curves and trials, and TensorBoard's files."""
        files = [self._path / CATALOG, *self._path.glob("tensorboard/*/events.out.*")]
        return sum(file.lstat().st_size for file in files)

    def load(self, checksum: str, owner: str) -> dict[str, Array]:
        file = self.file(checksum)
        if not file.is_file():
            raise DamagedError(f"{file}, which holds {owner}, is missing")
        content = file.read_bytes()
        if hashlib.sha256(content).hexdigest() != checksum:
            raise DamagedError(f"{file}, which holds {owner}, is damaged: its checksum differs")
        return safetensors.numpy.load(content)

    def save(self, arrays: Mapping[str, Array]) -> str:
        """Make the file durable, before the transaction that names it commits."""
        content = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
        checksum = hashlib.sha256(content).hexdigest()
        write_durably(self.file(checksum), content)
        return checksum
