"""Heuristics and pruners as users name them: built in, `file.py:function`, or a function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from blast_agent.errors import BlastError, unknown
from blast_agent.schema import given
from blast_agent.selection.heuristics import HEURISTICS, Heuristic
from blast_agent.selection.pruners import PRUNERS, Pruner
from blast_agent.settings import HEURISTIC_NAMES, PAPER_HEURISTICS, Settings
from blast_agent.user_code import load_function

Function = Callable[..., Any]


def _find(
    kind: str, choice: str | Function, built_in: Mapping[str, Function]
) -> tuple[str, Function]:
    """The name and function of a heuristic or pruner. `kind` says which, for messages."""
    if isinstance(choice, str) and ":" not in choice:
        name = choice.strip().lower()
        if name not in built_in:
            raise BlastError(unknown(kind, choice, built_in))
        return name, built_in[name]
    function = load_function(choice) if isinstance(choice, str) else choice
    if not callable(function):
        raise BlastError(f"a {kind} is a name or a function, not {choice!r}")
    name = getattr(function, "__name__", type(function).__name__)
    if name in built_in and built_in[name] is not function:
        raise BlastError(f"rename your {kind}: {name!r} is built in")
    return name, function


def find_heuristics(choices: Any) -> dict[str, Heuristic]:
    """One heuristic or a list of them, by name."""
    if isinstance(choices, str) or callable(choices):
        choices = [choices]
    found = dict(_find("heuristic", choice, HEURISTICS) for choice in choices)
    if len(found) != len(choices) or not found:
        raise BlastError("heuristics: give at least one, each with a name of its own")
    return found


def find_pruner(choice: str | Pruner) -> tuple[str, Pruner]:
    return _find("pruner", choice, PRUNERS)


@dataclass(frozen=True)
class Methods:
    """The functions that the settings' `heuristics` and `pruner` name."""

    heuristics: dict[str, Heuristic]
    pruner_name: str
    pruner: Pruner


def resolve(options: Mapping[str, Any]) -> tuple[Settings, Methods]:
    """Check a caller's options, and split them into settings and functions.

    The settings hold only the functions' names, so reading a folder never runs code.
    """
    plain = given(dict(options))
    heuristics = plain.pop("heuristics", None)
    pruner = plain.pop("pruner", None)
    settings = Settings().chosen(**plain)
    if heuristics is None:
        heuristics = PAPER_HEURISTICS if settings.recipe == "paper" else HEURISTIC_NAMES
    found = find_heuristics(heuristics)
    pruner_name, pruner_function = find_pruner(pruner or settings.training.pruner)
    settings = settings.updated(heuristics=tuple(found), pruner=pruner_name)
    return settings, Methods(found, pruner_name, pruner_function)
