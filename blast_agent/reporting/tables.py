"""A summary for the terminal. Everything goes through `Text`, so names are never markup."""

from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from blast_agent.reporting.summary import Summary

_ROWS_SHOWN = 8
_MEASURES = {"mean": "relative_return", "retention": "retention", "χ_T": "chi_T", "χ_j": "chi_j"}
_POLICIES = {"memory_policy": "memory policy", "live_learner": "live learner"}


def _figure(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def raw_return(value: float | None, beside: float = 0) -> str:
    """Whole, unless it is small and so is the figure `beside` it."""
    return _figure(value, 2 if max(abs(value or 0), abs(beside)) < 10 else 0)


def blend_text(shares: dict[str, float]) -> str:
    return " + ".join(f"{share:.2f} {task}" for task, share in shares.items())


def _cells(policy: Summary, task: str) -> list[str]:
    returns = policy["returns"].get(task)
    if returns is None:
        return ["unmeasured" if task in policy.get("stand_ins", ()) else "-", "-"]
    mean, spread = returns["mean"], returns["deviation"]
    return [
        f"{raw_return(mean, spread)} ± {raw_return(spread, mean)}",
        _figure(returns["relative"]),
    ]


def blank_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)


def task_rows(summary: Summary) -> list[list[str]]:
    """A header, a row for each task, and then the policies' measures over all tasks."""
    policies = {label: summary[key] for key, label in _POLICIES.items() if summary[key]}
    header = ["task", "rows\nseen", "rows\nkept", "reference\nreturn"]
    for label in policies:
        header += [f"{label}\nreturn", "\nrel."]
    rows = [header]
    for task in summary["tasks"]:
        row = [task["name"], f"{task['rows_seen']:,}", f"{task['rows_kept']:,}"]
        row.append(raw_return(task["reference"]))
        for policy in policies.values():
            row += _cells(policy, task["name"])
        rows.append(row)
    if not policies:
        return rows
    for label, key in _MEASURES.items():
        row = [label, "", "", ""]
        for policy in policies.values():
            row += ["", _figure(policy[key])]
        rows.append(row)
    return rows


def _table(summary: Summary) -> Table:
    table, (headers, *rows) = blank_table(), task_rows(summary)
    table.add_column(headers[0], overflow="fold")
    for header in headers[1:]:
        table.add_column(header, justify="right", no_wrap=True)
    styles = [""] * len(summary["tasks"]) + ["", "bold", "dim", "dim"]
    for row, style in zip(rows, styles, strict=False):
        table.add_row(*map(Text, row), style=style)
    return table


def _weights(weights: dict[str, Any], tilt: float) -> str:
    return f"λ {', '.join(f'{n} {share:.2f}' for n, share in weights.items())}; tilt {tilt:.1f}"


def _work_notes(summary: Summary) -> list[str]:
    lines = [entry["note"] for entry in summary["pending"][:_ROWS_SHOWN]]
    if more := len(summary["pending"][_ROWS_SHOWN:]):
        lines.append(f"{more:,} more entries of the inbox are pending; --json lists them.")
    if summary["writer"]:
        lines.append(f"Process {summary['writer']} is writing to this folder.")
    return lines + [f"Problem: {problem}" for problem in summary["problems"]]


def _task_notes(summary: Summary) -> list[str]:
    lines = []
    for task in summary["tasks"]:
        if task["learned"] is False:
            lines.append(
                f"{task['name']} was never learned: its reference is no better than a random "
                "policy's return, so it has no normalised return."
            )
        elif task["learned"] is None:
            lines.append(
                f"{task['name']} has no normalised return: nothing measured its reference."
            )
        if blend := task["blend"]:
            lines.append(
                f"{task['name']} now follows the blend {blend_text(blend['shares'])}, which earned "
                f"{raw_return(blend['returns']['mean'])} when it was adopted."
            )
    for key, label in _POLICIES.items():
        returns = summary[key]["returns"] if summary[key] else {}
        rates = [f"{n} {r['success']:.0%}" for n, r in returns.items() if r["success"] is not None]
        if rates:
            lines.append(f"Success of the {label}: {', '.join(rates)}.")
    return lines


