"""Steps held back from the recorder until it is clear which task they belong to."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import each, rows_of
from blast_agent.detection.detector import HELD_ROWS, Detector
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.recorder import finite_rows

Step = dict[str, Any]  # the recorder's columns, with a row for each environment

_BLOCK_ROWS = 100
_COLUMNS = ("observations", "actions", "rewards", "next_observations", "valid")


class Watch:
    """Copies of the learner wait in line with the steps, so `agent` predates any change too."""

    def __init__(self, spaces: Spaces, env_count: int, seed: int):
        self._shape = (spaces, env_count, seed)
        self._env_count = env_count
        self._line: deque[tuple[Step, AgentSnapshot | None]] = deque()
        self._patience = (HELD_ROWS + _BLOCK_ROWS) // env_count + 1
        self.restart()

    def restart(self) -> None:
        """The steps in line begin a new task."""
        self.detector = Detector(*self._shape)
        self.agent: AgentSnapshot | None = None
        self._block = [step for step, _ in self._line]
        self._to_hold = self._patience

    @property
    def held_rows(self) -> int:
        return len(self._line) * self._env_count

    def add(self, step: Step, model: BaseAlgorithm) -> bool:
        """True at a change: `settled` then ends where it began."""
        self._block.append(step)
        full = len(self._block) * self._env_count >= _BLOCK_ROWS
        self._line.append((step, AgentSnapshot.of(model) if full else None))
        if not full:
            return False
        block, self._block = [{name: s[name] for name in _COLUMNS} for s in self._block], []
        columns = each(lambda *steps: np.concatenate(steps), *block)
        usable = columns["valid"] & finite_rows(columns)
        rows = self.detector.rows_since_change(rows_of(columns, usable)) if usable.any() else None
        if rows:
            self._to_hold = -(-rows // self._env_count)
        return bool(rows)

    def settled(self) -> Iterator[Step]:
        while len(self._line) > self._to_hold:
            step, agent = self._line.popleft()
            self.agent = agent or self.agent
            yield step

    def drained(self) -> Iterator[Step]:
        """Every step, as there will be no more. The live learner is then the latest one."""
        if self._line:
            self._to_hold = 0
            yield from self.settled()
            self.agent = None

    def hand_over(self) -> list[Step]:
        steps = [step for step, _ in self._line]
        self._line.clear()
        return steps
