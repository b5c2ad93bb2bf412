"""Runs a stream: a plain SB3 loop with the public callback."""

from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from blast_agent.callbacks.delay import Step
from blast_agent.detection.detector import refuse_images
from blast_agent.envs.description import EnvFactory
from blast_agent.memory import Memory
from blast_agent.pipeline.boundaries import improve, require_fit
from blast_agent.pipeline.owner import owner_of
from blast_agent.precision import available_device
from blast_agent.runtime.workers import Listener
from blast_agent.seeds import derive
from blast_agent.selection.methods import resolve
from blast_agent.settings import Settings
from blast_agent.stream.checkpoints import CheckpointingCallback
from blast_agent.stream.definition import Stream, StreamTask
from blast_agent.stream.learners import LearnerLog, learned_state, learner_for
from blast_agent.stream.resuming import finished_visits, take_up
from blast_agent.stream.schedule import Schedule, World, common_spaces
from blast_agent.stream.transfer import begin

_CURVE_POINTS = 10  # for each visit, at least


class _Progress(BaseCallback):
    def __init__(self, listener: Listener, stage: str, done: int, total: int):
        super().__init__()
        self._listener, self._stage, self._done, self._total = listener, stage, done, total

    def _on_step(self) -> bool:
        self._done += self.training_env.num_envs
        if self.n_calls % 50 == 1 or self._done >= self._total:
            self._listener(self._stage, min(self._done, self._total), self._total)
        return True


class _Run:
    """The visits that are left, each with a learner of its own."""

    def __init__(
        self,
        stream: Stream,
        memory: Memory,
        options: dict[str, Any],
        settings: Settings,
        listener: Listener,
    ):
        self._stream, self._memory, self._options = stream, memory, options
        self._owner, self._listener = owner_of(memory.path), listener
        self._settings, self._schedule = settings, Schedule(stream.visits())
        self.carried: dict[str, Any] | None = None
        self.saved: dict[str, Any] | None = None
        self._held: list[Step] = []

    def announced(self, finished: int) -> None:
        for index, task in list(enumerate(self._schedule.visits))[finished:]:
            start, end = self._schedule.starts[index : index + 2]
            self._visit(index + 1, task, task.name, start, end)

    def detected(self, finished: int) -> None:
        """The schedule gives a task its name and its environment, once it has been noticed."""
        schedule = self._schedule
        for number in count(finished + 1):
            status, start = self._memory.status(), self._owner.clock
            if start >= schedule.starts[-1]:
                return
            known = {task["name"] for task in status["tasks"]}
            inside = max([start, *(boundary["noticed"] for boundary in status["boundaries"])])
            task = schedule.visit_at(inside).updated(**schedule.physics_at(inside))
            name = f"{task.name}-{start}" if task.name in known else task.name
            self._visit(number, task, name, start, schedule.starts[-1])

    def _steps_before(self) -> int:
        """Steps of this visit that an earlier process or the last learner has taken."""
        if self.saved:
            return int(self.saved["counters"]["num_timesteps"])
        return len(self._held) * self._stream.learner.n_envs

    def _visit(self, number: int, task: StreamTask, name: str, start: int, end: int) -> None:
        stream, settings, owner = self._stream, self._settings, self._owner
        position, seed = start + self._steps_before(), derive(stream.seed, "learner", number)
        make_env: EnvFactory = task.description.make
        if stream.boundaries == "detect" or task.drift:
            make_env = partial(World, self._schedule, position, end, stream.learner.n_envs)
        model = learner_for(make_env, stream.learner, settings, end - start, seed)
        first_step = owner.clock + (0 if self.saved else position - start)
        model.set_logger(Logger(None, [LearnerLog(owner.dashboard, first_step)]))
        if number > 1 and not self.saved:
            here = task.description.updated(**self._schedule.physics_at(position)).make
            begin(model, stream.learner, self.carried, self._memory, here, seed)
        assert task.steps is not None
        eval_every = min(settings.eval_every, max(task.steps // _CURVE_POINTS, 100))
        blast = CheckpointingCallback(
            self._memory.path,
            name,
            eval_env=task.description,
            reference=task.reference,
            boundaries=stream.boundaries,
            number=number,
            seconds=stream.checkpoint_seconds,
            saved=self.saved,
            held=self._held,
            **{"eval_every": eval_every, **self._options},
        )
        blast.prepare(model)
        stage = f"{number}/{len(self._schedule.visits)} {name}"
        progress = _Progress(self._listener, stage, position - start, end - start)
        if stream.boundaries == "detect":
            progress = _Progress(self._listener, "stream", position, end)
        model.learn(end - position, [blast, progress], reset_num_timesteps=False)
        model.get_env().close()  # type: ignore[union-attr]
        self.carried, self.saved, self._held = learned_state(model), None, blast.held


def run_stream(stream: Stream, out: Path, listener: Listener, resume: bool = False) -> Memory:
    visits, memory, owner = stream.visits(), Memory(out), owner_of(out)
    options = stream.memory.model_dump(exclude_unset=True) | {"seed": stream.seed}
    settings, spaces = resolve(options)[0], common_spaces(visits)
    available_device(settings.device)
    require_fit(settings, spaces)
    if stream.boundaries == "detect":
        refuse_images(spaces)
    run = _Run(stream, memory, options, settings, listener)
    plan = {
        "visits": [visit.model_dump(mode="json") for visit in visits],
        "boundaries": stream.boundaries,
        "learner": stream.learner.model_dump(mode="json"),
        "memory": settings.model_dump(mode="json", exclude={"workers", "device"}),
    }
    finished_visits(owner, plan, options.keys(), resume)
    memory.on_progress(listener)

    with owner.writing(), memory:
        finished = finished_visits(owner, plan, options.keys(), resume)
        run.carried, run.saved = take_up(owner, plan, spaces, finished)
        if finished:
            owner.rebuild_environments()
            improve(owner, settings, owner.boundaries)
        (run.detected if stream.boundaries == "detect" else run.announced)(finished)
        owner.settle()
        if stream.learner.start in ("reset", "memory"):  # others need it if tasks are appended
            with owner.folder.write() as catalog:
                catalog.set("checkpoint", None)
            owner.folder.sweep()
        if settings.retrain == "boundary":
            memory.policy()
        memory.close(stream.wait)
    return memory
