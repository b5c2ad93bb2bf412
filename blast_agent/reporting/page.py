"""One HTML page about a run folder, which needs no other file, script or network."""

import base64
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from blast_agent.errors import explained
from blast_agent.reporting import comparison_figures, run_figures
from blast_agent.reporting.comparison import RESULTS, table
from blast_agent.reporting.drawing import drawn
from blast_agent.reporting.summary import Summary, heuristic_names, summarise
from blast_agent.reporting.tables import notes, task_rows
from blast_agent.store.catalog import Catalog
from blast_agent.tuning.posterior import Posterior


def _image(draw: Callable[..., Any], *data: Any) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(drawn('svg', draw, *data)).decode()}"


def _own_point(summary: Summary, catalog: Catalog) -> list[Summary]:
    """The promoted policy, in the form of a comparison's method."""
    policy, record = summary["memory_policy"], catalog.promoted
    if record is None or policy["retention"] is None:
        return []
    size = sum(catalog.size(t.pool) * t.rows_kept / t.pool_rows for t in catalog.tasks)
    means = {"bytes": size + catalog.size(record.file), "performance": policy["retention"]}
    measures = {name: {"mean": mean, "low": None, "high": None} for name, mean in means.items()}
    return [{"method": "this memory", "measures": measures}]


def _compared(folder: Path) -> tuple[list[Summary], Summary]:
    with explained(f"{folder} does not hold a finished comparison"):
        results = json.loads((folder / RESULTS).read_bytes())
        matrices = _image(comparison_figures.matrices, results["methods"])
        return results["methods"], {"rows": table(results), "matrices": matrices}


def page(name: str, catalog: Catalog, posterior: Posterior | None, comparison: Path | None) -> str:
    tasks, points, summary = catalog.tasks, catalog.measurements, summarise(catalog)
    points = [point for point in points if point.returns]
    methods, compared = _compared(comparison) if comparison else ([], None)
    sized, names = _own_point(summary, catalog) + methods, heuristic_names(tasks)
    projections = {
        task.name: run_figures.on_principal_axes(catalog.pool(task), catalog.kept(task))
        for task in tasks
    }
    templates = Environment(loader=PackageLoader("blast_agent.reporting", ""), autoescape=True)
    return templates.get_template("page.html").render(
        name=name,
        tasks=task_rows(summary),
        notes=notes(summary),
        curves=points and _image(run_figures.curves, tasks, points),
        matrix=points and _image(run_figures.task_by_time, tasks, points),
        against_bytes=sized and _image(comparison_figures.against_bytes, sized),
        simplex=_image(run_figures.simplex, names, catalog.weights, catalog.trials, posterior),
        trials=len(catalog.trials),
        kept=_image(run_figures.kept_rows, projections),
        compared=compared,
    )
