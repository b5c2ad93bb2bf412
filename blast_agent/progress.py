"""Telling the user what a long wait is for, and how far it has got.

Code that works calls `report_progress`, and code that waits says so with `waiting`. Nothing is
shown until a wait has lasted two seconds. A terminal then gets bars, and a log file gets lines.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

Listener = Callable[[str, int, int], None]

SILENT_SECONDS = 2.0
_REFRESH_SECONDS = 0.25
_LEAST_SECONDS_BETWEEN_LINES = 10.0


@dataclass(eq=False)
class Wait:
    what: str
    began: float = field(default_factory=time.monotonic)
    next_line: float = SILENT_SECONDS  # in seconds since it began

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began


class _Display:
    """Draws on standard error from a thread of its own, as the waiting thread may be busy."""

    def __init__(self) -> None:
        self.listener: Listener | None = None  # in a worker, which shows nothing itself
        self._stages: dict[str, tuple[int, int]] = {}
        self._waits: list[Wait] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._bars: Progress | None = None
        self._bar_ids: dict[str, TaskID] = {}

    def update(self, stage: str, done: int, total: int) -> None:
        if self.listener:
            self.listener(stage, done, total)
        elif done < total:
            self._stages[stage] = (done, total)
        else:
            self._stages.pop(stage, None)

    def begin(self, wait: Wait) -> None:
        with self._changed:
            self._waits.append(wait)
            if self._thread is None and self.listener is None:
                self._thread = threading.Thread(target=self._keep_drawing, daemon=True)
                self._thread.start()
            self._changed.notify()

    def end(self, wait: Wait) -> None:
        with self._changed:
            self._waits.remove(wait)
            if self._waits:
                return
            self._stages.clear()  # of work that failed; whatever goes on will report again
            if self._bars:
                self._bars.stop()
                self._bars = None
                self._bar_ids.clear()

    def _keep_drawing(self) -> None:
        with self._changed:
            while True:
                self._changed.wait(_REFRESH_SECONDS if self._waits else None)
                long_waits = [wait for wait in self._waits if wait.seconds >= SILENT_SECONDS]
                if long_waits:
                    with suppress(OSError, ValueError):  # standard error is full or closed
                        draw = self._draw_bars if sys.stderr.isatty() else self._print_line
                        draw(long_waits[-1], dict(self._stages))

    def _print_line(self, wait: Wait, stages: dict[str, tuple[int, int]]) -> None:
        if wait.seconds < wait.next_line:
            return
        wait.next_line = wait.seconds + max(_LEAST_SECONDS_BETWEEN_LINES, wait.seconds / 5)
        counts = [f"{stage} {done:,}/{total:,}" for stage, (done, total) in stages.items()]
        line = "; ".join([f"{wait.what} ({wait.seconds:.0f} s)", *counts])
        print(line, file=sys.stderr, flush=True)

    def _draw_bars(self, wait: Wait, stages: dict[str, tuple[int, int]]) -> None:
        from rich import progress
        from rich.console import Console

        if self._bars is None:
            self._bars = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.fields[count]}"),
                progress.TimeRemainingColumn(),
                console=Console(file=sys.stderr),
                auto_refresh=False,
                transient=True,
            )
            self._bars.start()
        rows: dict[str, tuple[int, int | None, str]] = {
            wait.what: (0, None, f"{wait.seconds:.0f} s")
        }
        for stage, (steps_done, steps) in stages.items():
            rows[stage] = (steps_done, steps, f"{steps_done:,}/{steps:,}")
        for finished in self._bar_ids.keys() - rows.keys():
            self._bars.remove_task(self._bar_ids.pop(finished))
        for label, (done, total, count) in rows.items():
            if label not in self._bar_ids:
                self._bar_ids[label] = self._bars.add_task(label, total=total, count=count)
            self._bars.update(self._bar_ids[label], completed=done, total=total, count=count)
        self._bars.refresh()


_display = _Display()


def report_progress(stage: str, done: int, total: int) -> None:
    """Say how far a stage has got. It ends when `done` reaches `total`."""
    _display.update(stage, done, total)


def forward_progress(listener: Listener) -> None:
    """Send this process's progress to `listener` instead of showing it."""
    _display.listener = listener


@contextmanager
def waiting(what: str) -> Iterator[Wait]:
    """Show `what`, with the progress of every stage under way, if the block takes long."""
    wait = Wait(what)
    _display.begin(wait)
    try:
        yield wait
    finally:
        _display.end(wait)
