"""The commands: a thin layer on the Python API, which each imports only when it runs."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from blast_agent.cli import options as o
from blast_agent.cli.comparing import compare, report
from blast_agent.cli.improving import posterior, retrain, tune
from blast_agent.cli.opening import opened
from blast_agent.cli.output import err, show
from blast_agent.cli.running import run
from blast_agent.errors import BlastError

app = typer.Typer(
    help="Continual reinforcement learning: one policy for every task, from a few of its rows.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


app.command()(run)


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
    probes: o.Probes = None,
    window: o.Window = None,
    archive: o.Archive = None,
    budget: o.Budget = None,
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
    with opened(folder) as memory:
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
            probes=probes,
            window=window,
            archive=archive,
            budget=budget,
            pruner=pruner,
            heuristics=o.listed(heuristics),
            recipe=recipe,
            updates=updates,
            episodes=episodes,
            device=device,
            seed=seed,
        )
    show(memory.status(), as_json)


for defined_elsewhere in (retrain, tune, posterior, compare, report):
    app.command()(defined_elsewhere)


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
    with opened(folder, env_factory) as memory:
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
    from blast_agent.store.files import unlinked

    out = out or unlinked(folder / "export")
    with opened(folder, env_factory) as memory:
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
    with opened(folder) as memory:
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
