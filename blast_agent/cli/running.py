"""The command that learns a stream."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from blast_agent.cli import options as o
from blast_agent.cli.output import command, err, progress_bars, show


def run(
    stream: Annotated[
        Path | None, Argument(metavar="[STREAM.toml]", help="Flags override it.")
    ] = None,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The run folder to create.")],
    env: Annotated[str | None, Option(metavar="ID", help="A Gymnasium id (Hopper-v5).")] = None,
    gravity: Annotated[
        str | None, Option(metavar="LIST", help="One for each task: earth,moon,3.71.")
    ] = None,
    mass: Annotated[
        str | None, Option(metavar="LIST", help="Scales: one, or one for each task.")
    ] = None,
    friction: Annotated[str | None, Option(metavar="LIST", help="Scales, likewise.")] = None,
    steps: Annotated[
        str | None, Option(metavar="LIST", help="Steps on each task (100k), likewise.")
    ] = None,
    cycles: Annotated[int | None, Option(help="Passes over the tasks.")] = None,
    shuffle: Annotated[
        bool | None, Option("--shuffle/--no-shuffle", help="Shuffle each pass.")
    ] = None,
    boundaries: Annotated[
        str | None, Option(metavar="MODE", help="announced, or detect them from the transitions.")
    ] = None,
    start: Annotated[
        str | None, Option(metavar="MODE", help="A new task's learner: reset, carry, memory, auto.")
    ] = None,
    retrain: Annotated[
        str | None, Option(metavar="WHEN", help="boundary, demand or never.")
    ] = None,
    trials: Annotated[
        int | None, Option(help="Background trials of λ after each boundary (24).")
    ] = None,
    wait: Annotated[float | None, Option(help="Seconds that tuning gets at the end (60).")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR.")] = False,
    prune: o.Prune = None,
    keep: o.Keep = None,
    pool: o.Pool = None,
    probes: o.Probes = None,
    window: o.Window = None,
    archive: o.Archive = None,
    budget: o.Budget = None,
    pruner: o.Pruner = None,
    heuristics: o.Heuristics = None,
    recipe: o.Recipe = None,
    algo: o.Algo = None,
    context: o.Context = None,
    updates: o.Updates = None,
    episodes: o.Episodes = None,
    workers: o.Workers = None,
    device: o.Device = None,
    precision: o.Precision = None,
    seed: o.Seed = None,
    as_json: o.Json = False,
) -> None:
    """Learn a stream of tasks, keeping a memory of each."""
    from blast_agent.cli.streams import stream_from

    parsed = stream_from(
        stream,
        top={"env": env, "cycles": cycles, "shuffle": shuffle, "seed": seed, "wait": wait}
        | {"boundaries": boundaries},
        per_task={"gravity": gravity, "mass": mass, "friction": friction, "steps": steps},
        learner={"start": start},
        memory={
            **{"prune": prune, "keep": keep, "pool": pool, "pruner": pruner, "recipe": recipe},
            **{"heuristics": o.listed(heuristics), "retrain": retrain, "trials": trials},
            **{"context": context, "updates": updates, "episodes": episodes, "workers": workers},
            **{"device": device, "precision": precision, "probes": probes, "budget": budget},
            **{"algo": algo, "window": window, "archive": archive},
        },
    )
    from blast_agent.runtime.workers import silence_gym_notice

    silence_gym_notice()
    import torch

    from blast_agent.stream.runner import run_stream

    torch.set_num_threads(1)  # the other cores are the workers'
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with progress_bars() as listener:
            memory = run_stream(parsed, out, listener, resume)
    except (SystemExit, KeyboardInterrupt):
        err.print("Stopped. To go on, repeat the command with --resume.")
        raise
    summary = memory.status()
    next_steps = [command("tensorboard", "--logdir", out / "tensorboard")]
    if summary["memory_policy"]:
        next_steps.append(command("blast-agent", "eval", out))
    else:
        next_steps.append(command("blast-agent", "retrain", out))
    if any(task["learned"] for task in summary["tasks"]):
        next_steps.append(command("blast-agent", "tune", out, "--minutes", 5))
    show(
        summary | {"problems": memory.problems}, as_json, "\nNext:", *(f"  {c}" for c in next_steps)
    )
    if memory.problems:
        raise typer.Exit(1)