def _policy_notes(policy: Summary | None) -> list[str]:
    if policy is None:
        return ["There is no memory policy yet; `blast-agent retrain` makes one."]
    state = "is stale: it predates some of these rows" if policy["stale"] else "covers every task"
    lines = [f"Policy {policy['id']} {state}."]
    for name, share in policy["stand_ins"].items():
        lines.append(
            f"Retention of {name} is unmeasured. Offline stand-in: the policy explains "
            f"{share:.0%} of the variance of its local policy's actions."
        )
    return lines


def _size_notes(summary: Summary) -> list[str]:
    sizes = {name: decimal(count) for name, count in summary["bytes"].items()}
    lines = [f"On disk: {sizes['pools']} of pools, {sizes['policies']} of policies."]
    if summary["bytes"]["archive"]:
        lines.append(f"The archive of whole buffers and agents takes {sizes['archive']} more.")
    if budget := summary["budget"]:
        limit = decimal(budget["bytes"]) if "bytes" in budget else f"{budget['rows']:,} rows"
        lines.append(
            f"The budget of {limit} leaves out {sizes['logs']} of logs "
            f"and {sizes['checkpoint']} of checkpoint."
        )
    return lines


def notes(summary: Summary) -> list[str]:
    lines = _task_notes(summary) + _policy_notes(summary["memory_policy"])
    for boundary in summary["boundaries"][-_ROWS_SHOWN:]:
        began, noticed = boundary["began"], boundary["noticed"]
        lines.append(f"A change at about step {began:,} was noticed at {noticed:,}.")
    if summary["weights"]:
        lines.append(_weights(summary["weights"], summary["tilt"]))
    if summary["tuning_steps"]:
        lines.append(f"Tuning has spent {summary['tuning_steps']:,} simulator steps in all.")
    if summary["early_stop"]:
        lines.append(f"The search for λ in the background stopped early: {summary['early_stop']}.")
    return lines + _size_notes(summary) + _work_notes(summary)


def _trials(summary: Summary) -> Table:
    names, trials = list(summary["weights"]), summary["trials"]
    table = blank_table()
    for header in ("trial", "χ_T", *names, "tilt"):
        table.add_column(Text(header), justify="right")
    for number, trial in list(enumerate(trials, 1))[-_ROWS_SHOWN:]:
        shares = [_figure(trial["weights"].get(name)) for name in names]
        label = f"{number}{'' if trial['screening'] else ' final'}"
        table.add_row(label, _figure(trial["loss"], 3), *shares, _figure(trial["tilt"], 1))
    return table


def _warning(summary: Summary) -> list[RenderableType]:
    """Above the table, because its means leave these tasks out and so can look fine."""
    tasks = summary["tasks"]
    unlearned = [task["name"] for task in tasks if task["learned"] is False]
    if not unlearned:
        return []
    counts = f"{len(unlearned)} of {len(tasks)}"
    return [Text(f"Never learned ({counts} tasks): {', '.join(unlearned)}", style="bold"), ""]


def render(summary: Summary) -> RenderableType:
    if not summary["tasks"]:
        return Group(*map(Text, ["No task is consolidated yet.", *_work_notes(summary)]))
    trials: list[RenderableType] = [_trials(summary), ""] if summary["trials"] else []
    return Group(*_warning(summary), _table(summary), "", *trials, *map(Text, notes(summary)))


def render_posterior(posterior: Summary, samples: list[Summary]) -> RenderableType:
    table = blank_table()
    table.add_column("")
    for header in ("mean", "5%", "95%"):
        table.add_column(header, justify="right")
    for name, figures in [*posterior["shares"].items(), *posterior["overall"].items()]:
        table.add_row(Text(name), *map(_figure, figures.values()))
    return Group(table, *(Text(_weights(s["shares"], s["tilt"])) for s in samples))
