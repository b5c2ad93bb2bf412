"""Noticing from transitions alone that a task has changed, and knowing one that returns."""

import threading
from collections.abc import Iterable
from functools import partial
from heapq import nlargest, nsmallest
from operator import itemgetter
from typing import Any

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.detection.dynamics import DynamicsModel, as_table
from blast_agent.detection.signs import SIZE, Contrast, Sign, signs_in
from blast_agent.errors import BlastError

HELD_ROWS = 1000  # the model learns only from older ones, so a change cannot slip into it
_WINDOW = 800
_UPDATES_PER_ROW = 0.24
_FIRST_ROWS = 2000  # get five times the updates, and raise no alarm
# The contrast that raises an alarm, for each kind of sign. A young model needs more.
_THRESHOLDS = np.array([0.27, 0.24, 0.24, 0.06])
_YOUTH_MARGINS = np.array([0.14, 0.1, 0.08, 0.06])
_YOUTH_ROWS = 4000
_REFITS = 3
_SUSPECTS = 4  # signs, each at the cost of a regression
# A visit is of a known task if its contrast is under this share of an alarm's. A wrong merge
# loses a task and a missed one only takes room, so a short visit, which shows less, must be closer.
_VISIT_ROWS, _TOLERANCES = (2500, 12_000), (0.55, 0.8)
# Drift ends each visit about as soon as an alarm is possible. So that its tasks stay few, such a
# visit also extends any task that it does not contradict.
_PASSING_ROWS = range(_FIRST_ROWS, 2 * _FIRST_ROWS)
_CONTRADICTIONS = (0.3, 0.22, 0.5, 0.22)
_POOL_ROWS, _SAMPLE_ROWS = 8000, 1000
_CROSS_EXAMINED = 2  # tasks, each at the cost of a model
_LEAST_UPDATES = 4000


def refuse_images(spaces: Spaces) -> None:
    if spaces.has_images:
        raise BlastError("boundaries cannot be detected in images: announce them")


def _suspicion(thresholds: Array, sign: Sign) -> float:
    return float(abs(sign.agreement) / thresholds[sign.kind])


class Detector:
    def __init__(self, spaces: Spaces, env_count: int, seed: int):
        self._spaces, self._env_count, self._seed = spaces, env_count, seed
        self._model = DynamicsModel(spaces, seed)
        self._lock = threading.Lock()  # recognition runs on another thread
        self._held: list[Array] = []
        self._tallies: list[Array] = []  # of the latest held blocks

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
        self._tallies.append(model.evidence(table, self._env_count).tally())
        del self._tallies[: -len(self._held)]
        blocks = 1 + sum(np.cumsum([*map(len, self._held)][::-1]) < _WINDOW)
        if len(self._tallies) < blocks:
            return None
        thresholds = _THRESHOLDS + _YOUTH_MARGINS / (1 + model.count / _YOUTH_ROWS)
        return self._confirm(signs_in(np.sum(self._tallies[-blocks:], 0)), thresholds)

    def _confirm(self, signs: list[Sign], thresholds: Array) -> int | None:
        """Agreement is cheap and easily fooled, so it only says which signs to contrast."""
        suspicion = partial(_suspicion, thresholds)
        suspects = [sign for sign in nlargest(_SUSPECTS, signs, suspicion) if suspicion(sign) > 1]
        if not suspects:
            return None
        model, held = self._model, np.concatenate(self._held)
        known, new = model.evidence(model.known_rows()), model.evidence(held, self._env_count)
        contrast = Contrast(known, new, _WINDOW)
        for sign in suspects:
            verdict = contrast.verdict(sign)
            if abs(verdict.level) > thresholds[sign.kind]:
                # Rows from before the change dilute the fit, so it is repeated without them.
                for _ in range(_REFITS):
                    verdict = Contrast(known, new, verdict.since).verdict(sign)
                return verdict.since
        return None

    def _ripen(self) -> Array | None:
        """Train the model enough to judge, however short the visit. Gives a sample of its rows."""
        if self._held and not self._model.count:
            self._model.add(np.concatenate(self._held))
        if not self._model.count:
            return None
        self._model.train(max(_LEAST_UPDATES - self._model.updates, 0))
        return self._model.sample(_SAMPLE_ROWS)

    def _difference(self, pool: Array, own_rows: Array) -> float:
        """The strongest sign of a change from the pool to this visit, as a share of an alarm's."""
        model = DynamicsModel(self._spaces, self._seed)
        model.add(np.random.default_rng(self._seed).permutation(pool))
        model.train(_LEAST_UPDATES)
        new = model.evidence(own_rows)
        signs = signs_in(new.tally())
        if self._model.count in _PASSING_ROWS and not self._contradicts(pool, signs):
            return 0.0
        contrast = Contrast(model.evidence(model.known_rows()), new, len(own_rows))
        return float(max(abs(contrast.verdict(s).level) / _THRESHOLDS[s.kind] for s in signs))

    def _contradicts(self, pool: Array, theirs: list[Sign]) -> bool:
        """Each model errs on the other's rows in the same outcome, and in opposite ways."""
        with self._lock:
            ours = signs_in(self._model.evidence(pool).tally())
        return any(
            min(abs(a.agreement), abs(b.agreement)) > _CONTRADICTIONS[a.kind]
            and (a.kind == SIZE or a.agreement * b.agreement < 0)
            for a, b in zip(ours, theirs, strict=True)
        )

    def recognise(self, pools: Iterable[tuple[str, Transitions]]) -> str | None:
        """The known task that this one is, if any.

        This visit's model picks the likeliest pools, and a model of each then judges the visit.
        """
        closest: list[tuple[float, str, Array]] = []
        own_rows = None
        for name, pool in pools:
            table = as_table(self._spaces, pool[:: len(pool) // _POOL_ROWS + 1].columns())
            with self._lock:
                if own_rows is None and (own_rows := self._ripen()) is None:
                    return None
                signs = signs_in(self._model.evidence(table).tally())
            closest.append((max(_suspicion(_THRESHOLDS, sign) for sign in signs), name, table))
            closest = nsmallest(_CROSS_EXAMINED, closest, itemgetter(0))
        if own_rows is None:
            return None
        difference, name = min((self._difference(rows, own_rows), n) for _, n, rows in closest)
        return name if difference < np.interp(self._model.count, _VISIT_ROWS, _TOLERANCES) else None
