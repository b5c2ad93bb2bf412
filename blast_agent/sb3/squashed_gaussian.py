"""SAC's actions, tanh(mean + deviation × noise), with their entropy and its gradient.

`xp` is the array library, NumPy or torch.
"""

import math
from typing import Any, NamedTuple

from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN

_SQUASH_EPSILON = 1e-6  # SB3's guard inside the tanh correction
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class ActionSample(NamedTuple):
    """Every field is (N, action size), except `entropy`, which is (N, 1)."""

    actions: Any
    entropy: Any  # −log π(action)
    mean: Any
    scaled_noise: Any
    is_unclamped: Any  # whether the log deviation lies within SB3's bounds
    tanh_slope: Any  # 1 − action²

    def first(self, count: int) -> ActionSample:
        return ActionSample(*(field[:count] for field in self))


def sample_actions(outputs: Any, noise: Any, xp: Any) -> ActionSample:
    """`outputs` holds the actor's means and then its log deviations. `noise` has unit variance."""
    size = noise.shape[1]
    mean, unclamped_log_std = outputs[:, :size], outputs[:, size:]
    log_std = unclamped_log_std.clip(LOG_STD_MIN, LOG_STD_MAX)
    scaled_noise = xp.exp(log_std) * noise
    actions = xp.tanh(mean + scaled_noise)
    tanh_slope = 1 - actions * actions
    terms = xp.log(tanh_slope + _SQUASH_EPSILON) + log_std + 0.5 * noise * noise + _LOG_SQRT_2PI
    entropy = terms.sum(1)[:, None]
    is_unclamped = log_std == unclamped_log_std
    return ActionSample(actions, entropy, mean, scaled_noise, is_unclamped, tanh_slope)


def output_gradients(sample: ActionSample, action_grad: Any, ent_coef: Any) -> tuple[Any, Any]:
    """The gradients of the actor's loss by its means and by its log deviations.

    The loss is −mean(Q + ent_coef × entropy), and `action_grad` is the gradient of its first term.
    """
    entropy_weight = ent_coef / len(action_grad)
    # The entropy depends on the action through log(slope), and on the deviation directly.
    entropy_grad = 2 * entropy_weight * sample.actions / (sample.tanh_slope + _SQUASH_EPSILON)
    mean_grad = (action_grad + entropy_grad) * sample.tanh_slope
    log_std_grad = (mean_grad * sample.scaled_noise - entropy_weight) * sample.is_unclamped
    return mean_grad, log_std_grad
