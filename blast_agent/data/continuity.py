"""Whether each row of a dataset follows the one before, by its labels and its observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from blast_agent.data.transitions import Array, Observations, flat_columns, rows_of
from blast_agent.errors import BlastError

_MOST_FEATURES = 64
_ROWS_FOR_DEVIATIONS = 1000
_MOST_JUMPS = 0.25  # if more rows than this differ from the row before, resets are not the cause
_NOISE_MARGIN = 10  # times the median gap, which for Gaussian noise is 6.7 standard deviations
_RESET_MOVE = 1.5  # a reset moves the observations at least this many times as far as a step


def changes(labels: Array) -> Array:
    """(N,) true where a label differs from that of the row before."""
    return np.concatenate([[False], labels[1:] != labels[:-1]])


def label_changes(columns: Mapping[str, Any]) -> Array:
    """(N,) true where a row has another environment or episode than the row before."""
    changed = np.zeros(len(columns["rewards"]), bool)
    for name in ("envs", "episodes"):
        if name in columns:
            changed |= changes(columns[name])
    return changed


def _flagged_ends(columns: Mapping[str, Any]) -> Array:
    ends = np.zeros(len(columns["rewards"]), bool)
    for name in ("terminals", "timeouts", "dones"):
        if name in columns:
            ends |= columns[name]
    return ends


def marked_ends(columns: Mapping[str, Any]) -> Array:
    """(N,) true at the last row, and where a flag or a label says that the next does not follow."""
    ends = _flagged_ends(columns) | np.roll(label_changes(columns), -1)
    for name in ("episode_starts", "breaks"):
        if name in columns:
            ends |= np.roll(columns[name], -1)
    ends[-1] = True
    return ends


def _parts(column: Observations) -> list[Array]:
    """Each part of the observations as (N, values)."""
    arrays = [array for _, array in sorted(flat_columns({"part": column}).items())]
    return [array.reshape(len(array), -1) for array in arrays]


def feature_tables(*columns: Observations) -> list[Array]:
    """Each column as (N, features), in standard deviations of the first one.

    Of large observations, such as images, only the values that vary most are taken.
    """
    parts = [_parts(column) for column in columns]
    shapes = [[array.shape for array in column] for column in parts]
    if any(shape != shapes[0] for shape in shapes):
        raise BlastError("observations and next_observations differ in their shapes or keys")
    tables: list[list[Array]] = [[] for _ in columns]
    for number, first in enumerate(parts[0]):
        rows = np.random.default_rng(0).permutation(len(first))[:_ROWS_FOR_DEVIATIONS]
        deviations = first[rows].std(0, dtype=np.float64)
        chosen = np.argsort(-deviations)[:_MOST_FEATURES]
        scale = np.where(deviations[chosen] > 0, deviations[chosen], 1).astype(np.float32)
        for table, column in zip(tables, parts, strict=True):
            table.append(column[number][:, chosen].astype(np.float32) / scale)
    return [np.hstack(table) for table in tables]


def _differences(columns: Mapping[str, Any]) -> Array:
    """(N,) true where a row's observation is not exactly the next observation of the row before."""
    differs = np.zeros(len(columns["rewards"]), bool)
    pairs = zip(_parts(columns["observations"]), _parts(columns["next_observations"]), strict=True)
    for own, following in pairs:
        differs[1:] |= (own[1:] != following[:-1]).any(axis=1)
    return differs


def follows_exactly(columns: Mapping[str, Any], within: Array) -> bool:
    """Whether most of the rows `within` have exactly the next row's observation as their next."""
    return bool(_differences(columns)[within + 1].sum() <= _MOST_JUMPS * len(within))


def jumps(columns: Mapping[str, Any], ends_are_marked: bool) -> Array:
    """(N,) true where an observation is too far from the last row's next one to be the same.

    A sensor that is read twice gives two values, so small or typical gaps count as noise.
    """
    jumped = _differences(columns)
    within = np.flatnonzero(~marked_ends(columns))
    if not jumped[within + 1].any():
        return jumped
    own, following = feature_tables(columns["observations"], columns["next_observations"])
    gaps = np.abs(own[1:] - following[:-1])
    if follows_exactly(columns, within):
        usual_move = np.median(np.abs(following - own).max(1))
        # A gap of zero is in a feature that the tables leave out, so its size is unknown.
        is_flicker = (gaps.max(1) > 0) & (gaps.max(1) < usual_move / _NOISE_MARGIN)
        jumped[1:] &= ~is_flicker
        return jumped

    # Where flags mark the ends, only a gap of a whole standard deviation overrules them.
    least_jump = 1.0 if ends_are_marked else 0.0
    jumped[:] = False
    for feature_gaps in gaps.T:
        nonzero = feature_gaps[within][feature_gaps[within] > 0]
        is_noisy = len(nonzero) > _MOST_JUMPS * len(within)
        noise = float(np.median(nonzero)) if is_noisy else 0.0
        jumped[1:] |= feature_gaps > max(_NOISE_MARGIN * noise, least_jump)
    return jumped


def without_resets(columns: dict[str, Any]) -> dict[str, Any]:
    """Take out the resets that a vector environment's log has among its transitions.

    Gymnasium's vector environments spend the step after an episode's end on the reset. SB3's
    return the next episode's first observation in place of the last one. In both, the observations
    never jump from one row to the next.
    """
    if "next_observations" not in columns:
        return columns
    is_end = _flagged_ends(columns)
    if "envs" in columns:
        is_end &= ~np.roll(changes(columns["envs"]), -1)
    if "breaks" in columns:
        is_end &= ~np.roll(columns["breaks"], -1)
    ends = np.flatnonzero(is_end[:-1])
    if len(ends) < 2 or _differences(columns)[ends + 1].any():
        return columns

    own, following = feature_tables(columns["observations"], columns["next_observations"])
    moves = np.abs(following - own).sum(1)
    at_ends, after_ends = moves[ends].mean(), moves[ends + 1].mean()
    if at_ends > _RESET_MOVE * max(after_ends, moves.mean()):
        observed = columns.get("next_observed", np.ones(len(own), bool)).copy()
        observed[ends] = False
        return columns | {"next_observed": observed}
    if after_ends > _RESET_MOVE * at_ends and not columns["rewards"][ends + 1].any():
        return dict(rows_of(columns, np.setdiff1d(np.arange(len(own)), ends + 1)))
    return columns
