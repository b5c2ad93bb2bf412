"""Immutable files of arrays, each named by the checksum of its content."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from blast_agent.data.transitions import Array, LazyRows, Transitions, flat_columns, nested_columns
from blast_agent.errors import DamagedError
from blast_agent.store.files import staged, unlinked
from blast_agent.store.migrations import upgraded_rows

SUFFIX = ".safetensors"
_BYTES_PER_READ = 2**23


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class StoredArray:
    """An array in a file. Indexing it reads a piece at a time, and keeps only the rows wanted."""

    path: Path
    name: str
    length: int

    def _read(self, start: int, stop: int) -> Array:
        with safe_open(
            self.path, "np"
        ) as file:  # closed each time, or the mapped pages would add up
            return np.asarray(file.get_slice(self.name)[start : min(stop, self.length)])

    def __getitem__(self, positions: Array) -> Array:
        first = self._read(0, 1)
        rows = np.empty((len(positions), *first.shape[1:]), first.dtype)
        piece_length = max(_BYTES_PER_READ // first.nbytes, 1)
        pieces = positions // piece_length
        for piece in np.unique(pieces).tolist():
            start, wanted = piece * piece_length, pieces == piece
            rows[wanted] = self._read(start, start + piece_length)[positions[wanted] - start]
        return rows


@dataclass(frozen=True)
class ArrayFiles:
    """The array files of one directory. `holds` says what a file is for, in error messages."""

    directory: Path

    def path(self, checksum: str) -> Path:
        return unlinked(unlinked(self.directory) / f"{checksum}{SUFFIX}")

    def size(self, checksum: str) -> int:
        path = self.path(checksum)
        return path.stat().st_size if path.is_file() else 0

    def save(self, arrays: Mapping[str, Array], header: str | None = None, label: str = "") -> str:
        """Write a file without copying the arrays, sync it to disk, and return its checksum."""
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        with staged(unlinked(self.directory), label) as scratch:
            path = scratch / "arrays"
            path.touch()
            usual_mode = path.stat().st_mode  # safetensors would make the file private
            safetensors.numpy.save_file(contiguous, path, {"header": header} if header else None)
            path.chmod(usual_mode)
            checksum = _checksum(path)
            path.rename(scratch / f"{checksum}{SUFFIX}")
        return checksum

    def header(self, checksum: str) -> str:
        """The text that was saved with a file. Reading it does not check the checksum."""
        with safe_open(self.path(checksum), "np") as file:
            return str((file.metadata() or {}).get("header"))

    def load(self, checksum: str, holds: str, lazy: tuple[str, ...] = ()) -> dict[str, Any]:
        """Arrays whose names begin with one of `lazy` stay on disk, as `StoredArray`s."""
        path = self.path(checksum)
        if not path.is_file():
            raise DamagedError(f"{path}, which holds {holds}, is missing")
        if _checksum(path) != checksum:
            raise DamagedError(f"{path}, which holds {holds}, is damaged: its checksum differs")
        arrays: dict[str, Any] = {}
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118 - it is no dictionary
                if name.startswith(lazy):
                    arrays[name] = StoredArray(path, name, file.get_slice(name).get_shape()[0])
                else:
                    arrays[name] = file.get_tensor(name)
        return arrays

    def save_rows(self, rows: Transitions) -> str:
        return self.save(flat_columns(rows.columns()))

    def load_rows(self, checksum: str, holds: str) -> Transitions:
        """Rows whose observations stay on disk until `in_memory` is called."""
        lazy = ("observations", "next_observations", "previous_observations")
        arrays = self.load(checksum, holds, lazy)
        for name, array in arrays.items():
            if isinstance(array, StoredArray):
                arrays[name] = LazyRows(array, np.arange(array.length))
        return Transitions(**upgraded_rows(nested_columns(arrays)))
