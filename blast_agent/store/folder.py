"""The run folder, and transactions on its catalog."""

import json
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import ValidationError

from blast_agent.errors import BlastError, FolderBusyError, StorageError
from blast_agent.store.arrays import SUFFIX, ArrayFiles
from blast_agent.store.catalog import CATALOG, Catalog
from blast_agent.store.files import STAGING_PREFIX, unlinked
from blast_agent.store.inbox import Inbox
from blast_agent.store.migrations import FORMAT_VERSION, migrate

_READ_PATIENCE = 120.0  # seconds
# A commit waits for readers to finish, and holds up new ones meanwhile, so it soon gives up.
_WRITE_PATIENCE = 1.0
_CHECKSUM = re.compile("[0-9a-f]{64}")  # a doctored catalog must not get another file deleted


class RunFolder:
    """Any process may `read`; only the one that holds the writer's lock may `write`."""

    def __init__(self, path: Path):
        self.path = path
        self.arrays = ArrayFiles(path / "arrays")
        self.inbox = Inbox(path / "inbox")

    def exists(self) -> bool:
        catalog = self.path / CATALOG
        return catalog.is_file() and catalog.stat().st_size > 0

    def create(self) -> None:
        """Make an empty run folder, unless there is one. This needs no lock."""
        if self.exists():
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot write to {self.path}: {error.strerror}") from error
        with self.write():
            pass

    @contextmanager
    def _transaction(self, begin: str, patience: float) -> Iterator[sqlite3.Connection]:
        file = unlinked(self.path / CATALOG)
        try:
            connection = sqlite3.connect(file, timeout=patience, isolation_level=None)
            with closing(connection), connection:
                connection.execute("PRAGMA trusted_schema = OFF")
                connection.execute(begin)
                yield connection
        except (sqlite3.Error, ValidationError, json.JSONDecodeError) as error:
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            kind = FolderBusyError if busy else StorageError
            raise kind(f"cannot use {file}: {error}") from error

    def _version(self, connection: sqlite3.Connection) -> int:
        version = int(connection.execute("PRAGMA user_version").fetchone()[0])
        if version > FORMAT_VERSION:
            raise BlastError(
                f"{self.path} has format {version}, and this blast-agent reads up to "
                f"{FORMAT_VERSION}: upgrade it"
            )
        if version < 1 and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise BlastError(f"{self.path} is not a run folder")
        return version

    def _catalog(self, connection: sqlite3.Connection, version: int) -> Catalog:
        return Catalog(self.path, connection, version, self.arrays, self.inbox)

    @contextmanager
    def read(self) -> Iterator[Catalog]:
        """One consistent view. No file that it names is deleted while it is open."""
        if not self.exists():
            raise BlastError(f"{self.path} is not a run folder")
        with self._transaction("BEGIN", _READ_PATIENCE) as connection:
            version = self._version(connection)
            if version == FORMAT_VERSION:
                yield self._catalog(connection, version)
                return
            with closing(sqlite3.connect(":memory:")) as copy:
                copy.execute("PRAGMA trusted_schema = OFF")
                connection.backup(copy)
                migrate(copy, version)
                yield self._catalog(copy, version)

    @contextmanager
    def write(self) -> Iterator[Catalog]:
        """One transaction. Once it is committed, the files that it stopped naming are deleted."""
        with self._transaction("BEGIN IMMEDIATE", _WRITE_PATIENCE) as connection:
            version = self._version(connection)
            if version < FORMAT_VERSION:
                migrate(connection, version)
            catalog = self._catalog(connection, FORMAT_VERSION)
            named_before = catalog.named_files
            yield catalog
            dropped = filter(_CHECKSUM.fullmatch, named_before - catalog.named_files)
            unneeded = [self.arrays.path(checksum) for checksum in dropped]
            unneeded += map(self.inbox.files.path, catalog.consolidated_entries)
        for path in unneeded:
            path.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Delete what a crash left in `arrays`. No job may be under way."""
        with self.read() as catalog:
            named = catalog.named_files
        for path in unlinked(self.arrays.directory).glob("*"):
            if path.name.startswith(STAGING_PREFIX):
                shutil.rmtree(path, ignore_errors=True)
            elif (
                path.suffix == SUFFIX and _CHECKSUM.fullmatch(path.stem) and path.stem not in named
            ):
                path.unlink()
