"""The run folder, and transactions on its catalog."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import ValidationError

from blast_agent.errors import BlastError, StorageError
from blast_agent.store.catalog import CATALOG, Catalog
from blast_agent.store.files import unlinked

_OUR_FILE = re.compile(r"[0-9a-f]{64}\.safetensors|writing\.partial")


class RunFolder:
    """Any process may `read`; only the one that holds the folder's lock may `write`."""

    def __init__(self, path: Path):
        self.path = path

    def exists(self) -> bool:
        catalog = self.path / CATALOG
        return catalog.is_file() and catalog.stat().st_size > 0

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Catalog]:
        try:
            connection = sqlite3.connect(
                unlinked(self.path / CATALOG), timeout=120, isolation_level=None
            )
            with closing(connection), connection:
                connection.execute("PRAGMA trusted_schema = OFF")
                connection.execute(begin)
                yield Catalog(self.path, connection)
        except (sqlite3.Error, ValidationError, json.JSONDecodeError) as error:
            raise StorageError(f"cannot use {self.path / CATALOG}: {error}") from error

    @contextmanager
    def read(self) -> Iterator[Catalog]:
        """One consistent view. No file that it names is deleted while it is open."""
        if not self.exists():
            raise BlastError(f"{self.path} is not a run folder")
        with self._transaction("BEGIN") as catalog:
            catalog.check_version()
            yield catalog

    @contextmanager
    def write(self) -> Iterator[Catalog]:
        """One transaction, which creates the catalog if there is none."""
        with self._transaction("BEGIN IMMEDIATE") as catalog:
            catalog.create_tables()
            catalog.check_version()
            catalog.upgrade()
            yield catalog

    def sweep(self) -> None:
        """Delete our own files that nothing names: old pools, and leftovers of a crash."""
        with self.write() as catalog:  # so that no file is between its writing and its naming
            named = {t.pool for t in catalog.tasks} | {p.file for p in catalog.policies}
            named |= {checkpoint.file} if (checkpoint := catalog.checkpoint) else set()
            named |= catalog.archive_files
            for file in catalog.arrays.glob("*"):
                if file.stem not in named and _OUR_FILE.fullmatch(file.name):
                    file.unlink()
