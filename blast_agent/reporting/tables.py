"""A summary for the terminal. Everything goes through `Text`, so names are never markup."""

from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from blast_agent.reporting.summary import Summary

_ROWS_SHOWN = 8
_MEASURES = {"mean": "relative_return", "retention": "retention"}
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
    estimate = policy.get("estimates", {}).get(task)
    estimated = f"est. {_figure(estimate['retention'])}" if estimate else None
    if returns is None:
        return ["unmeasured", estimated] if estimated else ["-", "-"]
    mean, spread = returns["mean"], returns["deviation"]
    return [
        f"{raw_return(mean, spread)} ± {raw_return(spread, mean)}",
        estimated or _figure(returns["relative"]),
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
    styles = [""] * len(summary["tasks"]) + ["", "bold"]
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
        if shortfall := task["shortfall"]:
            lines.append(
                f"{task['name']} falls short, most likely because {shortfall['cause']}. "
                f"{shortfall['next_step']}"
            )
        if task["learned"] is False:
            lines.append(
                f"The reference of {task['name']} is no better than a random policy's return, so "
                "the means leave it out."
            )
        if blend := task["blend"]:
            kind = "calibrated blend" if blend["calibrated"] else "blend"
            lines.append(
                f"{task['name']} now follows the {kind} {blend_text(blend['shares'])}, which "
                f"earned {raw_return(blend['returns']['mean'])} when it was adopted."
            )
    for one, other in summary["confusions"][:_ROWS_SHOWN]:
        lines.append(
            f"The policy cannot tell {one} from {other}. If they call for different actions, "
            "tell it the task with policy.for_task(name)."
        )
    for key, label in _POLICIES.items():
        returns = summary[key]["returns"] if summary[key] else {}
        rates = [f"{n} {r['success']:.0%}" for n, r in returns.items() if r["success"] is not None]
        if rates:
            lines.append(f"Success of the {label}: {', '.join(rates)}.")
    return lines


def _estimate_notes(estimates: Summary) -> list[str]:
    if not estimates:
        return []
    lines = [
        "est. marks an estimate, not a measurement: it goes by how closely the policy follows a "
        "task's local policy in rows that it was not trained on."
    ]
    if seen := [name for name, estimate in estimates.items() if not estimate["held_out"]]:
        lines.append(f"{', '.join(seen)} had no rows to spare, so the estimate there runs high.")
    return lines


def _policy_notes(summary: Summary) -> list[str]:
    policy = summary["memory_policy"]
    if policy is None:
        return []
    state = "is stale: it predates some of these rows" if policy["stale"] else "covers every task"
    if policy["rolled_back"]:
        state += ", and a rollback chose it"
    stored = []
    for one in summary["policies"][-_ROWS_SHOWN:]:
        tasks = f"{len(one['tasks'])} task{'s' if len(one['tasks']) > 1 else ''}"
        stored.append(f"{one['id']} ({tasks}, retention {_figure(one['retention'])})")
    return [
        *_estimate_notes(policy["estimates"]),
        "rel. is 0 for random play and 1 for the reference. Retention is its mean, capped at 1 "
        "for each task.",
        f"Policy {policy['id']} {state}. Stored policies: {', '.join(stored)}.",
    ]


def _forgetting_notes(summary: Summary) -> list[str]:
    meanings = {
        "chi_T": "χ_T, which is 1 − retention",
        "chi_j": "χ_j, which is below 0 when the earlier tasks do worse than the latest",
    }
    lines = []
    for measure, meaning in meanings.items():
        figures = [
            f"{label} {_figure(summary[key][measure])}"
            for key, label in _POLICIES.items()
            if summary[key] and summary[key][measure] is not None
        ]
        if figures:
            lines.append(f"{meaning}: {', '.join(figures)}.")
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
    lines = _task_notes(summary) + _policy_notes(summary) + _forgetting_notes(summary)
    for boundary in summary["boundaries"][-_ROWS_SHOWN:]:
        began, noticed = boundary["began"], boundary["noticed"]
        lines.append(f"A change at about step {began:,} was noticed at {noticed:,}.")
    if summary["weights"]:
        shares = ", ".join(f"{name} {share:.2f}" for name, share in summary["weights"].items())
        lines += [
            f"λ, the share of each heuristic in choosing the rows to keep: {shares}.",
            f"Tilt, how strongly that choice follows λ (0 is at random): {summary['tilt']:.1f}.",
        ]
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


def render(summary: Summary) -> RenderableType:
    verdict = Text(summary["verdict"], style="bold")
    if not summary["tasks"]:
        return Group(verdict, *map(Text, _work_notes(summary)))
    trials: list[RenderableType] = []
    if summary["trials"]:
        trials = ["", "The latest trials of λ:", _trials(summary)]
    return Group(verdict, "", _table(summary), "", *map(Text, notes(summary)), *trials)


def render_posterior(posterior: Summary, samples: list[Summary]) -> RenderableType:
    table = blank_table()
    table.add_column("")
    for header in ("mean", "5%", "95%"):
        table.add_column(header, justify="right")
    for name, figures in [*posterior["shares"].items(), *posterior["overall"].items()]:
        table.add_row(Text(name), *map(_figure, figures.values()))
    return Group(table, *(Text(_weights(s["shares"], s["tilt"])) for s in samples))
