"""The commands that show how a memory is doing."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer
from typer import Option

from blast_agent.cli.opening import opened
from blast_agent.cli.options import EnvFactory, Folder, Json, PolicyId, parsed_settings
from blast_agent.cli.output import err, show
from blast_agent.errors import BlastError


def status(folder: Folder, as_json: Json = False) -> None:
    """Show the tasks, their last measured returns, pending work, problems, λ and sizes."""
    from blast_agent.reporting.summary import summarise
    from blast_agent.runtime.lock import writer_of
    from blast_agent.store.folder import RunFolder

    with RunFolder(folder).read() as catalog:
        summary = summarise(catalog, writer_of(folder))
    show(summary, as_json)


def evaluate(
    folder: Folder,
    policy: PolicyId = None,
    min_retention: Annotated[
        float | None,
        Option(min=0, max=1, help="Exit with 1 if the mean normalised return is lower or unknown."),
    ] = None,
    allow_estimates: Annotated[
        bool,
        Option("--allow-estimates", help="Let an estimate count for a task that cannot be played."),
    ] = False,
    video: Annotated[Path | None, Option(metavar="DIR", help="Film each task into DIR.")] = None,
    env_factory: EnvFactory = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Play the memory policy on every task, in episodes that had no part in choosing it."""
    settings, videos = parsed_settings(flags), []
    if allow_estimates and min_retention is None:
        raise BlastError("--allow-estimates has no effect without --min-retention")
    with opened(folder, env_factory) as memory:
        summary = memory.evaluate(policy, **settings)
        if video:
            files = memory.record_videos(video, policy, settings.get("seed", 0))
            videos = [str(file) for file in files]
    show(summary | {"videos": videos}, as_json, *videos)
    if min_retention is not None and (
        reason := _shortfall(summary, min_retention, allow_estimates)
    ):
        err.print(f"--min-retention {min_retention:g} is not met: {reason}", soft_wrap=True)
        raise typer.Exit(1)


def _shortfall(summary: dict[str, Any], least: float, allow_estimates: bool) -> str | None:
    policy, scores = summary["memory_policy"], []
    if summary["pending"]:
        return f"task {summary['pending'][0]['name']!r} is still pending"
    for task in summary["tasks"]:
        name = task["name"]
        if task["learned"] is False:
            return f"task {name!r} was never learned"
        if name in policy["returns"] and task["learned"]:
            scores.append(policy["returns"][name]["normalised"])
        elif name not in policy["estimates"]:
            return f"task {name!r} could not be measured"
        elif allow_estimates:
            scores.append(policy["estimates"][name]["retention"])
        else:
            return f"task {name!r} could not be measured; --allow-estimates accepts its estimate"
    label = "estimated retention" if policy["estimates"] else "retention"
    return f"{label} is {fmean(scores):.3f}" if fmean(scores) < least else None


def report(
    folder: Folder,
    out: Annotated[Path | None, Option(metavar="FILE", help="The page (DIR/report.html).")] = None,
    comparison: Annotated[
        Path | None, Option(metavar="DIR2", help="Also show these results of compare.")
    ] = None,
) -> None:
    """Write one self-contained HTML page of curves, λ and kept rows."""
    with opened(folder) as memory:
        print(memory.report(out, comparison))
