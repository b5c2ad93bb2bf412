"""A stream as one environment whose physics change under the learner."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import gymnasium

from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvDescription
from blast_agent.errors import BlastError
from blast_agent.stream.definition import StreamTask

_DRIFT_LEVELS = 100  # each costs a new simulator
_USUAL = {"gravity": None, "mass": 1.0, "friction": 1.0}


def _changes(before: StreamTask, after: StreamTask) -> dict[str, tuple[Any, Any]]:
    pairs = {
        key: tuple(usual if (value := getattr(t, key)) is None else value for t in (before, after))
        for key, usual in _USUAL.items()
    }
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def common_spaces(visits: Sequence[StreamTask]) -> Spaces:
    spaces = None
    for name, description in {task.name: task.description for task in visits}.items():
        with description.make() as env:
            spaces = spaces or Spaces.of(env)
            spaces.require(Spaces.of(env), f"task {name!r}")
    assert spaces is not None
    return spaces


class Schedule:
    """Which conditions hold at each step of a stream."""

    def __init__(self, visits: Sequence[StreamTask]):
        self.visits = visits
        self.starts = [0, *accumulate(visit.steps or 0 for visit in visits)]  # and the end
        for before, after in pairwise(visits):
            if not after.drift:
                continue
            if (before.env, before.kwargs) != (after.env, after.kwargs):
                raise BlastError(
                    f"drift: {after.name!r} can differ from {before.name!r} only in physics"
                )
            if None in _changes(before, after).get("gravity", ()):
                raise BlastError(f"drift: give both {before.name!r} and {after.name!r} a gravity")
            if after.drift > (after.steps or 0):
                raise BlastError(f"drift: {after.name!r} has fewer steps than its drift")

    def index_at(self, step: int) -> int:
        return min(bisect_right(self.starts, step), len(self.visits)) - 1

    def visit_at(self, step: int) -> StreamTask:
        return self.visits[self.index_at(step)]

    def physics_at(self, step: int) -> dict[str, float]:
        """The quantities that are still on their way from the last visit's values."""
        index = self.index_at(step)
        visit, elapsed = self.visits[index], step - self.starts[index]
        if not index or not visit.drift or elapsed >= visit.drift:
            return {}
        share = elapsed * _DRIFT_LEVELS // visit.drift / _DRIFT_LEVELS
        changes = _changes(self.visits[index - 1], visit)
        return {key: old + share * (new - old) for key, (old, new) in changes.items()}

    def description_at(self, step: int) -> EnvDescription:
        return self.visit_at(step).description.updated(**self.physics_at(step))


class World(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Follows `schedule` from `position`, and keeps the conditions that hold just before `end`.

    Drift takes effect between episodes. A sudden change cuts the episode short, as a time limit
    would. Each step counts `stride` times, for the environments beside this one.
    """

    def __init__(self, schedule: Schedule, position: int, end: int, stride: int):
        self._schedule, self._last, self._stride = schedule, end - 1, stride
        self._position = min(position, self._last)
        self._description = schedule.description_at(self._position)
        super().__init__(self._description.make())

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        description = self._schedule.description_at(self._position)
        if description != self._description:
            generator = self.env.unwrapped.np_random
            self.env.close()
            self._description, self.env = description, description.make()
            self.env.unwrapped.np_random = generator
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        before = self._schedule.index_at(self._position)
        self._position = min(self._position + self._stride, self._last)
        moved_on = self._schedule.index_at(self._position) != before
        return observation, reward, terminated, truncated or moved_on, info
