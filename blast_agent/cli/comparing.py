"""The commands that compare methods and report on a run."""

import json
import re
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from blast_agent.cli import options as o
from blast_agent.cli.opening import opened
from blast_agent.cli.output import err, progress_bars
from blast_agent.cli.output import out as console
from blast_agent.errors import BlastError
from blast_agent.user_code import load_function

_MOST_SEEDS = 10_000


def _seeds(flag: str, text: str) -> list[int]:
    seeds: list[int] = []
    for item in o.listed(text) or [""]:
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
    trials: Annotated[int | None, Option(help="For every method that tunes λ (24).")] = None,
    final_only: Annotated[
        bool, Option("--final-only", help="Skip the policies after earlier tasks, and forgetting.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count the jobs and estimate their time.")
    ] = False,
    context: o.Context = None,
    updates: o.Updates = None,
    episodes: o.Episodes = None,
    workers: o.Workers = None,
    device: o.Device = None,
    precision: o.Precision = None,
    env_factory: o.EnvFactory = None,
    as_json: o.Json = False,
) -> None:
    """Run methods × seeds, in parallel and resumably, and write tables and figures."""
    from blast_agent.comparison.command import compare
    from blast_agent.reporting.comparison import render_comparison, render_estimate
    from blast_agent.runtime.workers import silence_gym_notice

    silence_gym_notice()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with progress_bars() as listener:
            results = compare(
                source,
                out,
                o.listed(methods) or [],
                seeds=_seeds("--seeds", seeds),
                online_seeds=None
                if online_seeds is None
                else _seeds("--online-seeds", online_seeds),
                keep=o.counts("--keep", keep),
                final_only=final_only,
                dry_run=dry_run,
                workers=workers,
                env_factory=load_function(env_factory) if env_factory else None,
                on_progress=listener,
                trials=trials,
                context=context,
                updates=updates,
                episodes=episodes,
                device=device,
                precision=precision,
            )
    except (SystemExit, KeyboardInterrupt):
        err.print("Stopped. The same command goes on from here.")
        raise
    if as_json:
        print(json.dumps(results, indent=2))
    elif dry_run:
        console.print(render_estimate(results))
    else:
        console.print(render_comparison(results, console.width))
        console.print(f"JSON, CSV, LaTeX and PDF figures are in {out}", soft_wrap=True)


def report(
    folder: o.Folder,
    out: Annotated[Path | None, Option(metavar="FILE", help="The page (DIR/report.html).")] = None,
    comparison: Annotated[
        Path | None, Option(metavar="DIR2", help="Also show these results of compare.")
    ] = None,
) -> None:
    """Write one self-contained HTML page of curves, λ and kept rows."""
    with opened(folder) as memory:
        print(memory.report(out, comparison))
