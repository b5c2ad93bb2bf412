"""Finished jobs as plain data: a line for each seed, and a summary for each method and size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from blast_agent.comparison.cache import Cache
from blast_agent.comparison.jobs import Cost, Played
from blast_agent.comparison.metrics import forward_transfer, interval, matrix_measures
from blast_agent.comparison.plan import Cell, Learning, Source
from blast_agent.comparison.runner import Tuning
from blast_agent.core.retention import normalised
from blast_agent.errors import BlastError
from blast_agent.reporting.summary import Summary
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Measurement, TaskRecord


@dataclass(frozen=True)
class _Run:
    tasks: list[TaskRecord]
    curve: list[Measurement]

    @classmethod
    def at(cls, path: Path) -> "_Run":
        with RunFolder(path).read() as catalog:
            return cls(
                catalog.tasks, [m for m in catalog.measurements if m.source == "live_learner"]
            )

    def areas(self, references: Sequence[TaskRecord]) -> dict[str, float]:
        """The mean of the learning curve on the first visit to each task but the first."""
        areas: dict[str, float] = {}
        for name, points in groupby(self.curve, lambda point: point.current_task):
            scores = [normalised(point.returns, references).get(name) for point in points]
            if name != self.curve[0].current_task and None not in scores:
                areas.setdefault(name, fmean(score or 0 for score in scores))
        return areas


def _measures(cell: Cell, cache: Cache, played: Played) -> dict[str, float | None]:
    """Those that need no reference."""
    selection, final = cell.selection, list(played.stages.values())[-1]
    tuning = cache.get(selection.key, Tuning) if selection.method.plays == "memory" else Cost()
    online = cache.get(selection.source.key, Cost) if cell.online_seed is not None else None
    rates = {name: r.success for name, r in final.items() if r.success is not None}
    return {
        "success": fmean(rates.values()) if rates else None,
        "bytes": played.row_bytes + played.policy_bytes,
        "row_bytes": played.row_bytes,
        "policy_bytes": played.policy_bytes,
        "seconds": tuning.seconds + played.seconds,
        "simulator_steps": tuning.steps + played.steps,
        "online_seconds": online.seconds if online else None,
        "online_steps": online.steps if online else None,
        "diverged": float(played.diverged),
        **{f"return/{name}": returns.mean for name, returns in final.items()},
        **{f"success/{name}": rate for name, rate in rates.items()},
    }


def _summary(lines: list[Summary]) -> Summary:
    by_run = [list(group) for _, group in groupby(lines, lambda line: line["online_seed"])]
    measures = {
        name: interval([[line["measures"][name] for line in run] for run in by_run])
        for name in lines[0]["measures"]
        if all(line["measures"].get(name) is not None for line in lines)
    }
    matrix: dict[str, dict[str, list[float]]] = {}
    for line in lines:
        for after, row in line["matrix"].items():
            for task, score in row.items():
                matrix.setdefault(after, {}).setdefault(task, []).append(score)
    means = {after: {t: fmean(s) for t, s in row.items()} for after, row in matrix.items()}
    return {key: lines[0][key] for key in ("method", "keep")} | {
        "measures": measures,
        "matrix": means,
    }


def collect(cells: Sequence[Cell], cache: Cache, paths: Mapping[str, Path]) -> Summary:
    """`paths` are the folders of the cells' sources, by key."""
    runs = {key: _Run.at(path) for key, path in paths.items()}
    sources: list[Source] = [s for c in cells for s in (c.selection.source, c.selection.reference)]
    from_scratch = {
        source.stream.seed: runs[source.key]
        for source in reversed(sources)
        if isinstance(source, Learning) and source.stream.learner.start == "reset"
    }
    groups: dict[tuple[str, int | None], list[Summary]] = {}
    for cell in cells:
        selection, played = cell.selection, cache.get(cell.key, Played)
        references = runs[selection.reference.key].tasks
        matrix = {after: normalised(row, references) for after, row in played.stages.items()}
        if not any(matrix.values()):
            raise BlastError("no task was learned, so there is nothing to retain: give more steps")
        transfer = None
        if cell.online_seed in from_scratch:
            pair = runs[selection.source.key], from_scratch[cell.online_seed]
            transfer = forward_transfer(*(run.areas(references) for run in pair))
        line: dict[str, Any] = {"method": selection.method.label, "keep": selection.keep}
        line |= {"online_seed": cell.online_seed, "seed": cell.seed, "matrix": matrix}
        line["measures"] = (
            matrix_measures(matrix)
            | {"forward_transfer": transfer}
            | _measures(cell, cache, played)
        )
        if selection.method.plays == "memory":
            line["weights"] = cache.get(selection.key, Tuning).weights.model_dump()
            line["trials"] = selection.settings.trials
            line["tuning_folder"] = f"jobs/{selection.key}" if line["trials"] else None
        if cell.online_seed is not None:
            line["run_folder"] = f"jobs/{selection.source.key}"
        groups.setdefault((line["method"], line["keep"]), []).append(line)
    summaries = [_summary(lines) for lines in groups.values()]
    first = runs[cells[0].selection.reference.key].tasks
    return {
        "references": {task.name: task.reference if task.learned else None for task in first},
        "methods": sorted(summaries, key=lambda s: -s["measures"]["performance"]["mean"]),
        "seeds": [line for lines in groups.values() for line in lines],
    }
