"""Deciding whether a finished visit was to a task that the memory already holds."""

from collections.abc import Iterable, Mapping
from heapq import nsmallest
from typing import NamedTuple

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.detection.detector import THRESHOLDS, WARM_UP_ROWS
from blast_agent.detection.dynamics import DynamicsModel, as_table
from blast_agent.detection.signs import SIZE, Contrast, Sign, signs_in

_MIN_UPDATES = 4000  # before a model's errors are used, however few its rows
_MAX_POOL_ROWS = 8000
_VISIT_SAMPLE_ROWS = 1000
_POOLS_TESTED = 2  # each costs the training of a model

# A visit is of a known task if its contrast is under a share of the alarm's threshold. A wrong
# merge loses a task and a missed one only takes room, so a short visit must be closer.
_VISIT_ROWS = (2500, 12_000)
_TOLERANCES = (0.55, 0.8)  # that share, at each of those lengths

# Drift ends each visit about as soon as an alarm is possible. So that its tasks stay few, a visit
# of that length also extends any task that it does not contradict.
_DRIFT_VISIT_ROWS = range(WARM_UP_ROWS, 2 * WARM_UP_ROWS)
_CONTRADICTION_THRESHOLDS = (0.3, 0.22, 0.5, 0.22)  # by kind of sign


class _Candidate(NamedTuple):
    name: str
    table: Array  # rows of the task's pool
    signs: list[Sign]  # in the errors of the visit's model on those rows

    def strongest_sign(self) -> float:
        return max(sign.strength(THRESHOLDS) for sign in self.signs)


def recognise(
    spaces: Spaces,
    seed: int,
    model_arrays: Mapping[str, Array],
    pools: Iterable[tuple[str, Transitions]],
) -> str | None:
    """The name of the known task that a visit returned to, or None if its task is new.

    The visit's model picks the pools that it predicts best. A model of each of those is then
    trained, and tests the visit's rows for the signs of a change.

    :param spaces: The spaces of the visit and of the pools.
    :param seed: Seeds the models that are trained here.
    :param model_arrays: `Detector.model_arrays()` at the end of the visit. It is not changed.
    :param pools: Each known task's name and pool. They are read one at a time.
    """
    if not len(model_arrays["rows"]):
        return None

    visit_model = None
    closest: list[_Candidate] = []
    for name, pool in pools:
        if visit_model is None:  # only now, so that nothing is trained when there is no pool
            visit_model = DynamicsModel.from_arrays(spaces, seed, model_arrays)
            visit_model.train(max(_MIN_UPDATES - visit_model.update_count, 0))
        step = len(pool) // _MAX_POOL_ROWS + 1
        table = as_table(spaces, pool[::step].columns())
        signs = signs_in(visit_model.prediction_errors(table).tally())
        closest.append(_Candidate(name, table, signs))
        closest = nsmallest(_POOLS_TESTED, closest, key=_Candidate.strongest_sign)
    if visit_model is None:
        return None

    difference, name = min(
        (_difference(spaces, seed, visit_model, candidate), candidate.name) for candidate in closest
    )
    tolerance = np.interp(visit_model.row_count, _VISIT_ROWS, _TOLERANCES)
    return name if difference < tolerance else None


def _difference(
    spaces: Spaces, seed: int, visit_model: DynamicsModel, candidate: _Candidate
) -> float:
    """The strongest contrast from the pool to the visit, as a share of the alarm's threshold."""
    pool_model = DynamicsModel(spaces, seed)
    pool_model.add(np.random.default_rng(seed).permutation(candidate.table))
    pool_model.train(_MIN_UPDATES)

    visit_rows = visit_model.sample(_VISIT_SAMPLE_ROWS)
    visit_errors = pool_model.prediction_errors(visit_rows)
    signs = signs_in(visit_errors.tally())
    if visit_model.row_count in _DRIFT_VISIT_ROWS and not _contradict(candidate.signs, signs):
        return 0.0

    pool_errors = pool_model.prediction_errors(pool_model.known_rows())
    contrast = Contrast(pool_errors, visit_errors, len(visit_rows))
    return float(max(abs(contrast.fit(sign).level) / THRESHOLDS[sign.kind] for sign in signs))


def _contradict(signs_on_pool: list[Sign], signs_on_visit: list[Sign]) -> bool:
    """Whether each model errs on the other's rows in one outcome: oppositely, or both greatly."""
    for on_pool, on_visit in zip(signs_on_pool, signs_on_visit, strict=True):
        weaker = min(abs(on_pool.agreement), abs(on_visit.agreement))
        both_err = weaker > _CONTRADICTION_THRESHOLDS[on_pool.kind]
        opposite = on_pool.agreement * on_visit.agreement < 0
        if both_err and (opposite or on_pool.kind == SIZE):
            return True
    return False
