"""One Gymnasium environment out of SB3's vectorised ones. SB3 is known by its classes' names."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, RecordVideo

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, each, rows_of
from blast_agent.errors import BlastError

Env = gymnasium.Env[Any, Any]

NORMALISING_WRAPPERS = (NormalizeObservation, NormalizeReward)
# These change nothing, or the memory does their work itself.
_REMOVABLE_WRAPPERS = (
    "VecNormalize",
    "VecFrameStack",
    "VecTransposeImage",
    "VecMonitor",
    "VecCheckNan",
    "VecVideoRecorder",
)
_patching = threading.RLock()  # patches that overlapped could be undone in the wrong order


def is_a(layer: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(layer).__mro__)


def vector_layers(env: Any) -> list[Any]:
    """`env` and each `VecEnv` inside it, outermost first."""
    layers = [env]
    while "venv" in getattr(layers[-1], "__dict__", {}):
        layers.append(layers[-1].venv)
    return layers


def wrappers_of(env: Env) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def spaces_of(env: Any) -> Spaces:
    """The spaces of the rows that a plain or vectorised environment gives."""
    if is_a(env, "VecTransposeImage"):  # SB3 adds it; rows keep the environment's layout
        env = env.venv
    frames = 1
    for layer in vector_layers(env):
        if is_a(layer, "VecFrameStack"):
            frames *= layer.stacked_obs.n_stack
    # `VecNormalize` describes images as floats, but the rows hold them as they were.
    while is_a(env, "VecNormalize"):
        env = env.venv
    return Spaces.of(env, frames)


@contextmanager
def without_subprocesses() -> Iterator[None]:
    """A `SubprocVecEnv` that this thread makes meanwhile is a `DummyVecEnv` instead."""
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    this_thread = threading.current_thread()
    with _patching:
        usual = SubprocVecEnv.__init__

        def construct(self: Any, env_fns: Any, *args: Any, **kwargs: Any) -> None:
            if threading.current_thread() is this_thread:
                self.__class__ = DummyVecEnv
                DummyVecEnv.__init__(self, env_fns)
            else:
                usual(self, env_fns, *args, **kwargs)

        with patch.object(SubprocVecEnv, "__init__", construct):
            yield


class _FirstOfVecEnv(gymnasium.Env[Any, Any]):
    """For a `VecEnv` or a vector wrapper of the user's own. Its other environments act alike."""

    def __init__(self, vectorised: Any):
        self._vectorised = vectorised
        self.observation_space = vectorised.observation_space
        self.action_space = vectorised.action_space
        for layer in vector_layers(vectorised):
            if is_a(layer, "VecNormalize"):
                layer.norm_obs = layer.norm_reward = layer.training = False
            if is_a(layer, "VecVideoRecorder"):
                layer.record_video_trigger, layer.recording = lambda step: False, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._vectorised.seed(seed)
        self._observation = each(np.array, rows_of(self._vectorised.reset(), 0))
        return self._observation, {}

    def step(self, action: Any) -> Any:
        actions = np.stack([action] * self._vectorised.num_envs)
        observations, rewards, dones, infos = self._vectorised.step(actions)
        done, info = bool(dones[0]), infos[0]
        observation = rows_of(observations, 0)
        if done:
            observation = info.get("terminal_observation", self._observation)
        self._observation = each(np.array, observation)
        truncated = done and info.get("TimeLimit.truncated", False)
        return self._observation, float(rewards[0]), done and not truncated, truncated, info

    def close(self) -> None:
        self._vectorised.close()


def innermost(made: Any) -> Any:
    """The one plain environment in `made` if that is all that matters, or else `made` itself."""
    *wrappers, core = vector_layers(made)
    if is_a(core, "SubprocVecEnv"):
        raise BlastError("a SubprocVecEnv cannot be copied: pass the function that makes it")
    if not (isinstance(core, gymnasium.Env) or is_a(core, "VecEnv")):
        raise BlastError(f"expected a Gymnasium environment or a VecEnv, not {type(core).__name__}")
    plain_envs = [core] if isinstance(core, gymnasium.Env) else vars(core).get("envs", [])
    for wrapper in (wrapper for env in plain_envs for wrapper in wrappers_of(env)):
        if isinstance(wrapper, NORMALISING_WRAPPERS):
            raise BlastError(
                f"remove {type(wrapper).__name__} from the evaluation environment: "
                "returns and observations must be in the environment's own units"
            )
    is_usual = isinstance(core, gymnasium.Env) or type(core).__name__ == "DummyVecEnv"
    if is_usual and all(type(wrapper).__name__ in _REMOVABLE_WRAPPERS for wrapper in wrappers):
        return plain_envs[0]
    return made


def as_plain_env(made: Any) -> Env:
    """Our own copy as a Gymnasium environment, in its own units, that records no video."""
    env, core = innermost(made), vector_layers(made)[-1]
    for plain in [core, *vars(core).get("envs", [])]:
        for wrapper in wrappers_of(plain):
            if isinstance(wrapper, RecordVideo):
                wrapper.episode_trigger = wrapper.step_trigger = None
                wrapper.recording, wrapper.recorded_frames = False, []
    return env if isinstance(env, gymnasium.Env) else _FirstOfVecEnv(env)


def has_masks(env: Env) -> bool:
    """Whether it says which discrete actions are allowed, as MaskablePPO expects."""
    is_continuous = isinstance(env.action_space, gymnasium.spaces.Box)
    return not is_continuous and env.has_wrapper_attr("action_masks")


def masks_of(envs: Sequence[Env]) -> Array:
    """(environments, action_size), for environments that `has_masks`."""
    return np.array([np.ravel(env.get_wrapper_attr("action_masks")()) for env in envs], bool)
