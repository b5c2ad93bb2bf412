"""Runs a stream: a plain SB3 loop with the public callback."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from blast_agent.envs.stream import Stream, StreamTask
from blast_agent.errors import BlastError
from blast_agent.memory import Memory
from blast_agent.online.checkpoints import CheckpointingCallback, read_checkpoint
from blast_agent.online.learners import LearnerLog, learned_state, learner_for, set_learned_state
from blast_agent.pipeline.boundaries import improve
from blast_agent.pipeline.owner import Owner, owner_of
from blast_agent.precision import available_device
from blast_agent.seeds import derive
from blast_agent.selection.methods import resolve
from blast_agent.spaces import Spaces
from blast_agent.tuning.workers import Listener

_CURVE_POINTS = 10  # for each visit, at least


class _Progress(BaseCallback):
    def __init__(self, listener: Listener, stage: str, total: int):
        super().__init__()
        self._listener, self._stage, self._total = listener, stage, total

    def _on_step(self) -> bool:
        if self.n_calls % 50 == 1 or self.num_timesteps >= self._total:
            self._listener(self._stage, min(self.num_timesteps, self._total), self._total)
        return True


def _common_spaces(visits: list[StreamTask]) -> Spaces:
    spaces = None
    for name, description in {task.name: task.description for task in visits}.items():
        with description.make() as env:
            spaces = spaces or Spaces.of(env)
            spaces.require(Spaces.of(env), f"task {name!r}")
    assert spaces is not None
    return spaces


def _difference(old: Any, new: Any, path: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_difference(old.get(k), new.get(k), f"{path}.{k}".lstrip(".")) for k in old | new)
        return next(filter(None, found), None)
    return None if old == new else f"{path} was {old!r} and is now {new!r}"


def _finished_visits(owner: Owner, plan: dict[str, Any], resume: bool) -> int:
    """How far an earlier run got. Its stream may since have gained tasks, and nothing else."""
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
    numbered = [c | {"visits": dict(enumerate(c["visits"][:known], 1))} for c in (old, plan)]
    if change := _difference(numbered[0], numbered[1], ""):
        raise BlastError(f"cannot resume with a changed stream: {change}")
    # Each finished visit left one revision of its task, in the transaction that saved its rows.
    left = {task.name: task.revision for task in tasks}
    for done, visit in enumerate(old["visits"]):
        if not left.get(visit["name"]):
            return done
        left[visit["name"]] -= 1
    return known


def _take_up(
    owner: Owner, plan: dict[str, Any], spaces: Spaces, finished: int
) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """The last finished visit's learner, or the checkpoint of the visit under way, if either."""
    with owner.folder.write() as catalog:
        catalog.set("stream", plan)
        catalog.set("spaces", spaces)
        checkpoint = catalog.checkpoint
        saved = read_checkpoint(catalog, checkpoint) if checkpoint else None
        under_way = checkpoint.steps if checkpoint and checkpoint.visit == finished + 1 else 0
        if finished < len(plan["visits"]):
            step = catalog.steps + under_way
            catalog.forget_measurements_after(step)
            owner.dashboard.rewind(step)
    if under_way:
        return None, saved
    return saved and saved["learned"], None


def run_stream(stream: Stream, out: Path, listener: Listener, resume: bool = False) -> Memory:
    visits, memory, owner = stream.visits(), Memory(out), owner_of(out)
    options: Mapping[str, Any] = stream.memory.model_dump(exclude_unset=True) | {
        "seed": stream.seed
    }
    settings, spaces = resolve(options)[0], _common_spaces(visits)
    available_device(settings.device)
    plan = {
        "visits": [visit.model_dump(mode="json") for visit in visits],
        "learner": stream.learner.model_dump(mode="json"),
        "memory": settings.model_dump(mode="json", exclude={"workers", "device"}),
    }
    _finished_visits(owner, plan, resume)
    memory.on_progress(listener)

    with owner.writing(), memory:
        finished = _finished_visits(owner, plan, resume)
        carried, saved = _take_up(owner, plan, spaces, finished)
        if finished:
            owner.rebuild_environments()
            improve(owner, settings, owner.boundaries)
        for number, task in list(enumerate(visits, 1))[finished:]:
            assert task.steps is not None
            seed = derive(stream.seed, "learner", number)
            model = learner_for(task.description, stream.learner, settings, task.steps, seed)
            model.set_logger(Logger(None, [LearnerLog(owner.dashboard, owner.clock)]))
            if carried and stream.learner.start == "carry":
                set_learned_state(model, carried)
            eval_every = min(settings.eval_every, max(task.steps // _CURVE_POINTS, 100))
            blast = CheckpointingCallback(
                out,
                task.name,
                eval_env=task.description,
                reference=task.reference,
                number=number,
                seconds=stream.checkpoint_seconds,
                saved=saved,
                **{"eval_every": eval_every, **options},
            )
            blast.prepare(model)
            progress = _Progress(listener, f"{number}/{len(visits)} {task.name}", task.steps)
            model.learn(
                task.steps - model.num_timesteps, [blast, progress], reset_num_timesteps=False
            )
            model.get_env().close()  # type: ignore[union-attr]
            carried, saved = learned_state(model), None
        owner.settle()
        if stream.learner.start == "reset":  # a carried learner is needed if tasks are appended
            with owner.folder.write() as catalog:
                catalog.set("checkpoint", None)
            owner.folder.sweep()
        if settings.retrain == "boundary":
            memory.policy()
        memory.close(stream.wait)
    return memory
