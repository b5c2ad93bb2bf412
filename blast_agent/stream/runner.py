"""Runs a stream: a plain SB3 loop with the public callback, and a second one for checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from blast_agent.callbacks.blast import BlastCallback
from blast_agent.callbacks.recording import StreamVisit
from blast_agent.core.budget import check_budget
from blast_agent.detection.detector import refuse_images
from blast_agent.envs.description import EnvFactory
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.memory import Memory
from blast_agent.precision import require_device
from blast_agent.progress import report_progress, waiting
from blast_agent.runtime.registry import once_there_is_room, scheduler_of
from blast_agent.sb3.learners import exploration_over, learned_state, learner_for
from blast_agent.sb3.recorder import Step
from blast_agent.seeds import derive
from blast_agent.selection.methods import resolve
from blast_agent.settings import Settings
from blast_agent.store.records import StreamPosition
from blast_agent.stream.checkpoints import CheckpointCallback, restore
from blast_agent.stream.definition import Stream, StreamTask
from blast_agent.stream.learner_log import LearnerLog
from blast_agent.stream.resuming import (
    Resumed,
    check_resumable,
    plan_of,
    take_up,
    with_former_algorithm,
)
from blast_agent.stream.schedule import Schedule, World, common_spaces
from blast_agent.stream.transfer import begin

_LEAST_CURVE_POINTS = 10  # in each visit


class _Progress(BaseCallback):
    def __init__(self, stage: str, done: int, total: int):
        super().__init__()
        self._stage, self._done, self._total = stage, done, total

    def _on_step(self) -> bool:
        self._done += self.training_env.num_envs
        report_progress(self._stage, self._done, self._total)
        return True

    def _on_training_end(self) -> None:
        report_progress(self._stage, self._total, self._total)


@dataclass(frozen=True)
class _NextVisit:
    task: StreamTask
    name: str
    start: int  # in the stream's steps
    end: int


def _memory_options(stream: Stream) -> dict[str, Any]:
    return stream.memory.model_dump(exclude_unset=True) | {"seed": stream.seed}


class _Run:
    """Learns the visits of a stream, each with a learner of its own."""

    def __init__(self, stream: Stream, settings: Settings, memory: Memory, label: str):
        self._stream = stream
        self._settings = settings
        self._memory = memory
        self._label = label
        self._scheduler = scheduler_of(memory.path)
        self._schedule = Schedule(stream.visits())

    def learn_the_rest(self, resumed: Resumed) -> None:
        held: Sequence[Step] = ()
        while upcoming := self._next_visit(resumed.position):
            resumed, held = self._learn(upcoming, resumed, held)

    def _next_visit(self, position: StreamPosition) -> _NextVisit | None:
        schedule = self._schedule
        if self._stream.boundaries == "announced":
            if position.visits >= len(schedule.visits):
                return None
            task = schedule.visits[position.visits]
            start, end = schedule.starts[position.visits : position.visits + 2]
            return _NextVisit(task, task.name, start, end)
        if position.steps >= schedule.starts[-1]:
            return None
        # The schedule gives a task its name and its environment, once it has been noticed.
        step = max(position.steps, position.noticed)
        task = schedule.visit_at(step).updated(**schedule.physics_at(step))
        taken = {known.name for known in once_there_is_room(lambda: self._memory.tasks)}
        name = f"{task.name}-{position.steps}" if task.name in taken else task.name
        return _NextVisit(task, name, position.steps, schedule.starts[-1])

    def _learn(
        self, upcoming: _NextVisit, resumed: Resumed, held: Sequence[Step]
    ) -> tuple[Resumed, Sequence[Step]]:
        """Returns where the stream then stands, and the steps since a detected change."""
        stream, scheduler, task = self._stream, self._scheduler, upcoming.task
        number, saved = resumed.position.visits + 1, resumed.checkpoint
        saved_steps = int(saved["counters"]["num_timesteps"]) if saved else 0
        held_steps = len(held) * stream.learner.n_envs
        step = upcoming.start + saved_steps + held_steps

        make_env: EnvFactory = task.description.make
        if stream.boundaries == "detect" or task.drift:
            make_env = partial(World, self._schedule, step, upcoming.end, stream.learner.n_envs)
        seed, length = derive(stream.seed, "learner", number), upcoming.end - upcoming.start
        model = learner_for(make_env, stream.learner, self._settings, length, seed)
        if isinstance(model, DQN):  # with detection, `learn()` is given the rest of the stream
            model.exploration_schedule = exploration_over(model, task.steps or length, length)
        log = LearnerLog(scheduler.dashboard, scheduler.clock() + held_steps)
        model.set_logger(Logger(None, [log]))
        visit = StreamVisit(number, upcoming.start, held)
        if saved:
            visit = restore(model, visit, saved)
        elif number > 1:
            here = task.description.updated(**self._schedule.physics_at(step)).make
            begin(model, stream.learner, resumed.carried, self._memory, here, seed)

        blast = self._callback(upcoming, visit)
        checkpoints = CheckpointCallback(blast, scheduler, number, stream.checkpoint_seconds)
        stage = f"{self._label}{number}/{len(self._schedule.visits)} {upcoming.name}"
        progress = _Progress(stage, step - upcoming.start, length)
        if stream.boundaries == "detect":
            progress = _Progress(f"{self._label}steps", step, upcoming.end)
        checkpoints.signals.catch()
        try:
            model.learn(
                upcoming.end - step, [checkpoints, blast, progress], reset_num_timesteps=False
            )
        finally:
            checkpoints.signals.release()
        if checkpoints.signals.received:  # after the last step
            checkpoints.signals.exit()
        assert model.env is not None and blast.recording is not None
        model.env.close()
        position = blast.recording.stream_position
        return Resumed(position, carried=learned_state(model)), blast.recording.held

    def _callback(self, upcoming: _NextVisit, visit: StreamVisit) -> BlastCallback:
        task = upcoming.task
        assert task.steps is not None
        eval_every = min(self._settings.eval_every, max(task.steps // _LEAST_CURVE_POINTS, 100))
        options: dict[str, Any] = {"eval_every": eval_every} | _memory_options(self._stream)
        return BlastCallback(
            self._memory.path,
            upcoming.name,
            eval_env=task.description,
            reference=task.reference,
            boundaries=self._stream.boundaries,
            stream=visit,
            **options,
        )


def run_stream(stream: Stream, out: Path, resume: bool = False, label: str = "") -> Memory:
    """Learn a stream into the folder `out`. `label` begins the name of each stage of progress."""
    memory, scheduler = Memory(out), scheduler_of(out)
    settings, methods = resolve(_memory_options(stream))
    spaces = common_spaces(stream.visits())
    if resume:
        stream = with_former_algorithm(stream, scheduler.folder)
    stream = stream.model_copy(update={"learner": stream.learner.completed(spaces, settings)})
    run = _Run(stream, settings, memory, label)
    require_device(settings.device)
    spaces.require_algo(settings.training.algo)
    if not (resume and scheduler.folder.exists()):
        check_budget(settings, spaces, [task.name for task in stream.visits()])
    if stream.boundaries == "detect":
        refuse_images(spaces)
    # A mistake in the learner's arguments must show before the folder holds the stream.
    learner_for(stream.visits()[0].description.make, stream.learner, settings, 1, 0).env.close()
    plan = plan_of(stream, settings)
    for task in {task.name: task for task in stream.visits()}.values():
        if task.description.stored_factory() is None:  # it names code, which only its file may
            scheduler.supplies.add_environment(task.name, EnvSnapshot.of(task.description.make))
    scheduler.supplies.add_functions(methods.heuristics, {methods.pruner_name: methods.pruner})

    with memory, scheduler.reserved(), waiting("Learning the stream"):
        check_resumable(scheduler.folder, plan, resume)
        resumed = take_up(scheduler, plan, spaces, settings)
        if resumed.position.visits:
            scheduler.improve(settings, memory)
        run.learn_the_rest(resumed)

        once_there_is_room(scheduler.finish_inbox)
        if stream.learner.start in ("reset", "memory"):  # others need it if visits are appended
            scheduler.writer.commit(lambda catalog: catalog.set("checkpoint", None))
        if settings.retrain == "boundary":
            memory.policy()
        scheduler.finish_improvement(stream.wait)
    return memory
