"""Noticing from transitions alone that a task has changed, and knowing one that returns."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from blast_agent.experience.dynamics import DynamicsModel, agreement, as_table
from blast_agent.spaces import Spaces
from blast_agent.transitions import Array, Transitions

HELD_ROWS = 1000  # the model learns only from older ones, so a change cannot slip into it
_WINDOW = 800
_UPDATES_PER_ROW = 0.24
_FIRST_ROWS = 2000  # get five times the updates, and raise no alarm
# The agreement that raises an alarm, for errors' shift, gain and size. A young model needs more.
_THRESHOLDS = np.array([[0.55], [0.36], [0.42]])
_YOUTH_MARGINS = np.array([[0.45], [0.2], [0.15]])
_YOUTH_ROWS = 10_000
# A wrong merge loses a task, and a missed one only takes room.
_RECOGNITION_THRESHOLDS = np.array([[0.4], [0.25], [0.42]])
_RECOGNITION_ROWS = 4000
_LEAST_UPDATES = 4000


class Detector:
    def __init__(self, spaces: Spaces, env_count: int, seed: int):
        self._spaces, self._env_count = spaces, env_count
        self._model = DynamicsModel(spaces, seed)
        self._lock = threading.Lock()  # recognition runs on another thread
        self._held: list[Array] = []
        self._evidence: list[Array] = []

    def catch_up(self, columns: Any) -> None:
        """Learn from rows that are known to be of this task."""
        self._model.add(as_table(self._spaces, columns))
        self._model.train(min(int(self._model.count * _UPDATES_PER_ROW), 5 * _LEAST_UPDATES))

    def rows_since_change(self, columns: Any) -> int | None:
        """Takes the next block of rows. None while the task seems the same."""
        with self._lock:
            return self._observe(as_table(self._spaces, columns))

    def _observe(self, table: Array) -> int | None:
        model = self._model
        self._held.append(table)
        if sum(map(len, self._held[1:])) >= HELD_ROWS:
            model.add(oldest := self._held.pop(0))
            haste = 5 if model.count < _FIRST_ROWS else 1
            model.train(min(round(len(oldest) * _UPDATES_PER_ROW * haste), 1000) or 1)
        if model.count < _FIRST_ROWS:
            return None
        self._evidence = [*self._evidence, model.evidence(table, self._env_count)]
        del self._evidence[: -len(self._held)]
        evidence = np.concatenate(self._evidence)
        if len(evidence) < _WINDOW:
            return None
        thresholds = _THRESHOLDS + _YOUTH_MARGINS / (1 + model.count / _YOUTH_ROWS)
        levels = agreement(evidence[-_WINDOW:]) / thresholds
        kind, outcome = np.unravel_index(np.abs(levels).argmax(), levels.shape)
        if abs(levels[kind, outcome]) < 1:
            return None
        # CUSUM's estimate: the change began where the votes since then add up highest.
        votes, weights = evidence[::-1, kind, :, outcome].T
        excess = weights * (votes * np.sign(levels[kind, outcome]) - thresholds[kind] * 0.75)
        return int(np.cumsum(excess).argmax()) + 1

    def differences(self, pools: Iterable[tuple[str, Transitions]]) -> dict[str, float]:
        """How far each task's rows are from this model, where under 1 counts as the same task."""
        found = {}
        for name, pool in pools:
            table = as_table(self._spaces, pool[:: len(pool) // _RECOGNITION_ROWS + 1].columns())
            with self._lock:
                if self._held and not self._model.count:
                    self._model.add(np.concatenate(self._held))
                if not self._model.count:
                    return {}
                self._model.train(max(_LEAST_UPDATES - self._model.updates, 0))
                levels = agreement(self._model.evidence(table)) / _RECOGNITION_THRESHOLDS
            found[name] = float(np.abs(levels).max())
        return found

    def recognise(self, pools: Iterable[tuple[str, Transitions]]) -> str | None:
        differences = self.differences(pools)
        closest = min(differences, key=differences.__getitem__, default=None)
        return closest if closest and differences[closest] < 1 else None
