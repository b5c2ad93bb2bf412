"""A Meta-World task as Continual World poses it: the goal is visible, and new in each episode."""

from collections import defaultdict
from typing import Any

import gymnasium
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

from blast_agent.errors import BlastError, unknown
from blast_agent.seeds import global_seed

_TASKS = {
    name.removesuffix("-v3-goal-observable"): kind
    for name, kind in ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE.items()
}

# Building an arm takes as long as several episodes, so closed ones are used again.
_idle: dict[str, list[Any]] = defaultdict(list)


class MetaWorld(gymnasium.Env[Any, Any]):
    """A Sawyer arm and one task.

    :param task: The task's name without its version, such as "reach" or "push-wall".
    """

    def __init__(self, task: str):
        if task not in _TASKS:
            raise BlastError(unknown("Meta-World task", task, _TASKS))
        self._task = task
        if _idle[task]:
            self._arm = _idle[task].pop()
        else:
            with global_seed(0):
                self._arm = _TASKS[task]()
        # Draw a new goal at each reset, from the arm's own generator.
        self._arm._freeze_rand_vec = False
        self._arm.seeded_rand_vec = True
        # Meta-World's own bounds differ by task, and those of the goal are all zero.
        shape = self._arm.observation_space.shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)
        self.action_space = self._arm.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._arm.np_random = self.np_random  # its own `reset` ignores the seed
        return self._arm.reset()

    def step(self, action: Any) -> Any:
        return self._arm.step(action)

    def close(self) -> None:
        if self._arm is not None:
            _idle[self._task].append(self._arm)
            self._arm = None
