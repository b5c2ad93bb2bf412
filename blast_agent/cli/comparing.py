"""The command that compares methods."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blast_agent.cli.options import EnvFactory, Json, counts, listed, parsed_settings
from blast_agent.cli.output import if_stopped
from blast_agent.cli.output import out as console
from blast_agent.errors import BlastError
from blast_agent.user_code import load_function

SETTINGS = (
    *("trials", "context", "updates", "episodes", "episode_seconds"),
    *("workers", "device", "precision"),
)
_MOST_SEEDS = 10_000


def _seeds(flag: str, text: str) -> list[int]:
    seeds: list[int] = []
    for item in listed(text) or [""]:
        match = re.fullmatch(r"(\d{1,9})(?: ?(?:[-–]|\.\.) ?(\d{1,9}))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= _MOST_SEEDS:
            raise BlastError(
                f"{flag} {text!r} should look like 0-4 or 0,3,7, up to {_MOST_SEEDS:,}"
            )
        seeds += span
    return seeds


def compare(
    source: Annotated[
        Path, Argument(metavar="DIR|STREAM.toml", help="A run folder, or a stream to learn.")
    ],
    *,
    out: Annotated[Path, Option(metavar="DIR2", help="For the results. Finished jobs are reused.")],
    methods: Annotated[
        str, Option(metavar="LIST", help="Names or FILE.py:FUNCTION; each may add @setting=value.")
    ] = "blast,uniform",
    seeds: Annotated[str, Option(metavar="LIST", help="Of selection, training and play.")] = "0-4",
    online_seeds: Annotated[
        str | None, Option(metavar="LIST", help="Of the stream's learner (the file's own).")
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="LIST", help="Rows for each task: 1000,10000.")
    ] = None,
    final_only: Annotated[
        bool, Option("--final-only", help="Skip the policies after earlier tasks, and forgetting.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count the jobs and estimate their time.")
    ] = False,
    env_factory: EnvFactory = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Run methods × seeds, in parallel and resumably, and write tables and figures."""
    from blast_agent.comparison.command import compare
    from blast_agent.reporting.comparison import render_comparison, render_estimate
    from blast_agent.runtime.worker import silence_gym_notice

    silence_gym_notice()
    with if_stopped("The same command goes on from here."):
        results = compare(
            source,
            out,
            listed(methods) or [],
            seeds=_seeds("--seeds", seeds),
            online_seeds=None if online_seeds is None else _seeds("--online-seeds", online_seeds),
            keep=counts("--keep", keep),
            final_only=final_only,
            dry_run=dry_run,
            env_factory=load_function(env_factory) if env_factory else None,
            **parsed_settings(flags),
        )
    if as_json:
        print(json.dumps(results, indent=2))
    elif dry_run:
        console.print(render_estimate(results))
    else:
        console.print(render_comparison(results, console.width))
        console.print(f"JSON, CSV, LaTeX and PDF figures are in {out}", soft_wrap=True)
