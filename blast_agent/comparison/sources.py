"""Digests of users' code, so that a cached result does not outlive a change to it."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from blast_agent.envs.process_state import is_setting, is_users_own


def _imported_names(file: Path) -> Iterator[tuple[str, list[Path]]]:
    """Each module that the file may import, with the folders to look for it in."""
    roots = [file.parent, *map(Path, sys.path)]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, roots) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            folders = [file.parents[node.level - 1]] if node.level else roots
            yield from ((f"{node.module or ''}.{alias.name}", folders) for alias in node.names)


def _imported_files(file: Path) -> Iterator[Path]:
    for name, folders in _imported_names(file):
        for path in folders:
            for part in filter(None, name.split(".")):
                path = path.resolve() / part
                for candidate in (path.with_suffix(".py"), path / "__init__.py"):
                    if is_users_own(str(candidate)) and candidate.is_file():
                        yield candidate


def source_digest(file: Path) -> str:
    """Of the file, and of the user's own files that it imports, directly or not."""
    files, total = [file.resolve()], hashlib.sha256()
    for found in files:
        total.update(found.read_bytes())
        files += sorted({*_imported_files(found)} - {*files})
    return total.hexdigest()


def _describe(value: Any) -> str:
    if isinstance(value, partial):
        arguments = [value.func, *value.args, *value.keywords.items()]
        return " ".join(map(_describe, arguments))
    if is_setting(value):
        return repr(sorted(value, key=repr) if isinstance(value, set) else value)
    if not inspect.isfunction(value):
        is_class = inspect.isclass(value)
        module = inspect.getmodule(value if is_class else type(value))
        path = getattr(module, "__file__", None) or ""
        source = source_digest(Path(path)) if path.endswith(".py") and is_users_own(path) else ""
        attributes = getattr(value, "__dict__", {}).values()
        name = (value if is_class else type(value)).__qualname__
        return f"{name} {source} {[one for one in attributes if is_setting(one)]}"
    code, variables = value.__code__, inspect.getclosurevars(value)
    file = Path(code.co_filename)
    source = source_digest(file) if file.is_file() else code.co_code.hex()
    used = [*variables.nonlocals.values(), *variables.globals.values(), value.__defaults__]
    settings = [one for one in [*used, *code.co_consts] if is_setting(one)]
    return f"{code.co_name} {code.co_firstlineno} {source} {settings}"


def function_digest(function: Any) -> str:
    """Of its source, and of the plain values that it is bound to."""
    return hashlib.sha256(_describe(function).encode()).hexdigest()
