"""What a comparison has finished, filed under a digest of everything that decided it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from blast_agent.errors import BlastError, FolderBusyError
from blast_agent.schema import Schema
from blast_agent.store.files import unlinked, write_durably

_RELEASE = version("blast-agent")


def digest(*causes: Any) -> str:
    text = json.dumps(to_jsonable_python([_RELEASE, *causes], exclude_none=True), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Cache:
    """Each job has a folder, which holds `done.json` once it is finished."""

    def __init__(self, out: Path):
        self._out = out
        self._root = unlinked(out / "jobs")
        if out.exists() and not self._root.is_dir() and (out.is_file() or any(out.iterdir())):
            raise BlastError(
                f"{out} holds something other than a comparison: choose another folder"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(unlinked(self._root / "lock"), blocking=False).acquire()
        except Timeout:
            raise FolderBusyError(f"another comparison is writing to {self._out}") from None
        with lock:
            yield

    def folder(self, key: str) -> Path:
        return unlinked(self._root / key)

    def done(self, key: str) -> bool:
        return (self.folder(key) / "done.json").is_file()

    def get[R: Schema](self, key: str, kind: type[R]) -> R:
        try:
            return kind.model_validate_json((self.folder(key) / "done.json").read_bytes())
        except ValidationError:
            raise BlastError(f"{self.folder(key)} is damaged: delete it to redo that job") from None

    def put(self, key: str, result: Schema) -> None:
        write_durably(self.folder(key) / "done.json", result.model_dump_json().encode())
