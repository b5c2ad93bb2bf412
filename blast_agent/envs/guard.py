"""A task's environment as jobs use it: whatever goes wrong inside it is put down to that task."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from blast_agent.data.spaces import Spaces
from blast_agent.envs.isolation import files_left_alone
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.envs.vectorised import Env, wrappers_of
from blast_agent.errors import EnvError, describe

# Is told which task's environment is in use (None for none), and within how many seconds it
# will be told again. An environment that hangs can only be stopped from outside its thread.
Watchdog = Callable[[str | None, float], None]

_HEARTBEAT_SECONDS = 1.0
_IMPORT_SECONDS = 30.0  # building an environment may also have to import its simulator


class _Heartbeat:
    def __init__(self) -> None:
        self.watchdog: Watchdog = lambda task, seconds: None
        self.due = 0.0

    def beat(self, task: str | None, seconds: float = 0) -> None:
        self.watchdog(task, seconds + 2 * _HEARTBEAT_SECONDS)
        self.due = time.monotonic() + _HEARTBEAT_SECONDS


_heartbeat = _Heartbeat()


def set_watchdog(watchdog: Watchdog) -> None:
    """Called once in each worker process."""
    _heartbeat.watchdog = watchdog


def out_of_time(task: str) -> EnvError:
    return EnvError(task, "took too long over one episode (episode_seconds sets the limit)")


class _Guarded(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, task: str, episode_seconds: float):
        super().__init__(env)
        self._task = task
        self._episode_seconds = episode_seconds
        self._seconds_spent = 0.0
        self._until_closed = ExitStack()
        self._until_closed.enter_context(files_left_alone())

    def _timed(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.monotonic()
        if start > _heartbeat.due:
            _heartbeat.beat(self._task, self._episode_seconds)
        try:
            result = method(*args, **kwargs)
        except Exception as error:
            raise EnvError(self._task, f"raised {describe(error)}") from error
        self._seconds_spent += time.monotonic() - start
        if self._seconds_spent > self._episode_seconds:
            raise out_of_time(self._task)
        return result

    def reset(self, **options: Any) -> Any:
        self._seconds_spent = 0.0
        _heartbeat.beat(self._task, self._episode_seconds)
        return self._timed(self.env.reset, **options)

    def step(self, action: Any) -> Any:
        outcome = self._timed(self.env.step, action)
        if not math.isfinite(outcome[1]):
            raise EnvError(self._task, "gave a reward that is NaN or infinite")
        return outcome

    def close(self) -> None:
        self._seconds_spent = 0.0
        _heartbeat.beat(self._task, self._episode_seconds)
        try:
            self._timed(self.env.close)
        finally:
            self._until_closed.close()
            _heartbeat.beat(None)


def _limited_to(steps: int, env: Env) -> Env:
    limits = [wrapper for wrapper in wrappers_of(env) if isinstance(wrapper, TimeLimit)]
    for limit in limits:
        limit._max_episode_steps = steps
    return env if limits else TimeLimit(env, steps)


@dataclass(frozen=True)
class TaskEnv:
    """Calling it builds the environment. That, and every use of it, fails only with `EnvError`."""

    task: str
    snapshot: EnvSnapshot
    spaces: Spaces
    episode_seconds: float
    episode_steps: int | None = None  # in place of the environment's own time limit

    def __call__(self) -> Env:
        _heartbeat.beat(self.task, self.episode_seconds + _IMPORT_SECONDS)
        try:
            env = replace(self.snapshot, spaces=self.spaces)()
            self.spaces.require(Spaces.of(env, self.spaces.frame_stack), "it")
        except Exception as error:
            _heartbeat.beat(None)
            raise EnvError(self.task, f"cannot be made: {describe(error)}") from error
        if self.episode_steps:
            env = _limited_to(self.episode_steps, env)
        return _Guarded(env, self.task, self.episode_seconds)
