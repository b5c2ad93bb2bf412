"""Whether a memory is all right, and for each task that falls short, why and what to do."""

from collections.abc import Sequence
from typing import Any

from blast_agent.settings import LEAST_KEPT_ROWS
from blast_agent.store.records import DISAGREEMENT, Failure, TaskRecord

_RETAINED = 0.9  # the least normalised return of a task that does not fall short
_NAMES_SHOWN = 5


def _falls_short(task: TaskRecord, policy: dict[str, Any] | None) -> bool:
    if task.learned is False:
        return True
    if policy is None or task.name not in policy["tasks"]:
        return False
    if estimate := policy["estimates"].get(task.name):
        return bool(estimate["low"])
    score = policy["returns"].get(task.name, {}).get("normalised")
    return score is not None and score < _RETAINED


def _cause(
    task: TaskRecord, confused_with: Sequence[str], disagrees: bool, is_stale: bool
) -> tuple[str, str]:
    if disagrees:
        return DISAGREEMENT, "Check the environment that it is measured on, or remove the task."
    if task.learned is False:
        return "it was never learned", "Train on it for longer under the same name, or remove it."
    if confused_with:
        return (
            f"it is confused with {', '.join(confused_with)}",
            f"Tell the policy its task, with policy.for_task({task.name!r}) or `export --task`.",
        )
    if is_stale:
        return "the policy predates its latest rows", "Run `blast-agent retrain`."
    if task.rows_kept < LEAST_KEPT_ROWS:
        return (
            f"it has too few rows ({task.rows_kept:,})",
            "Add more of its data, with a larger `keep` or `budget` if one limits it.",
        )
    return (
        "this training fell short",
        "Run `blast-agent retrain` with another `--seed`, or with more `--cloning-updates`.",
    )


def diagnosis(
    task: TaskRecord, policy: dict[str, Any] | None, failures: Sequence[Failure], is_stale: bool
) -> dict[str, str] | None:
    """The likely cause and the next step, if the task falls short. `policy` is its summary."""
    if not _falls_short(task, policy):
        return None
    pairs = [pair for pair in policy["confusions"] if task.name in pair] if policy else []
    others = [other for pair in pairs for other in pair if other != task.name]
    disagrees = any(f.task == task.name and f.message.startswith(DISAGREEMENT) for f in failures)
    cause, next_step = _cause(task, others, disagrees, is_stale)
    return {"cause": cause, "next_step": next_step}


def _named(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def verdict(summary: dict[str, Any]) -> str:
    """One sentence that answers whether the memory is all right."""
    tasks, policy = summary["tasks"], summary["memory_policy"]
    if not tasks:
        return "No task is consolidated yet."
    if short := [task["name"] for task in tasks if task["shortfall"]]:
        estimated = policy and set(short) <= policy["estimates"].keys()
        opening = "By an estimate, the memory" if estimated else "The memory"
        return f"{opening} falls short on {len(short)} of {len(tasks)} tasks: {_named(short)}."
    if policy is None:
        return "The memory has no policy yet; `blast-agent retrain` makes one."
    if policy["stale"] and (summary["pending"] or not policy["rolled_back"]):
        return (
            "The memory has rows that its policy has not learned; `blast-agent retrain` adds them."
        )
    scored = {name for name, one in policy["returns"].items() if one["normalised"] is not None}
    unmeasured = [task["name"] for task in tasks if task["name"] not in scored]
    if unjudged := [name for name in unmeasured if name not in policy["estimates"]]:
        return f"Nothing has judged {_named(unjudged)} yet; `blast-agent eval` does."
    problems = ", but see the problems below" if summary["problems"] else ""
    if unmeasured:
        return (
            f"The memory is probably all right, though for {_named(unmeasured)} that is only "
            f"an estimate{problems}."
        )
    return f"The memory is all right: its policy retains every task{problems}."
