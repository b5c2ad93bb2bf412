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
from blast_agent.reporting.summary import Summary, summarise
from blast_agent.reporting.tables import notes, task_rows
from blast_agent.store.catalog import Catalog
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import heuristic_names
from blast_agent.tuning.posterior import Posterior


def _image(draw: Callable[..., Any], *data: Any) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(drawn('svg', draw, *data)).decode()}"


def _own_point(summary: Summary, catalog: Catalog) -> list[Summary]:
    """The promoted policy, in the form of a comparison's method."""
    policy, record = summary["memory_policy"], catalog.promoted
    if record is None or policy["retention"] is None:
        return []
    size = catalog.arrays.size
    row_bytes = sum(size(task.pool) * task.rows_kept / task.pool_rows for task in catalog.tasks)
    means = {"bytes": row_bytes + size(record.file), "performance": policy["retention"]}
    measures = {name: {"mean": mean, "low": None, "high": None} for name, mean in means.items()}
    return [{"method": "this memory", "measures": measures}]


def _compared(folder: Path) -> tuple[list[Summary], Summary]:
    with explained(f"{folder} does not hold a finished comparison"):
        results = json.loads((folder / RESULTS).read_bytes())
        matrices = _image(comparison_figures.matrices, results["methods"])
        return results["methods"], {"rows": table(results), "matrices": matrices}


def page(folder: RunFolder, posterior: Posterior | None, comparison: Path | None) -> str:
    with folder.read() as catalog:  # closed before the drawing, so that no writer waits for it
        tasks, trials, weights = catalog.tasks, catalog.trials, catalog.weights
        points = [point for point in catalog.measurements if point.returns]
        summary = summarise(catalog)
        methods = _own_point(summary, catalog)
        projections = {
            t.name: run_figures.on_principal_axes(catalog.pool(t).in_memory(), catalog.kept(t))
            for t in tasks
        }
    compared = None
    if comparison:
        compared_methods, compared = _compared(comparison)
        methods += compared_methods
    templates = Environment(loader=PackageLoader("blast_agent.reporting", ""), autoescape=True)
    return templates.get_template("page.html").render(
        name=folder.path.name,
        verdict=summary["verdict"],
        tasks=task_rows(summary),
        notes=notes(summary),
        curves=_image(run_figures.curves, tasks, points) if points else None,
        matrix=_image(run_figures.task_by_time, tasks, points) if points else None,
        against_bytes=_image(comparison_figures.against_bytes, methods) if methods else None,
        simplex=_image(run_figures.simplex, heuristic_names(tasks), weights, trials, posterior),
        trials=len(trials),
        kept=_image(run_figures.kept_rows, projections),
        compared=compared,
    )
