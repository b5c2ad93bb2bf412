"""Noticing from transitions alone that a task has changed, and knowing one that returns."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from blast_agent.errors import BlastError
from blast_agent.experience.dynamics import DynamicsModel, agreement, as_table
from blast_agent.spaces import Spaces
from blast_agent.transitions import Array, Transitions

HELD_ROWS = 1000  # the model learns only from older ones, so a change cannot slip into it
_WINDOW = 800
_UPDATES_PER_ROW = 0.24
_FIRST_ROWS = 2000  # get five times the updates, and raise no alarm
# The agreement that raises an alarm, for errors' shift, gain and size. A young model needs more.
_THRESHOLDS = np.array([[0.55], [0.45], [0.45]])
_YOUTH_MARGINS = np.array([[0.45], [0.1], [0.1]])
_YOUTH_ROWS = 10_000
_LEAST_FAMILIARITY = 0.3
# A wrong merge loses a task, and a missed one only takes room.
_RECOGNITION_THRESHOLDS = np.array([[0.35], [0.25], [0.5]])
_RECOGNITION_ROWS = 8000
_CROSS_EXAMINED = 2  # tasks, each at the cost of a model
_LEAST_UPDATES = 4000


def refuse_images(spaces: Spaces) -> None:
    if spaces.has_images:
        raise BlastError("boundaries cannot be detected in images: announce them")


class Detector:
    def __init__(self, spaces: Spaces, env_count: int, seed: int):
        self._spaces, self._env_count, self._seed = spaces, env_count, seed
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
        window = evidence[-_WINDOW:].copy()
        if (np.abs(agreement(window)) < thresholds).all():
            return None
        # A learner that settles into a new posture repeats one error hundreds of times.
        familiarity = model.familiarity(np.concatenate(self._held)[-_WINDOW:])
        window[:, :, 1] *= familiarity[:, None, None]
        levels = agreement(window) / thresholds
        kind, outcome = np.unravel_index(np.abs(levels).argmax(), levels.shape)
        if abs(levels[kind, outcome]) < 1 or familiarity.mean() < _LEAST_FAMILIARITY:
            return None
        # CUSUM's estimate: the change began where the votes since then add up highest.
        votes, weights = evidence[::-1, kind, :, outcome].T
        excess = weights * (votes * np.sign(levels[kind, outcome]) - thresholds[kind] * 0.75)
        return int(np.cumsum(excess).argmax()) + 1

    def _ripen(self) -> Array | None:
        """Train the model enough to judge, however short the visit. Gives a sample of its rows."""
        if self._held and not self._model.count:
            self._model.add(np.concatenate(self._held))
        if not self._model.count:
            return None
        self._model.train(max(_LEAST_UPDATES - self._model.updates, 0))
        return self._model.sample()

    def recognise(self, pools: Iterable[tuple[str, Transitions]]) -> str | None:
        """The known task that this one is, if any.

        A model errs on states that it has not met, whatever their task. But only a real difference
        makes each task's model err on the other's rows in the same outcome, and in opposite ways.
        """
        closest: list[tuple[float, str, Array, Array]] = []
        own_rows = None
        for name, pool in pools:
            table = as_table(self._spaces, pool[:: len(pool) // _RECOGNITION_ROWS + 1].columns())
            with self._lock:
                if own_rows is None and (own_rows := self._ripen()) is None:
                    return None
                ours = agreement(self._model.evidence(table))
            closest.append((np.abs(ours / _THRESHOLDS).max(), name, table, ours))
            closest = sorted(closest, key=lambda entry: entry[0])[:_CROSS_EXAMINED]
        differences = {}
        for _, name, table, ours in closest:
            model = DynamicsModel(self._spaces, self._seed)
            model.add(np.random.default_rng(self._seed).permutation(table))
            model.train(_LEAST_UPDATES)
            assert own_rows is not None
            theirs = agreement(model.evidence(own_rows))
            mutual = np.minimum(np.abs(ours), np.abs(theirs))
            mutual[:2] *= ours[:2] * theirs[:2] < 0  # a size has no sign
            differences[name] = (mutual / _RECOGNITION_THRESHOLDS).max()
        same = [name for name, difference in differences.items() if difference < 1]
        return min(same, key=differences.__getitem__, default=None)
