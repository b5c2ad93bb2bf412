"""Results go to standard output; progress and messages to standard error."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def show(summary: dict[str, Any], as_json: bool, *lines: str) -> None:
    from blast_agent.reporting.tables import render

    if as_json:
        print(json.dumps(summary, indent=2))
        return
    out.print(render(summary))
    for line in lines:
        out.print(line, soft_wrap=True)


def command(program: str, *arguments: object) -> str:
    """A line that works when pasted, even if this environment's scripts are not on the PATH."""
    import shutil

    script = Path(sys.executable).parent / program
    if script.exists() and shutil.which(program) != str(script):
        nearby = script.is_relative_to(Path.cwd())
        program = str(script.relative_to(Path.cwd()) if nearby else script)
    return shlex.join([program, *map(str, arguments)])


@contextmanager
def if_stopped(advice: str) -> Iterator[None]:
    """Say how to go on after Ctrl-C or SIGTERM."""
    try:
        yield
    except SystemExit, KeyboardInterrupt:
        err.print(f"Stopped. {advice}")
        raise
