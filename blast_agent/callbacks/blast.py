"""BlastCallback."""

import math
import os
import signal
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from blast_agent.callbacks.delay import Step, Watch
from blast_agent.callbacks.planning import BoundaryRule, Planner
from blast_agent.callbacks.signals import StopSignals
from blast_agent.core.consolidation import Experience
from blast_agent.errors import BlastError
from blast_agent.memory import DEFAULT_ROLLOUT_STEPS, Memory
from blast_agent.pipeline.boundaries import record_event
from blast_agent.pipeline.environments import TaskEnvFactory
from blast_agent.pipeline.owner import owner_of
from blast_agent.pipeline.visit import Visit
from blast_agent.precision import available_device
from blast_agent.sb3.agents import AgentSnapshot, refuse_unsupported
from blast_agent.sb3.recorder import Recorder
from blast_agent.sb3.steps import StepReader, training_spaces
from blast_agent.sb3.stored_agents import stored
from blast_agent.schema import PositiveCount, Schema
from blast_agent.selection.methods import resolve
from blast_agent.store.records import Boundary

_WORKER_NICENESS = 15


class _Options(Schema):
    rollout_steps: PositiveCount
    checkpoint_every: PositiveCount | None


class BlastCallback(BaseCallback):
    """Consolidates what a model experiences into the memory at `folder`, in the background.

    A task ends when `learn()` does, and also every `boundary_every` steps, when
    `info[boundary_key]` changes, or at a call to `boundary()`. With `boundaries="detect"` it
    ends when the transitions show a change, and one that returns is merged with its earlier self.

    `eval_env` is what the task is measured on: a function that makes an environment, an
    environment, a Gymnasium id or an `EnvDescription`. Otherwise `env_factory(task_params)`
    makes it, as it does for tasks that earlier processes left. `settings` are those of
    docs/settings.md.

    `checkpoint_every` also consolidates every so many steps, without ending the task. With
    `handle_sigterm`, SIGTERM saves the steps so far and raises `SystemExit` from `learn()`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        task: str = "task",
        *,
        eval_env: Any = None,
        task_params: Mapping[str, Any] | None = None,
        env_factory: TaskEnvFactory | None = None,
        reference: float | None = None,
        boundaries: str = "announced",
        boundary_every: int | None = None,
        boundary_key: str | None = None,
        rollout_steps: int = DEFAULT_ROLLOUT_STEPS,
        checkpoint_every: int | None = None,
        handle_sigterm: bool = False,
        **settings: Any,
    ):
        super().__init__()
        self._settings, self._methods = resolve(settings)
        available_device(self._settings.device)
        self._options = _Options.parse(
            {"rollout_steps": rollout_steps, "checkpoint_every": checkpoint_every}
        )
        rule = BoundaryRule.parse(
            {
                "boundaries": boundaries,
                "boundary_every": boundary_every,
                "boundary_key": boundary_key,
            }
        )
        if boundary_key and (boundary_every or eval_env is not None):
            raise BlastError(
                "boundary_key goes with neither boundary_every nor eval_env: "
                "pass env_factory, which gets {boundary_key: value} for each task"
            )
        self.memory = Memory(folder, env_factory)
        self._owner = owner_of(folder)
        self._owner.niceness = _WORKER_NICENESS
        self._handle_sigterm = handle_sigterm
        self._signals = StopSignals([signal.SIGTERM] if handle_sigterm else [])
        self._planner = Planner(self._owner, self._settings, rule)
        self._planner.announce(task, eval_env, task_params, reference)
        self._visits: dict[Any, Visit] = {}
        self._reader: StepReader | None = None
        self._watch: Watch | None = None

    def boundary(
        self,
        task: str,
        *,
        eval_env: Any = None,
        task_params: Mapping[str, Any] | None = None,
        reference: float | None = None,
    ) -> None:
        """End the current task, if training is under way; the steps that follow are `task`'s."""
        if self._planner.detecting:
            raise BlastError("with boundaries='detect', boundaries are not announced")
        self._planner.announce(task, eval_env, task_params, reference)
        self._end_visits()

    def _on_training_start(self) -> None:
        if self._owner.unfinished:
            self._owner.unfinished()
        refuse_unsupported(self.model.policy_class)
        if self._settings.archive:
            stored(AgentSnapshot.of(self.model))  # refuses now what it would at the boundary
        owner, self._spaces = self._owner, training_spaces(self.training_env)
        self._planner.start(self._spaces, self.training_env.num_envs)
        owner.rebuild_environments()
        with owner.writing():
            with owner.folder.write() as catalog:
                catalog.set("settings", self._settings)
                catalog.set("spaces", self._spaces)
            self._signals.catch()
            owner.acquire()
        owner.spaces = self._spaces
        owner.recorder.start()
        # SB3 tells callbacks nothing when `learn()` raises, and its steps must not be lost.
        owner.unfinished = self._finish
        self._reader = StepReader(self.model, self._spaces)
        if self.model.tensorboard_log:
            owner.dashboard.mirror = Path(self.model.tensorboard_log).absolute() / "blast"
        self._first_step = owner.clock
        if self._planner.detecting:
            self._watch = Watch(self._spaces, self.training_env.num_envs, self._settings.seed)
            self._name_first_task()

    def _name_first_task(self) -> None:
        self._planner.detected(changed=False)

    def _open(self, label: Any) -> Visit:
        plan, owner = self._planner.plan_for(label), self._owner
        name = plan.task.name
        if plan.snapshot:
            owner.environments[name] = replace(plan.snapshot, frame_stack=self._spaces.frame_stack)
        if name not in owner.environments:
            owner.say_once(
                "without eval_env the memory is consolidated and retrained, "
                "but retention is not measured and λ is not tuned"
            )
        off_policy = isinstance(self.model, OffPolicyAlgorithm)
        rollout_steps = 0 if off_policy else self._options.rollout_steps
        make_env = owner.environments.get(name)
        experience = Experience(
            plan.task,
            self._spaces,
            self._settings,
            self._methods,
            None,
            None,
            make_env,
            rollout_steps,
        )
        capacity = rollout_steps or self.model.buffer_size  # type: ignore[attr-defined]
        from_reset = (
            owner.clock == self._first_step and self._reader is not None and self._reader.from_reset
        )
        recorder = Recorder(self._spaces, self.training_env.num_envs, capacity, from_reset)
        recognise = self._watch.detector.recognise if self._watch else None
        return Visit(owner, experience, recorder, recognise=recognise)

    def _agent(self) -> AgentSnapshot:
        """The learner as it was at the last recorded step."""
        return (self._watch and self._watch.agent) or AgentSnapshot.of(self.model)

    def _on_step(self) -> bool:
        if self._reader is None:  # the memory was closed in mid-training
            return True
        try:
            self._take(self._reader.read(self.locals))
        except Exception as error:
            self._owner.say_once(f"a step was not recorded: {error}")
        if self._signals.received:
            self._stop(self._signals.received)
        return True

    def _take(self, step: Step) -> None:
        watch = self._watch
        if watch is None:
            return self._record(step)
        changed = watch.add(step, self.model)
        for settled in watch.settled():
            self._record(settled)
        if changed:
            owner = self._owner
            boundary = Boundary(began=owner.clock, noticed=owner.clock + watch.held_rows)
            self._changed()
            owner.recording.submit("noting a boundary", partial(record_event, owner, boundary))

    def _changed(self) -> None:
        assert self._watch is not None
        self._end_visits()
        self._watch.restart()
        self._planner.detected(changed=True)

    def _flush(self) -> None:
        for step in self._watch.drained() if self._watch else ():
            self._record(step)

    def _stop(self, signal_number: int) -> None:
        self._flush()
        for visit in self._visits.values():
            visit.stopping = True
            visit.save(self._agent())
        self._visits.clear()
        self._owner.close()
        raise SystemExit(128 + signal_number)

    def _record(self, step: Step) -> None:
        labels = self._planner.labels(self.locals.get("infos", ()))
        count = len(labels)
        for label in [label for label in self._visits if label not in labels]:
            self._visits.pop(label).end(self._agent())
        for label in labels:
            if label not in self._visits:
                self._visits[label] = self._open(label)
        for label, visit in self._visits.items():
            # Checked a step late, so that neither happens twice at a boundary.
            if visit.steps and visit.steps % self._settings.eval_every < count:
                visit.measure(self._agent())
            if visit.steps - visit.saved_steps >= (self._options.checkpoint_every or math.inf):
                visit.save(self._agent())
            here = [own == label for own in labels]
            visit.recorder.add(**step | {"valid": step["valid"] & here})
            visit.steps += count
        self._owner.clock += count

    def _end_visits(self) -> None:
        while self._visits:
            self._visits.popitem()[1].end(self._agent())

    def _finish(self) -> None:
        if self._reader is None:
            return
        self._flush()
        self._reader.close()
        self._planner.stop()
        self._reader = self._owner.unfinished = None
        try:
            self._end_visits()
            if self._handle_sigterm:  # once the handler is gone, the signal would take these rows
                self._owner.recording.wait()
        finally:
            self._signals.release()
            self._owner.release()

    def _on_training_end(self) -> None:
        self._finish()
        if self._signals.received:  # after the last step
            self._stop(self._signals.received)
