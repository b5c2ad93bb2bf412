"""TensorBoard logs. The same tag in two runs is what puts two policies in one chart."""

import io
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from blast_agent.core.retention import forgetting_loss, normalised, sequential_forgetting
from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError
from blast_agent.selection.weights import Weights
from blast_agent.store.files import unlinked, write_durably
from blast_agent.store.records import Measurement, TaskRecord, TrialRecord


def _records(events: Iterable[Any]) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    file = io.BytesIO()
    for event in events:
        RecordWriter(file).write(event.SerializeToString())
    return file.getvalue()


def _weight_tags(prefix: str, weights: Weights, names: Sequence[str]) -> dict[str, float | None]:
    shares = zip(names, weights.over(names), strict=True)
    return {f"{prefix}/lambda/{n}": share for n, share in shares} | {
        f"{prefix}/tilt": weights.tilt_over(names)
    }


class Dashboard:
    """Curves are not worth a run: a log that cannot be written is reported and skipped."""

    def __init__(self, directory: Path, warn: Callable[[str], None]):
        self.directory = directory
        self.mirror: Path | None = None  # a user's own log directory, which gets a copy
        self._warn = warn
        self._files: dict[Path, Path] = {}
        self._lock = threading.Lock()

    def _write(self, run: str, step: int, summaries: Sequence[Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        now = time.time()
        events = _records(Event(wall_time=now, step=step, summary=s) for s in summaries)
        for root in filter(None, (self.directory, self.mirror)):
            try:
                with self._lock:
                    directory, header = unlinked(unlinked(root) / run), b""
                    if directory not in self._files:
                        directory.mkdir(parents=True, exist_ok=True)
                        self._files[directory] = directory / f"events.out.tfevents.{now:.6f}"
                        header = _records([Event(wall_time=now, file_version="brain.Event:2")])
                    with self._files[directory].open("ab") as file:
                        file.write(header + events)
            except (OSError, BlastError) as error:
                self._files.pop(root / run, None)
                self._warn(f"TensorBoard logs are incomplete: {error}")

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, which a resumed run is about to log again."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        for run in ("learner", "live_learner", "memory_policy"):
            for file in unlinked(unlinked(self.directory) / run).glob("events.out.tfevents.*"):
                events = list(LegacyEventFileLoader(str(unlinked(file))).Load())
                if any(event.step > step for event in events):
                    write_durably(file, _records(e for e in events if e.step <= step))

    def scalars(self, run: str, step: int, values: Mapping[str, float | None]) -> None:
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb

        self._write(run, step, [scalar_pb(t, v) for t, v in values.items() if v is not None])

    def measurement(
        self, point: Measurement, tasks: Sequence[TaskRecord], only: str | None = None
    ) -> None:
        """A task has no normalised return before its boundary; `only` then draws what was left."""
        scores = normalised(point.returns, tasks)
        values: dict[str, float | None] = {
            f"retention/{name}": score for name, score in scores.items() if only in (None, name)
        }
        if only is None:
            values |= {f"return/{name}": returns.mean for name, returns in point.returns.items()}
        if any(task.name == point.current_task for task in tasks):
            values["forgetting/chi_T"] = forgetting_loss(scores)
            values["forgetting/chi_j"] = sequential_forgetting(scores, point.current_task)
        self.scalars(point.source, point.step, values)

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
            self._files.clear()
