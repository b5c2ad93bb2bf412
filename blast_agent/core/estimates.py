"""An estimate of a task's normalised return, for when there is no environment to play it in.

It goes by how far the policy's actions lie from the local policy's, in rows that it was not trained
on. scripts/trust_study.py fits the constants to real returns.
"""

from collections.abc import Sequence

import numpy as np

from blast_agent.core.experience import Revision
from blast_agent.data.transitions import Array, Transitions
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.store.records import Estimate

_JUDGED_ROWS = 1000
_LEAST_HELD_OUT = 100
_FOLLOWED_STEPS = 50  # rows over which the belief builds up, as it would in an episode
_LEAST_VARIANCE = 1e-3
_LEAST_ERROR = 1e-3  # as a share of the variance; smaller ones make no difference
COEFFICIENTS = (-2.05, -1.11)


def judged_rows(task: Revision, kept: Array) -> tuple[Transitions, bool]:
    """The rows that lie closest to the local policy's own path, and whether they are held out."""
    positions = np.setdiff1d(np.arange(len(task.pool)), kept)
    held_out = len(positions) >= _LEAST_HELD_OUT
    if not held_out:
        positions = np.arange(len(task.pool))
    scores = task.pool.scores.get("closeness", task.pool.returns_to_go)
    best = positions[np.argsort(-scores[positions], kind="stable")[:_JUDGED_ROWS]]
    return task.pool[np.sort(best)].in_memory(), held_out


def signs(policy: MemoryPolicy, rows: Transitions) -> Array:
    """A constant 1, and the mean logarithm of the errors.

    A few large errors are usual where actions switch, and say little about the return.
    """
    encoded = policy.spaces.encode_actions
    wanted = encoded(rows.local_actions)
    errors = np.square(encoded(policy.act_along(rows, _FOLLOWED_STEPS)) - wanted).sum(1)
    relative_errors = errors / max(wanted.var(0).sum(), _LEAST_VARIANCE)
    return np.array([1, np.log(relative_errors + _LEAST_ERROR).mean()])


def estimate(
    policy: MemoryPolicy, task: Revision, kept: Array, confused_with: Sequence[str]
) -> Estimate:
    """`kept` are the rows of the task's pool that the policy was trained on.

    A policy is as likely to act as in any task that it confuses with this one.
    """
    rows, held_out = judged_rows(task, kept)
    players = [policy.as_deployed_in(task.record.name)]
    players += [policy.for_task(other) for other in confused_with]
    logits = np.array([signs(player, rows) @ COEFFICIENTS for player in players])
    return Estimate(retention=np.mean(1 / (1 + np.exp(-logits))), held_out=held_out)
