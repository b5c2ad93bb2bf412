"""Where an earlier run of a stream stopped."""

from dataclasses import dataclass
from typing import Any

from blast_agent.data.spaces import Spaces
from blast_agent.errors import BlastError, DamagedError
from blast_agent.runtime.scheduler import Scheduler
from blast_agent.sb3.learner_config import Learner
from blast_agent.settings import Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import StreamPosition
from blast_agent.store.widening import widen_actions
from blast_agent.stream.checkpoints import read_checkpoint
from blast_agent.stream.definition import Stream

_FREE_TO_CHANGE = {"workers", "device", "episode_seconds"}


@dataclass(frozen=True)
class Resumed:
    position: StreamPosition
    carried: dict[str, Any] | None = None  # the last finished visit's learner
    checkpoint: dict[str, Any] | None = None  # of the visit that was under way


def with_former_algorithm(stream: Stream, folder: RunFolder) -> Stream:
    """A stream that names no algorithm goes on with the one that it began with in `folder`."""
    if stream.learner.algorithm or not folder.exists():
        return stream
    with folder.read() as catalog:
        old = catalog.get("stream")
    algorithm = old["learner"].get("algorithm") if old else None
    return stream.model_copy(update={"learner": stream.learner.updated(algorithm=algorithm)})


def plan_of(stream: Stream, settings: Settings) -> dict[str, Any]:
    """What a folder remembers of its stream, and a resumed run must not change."""
    return {
        "visits": [visit.model_dump(mode="json") for visit in stream.visits()],
        "boundaries": stream.boundaries,
        "learner": stream.learner.model_dump(mode="json"),
        "memory": settings.model_dump(mode="json", exclude=_FREE_TO_CHANGE),
    }


def _first_difference(old: Any, new: Any, path: str = "") -> str | None:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if old == new else f"{path} was {old!r} and is now {new!r}"
    for key in old | new:
        if found := _first_difference(old.get(key), new.get(key), f"{path}.{key}".lstrip(".")):
            return found
    return None


def _comparable(plan: dict[str, Any], visits: int, unchecked: set[str]) -> dict[str, Any]:
    """A plan's first `visits`, with a default for any setting that it lacks."""
    memory = Settings.model_validate(plan["memory"])
    return {
        "visits": dict(enumerate(plan["visits"][:visits], 1)),
        "boundaries": plan["boundaries"],
        "learner": Learner.model_validate(plan["learner"]).model_dump(mode="json"),
        "memory": memory.model_dump(mode="json", exclude=unchecked),
    }


def check_resumable(folder: RunFolder, plan: dict[str, Any], resume: bool) -> None:
    """An earlier run's stream may since have gained visits, and nothing else."""
    if not folder.exists():
        return
    with folder.read() as catalog:
        old = catalog.get("stream")
        if not (old or catalog.tasks or catalog.pending):  # as when a run was stopped at once
            return
    if not resume:
        raise BlastError(
            f"{folder.path} already holds a run: choose another folder, or pass --resume"
        )
    if old is None:
        raise BlastError(f"{folder.path} was not made by `run`, so there is nothing to resume")
    visits, unchecked = len(old["visits"]), set(old.get("unchecked", ()))
    before, now = _comparable(old, visits, unchecked), _comparable(plan, visits, unchecked)
    if change := _first_difference(before, now):
        raise BlastError(f"cannot resume with a changed stream: {change}")


def take_up(
    scheduler: Scheduler, plan: dict[str, Any], spaces: Spaces, settings: Settings
) -> Resumed:
    """Store the plan, load the checkpoint, and cut the curves back to it."""

    def store_plan(catalog: Catalog) -> None:
        if catalog.tasks:
            catalog.spaces.require(spaces, "the stream")
            widen_actions(catalog, spaces)
        catalog.set("stream", plan)
        catalog.set("spaces", spaces)
        catalog.set("settings", settings)

    scheduler.writer.commit(store_plan)
    with scheduler.folder.read() as catalog:
        position, checkpoint = catalog.stream_position, catalog.checkpoint
        if plan["boundaries"] == "detect":
            finished = position.steps >= sum(visit["steps"] for visit in plan["visits"])
        else:
            finished = position.visits >= len(plan["visits"])
        if finished:
            return Resumed(position)
        saved = None
        try:
            saved = read_checkpoint(catalog, checkpoint) if checkpoint else None
        except DamagedError as error:
            restart = f"visit {position.visits + 1} starts from its beginning, with a new learner"
            scheduler.log.say_once(f"{error}; {restart}")

    resumed, steps_into_visit = Resumed(position), 0
    if checkpoint and saved and checkpoint.visit > position.visits:
        resumed, steps_into_visit = Resumed(position, checkpoint=saved), checkpoint.steps
    elif saved:
        resumed = Resumed(position, carried=saved["learned"])
    step = scheduler.clock() + steps_into_visit
    scheduler.writer.commit(lambda catalog: catalog.rewind(step))
    scheduler.dashboard.rewind(step)
    return resumed
