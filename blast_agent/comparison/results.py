"""Finished jobs as plain data: a line for each seed, and a summary for each method and size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean

from blast_agent.comparison.cache import Cache
from blast_agent.comparison.jobs import Cost, Played
from blast_agent.comparison.metrics import forward_transfer, interval, matrix_measures
from blast_agent.comparison.plan import Cell, Learning
from blast_agent.comparison.runner import Tuning
from blast_agent.core.retention import normalised, relative, retention
from blast_agent.errors import BlastError
from blast_agent.reporting.summary import Summary
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Measurement, TaskRecord


@dataclass(frozen=True)
class _Run:
    tasks: list[TaskRecord]
    curve: list[Measurement]

    @classmethod
    def at(cls, path: Path) -> _Run:
        with RunFolder(path).read() as catalog:
            curve = [point for point in catalog.measurements if point.source == "live_learner"]
            return cls(catalog.tasks, curve)

    def areas(self, references: Sequence[TaskRecord]) -> dict[str, float]:
        """The mean of the learning curve on the first visit to each task but the first."""
        areas: dict[str, float] = {}
        for name, points in groupby(self.curve, lambda point: point.current_task):
            if name == self.curve[0].current_task or name in areas:
                continue
            scores = [normalised(point.returns, references) for point in points]
            if all(name in by_task for by_task in scores):
                areas[name] = fmean(by_task[name] for by_task in scores)
        return areas


def _raw_measures(cell: Cell, cache: Cache, played: Played) -> dict[str, float | None]:
    """The measures that need no reference return: costs, raw returns and success rates."""
    selection = cell.selection
    tuning = cache.get(selection.key, Tuning) if selection.method.plays == "memory" else Cost()
    online = cache.get(selection.source.key, Cost) if cell.online_seed is not None else None
    final = list(played.stages.values())[-1]
    rates = {
        name: returns.success for name, returns in final.items() if returns.success is not None
    }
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


def _line(cell: Cell, cache: Cache, runs: Mapping[str, _Run], from_scratch: _Run | None) -> Summary:
    """The results of one cell. Its forward transfer is measured against `from_scratch`."""
    selection = cell.selection
    played = cache.get(cell.key, Played)
    references = runs[selection.reference.key].tasks
    matrix = {after: normalised(row, references) for after, row in played.stages.items()}
    if not any(matrix.values()):
        raise BlastError("no task was learned, so there is nothing to retain: give more steps")

    measures = matrix_measures(matrix)
    final = list(played.stages.values())[-1]
    measures["relative_return"] = retention(relative(final, references))
    measures["forward_transfer"] = None
    if from_scratch is not None:
        areas = runs[selection.source.key].areas(references)
        measures["forward_transfer"] = forward_transfer(areas, from_scratch.areas(references))
    measures |= _raw_measures(cell, cache, played)

    line: Summary = {
        "method": selection.method.label,
        "keep": selection.keep,
        "online_seed": cell.online_seed,
        "seed": cell.seed,
        "matrix": matrix,
        "measures": measures,
    }
    if selection.method.plays == "memory":
        line["weights"] = cache.get(selection.key, Tuning).weights.model_dump()
        line["trials"] = selection.trials
        line["tuning_folder"] = f"jobs/{selection.key}" if line["trials"] else None
    if cell.online_seed is not None:
        line["run_folder"] = f"jobs/{selection.source.key}"
    return line


def _mean_matrix(lines: list[Summary]) -> dict[str, dict[str, float]]:
    scores: dict[str, dict[str, list[float]]] = {}
    for line in lines:
        for after, row in line["matrix"].items():
            for task, score in row.items():
                scores.setdefault(after, {}).setdefault(task, []).append(score)
    means = {}
    for after, by_task in scores.items():
        means[after] = {task: fmean(values) for task, values in by_task.items()}
    return means


def _summary(lines: list[Summary]) -> Summary:
    """The lines of one method and size, with an interval for each measure that all of them have."""
    by_online_seed = [list(group) for _, group in groupby(lines, lambda line: line["online_seed"])]
    measures = {}
    for name in lines[0]["measures"]:
        if all(line["measures"].get(name) is not None for line in lines):
            values = [[line["measures"][name] for line in group] for group in by_online_seed]
            measures[name] = interval(values)
    return {
        "method": lines[0]["method"],
        "keep": lines[0]["keep"],
        "measures": measures,
        "matrix": _mean_matrix(lines),
    }


def _runs_from_scratch(cells: Sequence[Cell], runs: Mapping[str, _Run]) -> dict[int | None, _Run]:
    """For each online seed, the first run whose learner is reset at every boundary, if any is."""
    found: dict[int | None, _Run] = {}
    for cell in cells:
        for source in (cell.selection.source, cell.selection.reference):
            if isinstance(source, Learning) and source.stream.learner.start == "reset":
                found.setdefault(source.stream.seed, runs[source.key])
    return found


def collect(cells: Sequence[Cell], cache: Cache, paths: Mapping[str, Path]) -> Summary:
    """The contents of `results.json`. `paths` are the folders of the cells' sources, by key."""
    runs = {key: _Run.at(path) for key, path in paths.items()}
    from_scratch = _runs_from_scratch(cells, runs)
    groups: dict[tuple[str, int | None], list[Summary]] = {}
    for cell in cells:
        line = _line(cell, cache, runs, from_scratch.get(cell.online_seed))
        groups.setdefault((line["method"], line["keep"]), []).append(line)

    summaries = [_summary(lines) for lines in groups.values()]
    summaries.sort(key=lambda summary: summary["measures"]["performance"]["mean"], reverse=True)
    tasks = runs[cells[0].selection.reference.key].tasks
    return {
        "references": {task.name: task.reference if task.learned else None for task in tasks},
        "methods": summaries,
        "seeds": [line for lines in groups.values() for line in lines],
    }
