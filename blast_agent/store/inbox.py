"""The inbox: tasks that are safely on disk, and wait to be consolidated.

An entry is one file that describes itself, so writing it needs neither the catalog nor its lock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError

from blast_agent.data.transitions import Array, LazyRows, Transitions, flat_columns, nested_columns
from blast_agent.store.arrays import SUFFIX, ArrayFiles
from blast_agent.store.files import unlinked
from blast_agent.store.migrations import upgraded_rows
from blast_agent.store.records import InboxEntry

_POSITIONS, _ROWS, _FRAMES, _DYNAMICS = "positions", "rows", "frames", "dynamics"
_CHECKSUM = "[0-9a-f]" * 64


@dataclass(frozen=True)
class EntryArrays:
    rows: Transitions  # whose observations are `LazyRows`
    snapshots: Sequence[Mapping[str, Array]]  # the weights of each of the entry's snapshots
    dynamics: Mapping[str, Array]  # the detector's model, if the task has to be recognised


def _frames_name(column: str) -> str:
    """Previous observations are rows of the same array as the observations, stored only once."""
    return column.removeprefix("previous_")


class Inbox:
    def __init__(self, directory: Path):
        self.directory = directory
        self.files = ArrayFiles(directory)

    def put(self, entry: InboxEntry, content: EntryArrays) -> InboxEntry:
        """Write an entry durably, and return it with its id."""
        groups: dict[str, Any] = {_ROWS: {}, _FRAMES: {}, _POSITIONS: {}}
        column: Any
        for name, column in flat_columns(content.rows.columns()).items():
            if isinstance(column, LazyRows):
                groups[_FRAMES][_frames_name(name)] = column.source
                groups[_POSITIONS][name] = column.positions
            else:
                groups[_ROWS][name] = column
        for number, weights in enumerate(content.snapshots):
            groups[f"snapshot{number}"] = weights
        groups[_DYNAMICS] = content.dynamics
        checksum = self.files.save(flat_columns(groups), entry.model_dump_json(), entry.owner)
        return entry.model_copy(update={"id": checksum})

    def load(self, entry: InboxEntry) -> EntryArrays:
        holds = f"the new rows of task {entry.task.name!r}"
        groups = nested_columns(self.files.load(entry.id, holds, lazy=(_FRAMES,)))
        columns = groups[_ROWS]
        for name, positions in groups[_POSITIONS].items():
            columns[name] = LazyRows(groups[_FRAMES][_frames_name(name)], positions)
        snapshots = [groups[f"snapshot{number}"] for number in range(len(entry.snapshots))]
        rows = Transitions(**upgraded_rows(nested_columns(columns)))
        return EntryArrays(rows, snapshots, groups.get(_DYNAMICS, {}))

    def ids(self) -> list[str]:
        return [path.stem for path in unlinked(self.directory).glob(_CHECKSUM + SUFFIX)]

    def read(self) -> tuple[list[InboxEntry], list[Path]]:
        """The entries, oldest first, and the files that are too damaged to say what they hold."""
        entries, damaged = [], []
        for checksum in self.ids():
            try:
                entry = InboxEntry.model_validate_json(self.files.header(checksum))
                entries.append(entry.model_copy(update={"id": checksum}))
            except FileNotFoundError:  # it has just been consolidated
                continue
            except SafetensorError, ValidationError:
                damaged.append(self.files.path(checksum))
        return sorted(entries, key=lambda entry: entry.saved_at), damaged
