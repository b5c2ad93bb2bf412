"""Each step of an SB3 training loop, in the environment's own units.

Replay and rollout buffers are not read: depending on their options they overwrite final
observations, mark time limits as terminal, hold earlier tasks or alter rewards.
"""

from functools import partial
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
from blast_agent.data.transitions import Array, each, rows_of
from blast_agent.envs.snapshot import NORMALISING_WRAPPERS
from blast_agent.errors import BlastError

# For each environment, as `learn()` last left it: the model's `_last_obs`, and the observation that
# the environment was really at. They differ when a callback stopped training early.
_last_observations: WeakKeyDictionary[VecEnv, tuple[Any, Any]] = WeakKeyDictionary()


def training_spaces(env: VecEnv) -> Spaces:
    """The spaces of the rows to be recorded. Refuses wrappers that prevent exact recording."""
    for wrapper in NORMALISING_WRAPPERS:
        if any(env.env_is_wrapped(wrapper)):
            raise BlastError(
                f"{wrapper.__name__} hides the environment's own units: use VecNormalize"
            )
    if isinstance(env, VecTransposeImage):  # SB3 adds it; rows keep the environment's layout
        env = env.venv
    frame_stack: Any = unwrap_vec_wrapper(env, VecFrameStack)
    if frame_stack is None:
        return Spaces.of(env)

    if unwrap_vec_wrapper(frame_stack, VecNormalize):
        raise BlastError("VecFrameStack around VecNormalize is not supported: swap the two")
    stack = frame_stack.stacked_obs
    spaces = Spaces.of(env, stack.n_stack)
    stacks_by_key = getattr(stack, "sub_stacked_observations", {None: stack})
    for part in stacks_by_key.values():
        # A vector has one axis, so both orders stack it the same way.
        if part.channels_first and part.stacked_obs.ndim > 2:
            raise BlastError("VecFrameStack with channels_order='first' is not supported")
    return spaces


class StepReader:
    """Reads the transitions of one `learn()` call. Call `read` at every step, then `close`.

    `from_reset` says whether the environments were reset since the last reader closed.
    """

    def __init__(self, model: BaseAlgorithm, spaces: Spaces):
        assert model.env is not None
        self._model = model
        self._env = model.env
        self._spaces = spaces
        self._normaliser = model.get_vec_normalize_env()
        # The local variable of SB3's loop that holds the actions given to the environment.
        self._actions_name = (
            "clipped_actions" if isinstance(model, OnPolicyAlgorithm) else "actions"
        )

        models_last, actual_last = _last_observations.pop(self._env, (None, None))
        self.from_reset = model._last_obs is not models_last  # a reset replaces `_last_obs`
        first_observations = model._last_obs if self.from_reset else actual_last
        self._observations = self._original(first_observations)

    def read(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The `Recorder`'s (n_envs, ...) columns, from the training loop's local variables."""
        observations = self._observations
        self._observations = self._original(variables["new_obs"])
        next_observations = self._observations
        dones = variables["dones"]
        timeouts = np.zeros(len(dones), bool)
        next_observed = np.ones(len(dones), bool)
        if dones.any():
            # Where an episode ended, `new_obs` already holds the start of the next one.
            next_observations = each(np.array, next_observations)
            for index in np.flatnonzero(dones).tolist():
                info = variables["infos"][index]
                timeouts[index] = info.get("TimeLimit.truncated", False)
                final = self._final_observation(info)
                if final is None:
                    next_observed[index] = False
                    final = rows_of(observations, index)
                each(partial(_set_row, index), next_observations, final)

        normaliser = self._normaliser
        return {
            "observations": observations,
            "next_observations": next_observations,
            "actions": variables[self._actions_name],
            "rewards": normaliser.get_original_reward() if normaliser else variables["rewards"],
            "terminals": dones & ~timeouts,
            "timeouts": timeouts,
            "next_observed": next_observed,
            # Nothing is bootstrapped from a terminal row, so it needs no next observation.
            "valid": next_observed | ~timeouts,
        }

    def close(self) -> None:
        """Note where the environments are, for a later `learn()` that does not reset them."""
        _last_observations[self._env] = (self._model._last_obs, self._observations)

    def _original(self, observations: Any) -> Any:
        """A copy of the current observations, in the environment's own units and layout."""
        if self._normaliser:
            observations = self._normaliser.get_original_obs()
        return each(np.array, self._in_env_layout(observations))

    def _in_env_layout(self, observations: Any) -> Any:
        return self._spaces.map_parts(lambda part, array: laid_out(array, part.shape), observations)

    def _final_observation(self, info: dict[str, Any]) -> Any:
        """An episode's last observation; None if it is missing or `VecNormalize` clipped it."""
        final = info.get("terminal_observation")
        if final is None:
            return None
        final = self._in_env_layout(final)
        normaliser = self._normaliser
        if normaliser is None or not normaliser.norm_obs:
            return final
        if _was_clipped(final, normaliser):
            return None
        return normaliser.unnormalize_obs(final)


def _set_row(index: int, batch: Array, row: Array) -> None:
    batch[index] = row


def _was_clipped(observation: Any, normaliser: VecNormalize) -> bool:
    if isinstance(observation, dict):
        arrays = [observation[key] for key in normaliser.norm_obs_keys or observation]
    else:
        arrays = [observation]
    return any(np.abs(array).max() >= normaliser.clip_obs for array in arrays)
