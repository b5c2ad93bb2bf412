"""The steps of one `learn()`, sorted into visits and handed to the scheduler."""

import math
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from blast_agent.callbacks.delay import DelayedSteps
from blast_agent.callbacks.planning import Label, Planner
from blast_agent.core.curves import Visit
from blast_agent.core.local_policy import Snapshot
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError
from blast_agent.runtime.saving import Recorded
from blast_agent.runtime.scheduler import Scheduler
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.recorder import Recorder, Step
from blast_agent.sb3.steps import StepReader
from blast_agent.selection.methods import Methods
from blast_agent.settings import Settings
from blast_agent.store.records import Boundary, StreamPosition


@dataclass(frozen=True)
class StreamVisit:
    """Makes a recording one visit of a stream, which has a learner and checkpoints of its own.

    A detected change then ends `learn()`, and steps that are cut off are left to the checkpoint.
    """

    number: int
    start: int  # the stream's step at which it began
    held: Sequence[Step] = ()  # since the change that began it, taken by the last learner
    # From a checkpoint:
    steps: int = 0
    rings: Mapping[str, Array] = field(default_factory=dict)
    snapshots: Sequence[Snapshot] = ()


@dataclass(frozen=True)
class Options:
    settings: Settings
    methods: Methods
    rollout_steps: int
    save_every: int | None
    handle: object  # the callback's `Memory`
    stream: StreamVisit | None


@dataclass
class OpenVisit:
    visit: Visit
    recorder: Recorder
    steps: int = 0
    saved_steps: int = 0


