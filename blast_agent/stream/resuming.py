"""Where an earlier run of a stream stopped."""

from collections.abc import Set
from typing import Any

from blast_agent.data.spaces import Spaces
from blast_agent.errors import BlastError
from blast_agent.pipeline.owner import Owner
from blast_agent.settings import PAPER_HEURISTICS, Settings
from blast_agent.stream.checkpoints import read_checkpoint
from blast_agent.stream.definition import Learner

_TABLES: dict[str, type[Learner | Settings]] = {"learner": Learner, "memory": Settings}
_FORMAT_1_DEFAULTS = {"pool": 4, "trials": 8, "heuristics": list(PAPER_HEURISTICS)}


def _difference(old: Any, new: Any, path: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_difference(old.get(k), new.get(k), f"{path}.{k}".lstrip(".")) for k in old | new)
        return next(filter(None, found), None)
    return None if old == new else f"{path} was {old!r} and is now {new!r}"


def _from_format_1(old: dict[str, Any], plan: dict[str, Any], chosen: Set[str]) -> dict[str, Any]:
    """Such a plan spells out the defaults of its day, and is not changed by today's."""
    memory = {
        key: plan["memory"][key]
        if key not in chosen and _FORMAT_1_DEFAULTS.get(key) == value
        else value
        for key, value in old["memory"].items()
        if value is not None
    }
    return old | {"boundaries": "announced", "memory": memory}


def finished_visits(owner: Owner, plan: dict[str, Any], chosen: Set[str], resume: bool) -> int:
    """How far an earlier run got. Its stream may since have gained tasks, and nothing else.

    `chosen` names the memory's settings that the stream gives.
    """
    path = owner.folder.path
    if not owner.folder.exists():
        return 0
    with owner.folder.read() as catalog:
        old, tasks = catalog.get("stream"), catalog.tasks
    if not resume:
        raise BlastError(f"{path} already holds a run: choose another folder, or pass --resume")
    if old is None:
        raise BlastError(f"{path} was not made by `run`, so there is nothing to resume")
    known = len(old["visits"])
    if "boundaries" not in old:
        old = _from_format_1(old, plan, chosen)
    # A key that the folder's format lacks has the default, which is what its release did.
    old |= {
        key: kind().model_dump(mode="json", include=set(plan[key])) | old[key]
        for key, kind in _TABLES.items()
    }
    numbered = [c | {"visits": dict(enumerate(c["visits"][:known], 1))} for c in (old, plan)]
    if change := _difference(numbered[0], numbered[1], ""):
        raise BlastError(f"cannot resume with a changed stream: {change}")
    # Each finished visit left one revision of its task, in the transaction that saved its rows.
    if plan["boundaries"] == "detect":
        return sum(task.revision for task in tasks)
    left = {task.name: task.revision for task in tasks}
    for done, visit in enumerate(old["visits"]):
        if not left.get(visit["name"]):
            return done
        left[visit["name"]] -= 1
    return known


def take_up(
    owner: Owner, plan: dict[str, Any], spaces: Spaces, finished: int
) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """The last finished visit's learner, or the checkpoint of the visit under way, if either."""
    with owner.folder.write() as catalog:
        catalog.set("stream", plan)
        catalog.set("spaces", spaces)
        checkpoint = catalog.checkpoint
        saved = read_checkpoint(catalog, checkpoint) if checkpoint else None
        under_way = checkpoint.steps if checkpoint and checkpoint.visit == finished + 1 else 0
        left = finished < len(plan["visits"])
        if plan["boundaries"] == "detect":
            left = catalog.steps < sum(visit["steps"] for visit in plan["visits"])
        if left:
            step = catalog.steps + under_way
            catalog.rewind(step)
            owner.dashboard.rewind(step)
    if under_way:
        return None, saved
    return saved and saved["learned"], None
