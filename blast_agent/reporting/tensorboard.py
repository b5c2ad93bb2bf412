"""TensorBoard logs. The same tag in two runs is what puts two policies in one chart."""

import io
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from blast_agent.core.retention import (
    forgetting_loss,
    normalised,
    relative,
    retention,
    sequential_forgetting,
)
from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError
from blast_agent.selection.weights import Weights
from blast_agent.store.files import unlinked, write_durably
from blast_agent.store.records import Measurement, TaskRecord, TrialRecord

_PAUSE_AFTER_FAILURE = 60.0  # seconds; each try on a full disk leaves an empty file
_GROUPS_BY_TASK = ("retention", "relative_return", "return", "scores")
# TensorBoard opens on the group that sorts first, and capitals come before small letters.
_MEAN, _WORST = "Retention/mean_over_tasks", "Retention/worst_task"
# Heights at consecutive steps. With fewer, TensorBoard's smoothing would draw a saw's teeth.
_BOUNDARY_LINE = (0, *[1] * 6, *[0] * 9)


def _weight_tags(prefix: str, weights: Weights, names: Sequence[str]) -> dict[str, float | None]:
    tags: dict[str, float | None] = {f"{prefix}/tilt": weights.tilt_over(names)}
    for name, share in zip(names, weights.over(names), strict=True):
        tags[f"{prefix}/lambda/{name}"] = share
    return tags


def _rewrite(file: Path, change: Callable[[Any], bool]) -> None:
    """Keep the events for which `change`, which may also edit them, is true."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.summary.writer.record_writer import RecordWriter

    content = io.BytesIO()
    for event in LegacyEventFileLoader(str(file)).Load():
        if change(event):
            RecordWriter(content).write(event.SerializeToString())
    if content.getvalue() != file.read_bytes():
        write_durably(file, content.getvalue())


def _rename_in(event: Any, old: str, new: str | None) -> bool:
    """False for an event of the task `old` if there is no `new` name."""
    for value in event.summary.value:
        group, _, rest = value.tag.partition("/")
        task, _, heuristic = rest.rpartition("/") if group == "scores" else (rest, "", "")
        if group in _GROUPS_BY_TASK and task == old:
            if new is None:
                return False
            value.tag = "/".join(filter(None, (group, new, heuristic)))
    return True


class Dashboard:
    """Curves are not worth a run: a log that cannot be written is reported and skipped."""

    def __init__(self, directory: Path, report: Callable[[Exception], None]):
        self._directory = directory
        self._mirror: Path | None = None
        self._report = report
        self._writers: dict[Path, Any] = {}
        self._next_try: dict[Path, float] = {}
        self._lock = threading.Lock()
        # The latest normalised returns of each run, by task. It is replaced, and never changed.
        self.retention: dict[str, dict[str, float]] = {}

    def mirror_to(self, directory: Path) -> None:
        """Write a copy into a user's own log directory."""
        self._mirror = directory

    def _write(self, run: str, step: int, summaries: Sequence[Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for root in filter(None, (self._directory, self._mirror)):
            directory = root / run
            if time.monotonic() < self._next_try.get(root, 0):
                continue
            try:
                with self._lock:
                    if directory not in self._writers:
                        unlinked(root)
                        self._writers[directory] = EventFileWriter(str(unlinked(directory)))
                    for summary in summaries:
                        event = Event(wall_time=time.time(), step=step, summary=summary)
                        self._writers[directory].add_event(event)
                    self._writers[directory].flush()
            except (OSError, BlastError) as error:
                self._writers.pop(directory, None)
                self._next_try[root] = time.monotonic() + _PAUSE_AFTER_FAILURE
                reason = getattr(error, "strerror", None) or error
                self._report(BlastError(f"cannot write to {root}: {reason}"))

    def _files(self, *runs: str) -> Iterator[Path]:
        for run in runs:
            directory = unlinked(unlinked(self._directory) / run)
            yield from map(unlinked, directory.glob("events.out.tfevents.*"))

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, which a resumed run is about to log again.

        TensorBoard's own `purge_step` would not do: its Python reader ignores the first one.
        """
        for file in self._files("learner", "live_learner", "memory_policy"):
            _rewrite(file, lambda event: event.step <= step)

    def rename(self, old: str, new: str | None) -> None:
        """Move a task's curves to its `new` name, or without one delete them."""
        self.close()
        self.retention = {}
        try:
            for file in self._files("consolidation", "live_learner", "memory_policy"):
                _rewrite(file, partial(_rename_in, old=old, new=new))
        except (OSError, BlastError) as error:
            self._report(error)

    def boundary(self, step: int) -> None:
        """A vertical line in the opening charts."""
        for offset, height in enumerate(_BOUNDARY_LINE, -1):
            self.scalars("boundaries", step + offset, dict.fromkeys((_MEAN, _WORST), height))

    def scalars(self, run: str, step: int, values: Mapping[str, float | None]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        known = {tag: value for tag, value in values.items() if value is not None}
        summaries = [Summary(value=[{"tag": tag, "simple_value": v}]) for tag, v in known.items()]
        self._write(run, step, summaries)

    def measurement(
        self, point: Measurement, tasks: Sequence[TaskRecord], only: str | None = None
    ) -> None:
        """A task has no normalised return before its boundary; `only` then draws what was left."""
        scores = normalised(point.returns, tasks)
        values: dict[str, float | None] = {
            f"retention/{name}": score for name, score in scores.items() if only in (None, name)
        }
        for name, score in relative(point.returns, tasks).items():
            if only in (None, name):
                values[f"relative_return/{name}"] = score
        if only is None:
            values |= {f"return/{name}": returns.mean for name, returns in point.returns.items()}
        if not point.partial and any(task.name == point.current_task for task in tasks):
            values |= {_MEAN: retention(scores), _WORST: min(scores.values(), default=None)}
            values["forgetting/chi_T"] = forgetting_loss(scores)
            values["forgetting/chi_j"] = sequential_forgetting(scores, point.current_task)
        self.scalars(point.source, point.step, values)
        latest = self.retention.get(point.source, {})
        latest = latest | {name: score for name, score in scores.items() if only in (None, name)}
        self.retention = self.retention | {point.source: latest}

    def buffer(self, step: int, tasks: Sequence[TaskRecord]) -> None:
        counts = ("rows_seen", "rows_kept", "pool_rows")
        totals = {f"buffer/{count}": sum(getattr(t, count) for t in tasks) for count in counts}
        self.scalars("consolidation", step, totals)

    def scores(self, step: int, task: str, scores: Mapping[str, Array]) -> None:
        from tensorboard.plugins.histogram.summary_v2 import histogram_pb

        histograms = [histogram_pb(f"scores/{task}/{n}", values) for n, values in scores.items()]
        self._write("consolidation", step, histograms)

    def weights(self, step: int, weights: Weights, names: Sequence[str]) -> None:
        self.scalars("memory_policy", step, _weight_tags("selection", weights, names))

    def trial(self, number: int, trial: TrialRecord, names: Sequence[str]) -> None:
        tags = _weight_tags("tuning", trial.weights, names)
        self.scalars("tuning", number, tags | {"tuning/loss": trial.loss})

    def close(self) -> None:
        """Later events go to new files, as TensorBoard follows only the newest in a directory."""
        with self._lock:
            while self._writers:
                with suppress(OSError):  # every event was flushed when it was written
                    self._writers.popitem()[1].close()
