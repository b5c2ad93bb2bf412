"""The commands that put rows into a memory, and take them out."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blast_agent.cli.opening import opened
from blast_agent.cli.options import EnvFactory, Folder, Json, PolicyId, listed, parsed_settings
from blast_agent.cli.output import show
from blast_agent.errors import BlastError

_Name = Annotated[str, Option(help="The task's name. A known name extends that task.")]
_Gravity = Annotated[str | None, Option(help="A name, or m/s².")]
_Scale = Annotated[float | None, Option(help="A scale.")]


def add(
    folder: Folder,
    data: Annotated[
        str | None,
        Argument(help="HDF5, .npz, CSV, Parquet, a Minari folder, minari:ID or a replay buffer."),
    ] = None,
    *,
    name: _Name,
    env: Annotated[
        str | None, Option(metavar="ID", help="The Gymnasium id to measure it on.")
    ] = None,
    gravity: _Gravity = None,
    mass: _Scale = None,
    friction: _Scale = None,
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
        bool,
        Option(
            "--trust-pickle", help="Allow a .pkl or an agent's own classes, which can run code."
        ),
    ] = False,
    scaled_actions: Annotated[
        bool | None,
        Option(
            "--scaled-actions/--unscaled-actions",
            help="Whether a replay buffer's actions are scaled to -1 to 1, if that is unclear.",
        ),
    ] = None,
    as_json: Json = False,
    **flags: Any,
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
            scaled_actions=scaled_actions,
            **parsed_settings(flags),
        )
    show(memory.status(), as_json)


def adapt(
    folder: Folder,
    *,
    name: _Name,
    env: Annotated[str, Option(metavar="ID", help="The Gymnasium id of the new world.")],
    gravity: _Gravity = None,
    mass: _Scale = None,
    friction: _Scale = None,
    steps: Annotated[str, Option(metavar="N", help="The most steps to take.")] = "50k",
    reference: Annotated[
        float | None, Option(help="The return to stop at, which also counts as 1.")
    ] = None,
    env_factory: EnvFactory = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Meet a new world with a blend of old tasks, learn on if need be, and add it as a task."""
    from blast_agent.envs.description import EnvDescription
    from blast_agent.reporting.tables import blend_text, raw_return
    from blast_agent.schema import given

    physics = given({"gravity": gravity, "mass": mass, "friction": friction})
    world = EnvDescription.parse({"id": env, **physics})
    with opened(folder, env_factory) as memory:
        adapted = memory.adapt(
            world, name=name, steps=steps, reference=reference, **parsed_settings(flags)
        )
    outcome = {key: value for key, value in vars(adapted).items() if key != "task"}
    show(
        memory.status() | {"adapted": outcome},
        as_json,
        f"The best blend, {blend_text(adapted.blend)}, earned {raw_return(adapted.blend_return)}.",
        f"Adapting took {adapted.steps:,} steps, {adapted.learning_steps:,} of them in learning.",
    )


def consolidate(
    folder: Folder, env_factory: EnvFactory = None, as_json: Json = False, **flags: Any
) -> None:
    """Finish the tasks that are pending, with any of your own functions that they need."""
    with opened(folder, env_factory) as memory:
        memory.consolidate(**parsed_settings(flags))
    show(memory.status(), as_json)


def export(
    folder: Folder,
    out: Annotated[Path | None, Option(metavar="DIR2", help="Where to write (DIR/export).")] = None,
    formats: Annotated[
        str, Option("--format", metavar="LIST", help="Of onnx, torch, hdf5 and sb3.")
    ] = "onnx,torch,hdf5",
    policy: PolicyId = None,
    task: Annotated[
        str | None, Option(help="Tell the policy its task, as sb3 and --context task need.")
    ] = None,
    env_factory: EnvFactory = None,
    as_json: Json = False,
) -> None:
    """Write the policy as ONNX, a PyTorch program or an SB3 model, and its rows as HDF5."""
    from blast_agent.store.files import unlinked

    out = out or unlinked(folder / "export")
    with opened(folder, env_factory) as memory:
        manifest = memory.export(out, listed(formats) or [], policy=policy, task=task)
    files = [str(out / file) for file in (*manifest["files"].values(), "manifest.json")]
    print(json.dumps(manifest, indent=2) if as_json else "\n".join(files))
