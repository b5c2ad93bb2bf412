"""The command line: a thin layer on the Python API, which a command imports only when it runs."""

import io
import signal
import sys
from collections.abc import Callable, Sequence
from inspect import Parameter

import typer

from blast_agent.cli import comparing, housekeeping, improving, inspecting, running, storing
from blast_agent.cli.options import Command, setting_flags, training_flags, with_flags
from blast_agent.cli.output import err
from blast_agent.envs.graphics import load_triton_before_osmesa
from blast_agent.errors import BlastError

# Each command, and a function that makes the flags that it takes from the settings.
_COMMANDS: dict[str, tuple[Command, Callable[[], list[Parameter]]]] = {
    "run": (running.run, running.flags),
    "add": (storing.add, lambda: setting_flags(without=["local_policy", "eval_every"])),
    "adapt": (storing.adapt, lambda: setting_flags(without=["local_policy", "eval_every"])),
    "consolidate": (storing.consolidate, lambda: setting_flags(["heuristics", "pruner"])),
    "retrain": (improving.retrain, lambda: training_flags(without=["trials"])),
    "tune": (improving.tune, lambda: training_flags(without=["pruner"])),
    "posterior": (improving.posterior, lambda: setting_flags(["seed"])),
    "compare": (comparing.compare, lambda: setting_flags(comparing.SETTINGS)),
    "report": (inspecting.report, list),
    "eval": (inspecting.evaluate, lambda: setting_flags(["episodes", "episode_seconds", "seed"])),
    "export": (storing.export, list),
    "status": (inspecting.status, list),
    "remove": (housekeeping.remove, list),
    "rename": (housekeeping.rename, list),
    "merge": (housekeeping.merge, list),
    "rollback": (housekeeping.rollback, list),
    "compact": (housekeeping.compact, list),
}


def build_app(invoked: str) -> typer.Typer:
    """Only the `invoked` command gets its flags, whose schemas take a while to import."""
    app = typer.Typer(
        help="Continual reinforcement learning: one policy for every task, from a few of its rows.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name, (command, flags) in _COMMANDS.items():
        app.command(name)(with_flags(command, flags() if name == invoked else []))
    return app


def run_command(arguments: Sequence[str]) -> None:
    """Always ends by raising `SystemExit` with the command's status."""
    try:
        build_app(arguments[0] if arguments else "")(arguments, prog_name="blast-agent")
    except (BlastError, OSError) as error:
        err.print(f"error: {error}", soft_wrap=True)
        sys.exit(2)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale can print λ
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    load_triton_before_osmesa()
    run_command(sys.argv[1:])
