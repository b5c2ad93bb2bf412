"""SB3's replay buffers as columns in D4RL's layout."""

from typing import Any

import numpy as np

from blast_agent.data.loading import load_columns
from blast_agent.data.rings import unrolled
from blast_agent.data.spaces import MAX_ENCODED_ACTION, Spaces
from blast_agent.data.transitions import Array, rows_of
from blast_agent.errors import BlastError

_NEAR_EDGE = 0.8  # of the way from the middle of a range to its edge


def buffer_columns(buffer: Any, spaces: Spaces, scaled_actions: bool | None) -> dict[str, Any]:
    """`scaled_actions` says whether it holds actions in [-1, 1]. With None, their range tells."""
    names = ["observations", "actions", "rewards", "dones"]
    if buffer.handle_timeout_termination:  # or else only the episodes' lengths can tell
        names.append("timeouts")
    if not buffer.optimize_memory_usage:
        names.append("next_observations")
    columns = unrolled({name: getattr(buffer, name) for name in names}, buffer.pos, buffer.full)
    # Each environment's rows are one run. In a full buffer, a run may begin in mid-episode.
    run_starts: Array = np.arange(len(columns["rewards"])) % max(buffer.size(), 1) == 0
    if buffer.optimize_memory_usage and buffer.full:  # the newest observation is in the oldest row
        columns, run_starts = rows_of(columns, ~run_starts), np.roll(run_starts, 1)[~run_starts]
    if "timeouts" in columns:
        columns["timeouts"] = columns["timeouts"] > 0
        columns["terminals"] = (columns.pop("dones") > 0) & ~columns["timeouts"]
    columns["breaks"] = run_starts
    columns["fragment_starts"] = run_starts & buffer.full
    columns = load_columns(columns, "the replay buffer")
    if spaces.discrete:
        return columns

    stored = columns["actions"]
    if scaled_actions is None:
        scaled_actions = _look_scaled(stored, spaces)
    if not scaled_actions:
        return columns
    if np.abs(stored).max() > MAX_ENCODED_ACTION:
        raise BlastError(f"the replay buffer holds {_range(stored)}, which are not within [-1, 1]")
    return columns | {"actions": spaces.decode_actions(stored)}


def _range(actions: Array) -> str:
    return f"actions from {actions.min():g} to {actions.max():g}"


def _look_scaled(stored: Array, spaces: Spaces) -> bool:
    """SB3's learners scale actions to [-1, 1], but a buffer filled by hand may hold them raw."""
    encoded = spaces.encode_actions(stored)
    if np.abs(stored).max() > MAX_ENCODED_ACTION:
        return False
    if np.abs(encoded).max() > MAX_ENCODED_ACTION or np.allclose(encoded, stored, atol=1e-6):
        return True

    # They fit both ranges. Actions reach the edges of their own, where the other would allow more.
    low, high = np.array(spaces.action_low), np.array(spaces.action_high)
    fill_unit_range = ((stored < -_NEAR_EDGE) & (low < -1)) | ((stored > _NEAR_EDGE) & (high > 1))
    fill_bounds = ((encoded < -_NEAR_EDGE) & (low > -1)) | ((encoded > _NEAR_EDGE) & (high < 1))
    if fill_unit_range.any() != fill_bounds.any():
        return bool(fill_unit_range.any())
    raise BlastError(
        f"the replay buffer holds {_range(stored)}, which may or may not be scaled to [-1, 1]: "
        "pass --scaled-actions (scaled_actions=True) if an SB3 learner filled it, or "
        "--unscaled-actions (scaled_actions=False) if they are in the environment's units"
    )
