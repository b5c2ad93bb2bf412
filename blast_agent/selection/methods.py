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
    if isinstance(choice, str) and ":" not in choice:
        name = choice.strip().lower()
        if name not in built_in:
            raise BlastError(unknown(kind, choice, built_in))
        return name, built_in[name]
    function = load_function(choice) if isinstance(choice, str) else choice
    if not callable(function):
        raise BlastError(f"a {kind} is a name or a function, not {choice!r}")
    name = getattr(function, "__name__", type(function).__name__)
    if built_in.get(name, function) is not function:
        raise BlastError(f"rename your {kind}: {name!r} is built in")
    return name, function


def find_pruner(choice: str | Pruner) -> tuple[str, Pruner]:
    return _find("pruner", choice, PRUNERS)


@dataclass(frozen=True)
class Methods:
    heuristics: dict[str, Heuristic]
    pruner_name: str
    pruner: Pruner


def resolve(options: Mapping[str, Any]) -> tuple[Settings, Methods]:
    """Check a caller's options. A folder stores only the names of functions, and never runs one."""
    plain = given(dict(options))
    heuristics, pruner = plain.pop("heuristics", None), plain.pop("pruner", None)
    settings = Settings().updated(**plain)
    if heuristics is None:
        heuristics = PAPER_HEURISTICS if settings.recipe == "paper" else HEURISTIC_NAMES
    if isinstance(heuristics, str) or callable(heuristics):
        heuristics = [heuristics]
    found = dict(_find("heuristic", choice, HEURISTICS) for choice in heuristics)
    if len(found) != len(heuristics) or not found:
        raise BlastError("heuristics: give at least one, each with a name of its own")
    name, function = find_pruner(pruner or settings.training.pruner)
    return settings.updated(heuristics=tuple(found), pruner=name), Methods(found, name, function)


BUILT_IN = Methods(HEURISTICS, "tilted", PRUNERS["tilted"])
