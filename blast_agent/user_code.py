"""Code that users name. Only their own arguments and stream files ever get here."""

import pkgutil
import runpy
from collections.abc import Callable
from typing import Any

from blast_agent.errors import BlastError, explained


def load_function(reference: str) -> Callable[..., Any]:
    path, _, name = reference.rpartition(":")
    if not path.endswith(".py"):
        raise BlastError(f"{reference!r} should look like file.py:function")
    with explained(f"cannot run {path}"):
        # Not imported, so that its functions travel to workers by value.
        function: Callable[..., Any] | None = runpy.run_path(path).get(name)
    if not callable(function):
        raise BlastError(f"{path} defines no function {name!r}")
    return function


def load_named(reference: str) -> Callable[..., Any]:
    """A class or function, from `package.module.Name` or `file.py:Name`."""
    if reference.rpartition(":")[0].endswith(".py"):
        return load_function(reference)
    with explained(f"cannot import {reference}"):
        found: Callable[..., Any] = pkgutil.resolve_name(reference)
    return found
