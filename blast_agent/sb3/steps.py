"""Each step of an SB3 training loop, in the environment's own units.

Replay and rollout buffers are not read: depending on their options they overwrite final
observations, mark time limits as terminal, hold earlier tasks or alter rewards.
"""

from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from blast_agent.data.frames import split_frames
from blast_agent.data.normalisation import Normalisation
from blast_agent.data.spaces import Spaces, laid_out
from blast_agent.data.transitions import Array, each, rows_of
from blast_agent.envs.vectorised import NORMALISING_WRAPPERS, spaces_of, vector_layers
from blast_agent.errors import BlastError

# For each environment, as `learn()` last left it: the model's `_last_obs`, the observation that the
# environment was really at, and its frames. The first two differ when training was stopped early.
_last_observations: WeakKeyDictionary[VecEnv, tuple[Any, Any, Any]] = WeakKeyDictionary()


def training_spaces(env: VecEnv) -> Spaces:
    """The spaces of the rows to be recorded. Refuses wrappers that prevent exact recording."""
    for wrapper in NORMALISING_WRAPPERS:
        with suppress(NotImplementedError):  # SB3 itself never asks a `VecEnv` this
            if any(env.env_is_wrapped(wrapper) or ()):
                raise BlastError(
                    f"{wrapper.__name__} hides the environment's own units: use VecNormalize"
                )
    for layer in _around_normalised_observations(env):
        is_known = isinstance(layer, VecFrameStack | VecTransposeImage)
        if not is_known and layer.observation_space != layer.venv.observation_space:
            raise BlastError(
                f"{type(layer).__name__} changes observations that are already normalised, which "
                "hides the environment's own units: put VecNormalize around it"
            )
    return spaces_of(env)


def _around_normalised_observations(env: VecEnv) -> list[Any]:
    """The wrappers outside a `VecNormalize` of observations, outermost first."""
    layers = vector_layers(env)
    for depth, layer in enumerate(layers):
        if isinstance(layer, VecNormalize) and layer.norm_obs:
            return layers[:depth]
    return []


class _OriginalFrames:
    """Stacks the original observations, beside a `VecFrameStack` of the normalised ones."""

    def __init__(self, frame_stack: VecFrameStack, normaliser: VecNormalize):
        self._stack: Any = deepcopy(frame_stack.stacked_obs)
        statistics = Normalisation.of(normaliser)
        assert statistics is not None
        parts = getattr(self._stack, "sub_stacked_observations", None) or self._stack
        normalised = each(lambda part: part.stacked_obs, parts)
        # Frames from before this recording can only be worked out. The newest one is known.
        self.latest = statistics.undo(normalised, self._stack.n_stack)
        each(self._start_from, parts, self.latest, normaliser.get_original_obs())

    @staticmethod
    def _start_from(part: Any, stacks: Array, newest: Array) -> None:
        split_frames(stacks, newest.shape[1:])[-1][:] = newest
        part.stacked_obs = stacks.copy()

    def push(self, frames: Any, dones: Array, final_frames: dict[int, Any]) -> dict[int, Any]:
        """Returns the stack that each of the `final_frames` ends, by its environment."""
        infos: list[dict[str, Any]] = [{} for _ in dones]
        for index in np.flatnonzero(dones).tolist():
            final = final_frames.get(index, rows_of(frames, index))
            infos[index]["terminal_observation"] = each(np.array, final)
        self.latest, infos = self._stack.update(frames, dones, infos)
        return {index: infos[index]["terminal_observation"] for index in final_frames}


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

        models_last, actual_last, frames = _last_observations.pop(self._env, (None, None, None))
        self.from_reset = model._last_obs is not models_last  # a reset replaces `_last_obs`
        self._frames: _OriginalFrames | None = frames
        if self.from_reset:
            self._frames = None
            for layer in _around_normalised_observations(self._env):
                if isinstance(layer, VecFrameStack) and self._normaliser:
                    self._frames = _OriginalFrames(layer, self._normaliser)
        self._observations = self._original(model._last_obs) if self.from_reset else actual_last

    def read(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The `Recorder`'s (n_envs, ...) columns, from the training loop's local variables."""
        dones, infos = variables["dones"], variables["infos"]
        ended = np.flatnonzero(dones).tolist()
        finals = {index: self._final_observation(infos[index]) for index in ended}
        finals = {index: final for index, final in finals.items() if final is not None}
        if self._frames and self._normaliser:
            finals = self._frames.push(self._normaliser.get_original_obs(), dones, finals)

        observations = self._observations
        next_observations = self._observations = self._original(variables["new_obs"])
        timeouts = np.zeros(len(dones), bool)
        next_observed = np.ones(len(dones), bool)
        if ended:  # there, `new_obs` already holds the start of the next episode
            next_observations = each(np.array, next_observations)
        for index in ended:
            timeouts[index] = infos[index].get("TimeLimit.truncated", False)
            next_observed[index] = index in finals
            final = self._spaces.laid_out(finals.get(index, rows_of(observations, index)))
            each(partial(_set_row, index), next_observations, final)

        rewards = variables["rewards"]
        if self._normaliser and self._normaliser.norm_reward:
            rewards = self._normaliser.get_original_reward()
        step = {
            "observations": observations,
            "next_observations": next_observations,
            # An on-policy loop that clips its actions gives the environment only the clipped ones.
            "actions": variables.get("clipped_actions", variables["actions"]),
            "rewards": rewards,
            "terminals": dones & ~timeouts,
            "timeouts": timeouts,
            "next_observed": next_observed,
            # Nothing is bootstrapped from a terminal row, so it needs no next observation.
            "valid": next_observed | ~timeouts,
        }
        if (masks := variables.get("action_masks")) is not None:  # MaskablePPO's
            step["action_masks"] = np.array(masks, bool).reshape(len(dones), -1)
        return step

    def close(self) -> None:
        """Note where the environments are, for a later `learn()` that does not reset them."""
        _last_observations[self._env] = (self._model._last_obs, self._observations, self._frames)

    def _original(self, observations: Any) -> Any:
        """A copy of the current observations, in the environment's own units and layout."""
        if self._frames:
            observations = self._frames.latest
        elif self._normaliser and self._normaliser.norm_obs:
            observations = self._normaliser.get_original_obs()
        return each(np.array, self._spaces.laid_out(observations))

    def _final_observation(self, info: dict[str, Any]) -> Any:
        """An episode's last observation; None if it is missing or `VecNormalize` clipped it.

        Of frames that were stacked after they were normalised, it gives only the newest.
        """
        final, normaliser = info.get("terminal_observation"), self._normaliser
        if final is None or normaliser is None or not normaliser.norm_obs:
            return final
        final = each(_newest_frame, self._spaces.laid_out(final), normaliser.old_obs)
        return None if _was_clipped(final, normaliser) else normaliser.unnormalize_obs(final)


def _newest_frame(stack: Array, frames: Array) -> Array:
    if stack.size == frames[0].size:
        return laid_out(stack, frames.shape[1:])
    return np.asarray(split_frames(stack[np.newaxis], frames.shape[1:])[-1][0])


def _set_row(index: int, batch: Array, row: Array) -> None:
    batch[index] = row


def _was_clipped(observation: Any, normaliser: VecNormalize) -> bool:
    if isinstance(observation, dict):
        arrays = [observation[key] for key in normaliser.norm_obs_keys or observation]
    else:
        arrays = [observation]
    return any(np.abs(array).max() >= normaliser.clip_obs for array in arrays)
