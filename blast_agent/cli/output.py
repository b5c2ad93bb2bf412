"""Results go to standard output; progress and messages to standard error."""

import json
import logging
import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

if TYPE_CHECKING:
    from blast_agent.runtime.workers import Listener

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(self.format(record), soft_wrap=True)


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
        program = str(
            script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
        )
    return shlex.join([program, *map(str, arguments)])


@contextmanager
def progress_bars() -> Iterator["Listener"]:
    """One bar for each stage under way. Without a terminal, a line at each quarter of a task."""
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TaskID,
        TextColumn,
        TimeRemainingColumn,
    )

    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bars: dict[str, TaskID] = {}
    quarters: dict[str, int] = {}
    progress = Progress(
        *columns, console=err, transient=True, refresh_per_second=2, disable=not err.is_terminal
    )

    def listen(stage: str, done: int, total: int) -> None:
        if stage not in bars:
            bars[stage] = progress.add_task(stage, total=total)
        progress.update(bars[stage], completed=done, total=total, visible=done < total)
        bar = next(task for task in progress.tasks if task.id == bars[stage])
        quarter, left = 4 * done // max(total, 1), bar.time_remaining
        slow = (bar.elapsed or 0) > 10
        if not err.is_terminal and slow and quarters.get(stage, 0) != quarter:
            quarters[stage] = quarter
            err.print(f"{stage}: {done:,}/{total:,}" + (f", {left:.0f} s left" if left else ""))
        if done >= total:
            progress.remove_task(bars.pop(stage))

    lock, handler = threading.Lock(), _Messages()

    def listen_in_turn(stage: str, done: int, total: int) -> None:
        with lock:
            listen(stage, done, total)

    logging.getLogger("blast_agent").addHandler(handler)
    try:
        with progress if err.is_terminal else nullcontext():
            yield listen_in_turn
    finally:
        logging.getLogger("blast_agent").removeHandler(handler)
