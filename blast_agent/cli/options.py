"""Flags that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blast_agent.errors import BlastError


def _setting(help: str, metavar: str | None = None, panel: str = "Memory") -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


Folder = Annotated[Path, Argument(metavar="DIR", help="The run folder.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int | None, Option(help="Seeds everything random.", show_default=False)]
EnvFactory = Annotated[
    str | None,
    Option(metavar="FILE.py:FUNCTION", help="Makes a task's environment from its task_params."),
]
PolicyId = Annotated[int | None, Option("--policy", metavar="ID", help="An earlier policy.")]

Prune = Annotated[float | None, _setting("ρ, the share of rows seen to drop (0.9).")]
Keep = Annotated[str | None, _setting("Rows to keep for each task, instead of ρ.", "ROWS")]
Pool = Annotated[float | None, _setting("Rows left for tuning, as a multiple of those kept.")]
Probes = Annotated[int | None, _setting("Nearby states whose action each row also keeps.")]
Window = Annotated[int | None, _setting("Consecutive rows kept together; dt needs 10.")]
Archive = Annotated[
    bool | None,
    Option(
        "--archive",
        help="Also keep whole buffers and agents, for compare.",
        rich_help_panel="Memory",
    ),
]
Budget = Annotated[str | None, _setting("A bound on the memory: 50MB, or rows.", "SIZE")]
Pruner = Annotated[
    str | None, _setting("tilted, gradient, top-k, uniform or FILE.py:FUNCTION.", "NAME")
]
Heuristics = Annotated[str | None, _setting("Names or FILE.py:FUNCTION, with commas.", "LIST")]
Recipe = Annotated[str | None, _setting("default or paper.", "NAME")]
Algo = Annotated[str | None, _setting("cql, bc, plain-cql, iql, td3+bc or dt.", "NAME")]
Context = Annotated[
    str | None, _setting("What the policy is told: belief, history, task or none.", "NAME")
]
Updates = Annotated[str | None, _setting("Updates of the offline learner.", "N")]
Episodes = Annotated[int | None, _setting("Episodes for each reported return (20).")]
Workers = Annotated[int | None, _setting("Worker processes.")]
Device = Annotated[str | None, _setting("cpu, cuda or cuda:N.", "NAME")]
Precision = Annotated[str | None, _setting("Hidden layers in auto, bf16 or fp32.", "NAME")]


def listed(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def counts(flag: str, text: str | None) -> list[str] | None:
    """A list of numbers, unless its commas could also be one number's."""
    if text and re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        raise BlastError(
            f"{flag} {text} reads two ways: write {text.replace(',', '')} for one number, "
            f"or '{text.replace(',', ', ')}' for several"
        )
    return listed(text)
