"""A summary for the terminal. Everything goes through `Text`, so names are never markup."""

from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from blast_agent.reporting.summary import Summary

_ROWS_SHOWN = 8
_POLICIES = {"memory_policy": "memory policy", "live_learner": "live learner"}


def _figure(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _cells(policy: Summary, task: str) -> list[str]:
    returns = policy["returns"].get(task)
    if returns is None:
        return ["unmeasured" if task in policy.get("stand_ins", ()) else "-", "-"]
    return [f"{returns['mean']:.0f} ± {returns['deviation']:.0f}", _figure(returns["normalised"])]


def _blank_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)


def _table(summary: Summary) -> Table:
    policies = {label: summary[key] for key, label in _POLICIES.items() if summary[key]}
    table = _blank_table()
    table.add_column("task", overflow="fold")
    headers = ["rows\nseen", "rows\nkept", "reference\nreturn"]
    for label in policies:
        headers += [f"{label}\nreturn", "\nnorm."]
    for header in headers:
        table.add_column(header, justify="right", no_wrap=True)
    for task in summary["tasks"]:
        cells = [f"{task['rows_seen']:,}", f"{task['rows_kept']:,}", _figure(task["reference"], 0)]
        for policy in policies.values():
            cells += _cells(policy, task["name"])
        table.add_row(Text(task["name"]), *cells)
    for label, key in (
        [("mean", "retention"), ("χ_T", "chi_T"), ("χ_j", "chi_j")] if policies else []
    ):
        figures = [cell for policy in policies.values() for cell in ("", _figure(policy[key]))]
        table.add_row(label, "", "", "", *figures, style="bold" if key == "retention" else "dim")
    return table


def _weights(weights: dict[str, Any], tilt: float) -> str:
    return f"λ {', '.join(f'{n} {share:.2f}' for n, share in weights.items())}; tilt {tilt:.1f}"


def _notes(summary: Summary) -> list[str]:
    notes = []
    for task in summary["tasks"]:
        if task["learned"] is False:
            notes.append(
                f"{task['name']} was never learned: its reference is no better than a random "
                "policy's return, so it has no normalised return."
            )
        elif task["learned"] is None:
            notes.append(
                f"{task['name']} has no normalised return: nothing measured its reference."
            )
    policy, size = summary["memory_policy"], summary["bytes"]
    if policy is None:
        notes.append("There is no memory policy yet; `blast-agent retrain` makes one.")
    elif policy["stale"]:
        notes.append(f"Policy {policy['id']} is stale: it predates some of these rows.")
    else:
        notes.append(f"Policy {policy['id']} covers every task.")
    for name, share in policy["stand_ins"].items() if policy else ():
        notes.append(
            f"Retention of {name} is unmeasured. Offline stand-in: the policy explains "
            f"{share:.0%} of the variance of its local policy's actions."
        )
    for boundary in summary["boundaries"][-_ROWS_SHOWN:]:
        notes.append(
            "A change at about step {began:,} was noticed at {noticed:,}.".format(**boundary)
        )
    if summary["weights"]:
        notes.append(_weights(summary["weights"], summary["tilt"]))
    if summary["tuning_steps"]:
        notes.append(f"Tuning has spent {summary['tuning_steps']:,} simulator steps in all.")
    sizes = {name: decimal(count) for name, count in size.items()}
    notes.append("On disk: {pools} of pools, {policies} of policies.".format(**sizes))
    if budget := summary["budget"]:
        limit = decimal(budget["bytes"]) if "bytes" in budget else f"{budget['rows']:,} rows"
        notes.append(
            f"The budget of {limit} leaves out {sizes['logs']} of logs "
            f"and {sizes['checkpoint']} of checkpoint."
        )
    return notes


def _trials(summary: Summary) -> Table:
    names, trials = list(summary["weights"]), summary["trials"]
    table = _blank_table()
    for header in ("trial", "χ_T", *names, "tilt"):
        table.add_column(Text(header), justify="right")
    for number, trial in list(enumerate(trials, 1))[-_ROWS_SHOWN:]:
        shares = [_figure(trial["weights"].get(name)) for name in names]
        label = f"{number}{'' if trial['screening'] else ' final'}"
        table.add_row(label, _figure(trial["loss"], 3), *shares, _figure(trial["tilt"], 1))
    return table


def render(summary: Summary) -> RenderableType:
    if not summary["tasks"]:
        return Text("No task has reached its boundary yet.")
    trials: list[RenderableType] = [_trials(summary), ""] if summary["trials"] else []
    return Group(_table(summary), "", *trials, *map(Text, _notes(summary)))


def render_posterior(posterior: Summary, samples: list[Summary]) -> RenderableType:
    table = _blank_table()
    table.add_column("")
    for header in ("mean", "5%", "95%"):
        table.add_column(header, justify="right")
    for name, figures in [*posterior["shares"].items(), *posterior["overall"].items()]:
        table.add_row(Text(name), *map(_figure, figures.values()))
    return Group(table, *(Text(_weights(s["shares"], s["tilt"])) for s in samples))
