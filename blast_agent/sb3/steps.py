"""Each step of an SB3 training loop, in the environment's own units.

Replay and rollout buffers are not read: depending on their options they overwrite final
observations, mark time limits as terminal, hold earlier tasks or alter rewards.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_wrapper,
)

from blast_agent.data.spaces import Spaces, laid_out
from blast_agent.data.transitions import each, flat_columns
from blast_agent.envs.snapshot import NORMALISING_WRAPPERS
from blast_agent.errors import BlastError

# Where `learn()` left each environment: (SB3's last observation, the true one). They differ after
# an early stop, and SB3's is replaced by a reset.
_left_at: WeakKeyDictionary[VecEnv, tuple[Any, Any]] = WeakKeyDictionary()


def training_spaces(env: VecEnv) -> Spaces:
    """Refuses what could not be recorded exactly."""
    for wrapper in NORMALISING_WRAPPERS:
        if any(env.env_is_wrapped(wrapper)):
            raise BlastError(
                f"{wrapper.__name__} hides the environment's own units: use VecNormalize"
            )
    env = env.venv if isinstance(env, VecTransposeImage) else env
    stack: Any = unwrap_vec_wrapper(env, VecFrameStack)
    if stack is None:
        return Spaces.of(env)
    if unwrap_vec_wrapper(stack, VecNormalize):
        raise BlastError("VecFrameStack around VecNormalize is not supported: swap the two")
    spaces = Spaces.of(env, stack.stacked_obs.n_stack)
    parts = getattr(stack.stacked_obs, "sub_stacked_observations", {None: stack.stacked_obs})
    if any(part.channels_first and part.stacked_obs.ndim > 2 for part in parts.values()):
        raise BlastError("VecFrameStack with channels_order='first' is not supported")
    return spaces


class StepReader:
    def __init__(self, model: BaseAlgorithm, spaces: Spaces):
        assert model.env is not None
        self._model, self._env, self._spaces = model, model.env, spaces
        self._normaliser = model.get_vec_normalize_env()
        self._actions = "clipped_actions" if isinstance(model, OnPolicyAlgorithm) else "actions"
        stale, true = _left_at.pop(self._env, (None, None))
        self.from_reset = model._last_obs is not stale
        self._observations = self._raw(model._last_obs if self.from_reset else true)

    def _raw(self, observations: Any) -> Any:
        if self._normaliser:
            observations = self._normaliser.get_original_obs()
        return each(np.array, self._upright(observations))

    def _upright(self, observations: Any) -> Any:
        return self._spaces.map_parts(lambda part, a: laid_out(a, part.shape), observations)

    def read(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The `Recorder`'s columns, from the training loop's local variables."""
        normaliser, dones = self._normaliser, variables["dones"]
        observations = self._observations
        following = self._observations = self._raw(variables["new_obs"])
        timeouts, valid = np.zeros(len(dones), bool), np.ones(len(dones), bool)
        if dones.any():
            following = each(np.array, following)
            for i in np.flatnonzero(dones):
                info = variables["infos"][i]
                timeouts[i] = info.get("TimeLimit.truncated", False)
                final = self._final_observation(info)
                valid[i] = final is not None
                if final is not None:
                    each(lambda batch, row, i=i: batch.__setitem__(i, row), following, final)
        return {
            "observations": observations,
            "next_observations": following,
            "actions": variables[self._actions],
            "rewards": normaliser.get_original_reward() if normaliser else variables["rewards"],
            "terminals": dones & ~timeouts,
            "timeouts": timeouts,
            "valid": valid,
        }

    def _final_observation(self, info: dict[str, Any]) -> Any:
        """None if it is lost, as when `VecNormalize` has clipped it."""
        final, normaliser = info.get("terminal_observation"), self._normaliser
        final = final if final is None else self._upright(final)
        if final is None or normaliser is None or not normaliser.norm_obs:
            return final
        scaled = (
            {k: final[k] for k in normaliser.norm_obs_keys} if normaliser.norm_obs_keys else final
        )
        if any(np.abs(a).max() >= normaliser.clip_obs for a in flat_columns({"": scaled}).values()):
            return None
        return normaliser.unnormalize_obs(final)

    def close(self) -> None:
        _left_at[self._env] = (self._model._last_obs, self._observations)
