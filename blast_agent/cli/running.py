"""The command that learns a stream."""

from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from blast_agent.cli.options import Json, flag, listed, setting_flags
from blast_agent.cli.output import command, if_stopped, show

_TOP_KEYS = ("env", "cycles", "shuffle", "boundaries", "seed", "wait")
_TASK_KEYS = ("gravity", "mass", "friction", "steps")


def flags() -> list[Parameter]:
    from blast_agent.sb3.learner_config import Learner
    from blast_agent.stream.definition import Stream

    fields, each_task = Stream.model_fields, " One value, or one for each task with commas."
    return [
        *(flag(name, fields[name], "Stream") for name in _TOP_KEYS),
        *(flag(name, fields[name], "Stream", each_task) for name in _TASK_KEYS),
        flag("learner", Learner.model_fields["algorithm"], "Stream"),
        flag("start", Learner.model_fields["start"], "Stream"),
        *setting_flags(without=["seed"]),
    ]


def run(
    stream: Annotated[
        Path | None, Argument(metavar="[STREAM.toml]", help="Flags override it.")
    ] = None,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The run folder to create.")],
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR.")] = False,
    as_json: Json = False,
    **given: Any,
) -> None:
    """Learn a stream of tasks, keeping a memory of each."""
    from blast_agent.cli.streams import stream_from

    top = {key: given.pop(key, None) for key in _TOP_KEYS}
    per_task = {key: given.pop(key, None) for key in _TASK_KEYS}
    learner = {"algorithm": given.pop("learner", None), "start": given.pop("start", None)}
    memory_settings = given | {"heuristics": listed(given.get("heuristics"))}
    parsed = stream_from(stream, top, per_task, learner, memory_settings)

    from blast_agent.runtime.worker import silence_gym_notice

    silence_gym_notice()
    import torch

    from blast_agent.runtime.registry import scheduler_of
    from blast_agent.stream.runner import run_stream

    torch.set_num_threads(1)  # the other cores are the workers'
    with if_stopped("To go on, repeat the command with --resume."):
        summary = run_stream(parsed, out, resume).status()

    next_steps = [
        command("tensorboard", "--logdir", out / "tensorboard"),
        command("blast-agent", "eval" if summary["memory_policy"] else "retrain", out),
    ]
    if any(task["learned"] for task in summary["tasks"]):
        next_steps.append(command("blast-agent", "tune", out, "--minutes", 5))
    show(summary, as_json, "\nNext:", *(f"  {step}" for step in next_steps))
    if scheduler_of(out).log.failures:  # of this run, not of those that it resumed
        raise typer.Exit(1)
