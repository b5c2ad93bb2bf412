"""Noticing from transitions alone that the task has changed."""

from collections.abc import Mapping
from heapq import nlargest
from typing import Any

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array
from blast_agent.detection.dynamics import DynamicsModel, as_table
from blast_agent.detection.signs import Contrast, Sign, signs_in
from blast_agent.errors import BlastError

HELD_ROWS = 1000  # the model learns only from older rows, so it cannot learn a change unnoticed
_TESTED_ROWS = 800  # the latest of the held rows

_UPDATES_PER_ROW = 0.24
_MAX_UPDATES_PER_BLOCK = 1000
_MAX_CATCH_UP_UPDATES = 20_000
WARM_UP_ROWS = 2000  # no alarm is raised until the model has this many
_WARM_UP_FACTOR = 5  # on the number of updates until then

# The contrast that raises an alarm, for each kind of sign: SHIFT, GAIN, SIZE and COMMON_GAIN.
THRESHOLDS = np.array([0.27, 0.24, 0.24, 0.06])
_YOUNG_MODEL_MARGINS = np.array([0.14, 0.1, 0.08, 0.06])  # added, as a young model errs more
_MARGIN_HALVING_ROWS = 4000

_SIGNS_TESTED = 4  # each costs a regression
_CHANGE_POINT_REFITS = 3


def refuse_images(spaces: Spaces) -> None:
    if spaces.has_images:
        raise BlastError("boundaries cannot be detected in images: announce them")


class Detector:
    """Learns the dynamics of one visit to a task, and tests the latest rows for a change.

    Rows come in blocks, as columns with `observations`, `actions`, `rewards` and
    `next_observations`. The rows of the `env_count` environments alternate, step by step.
    """

    def __init__(self, spaces: Spaces, env_count: int, seed: int):
        self._spaces = spaces
        self._env_count = env_count
        self._model = DynamicsModel(spaces, seed)
        self._held: list[Array] = []  # the blocks that the model has not learned, oldest first
        self._tallies: list[Array] = []  # of the errors on the latest held blocks

    def catch_up(self, columns: Mapping[str, Any]) -> None:
        """Learn from rows that are known to be of this task, as long as if they came in blocks."""
        self._model.add(as_table(self._spaces, columns))
        warm_up_rows = min(self._model.row_count, WARM_UP_ROWS)
        later_rows = self._model.row_count - warm_up_rows
        updates = int((_WARM_UP_FACTOR * warm_up_rows + later_rows) * _UPDATES_PER_ROW)
        self._model.train(min(updates, _MAX_CATCH_UP_UPDATES))

    def rows_since_change(self, columns: Mapping[str, Any]) -> int | None:
        """Take the next block. Returns how many rows ago the task changed, or None."""
        block = as_table(self._spaces, columns)
        self._held.append(block)
        if sum(len(held) for held in self._held[1:]) >= HELD_ROWS:
            self._learn(self._held.pop(0))
        if self._model.row_count < WARM_UP_ROWS:
            return None

        self._tallies.append(self._model.prediction_errors(block, self._env_count).tally())
        self._tallies = self._tallies[-len(self._held) :]
        tested_blocks = self._tested_block_count()
        if len(self._tallies) < tested_blocks:
            return None
        tally = np.sum(self._tallies[-tested_blocks:], axis=0)
        return self._find_change(signs_in(tally))

    def model_arrays(self) -> dict[str, Array]:
        """Copies of what `recognise` needs of this visit. Trains nothing and changes nothing."""
        return self._model.to_arrays(fallback_rows=self._held)

    def _learn(self, block: Array) -> None:
        self._model.add(block)
        updates = len(block) * _UPDATES_PER_ROW
        if self._model.row_count < WARM_UP_ROWS:
            updates *= _WARM_UP_FACTOR
        self._model.train(max(1, min(round(updates), _MAX_UPDATES_PER_BLOCK)))

    def _tested_block_count(self) -> int:
        """How many of the latest blocks it takes to cover the tested rows."""
        totals = np.cumsum([len(block) for block in reversed(self._held)])
        return int(np.searchsorted(totals, _TESTED_ROWS)) + 1

    def _find_change(self, signs: list[Sign]) -> int | None:
        """How many rows ago the change was, if a contrast confirms one of the signs.

        A sign's agreement is cheap but easily fooled, so it only chooses which signs to test.
        """
        model = self._model
        margins = _YOUNG_MODEL_MARGINS / (1 + model.row_count / _MARGIN_HALVING_ROWS)
        thresholds = THRESHOLDS + margins
        strongest = nlargest(_SIGNS_TESTED, signs, key=lambda sign: sign.strength(thresholds))
        suspicious = [sign for sign in strongest if sign.strength(thresholds) > 1]
        if not suspicious:
            return None

        known = model.prediction_errors(model.known_rows())
        new = model.prediction_errors(np.concatenate(self._held), self._env_count)
        contrast = Contrast(known, new, _TESTED_ROWS)
        for sign in suspicious:
            fit = contrast.fit(sign)
            if abs(fit.level) > thresholds[sign.kind]:
                # Rows from before the change dilute the fit, so it is repeated without them.
                for _ in range(_CHANGE_POINT_REFITS):
                    fit = Contrast(known, new, fit.rows_since_change).fit(sign)
                return fit.rows_since_change
        return None
