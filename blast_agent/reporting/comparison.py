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
_MAX_RETURN_COLUMNS = 3  # with more tasks, the table shows no raw returns
_COLUMN_GAP = 2  # characters

Column = tuple[str, ...]  # a header, then a cell for each method


def _score(value: float) -> str:
    return f"{value:z.2f}"


# For each measure, its header and its format.
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "relative_return": ("relative return", _score),
    "success": ("success", _score),
    "chi_T": ("χ_T", _score),
    "chi_j": ("χ_j", _score),
    "forgetting": ("forgetting", _score),
    "backward_transfer": ("backward transfer", _score),
    "forward_transfer": ("forward transfer", _score),
    "bytes": ("bytes", lambda size: decimal(round(size))),
    "seconds": ("offline seconds", lambda seconds: f"{seconds:.0f}"),
    "simulator_steps": ("offline steps", lambda steps: f"{steps / 1000:,.0f}k"),
}
_LATEX_ESCAPES = str.maketrans(
    {
        "&": r"\&",
        "%": r"\%",
        "$": r"\$",
        "#": r"\#",
        "_": r"\_",
        "{": r"\{",
        "}": r"\}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these two would be read as part of the line break before it.
        "[": "{[}",
        "*": "{*}",
    }
)
_LATEX_HEADERS = {r"χ\_T": r"$\chi_\mathcal{T}$", r"χ\_j": r"$\chi_j$"}


def label(method: Summary) -> str:
    """The method's name, with its number of kept rows if it has one."""
    if method["keep"]:
        return f"{method['method']}, keep {method['keep']:,}"
    return str(method["method"])


def _performance_cell(performance: Summary) -> str:
    mean = _score(performance["mean"])
    if performance["low"] is None:
        return mean
    return f"{mean} [{performance['low']:.2f}, {performance['high']:.2f}]"


def table(results: Summary) -> list[list[str]]:
    """A header, then a row for each method and size, the best first."""
    methods = results["methods"]
    tasks = list(results["references"])
    columns: dict[str, tuple[str, Callable[[float], str]]] = {}
    if len(tasks) <= _MAX_RETURN_COLUMNS:
        for task in tasks:
            columns[f"return/{task}"] = (f"return on {task}", raw_return)
    columns |= _COLUMNS
    measured = {name for method in methods for name in method["measures"]}
    columns = {name: column for name, column in columns.items() if name in measured}

    headers = [header for header, _ in columns.values()]
    rows = [["method", "performance [95%]", *headers]]
    for method in methods:
        measures = method["measures"]
        row = [label(method), _performance_cell(measures["performance"])]
        for name, (_, formatted) in columns.items():
            row.append(formatted(measures[name]["mean"]) if name in measures else "-")
        rows.append(row)
    return rows


def _column_width(column: Column) -> int:
    header, *cells = column
    return max(len(text) for text in [*header.split(), *cells])  # a header can wrap


def _groups_that_fit(columns: list[Column], width: int) -> list[list[Column]]:
    """Split `columns`, in order, into groups of at most `width` characters or of one column."""
    groups: list[list[Column]] = []
    room = 0
    for column in columns:
        needed = _COLUMN_GAP + _column_width(column)
        if needed > room:
            groups.append([])
            room = width
        groups[-1].append(column)
        room -= needed
    return groups


def _notes(results: Summary) -> list[str]:
    notes = []
    for name, reference in results["references"].items():
        if reference is None:
            notes.append(
                f"{name} was never learned or cannot be played, and is left out of the measures."
            )
    for method in results["methods"]:
        share = method["measures"]["diverged"]["mean"]
        if share:
            notes.append(
                f"{label(method)} diverged on {share:.0%} of its seeds, which count as random play."
            )
    return notes


def render_comparison(results: Summary, width: int) -> RenderableType:
    """The results for a terminal of `width` characters, in several tables if one is too wide."""
    labels, *columns = zip(*table(results), strict=True)
    label_width = min(max(len(text) for text in labels), width // 2)
    parts: list[RenderableType] = []
    for group in _groups_that_fit(columns, width - label_width):
        shown = blank_table()
        shown.add_column("method", overflow="fold", max_width=label_width)
        for column in group:
            shown.add_column(Text(column[0]), justify="right", width=_column_width(column))
        _header, *rows = zip(labels, *group, strict=True)
        for row in rows:
            shown.add_row(*(Text(cell) for cell in row))
        parts += [shown, ""]
    parts += [Text(note) for note in _notes(results)]
    return Group(*parts)


def render_estimate(estimate: Summary) -> RenderableType:
    """A dry run's jobs and minutes, for each phase and in all."""
    phases = estimate["phases"]
    total: Summary = {"phase": "in all"}
    for key in ("jobs", "left", "seconds"):
        total[key] = sum(phase[key] for phase in phases)

    shown = blank_table()
    shown.add_column("phase", justify="left")
    for header in ("jobs", "left", "minutes"):
        shown.add_column(header, justify="right")
    for phase in [*phases, total]:
        minutes = phase["seconds"] / 60
        shown.add_row(phase["phase"], f"{phase['jobs']:,}", f"{phase['left']:,}", f"{minutes:,.1f}")
    note = (
        f"For {estimate['workers']} workers, on a recent CPU and an environment as quick as Hopper."
    )
    return Group(shown, "", note)


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex(results: Summary) -> str:
    escaped = [[cell.translate(_LATEX_ESCAPES) for cell in row] for row in table(results)]
    header, *rows = escaped
    alignment = "l" + "r" * (len(header) - 1)
    lines = [
        r"% needs \usepackage{booktabs}",
        r"\begin{tabular}{" + alignment + "}",
        r"\toprule",
        _latex_row([_LATEX_HEADERS.get(cell, cell) for cell in header]),
        r"\midrule",
        *(_latex_row(row) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _csv(results: Summary) -> str:
    rows = []
    for line in results["seeds"]:
        row = {key: line[key] for key in ("method", "keep", "online_seed", "seed")}
        if row["method"].startswith(("=", "+", "-", "@")):  # or a spreadsheet would compute it
            row["method"] = f"'{row['method']}"
        row |= line["measures"]
        for after, scores in line["matrix"].items():
            for task, score in scores.items():
                row[f"normalised/{task}/{after}"] = score
        rows.append(row)
    field_names = list(dict.fromkeys(key for row in rows for key in row))
    file = io.StringIO()
    writer = csv.DictWriter(file, field_names)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def write_comparison(results: Summary, out: Path) -> None:
    """Write the results into `out` as JSON, CSV, a LaTeX table and three figures."""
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
