"""Noticing from transitions alone that the task has changed."""

from heapq import nlargest
from typing import Any

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array
from blast_agent.detection.dynamics import DynamicsModel, as_table
from blast_agent.detection.signs import Contrast, Sign, signs_in
from blast_agent.errors import BlastError

HELD_ROWS = 1000  # the model learns only from older ones, so a change cannot slip into it
_WINDOW = 800
_UPDATES_PER_ROW = 0.24
WARM_UP_ROWS = 2000  # get five times the updates, and raise no alarm
# The contrast that raises an alarm, for each kind of sign. A young model needs more.
THRESHOLDS = np.array([0.27, 0.24, 0.24, 0.06])
_YOUTH_MARGINS = np.array([0.14, 0.1, 0.08, 0.06])
_YOUTH_ROWS = 4000
_REFITS = 3
_SUSPECTS = 4  # signs, each at the cost of a regression
_MAX_CATCH_UP_UPDATES = 20_000


def refuse_images(spaces: Spaces) -> None:
    if spaces.has_images:
        raise BlastError("boundaries cannot be detected in images: announce them")


class Detector:
    def __init__(self, spaces: Spaces, env_count: int, seed: int):
        self._spaces, self._env_count = spaces, env_count
        self._model = DynamicsModel(spaces, seed)
        self._held: list[Array] = []
        self._tallies: list[Array] = []  # of the latest held blocks

    def catch_up(self, columns: Any) -> None:
        """Learn from rows that are known to be of this task."""
        self._model.add(as_table(self._spaces, columns))
        self._model.train(min(int(self._model.row_count * _UPDATES_PER_ROW), _MAX_CATCH_UP_UPDATES))

    def rows_since_change(self, columns: Any) -> int | None:
        """Takes the next block of rows. None while the task seems the same."""
        table = as_table(self._spaces, columns)
        model = self._model
        self._held.append(table)
        if sum(map(len, self._held[1:])) >= HELD_ROWS:
            model.add(oldest := self._held.pop(0))
            haste = 5 if model.row_count < WARM_UP_ROWS else 1
            model.train(min(round(len(oldest) * _UPDATES_PER_ROW * haste), 1000) or 1)
        if model.row_count < WARM_UP_ROWS:
            return None
        self._tallies.append(model.prediction_errors(table, self._env_count).tally())
        del self._tallies[: -len(self._held)]
        blocks = 1 + sum(np.cumsum([*map(len, self._held)][::-1]) < _WINDOW)
        if len(self._tallies) < blocks:
            return None
        thresholds = THRESHOLDS + _YOUTH_MARGINS / (1 + model.row_count / _YOUTH_ROWS)
        return self._confirm(signs_in(np.sum(self._tallies[-blocks:], 0)), thresholds)

    def _confirm(self, signs: list[Sign], thresholds: Array) -> int | None:
        """Agreement is cheap and easily fooled, so it only says which signs to contrast."""
        strongest = nlargest(_SUSPECTS, signs, key=lambda sign: sign.strength(thresholds))
        suspects = [sign for sign in strongest if sign.strength(thresholds) > 1]
        if not suspects:
            return None
        model, held = self._model, np.concatenate(self._held)
        known, new = (
            model.prediction_errors(model.known_rows()),
            model.prediction_errors(held, self._env_count),
        )
        contrast = Contrast(known, new, _WINDOW)
        for sign in suspects:
            verdict = contrast.verdict(sign)
            if abs(verdict.level) > thresholds[sign.kind]:
                # Rows from before the change dilute the fit, so it is repeated without them.
                for _ in range(_REFITS):
                    verdict = Contrast(known, new, verdict.since).verdict(sign)
                return verdict.since
        return None

    def model_arrays(self) -> dict[str, Array]:
        """Copies of what `recognise` needs of this visit. Trains nothing and changes nothing."""
        return self._model.to_arrays(fallback_rows=self._held)
