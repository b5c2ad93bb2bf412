"""A comparison's results as tables and files."""

import csv
import io
import json
from collections.abc import Callable
from pathlib import Path

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from blast_agent.reporting.summary import Summary
from blast_agent.reporting.tables import blank_table, raw_return
from blast_agent.store.files import write_durably

RESULTS = "results.json"
_MOST_TASKS_SHOWN = 3


def _score(value: float) -> str:
    return f"{value:z.2f}"


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "success": ("success", _score),
    "chi_T": ("χ_T", _score),
    "chi_j": ("χ_j", _score),
    "forgetting": ("forgetting", _score),
    "backward_transfer": ("backward transfer", _score),
    "forward_transfer": ("forward transfer", _score),
    "bytes": ("bytes", lambda size: decimal(round(size))),
    "seconds": ("offline seconds", "{:.0f}".format),
    "simulator_steps": ("offline steps", lambda steps: f"{steps / 1000:,.0f}k"),
}
_LATEX = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def label(method: Summary) -> str:
    return str(method["method"]) + (f", keep {method['keep']:,}" if method["keep"] else "")


def table(results: Summary) -> list[list[str]]:
    """A header, then a row for each method and size, the best first."""
    methods, tasks = results["methods"], list(results["references"])
    raw = {f"return/{t}": (f"return on {t}", raw_return) for t in tasks}
    columns = (raw if len(tasks) <= _MOST_TASKS_SHOWN else {}) | _COLUMNS
    columns = {k: v for k, v in columns.items() if any(k in m["measures"] for m in methods)}
    rows = [["method", "performance [95%]", *(header for header, _ in columns.values())]]
    for method in methods:
        measures = method["measures"]
        mean, low, high = measures["performance"].values()
        spread = "" if low is None else f" [{low:.2f}, {high:.2f}]"
        cells = [
            show(measures[k]["mean"]) if k in measures else "-" for k, (_, show) in columns.items()
        ]
        rows.append([label(method), _score(mean) + spread, *cells])
    return rows


def render_comparison(results: Summary, width: int) -> RenderableType:
    """As many tables as it takes for no figure to be cut."""
    names, *columns = zip(*table(results), strict=True)
    label_width = min(max(map(len, names)), width // 2)
    tables, room = [], 0
    for header, *cells in columns:
        needed = 2 + max(map(len, [*header.split(), *cells]))
        if needed > room:
            tables.append([names])
            room = width - label_width
        tables[-1].append((header, *cells))
        room -= needed
    parts: list[RenderableType] = []
    for group in tables:
        shown = blank_table()
        shown.add_column("method", overflow="fold", max_width=label_width)
        for header, *cells in group[1:]:
            widest = max(map(len, [*header.split(), *cells]))
            shown.add_column(Text(header), justify="right", width=widest)
        for row in list(zip(*group, strict=True))[1:]:
            shown.add_row(*map(Text, row))
        parts += [shown, ""]
    notes = [
        f"{name} was never learned or cannot be played, and is left out of the measures."
        for name, reference in results["references"].items()
        if reference is None
    ]
    notes += [
        f"{label(method)} diverged on {share:.0%} of its seeds, which count as random play."
        for method in results["methods"]
        if (share := method["measures"]["diverged"]["mean"])
    ]
    return Group(*parts, *map(Text, notes))


def render_estimate(estimate: Summary) -> RenderableType:
    shown, phases = blank_table(), estimate["phases"]
    for header in ("phase", "jobs", "left", "minutes"):
        shown.add_column(header, justify="left" if header == "phase" else "right")
    total: Summary = {
        key: sum(phase[key] for phase in phases) for key in ("jobs", "left", "seconds")
    }
    total["phase"] = "in all"
    for phase in [*phases, total]:
        counts = (f"{phase[key]:,}" for key in ("jobs", "left"))
        shown.add_row(phase["phase"], *counts, f"{phase['seconds'] / 60:,.1f}")
    note = (
        f"For {estimate['workers']} workers, on a recent CPU and an environment as quick as Hopper."
    )
    return Group(shown, "", note)


def _latex(results: Summary) -> str:
    header, *rows = ([cell.translate(_LATEX) for cell in row] for row in table(results))
    header = [{r"χ\_T": r"$\chi_\mathcal{T}$", r"χ\_j": r"$\chi_j$"}.get(h, h) for h in header]
    lines = [" & ".join(row) + r" \\" for row in (header, *rows)]
    top = [r"% needs \usepackage{booktabs}", rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"]
    body = [r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule"]
    return "\n".join([*top, *body, r"\end{tabular}", ""])


def _csv(results: Summary) -> str:
    rows = []
    for line in results["seeds"]:
        row = {key: line[key] for key in ("method", "keep", "online_seed", "seed")}
        if row["method"].startswith(("=", "+", "-", "@")):  # or a spreadsheet would compute it
            row["method"] = f"'{row['method']}"
        cells = (
            (f"normalised/{i}/{j}", s) for j, r in line["matrix"].items() for i, s in r.items()
        )
        rows.append(row | line["measures"] | dict(cells))
    file = io.StringIO()
    writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def write_comparison(results: Summary, out: Path) -> None:
    from blast_agent.reporting import comparison_figures as figures
    from blast_agent.reporting.drawing import drawn

    files = {
        RESULTS: json.dumps(results, indent=2).encode(),
        "seeds.csv": _csv(results).encode(),
        "table.tex": _latex(results).encode(),
        "performance.pdf": drawn("pdf", figures.performance, results["methods"]),
        "bytes.pdf": drawn("pdf", figures.against_bytes, results["methods"]),
        "matrices.pdf": drawn("pdf", figures.matrices, results["methods"]),
    }
    for name, content in files.items():
        write_durably(out / name, content)
