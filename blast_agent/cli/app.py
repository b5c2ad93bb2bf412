"""The commands: a thin layer on the Python API, which each imports only when it runs."""

import io
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from blast_agent.cli import options as o
from blast_agent.cli.output import command, err, progress_bars, show
from blast_agent.errors import BlastError
from blast_agent.user_code import load_function

if TYPE_CHECKING:
    from blast_agent.memory import Memory

app = typer.Typer(
    help="Continual reinforcement learning: one policy for every task, from a few of its rows.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@contextmanager
def _open(folder: Path, env_factory: str | None = None) -> Iterator["Memory"]:
    from blast_agent.memory import Memory
    from blast_agent.tuning.workers import silence_gym_notice

    silence_gym_notice()
    factory = load_function(env_factory) if env_factory else None
    with progress_bars() as listener, Memory(folder, factory) as memory:
        memory.on_progress(listener)
        yield memory


@app.command()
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
    start: Annotated[
        str | None, Option(metavar="MODE", help="reset the learner at boundaries, or carry it.")
    ] = None,
    retrain: Annotated[
        str | None, Option(metavar="WHEN", help="boundary, demand or never.")
    ] = None,
    trials: Annotated[
        int | None, Option(help="Background trials of λ after each boundary (8).")
    ] = None,
    wait: Annotated[float | None, Option(help="Seconds that tuning gets at the end (60).")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR.")] = False,
    prune: o.Prune = None,
    keep: o.Keep = None,
    pool: o.Pool = None,
    pruner: o.Pruner = None,
    heuristics: o.Heuristics = None,
    recipe: o.Recipe = None,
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
        top={"env": env, "cycles": cycles, "shuffle": shuffle, "seed": seed, "wait": wait},
        per_task={"gravity": gravity, "mass": mass, "friction": friction, "steps": steps},
        learner={"start": start},
        memory={
            **{"prune": prune, "keep": keep, "pool": pool, "pruner": pruner, "recipe": recipe},
            **{"heuristics": o.listed(heuristics), "retrain": retrain, "trials": trials},
            **{"context": context, "updates": updates, "episodes": episodes, "workers": workers},
            **{"device": device, "precision": precision},
        },
    )
    from blast_agent.tuning.workers import silence_gym_notice

    silence_gym_notice()
    import torch

    from blast_agent.online.runner import run_stream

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
        next_steps.append(command("blast-agent", "tune", out, "--trials", 8))
    show(
        summary | {"problems": memory.problems}, as_json, "\nNext:", *(f"  {c}" for c in next_steps)
    )
    if memory.problems:
        raise typer.Exit(1)


@app.command()
def add(
    folder: o.Folder,
    data: Annotated[
        str | None,
        Argument(help="HDF5, .npz, a Minari folder, minari:ID or a saved replay buffer."),
    ] = None,
    *,
    name: Annotated[str, Option(help="The task's name. A known name extends that task.")],
    env: Annotated[
        str | None, Option(metavar="ID", help="The Gymnasium id to measure it on.")
    ] = None,
    gravity: Annotated[str | None, Option(help="A name, or m/s².")] = None,
    mass: Annotated[float | None, Option(help="A scale.")] = None,
    friction: Annotated[float | None, Option(help="A scale.")] = None,
    agent: Annotated[
        Path | None, Option(help="A saved SB3 model. Without one, CQL is fitted first.")
    ] = None,
    vec_normalize: Annotated[
        Path | None, Option(help="The agent's VecNormalize statistics.")
    ] = None,
    rollout_steps: Annotated[
        int, Option(help="Without DATA, rows for the agent to generate.")
    ] = 50_000,
    reference: Annotated[float | None, Option(help="The return that counts as 1.")] = None,
    trust_pickle: Annotated[
        bool, Option("--trust-pickle", help="Allow a .pkl, which can run code.")
    ] = False,
    prune: o.Prune = None,
    keep: o.Keep = None,
    pool: o.Pool = None,
    pruner: o.Pruner = None,
    heuristics: o.Heuristics = None,
    recipe: o.Recipe = None,
    updates: o.Updates = None,
    episodes: o.Episodes = None,
    device: o.Device = None,
    seed: o.Seed = None,
    as_json: o.Json = False,
) -> None:
    """Consolidate a dataset, or an agent's rollout, as a task. Creates DIR if need be."""
    from blast_agent.envs.description import EnvDescription
    from blast_agent.schema import given

    physics = given({"gravity": gravity, "mass": mass, "friction": friction})
    if physics and not env:
        raise BlastError(f"--{next(iter(physics))} needs --env")
    with _open(folder) as memory:
        memory.add(
            data,
            name=name,
            env=EnvDescription.parse({"id": env, **physics}) if env else None,
            agent=agent,
            vec_normalize=vec_normalize,
            rollout_steps=rollout_steps,
            reference=reference,
            trust_pickle=trust_pickle,
            prune=prune,
            keep=keep,
            pool=pool,
            pruner=pruner,
            heuristics=o.listed(heuristics),
            recipe=recipe,
            updates=updates,
            episodes=episodes,
            device=device,
            seed=seed,
        )
    show(memory.status(), as_json)


@app.command()
def retrain(
    folder: o.Folder,
    force: Annotated[
        bool, Option("--force", help="Promote the policy even if it is no better.")
    ] = False,
    anchor: Annotated[float | None, Option(help="Weight of cloning; 0 is plain CQL (10).")] = None,
    algo: o.Algo = None,
    recipe: o.Recipe = None,
    pruner: o.Pruner = None,
    context: o.Context = None,
    updates: o.Updates = None,
    episodes: o.Episodes = None,
    workers: o.Workers = None,
    device: o.Device = None,
    precision: o.Precision = None,
    env_factory: o.EnvFactory = None,
    seed: o.Seed = None,
    as_json: o.Json = False,
) -> None:
    """Train a memory policy from scratch on the global buffer."""
    from blast_agent.reporting.summary import performance

    with _open(folder, env_factory) as memory:
        outcome = memory.retrain(
            force=force,
            anchor=anchor,
            algo=algo,
            recipe=recipe,
            pruner=pruner,
            context=context,
            updates=updates,
            episodes=episodes,
            workers=workers,
            device=device,
            precision=precision,
            seed=seed,
        )
    candidate: dict[str, Any] = performance(outcome.returns, memory.tasks, outcome.policy.tasks[-1])
    candidate |= {
        "promoted": outcome.promoted,
        "reason": outcome.reason,
        "regressions": outcome.regressions,
    }
    lines = [f"The new policy was {'' if outcome.promoted else 'not '}promoted: {outcome.reason}."]
    if not outcome.promoted:
        returns = ", ".join(f"{name} {r.mean:.0f}" for name, r in outcome.returns.items())
        lines.append(f"Its returns: {returns or 'unmeasured'}. --force promotes it regardless.")
    show(memory.status() | {"candidate": candidate}, as_json, *lines)


@app.command()
def tune(
    folder: o.Folder,
    trials: Annotated[int, Option(help="How many more values of λ to try.")] = 8,
    updates: o.Updates = None,
    workers: o.Workers = None,
    device: o.Device = None,
    env_factory: o.EnvFactory = None,
    seed: o.Seed = None,
    as_json: o.Json = False,
) -> None:
    """Search for a better λ; one that wins reselects the rows and gives a new policy."""
    with _open(folder, env_factory) as memory:
        tuned = memory.tune(trials, updates=updates, workers=workers, device=device, seed=seed)
    verdict = f"A new λ was {'' if tuned.adopted else 'not '}adopted: {tuned.reason}."
    show(memory.status() | {"adopted": tuned.adopted, "reason": tuned.reason}, as_json, verdict)


@app.command("eval")
def evaluate(
    folder: o.Folder,
    policy: o.PolicyId = None,
    min_retention: Annotated[
        float | None,
        Option(min=0, max=1, help="Exit with 1 if the mean normalised return is lower or unknown."),
    ] = None,
    video: Annotated[Path | None, Option(metavar="DIR", help="Film each task into DIR.")] = None,
    episodes: o.Episodes = None,
    env_factory: o.EnvFactory = None,
    seed: o.Seed = None,
    as_json: o.Json = False,
) -> None:
    """Play the memory policy on every task, in episodes that had no part in choosing it."""
    with _open(folder, env_factory) as memory:
        summary = memory.evaluate(policy, episodes=episodes, seed=seed)
        videos = list(map(str, memory.record_videos(video, policy, seed or 0))) if video else []
    show(summary | {"videos": videos}, as_json, *videos)
    if min_retention is not None and (reason := _shortfall(summary, min_retention)):
        err.print(f"--min-retention {min_retention:g} is not met: {reason}", soft_wrap=True)
        raise typer.Exit(1)


def _shortfall(summary: dict[str, Any], least: float) -> str | None:
    policy = summary["memory_policy"]
    for task in summary["tasks"]:
        if task["name"] not in policy["returns"] or task["learned"] is None:
            return f"task {task['name']!r} could not be measured"
    if policy["retention"] is None:
        return "no task was learned"
    return f"retention is {policy['retention']:.3f}" if policy["retention"] < least else None


@app.command()
def export(
    folder: o.Folder,
    out: Annotated[Path | None, Option(metavar="DIR2", help="Where to write (DIR/export).")] = None,
    formats: Annotated[
        str, Option("--format", metavar="LIST", help="Which to write.")
    ] = "onnx,torch,hdf5",
    policy: o.PolicyId = None,
    task: Annotated[str | None, Option(help="For a policy trained with --context task.")] = None,
    env_factory: o.EnvFactory = None,
    as_json: o.Json = False,
) -> None:
    """Write the policy as ONNX and as a PyTorch program, and the global buffer as HDF5."""
    from blast_agent.store.folder import unlinked

    out = out or unlinked(folder / "export")
    with _open(folder, env_factory) as memory:
        manifest = memory.export(out, o.listed(formats) or [], policy=policy, task=task)
    files = [str(out / file) for file in (*manifest["files"].values(), "manifest.json")]
    print(json.dumps(manifest, indent=2) if as_json else "\n".join(files))


@app.command()
def status(folder: o.Folder, as_json: o.Json = False) -> None:
    """Show the tasks, the last measured returns, λ and the size of the memory."""
    from blast_agent.reporting.summary import summarise
    from blast_agent.store.folder import RunFolder

    with RunFolder(folder).read() as catalog:
        summary = summarise(catalog)
    show(summary, as_json)


@app.command()
def compact(folder: o.Folder, as_json: o.Json = False) -> None:
    """Keep only the selected rows. This cannot be undone, and ends tuning for these tasks."""
    with _open(folder) as memory:
        memory.compact()
    show(memory.status(), as_json)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale can print λ
    try:
        app(prog_name="blast-agent")
    except (BlastError, OSError) as error:
        err.print(f"error: {error}", soft_wrap=True)
        sys.exit(2)
