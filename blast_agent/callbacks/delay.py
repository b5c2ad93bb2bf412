"""Steps held back from the recorder until the detector has said which task they belong to."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from blast_agent.data.rings import finite_rows
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import each, rows_of
from blast_agent.detection.detector import HELD_ROWS, Detector
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.recorder import Step

_BLOCK_ROWS = 100
_DETECTOR_COLUMNS = ("observations", "actions", "rewards", "next_observations", "next_observed")


class DelayedSteps:
    """Copies of the learner are delayed with the steps, so that `agent` predates any change too."""

    def __init__(self, spaces: Spaces, env_count: int, seed: int):
        self._spaces = spaces
        self._env_count = env_count
        self._seed = seed
        self._held: deque[tuple[Step, AgentSnapshot | None]] = deque()
        self.restart()

    def restart(self) -> None:
        """The held steps begin a new task."""
        self.detector = Detector(self._spaces, self._env_count, self._seed)
        self.agent: AgentSnapshot | None = None  # the learner at the last step released
        self._block = [step for step, _ in self._held]
        self._steps_to_hold = (HELD_ROWS + _BLOCK_ROWS) // self._env_count + 1

    @property
    def held_rows(self) -> int:
        return len(self._held) * self._env_count

    def add(self, step: Step, model: BaseAlgorithm) -> bool:
        """True at a change. `released` then gives every step from before it."""
        self._block.append(step)
        block_is_full = len(self._block) * self._env_count >= _BLOCK_ROWS
        self._held.append((step, AgentSnapshot.of(model) if block_is_full else None))
        if not block_is_full:
            return False
        block = [{name: one[name] for name in _DETECTOR_COLUMNS} for one in self._block]
        self._block = []
        columns = each(lambda *steps: np.concatenate(steps), *block)
        usable = columns["next_observed"] & finite_rows(columns)
        if not usable.any():
            return False
        rows = self.detector.rows_since_change(rows_of(columns, usable))
        if rows:
            self._steps_to_hold = math.ceil(rows / self._env_count)
        return bool(rows)

    def released(self) -> Iterator[Step]:
        while len(self._held) > self._steps_to_hold:
            step, agent = self._held.popleft()
            self.agent = agent or self.agent
            yield step

    def release_all(self) -> Iterator[Step]:
        """Every step, as there will be no more. The live learner is then the latest one."""
        if self._held:
            self._steps_to_hold = 0
            yield from self.released()
            self.agent = None

    def hand_over(self) -> list[Step]:
        """The held steps, for another learner's recording to begin with."""
        steps = [step for step, _ in self._held]
        self._held.clear()
        return steps