class Recording:
    """`learn_frame` is the running call of `learn()`. `on_finish` is called at the end."""

    def __init__(
        self,
        scheduler: Scheduler,
        planner: Planner,
        options: Options,
        model: BaseAlgorithm,
        spaces: Spaces,
        learn_frame: FrameType,
        on_finish: Callable[[], None],
    ):
        self._scheduler = scheduler
        self._planner = planner
        self._options = options
        self._model = model
        self._spaces = spaces
        self._learn_frame: FrameType | None = learn_frame
        self._thread = threading.get_ident()
        self._on_finish = on_finish
        self._reader = StepReader(model, spaces)
        self._delayed: DelayedSteps | None = None
        self._visits: dict[Label, OpenVisit] = {}
        self._first_step = self._step = scheduler.clock()
        self._model_steps = model.num_timesteps
        self._after_held_steps = False
        self.change: Boundary | None = None  # that ended a stream's visit
        self.held: list[Step] = []  # the steps since that change

        scheduler.begin_recording(self)
        if planner.detecting:
            self._delayed = DelayedSteps(spaces, model.n_envs, options.settings.seed)
        if options.stream:
            self._take_up(options.stream)
        elif planner.detecting:
            planner.name_detected_task(self._step, first=True)

    @property
    def cut_off(self) -> bool:
        """Whether `learn()` has left its thread's stack without finishing this recording."""
        innermost = sys._current_frames().get(self._thread)
        frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
        return self._learn_frame is not None and self._learn_frame not in frames

    @property
    def is_behind(self) -> bool:
        """Whether the model has taken a step that has not been added yet."""
        return self._learn_frame is not None and self._model.num_timesteps != self._model_steps

    @property
    def stream_visit(self) -> OpenVisit:
        return self._visits[None]

    def _take_up(self, stream: StreamVisit) -> None:
        opened = self._visits[None] = self._open(None, stream.snapshots)
        if stream.steps:
            opened.recorder.restore(stream.rings, stream.steps // self._model.n_envs)
            opened.steps = stream.steps
            self._step += stream.steps
            if self._delayed:
                self._delayed.detector.catch_up(opened.recorder.transitions().in_memory().columns())
        for number, step in enumerate(stream.held):
            self._take(step | {"resets": False} if number == 0 else step, ())
        self._after_held_steps = bool(stream.held)

    def add(self, variables: dict[str, Any]) -> None:
        """Take one step from the local variables of SB3's loop."""
        self._model_steps = self._model.num_timesteps
        try:
            step = self._reader.read(variables)
            if self._after_held_steps:  # a new learner has new environments
                step["resets"], self._after_held_steps = True, False
            self._take(step, variables.get("infos", ()))
        except Exception as error:  # training goes on
            name = self._planner.task_for(None).task.name
            self._scheduler.report(name, "a step was not recorded", error)

    def _take(self, step: Step, infos: Sequence[Mapping[str, Any]]) -> None:
        if self._delayed is None:
            self._record(step, infos)
            return
        changed = self._delayed.add(step, self._model)
        for released in self._delayed.released():
            self._record(released)
        if not changed:
            return
        change = Boundary(began=self._step, noticed=self._step + self._delayed.held_rows)
        if self._options.stream:
            self.change, self.held = change, self._delayed.hand_over()
        else:
            self.end_visits(change)
            self._delayed.restart()
            self._planner.name_detected_task(self._step, first=False)

    def _record(self, step: Step, infos: Sequence[Mapping[str, Any]] = ()) -> None:
        labels = self._planner.labels(infos)
        env_count = len(labels)
        for label in [label for label in self._visits if label not in labels]:
            self._end(self._visits.pop(label))
        for label in labels:
            if label not in self._visits:
                self._visits[label] = self._open(label)
        for label, opened in self._visits.items():
            # Both are checked a step late, so that neither happens again at a boundary.
            if opened.steps and opened.steps % self._options.settings.eval_every < env_count:
                self._scheduler.measure(opened.visit, self._snapshot())
            if opened.steps - opened.saved_steps >= (self._options.save_every or math.inf):
                self._save(opened, self._snapshot(), ends_visit=False)
            in_this_visit = [own == label for own in labels]
            opened.recorder.add(**step | {"valid": step["valid"] & in_this_visit})
            opened.steps += env_count
        self._step += env_count

    def _open(self, label: Label, snapshots: Sequence[Snapshot] = ()) -> OpenVisit:
        planned, settings = self._planner.task_for(label), self._options.settings
        visit = self._scheduler.open_visit(planned, self._spaces, settings, snapshots)
        if not (visit.env or self._scheduler.supplies.snapshot(visit.task)):
            self._scheduler.log.say_once(
                "without eval_env the memory is consolidated and retrained, "
                "but retention is not measured and λ is not tuned"
            )
        model, capacity = self._model, self._options.rollout_steps
        if isinstance(model, OffPolicyAlgorithm):
            capacity = model.buffer_size
        from_reset = self._step == self._first_step and self._reader.from_reset
        return OpenVisit(visit, Recorder(self._spaces, model.n_envs, capacity, from_reset))

    def _snapshot(self) -> Snapshot:
        """The learner as it was at the last recorded step."""
        agent = self._delayed.agent if self._delayed else None
        return Snapshot(self._step, agent or AgentSnapshot.of(self._model))

    def _save(
        self, opened: OpenVisit, last: Snapshot, ends_visit: bool, change: Boundary | None = None
    ) -> None:
        recorder, steps = opened.recorder, opened.steps - opened.saved_steps
        if not ends_visit:
            opened.recorder, opened.saved_steps = recorder.successor(), opened.steps
        rows, name = recorder.transitions(), opened.visit.task.name
        if recorder.not_finite:
            message = f"left out {recorder.not_finite} rows of {name!r}: NaN or infinite"
            self._scheduler.log.say_once(message)
        if not rows:
            self._scheduler.report(name, "nothing was saved", BlastError("no row is usable"))
            return
        on_policy = not isinstance(self._model, OffPolicyAlgorithm)
        recorded = Recorded(
            opened.visit,
            rows,
            last,
            self._options.methods,
            ends_visit,
            rollout_steps=min(self._options.rollout_steps, steps) if on_policy else 0,
            dynamics=self._delayed.detector.model_arrays() if self._delayed else {},
            change=change,
            stream=self.stream_position if self._options.stream else None,
        )
        self._scheduler.save(recorded)

    @property
    def stream_position(self) -> StreamPosition:
        """Where the stream stands if its visit ends now."""
        stream = self._options.stream
        assert stream is not None
        steps = stream.start + self._step - self._first_step
        noticed = steps + len(self.held) * self._model.n_envs
        return StreamPosition(visits=stream.number, steps=steps, noticed=noticed)

    def _end(self, opened: OpenVisit, change: Boundary | None = None) -> None:
        last = self._snapshot() if opened.steps else None
        try:
            if last:
                self._save(opened, last, ends_visit=True, change=change)
        finally:
            self._scheduler.close_visit(opened.visit, last, opened.steps, self._options.handle)

    def flush(self) -> None:
        """Record the steps that detection still holds back."""
        if self._delayed:
            for step in self._delayed.release_all():
                self._record(step)

    def end_visits(self, change: Boundary | None = None) -> None:
        while self._visits:
            self._end(self._visits.popitem()[1], change)

    def finish(self) -> None:
        """Save the open visits. A stream's visit that was cut off is left to its checkpoint."""
        if self._learn_frame is None:
            return
        abandon = self._options.stream is not None and self.cut_off
        self._learn_frame = None
        try:
            if abandon:
                self._scheduler.close_visit(self._visits.pop(None).visit, None, 0, None)
            else:
                self.flush()
                self.end_visits(self.change)
        finally:
            self._reader.close()
            self._planner.stop()
            self._scheduler.end_recording(self)
            self._on_finish()
