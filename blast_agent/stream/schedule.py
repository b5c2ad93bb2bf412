"""A stream as one environment whose physics change under the learner."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import gymnasium

from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvDescription
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import BlastError
from blast_agent.stream.definition import StreamTask

_DRIFT_LEVELS = 100  # drift moves in this many jumps, as each needs a new simulator
# What a task has when it sets nothing. The environment's own gravity is not known here.
_DEFAULT_PHYSICS = {"gravity": None, "mass": 1.0, "friction": 1.0}


def _physics(task: StreamTask) -> dict[str, Any]:
    own = task.model_dump(include=set(_DEFAULT_PHYSICS), exclude_none=True)
    return _DEFAULT_PHYSICS | own


def _changes(before: StreamTask, after: StreamTask) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each quantity that differs."""
    old, new = _physics(before), _physics(after)
    return {key: (old[key], new[key]) for key in old if old[key] != new[key]}


def _check_drift(before: StreamTask, after: StreamTask) -> None:
    if not after.drift:
        return
    if (before.env, before.kwargs, before.wrappers) != (after.env, after.kwargs, after.wrappers):
        raise BlastError(f"drift: {after.name!r} can differ from {before.name!r} only in physics")
    if None in _changes(before, after).get("gravity", ()):
        raise BlastError(f"drift: give both {before.name!r} and {after.name!r} a gravity")
    if after.drift > (after.steps or 0):
        raise BlastError(f"drift: {after.name!r} has fewer steps than its drift")


def common_spaces(visits: Sequence[StreamTask]) -> Spaces:
    """The spaces of the tasks' environments, which must all be the same."""
    descriptions = {task.name: task.description for task in visits}
    common = None
    for name, description in descriptions.items():
        spaces, _ = EnvSnapshot.of(description.make).inspect()
        if common is None:
            common = spaces
        common.require(spaces, f"task {name!r}")
    assert common is not None
    return common


class Schedule:
    """Which conditions hold at each step of a stream."""

    def __init__(self, visits: Sequence[StreamTask]):
        self.visits = visits
        # The first step of each visit, and then the end of the stream.
        self.starts = [0, *accumulate(visit.steps or 0 for visit in visits)]
        for before, after in pairwise(visits):
            _check_drift(before, after)

    def index_at(self, step: int) -> int:
        """The index of the visit that holds `step`; past the end, that of the last."""
        return min(bisect_right(self.starts, step), len(self.visits)) - 1

    def visit_at(self, step: int) -> StreamTask:
        return self.visits[self.index_at(step)]

    def physics_at(self, step: int) -> dict[str, float]:
        """The values of the quantities that are still drifting at `step`."""
        index = self.index_at(step)
        visit = self.visits[index]
        elapsed = step - self.starts[index]
        if index == 0 or not visit.drift or elapsed >= visit.drift:
            return {}
        level = elapsed * _DRIFT_LEVELS // visit.drift
        share = level / _DRIFT_LEVELS
        changes = _changes(self.visits[index - 1], visit)
        return {key: old + share * (new - old) for key, (old, new) in changes.items()}

    def description_at(self, step: int) -> EnvDescription:
        return self.visit_at(step).description.updated(**self.physics_at(step))


class World(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An environment that follows `schedule`, starting from step `position` of the stream.

    From step `end` on it keeps the conditions of the step before. Each of its steps advances the
    stream by `stride`, the number of environments that run side by side. Drift takes effect between
    episodes. A new visit cuts the episode short, as a time limit would.
    """

    def __init__(self, schedule: Schedule, position: int, end: int, stride: int):
        self._schedule = schedule
        self._stride = stride
        self._last = end - 1
        self._position = min(position, self._last)
        self._description = schedule.description_at(self._position)
        super().__init__(self._description.make())

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        description = self._schedule.description_at(self._position)
        if description != self._description:
            generator = self.env.unwrapped.np_random
            self.env.close()
            self.env = description.make()
            self._description = description
            self.env.unwrapped.np_random = generator
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        before = self._schedule.index_at(self._position)
        self._position = min(self._position + self._stride, self._last)
        visit_ended = self._schedule.index_at(self._position) != before
        return observation, reward, terminated, truncated or visit_ended, info
