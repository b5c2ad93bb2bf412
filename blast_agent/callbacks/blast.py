"""BlastCallback, which turns SB3's calls into the events of a `Recording`."""

import inspect
import os
import re
import signal
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from blast_agent.callbacks.planning import BoundaryRule, Planner
from blast_agent.callbacks.recording import Options, Recording, StreamVisit
from blast_agent.callbacks.signals import StopSignals
from blast_agent.core.intake import DEFAULT_ROLLOUT_STEPS
from blast_agent.core.tasks import TaskEnvFactory, check_room
from blast_agent.errors import BlastError
from blast_agent.memory import Memory
from blast_agent.policy.own_units import watch
from blast_agent.precision import require_device
from blast_agent.runtime.registry import scheduler_of
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.steps import training_spaces
from blast_agent.sb3.stored_agents import stored
from blast_agent.schema import PositiveCount, Schema
from blast_agent.selection.methods import resolve

_LOGGER_GROUPS = {"memory_policy": "retention", "live_learner": "live_retention"}
_UNSAFE_IN_KEYS = re.compile(r"[^\w .-]")


class _Counts(Schema):
    rollout_steps: PositiveCount
    checkpoint_every: PositiveCount | None


def _learn_frame() -> FrameType:
    """The innermost call on the stack that is not a callback's own: the model's `learn()`."""
    frame = inspect.currentframe()
    while frame:
        frame = frame.f_back
        if frame and not isinstance(frame.f_locals.get("self"), BaseCallback):
            return frame
    raise AssertionError("a callback is always called by something")


class BlastCallback(BaseCallback):
    """Consolidates what a model experiences into a memory, in the background.

    A task ends when `learn()` does, at a call to `boundary()`, or as the arguments below say.
    Its rows and local policy are on disk by the time that call returns.

    :param folder: The run folder.
    :param task: The task's name. A known name extends that task.
    :param eval_env: What the task is measured on: a function that makes an environment, an
        environment, a Gymnasium id or an `EnvDescription`.
    :param task_params: JSON that is stored with the task, and given to `env_factory`.
    :param env_factory: Makes an environment from `task_params`: this task's if there is no
        `eval_env`, and those of tasks that other processes recorded.
    :param reference: The return that counts as 1; by default the local policy's.
    :param boundaries: With `"detect"`, a task also ends when the transitions show a change, and
        one that returns is merged with its earlier self.
    :param boundary_every: Also ends a task every so many steps.
    :param boundary_key: Also ends a task when `info[boundary_key]` changes.
    :param rollout_steps: For an on-policy model, the most rows to generate at a boundary.
    :param checkpoint_every: Also saves the rows every so many steps, without ending the task.
    :param handle_sigterm: Makes SIGTERM save the rows so far and raise `SystemExit`.
    :param stream: Set by `blast-agent run`, for the visits of a stream.
    :param settings: Those of docs/settings.md.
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
        stream: StreamVisit | None = None,
        **settings: Any,
    ):
        super().__init__()
        resolved, methods = resolve(settings)
        require_device(resolved.device)
        counts = _Counts.parse(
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
        self.recording: Recording | None = None  # of the latest `learn()`
        self._options = Options(
            resolved, methods, counts.rollout_steps, counts.checkpoint_every, self.memory, stream
        )
        self._scheduler = scheduler_of(folder)
        if env_factory:
            self._scheduler.supplies.set_factory(env_factory)
        caught = [signal.SIGTERM] if handle_sigterm else []
        self._signals = StopSignals(caught, self._scheduler.interrupt)
        self._logged: dict[str, dict[str, float]] = {}
        self._planner = Planner(self._scheduler, rule)
        self._planner.announce(task, eval_env, task_params, reference)

    def boundary(
        self,
        task: str,
        *,
        eval_env: Any = None,
        task_params: Mapping[str, Any] | None = None,
        reference: float | None = None,
    ) -> None:
        """End the current task, if training is under way, and name the next one.

        :param task: The name of the task that the following steps belong to.
        :param eval_env: What that task is measured on.
        :param task_params: JSON that is stored with it.
        :param reference: The return that counts as 1 on it.
        """
        if self._planner.detecting:
            raise BlastError("with boundaries='detect', boundaries are not announced")
        if self.recording and self.recording.is_behind:  # an earlier callback is calling
            self.recording.add(self.locals)
        self._planner.announce(task, eval_env, task_params, reference)
        if self.recording:
            self.recording.end_visits()

    def _on_training_start(self) -> None:
        scheduler, model, settings = self._scheduler, self.model, self._options.settings
        scheduler.finish_cut_off_recordings()
        if not isinstance(model, OffPolicyAlgorithm | OnPolicyAlgorithm):
            raise BlastError(
                f"{type(model).__name__} shows callbacks no transitions: "
                "train it first, and pass it to Memory.add as the agent"
            )
        if settings.archive:
            stored(AgentSnapshot.of(model))  # refuses now what the archive could not hold
        spaces = training_spaces(self.training_env)
        watch(model.get_vec_normalize_env())
        spaces.require_algo(settings.training.algo)
        if self._options.stream is None:  # a stream is checked as a whole
            check_room(scheduler.folder, [self._planner.task_for(None).task.name], spaces, settings)
        self._planner.start(spaces, self.training_env.num_envs)
        if model.tensorboard_log:
            scheduler.dashboard.mirror_to(Path(model.tensorboard_log).absolute() / "blast")
        self.recording = Recording(
            scheduler,
            self._planner,
            self._options,
            model,
            spaces,
            learn_frame=_learn_frame(),
            on_finish=self._signals.release,
        )
        self._signals.catch()
        self._logged = {}

    def _log_retention(self) -> None:
        """Hand new figures to the model's logger, which writes them at its next dump."""
        latest = self._scheduler.dashboard.retention
        if latest is self._logged or self._options.stream:  # a stream has only TensorBoard
            return
        self._logged = latest
        for source, scores in latest.items():
            for task, score in scores.items():
                # SB3 does not quote a CSV's header, and its tables refuse long keys that are alike.
                key = f"{_LOGGER_GROUPS[source]}/{_UNSAFE_IN_KEYS.sub('_', task)}"
                self.logger.record(key, score, exclude=("stdout", "log"))

    def _on_step(self) -> bool:
        assert self.recording is not None
        if self.recording.is_behind:
            self.recording.add(self.locals)
        self._log_retention()
        if self._signals.received:
            self._on_training_end()
        return self.recording.change is None

    def _on_training_end(self) -> None:
        assert self.recording is not None
        self._signals.take_time()
        self.recording.finish()
        if self._signals.received:
            self._signals.exit()
