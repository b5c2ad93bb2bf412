"""A user's environment, frozen as it is now so that workers can rebuild it later."""

import copyreg
import io
import pickle
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import each
from blast_agent.envs.description import EnvDescription
from blast_agent.envs.monitors import without_monitor_files
from blast_agent.errors import BlastError, explained
from blast_agent.seeds import global_seed

Env = gymnasium.Env[Any, Any]

NORMALISING_WRAPPERS = (NormalizeObservation, NormalizeReward)
# Vector wrappers that change nothing, or whose work the memory does itself.
KNOWN_VEC_WRAPPERS = (
    "VecNormalize",
    "VecFrameStack",
    "VecMonitor",
    "VecCheckNan",
    "VecVideoRecorder",
)


def _restore(instance: object, state: dict[str, Any]) -> None:
    vars(instance).update(state)


class _WholeStatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # EzPickle keeps only constructor arguments, which would undo a change of gravity.
        if isinstance(value, gymnasium.utils.EzPickle):
            new = copyreg.__newobj__  # type: ignore[attr-defined]
            return new, (type(value),), vars(value), None, None, _restore
        return super().reducer_override(value)


def _single(made: Any) -> Env:
    """The plain environment inside whatever a factory returned."""
    while "venv" in vars(made):
        if type(made).__name__ not in KNOWN_VEC_WRAPPERS:
            raise BlastError(f"cannot evaluate through {type(made).__name__}")
        made = made.venv
    env = made.envs[0] if "envs" in vars(made) else made
    if not isinstance(env, gymnasium.Env):
        if hasattr(made, "close"):
            made.close()
        raise BlastError(
            f"expected a Gymnasium environment or a DummyVecEnv, not {type(made).__name__}"
        )
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        if isinstance(layer, NORMALISING_WRAPPERS):
            raise BlastError(
                f"remove {type(layer).__name__} from the evaluation environment: "
                "returns and observations must be in the environment's own units"
            )
        layer = layer.env
    return env


def _frames_stacked(made: Any) -> int:
    while "venv" in vars(made):
        if type(made).__name__ == "VecFrameStack":
            return int(made.stacked_obs.n_stack)
        made = made.venv
    return 1


def time_limit(env: Env) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            return int(env._max_episode_steps)
        env = env.env
    return None


class _FrameStack(gymnasium.Wrapper[Any, Any, Any, Any]):
    """What SB3's `VecFrameStack` does: frames joined on the last axis, zeros before the first."""

    def __init__(self, env: Env, frames: int):
        super().__init__(env)
        self.frames = frames
        self._recent: list[Any] = []

        def widen(box: Any) -> gymnasium.spaces.Box:
            low = np.concatenate([box.low] * frames, -1)
            high = np.concatenate([box.high] * frames, -1)
            return gymnasium.spaces.Box(low, high, dtype=box.dtype)

        wide = each(widen, env.observation_space)
        self.observation_space = gymnasium.spaces.Dict(wide) if isinstance(wide, dict) else wide

    def _push(self, frame: Any) -> Any:
        self._recent = [*self._recent[1:], each(np.array, frame)]
        return each(lambda *frames: np.concatenate(frames, -1), *self._recent)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(**options)
        self._recent = [each(np.zeros_like, frame)] * self.frames
        return self._push(frame), info

    def step(self, action: Any) -> Any:
        frame, *outcome = self.env.step(action)
        return self._push(frame), *outcome


def _own_registrations() -> tuple[bytes, ...]:
    """The ids that this process has added to Gymnasium's registry, which a worker lacks."""
    pickled = []
    for spec in list(gymnasium.registry.values()):
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("gymnasium."):
            continue
        with suppress(Exception):  # if it is needed after all, making the environment says so
            pickled.append(cloudpickle.dumps(spec))
    return tuple(pickled)


@cache
def _register(pickled: bytes) -> None:
    with suppress(Exception):  # as above
        spec = pickle.loads(pickled)
        gymnasium.registry.setdefault(spec.id, spec)


@dataclass(frozen=True)
class EnvSnapshot:
    """Calling it builds an independent environment, in this process or any other."""

    pickled: bytes
    registrations: tuple[bytes, ...]
    arguments: tuple[Any, ...] = ()  # for a pickled function
    frame_stack: int | None = None  # None stacks as many frames as the source does

    @classmethod
    def of(cls, source: Any) -> Self:
        """Copy an environment, or a function that makes one, without calling it."""
        file = io.BytesIO()
        with explained("cannot copy the environment; pass a function that makes it"):
            _WholeStatePickler(file).dump(source if callable(source) else _single(source))
        frames = None if callable(source) else _frames_stacked(source)
        return cls(file.getvalue(), _own_registrations(), frame_stack=frames)

    def __call__(self) -> Env:
        for registration in self.registrations:
            _register(registration)
        source = pickle.loads(self.pickled)
        if isinstance(getattr(source, "__self__", None), EnvDescription):
            source = source()  # it has no monitor, so a worker need not import SB3 and torch
        elif callable(source):
            with without_monitor_files():
                source = source(*deepcopy(self.arguments))
        env = _single(source)
        frames = self.frame_stack or _frames_stacked(source)
        return _FrameStack(env, frames) if frames > 1 else env

    def inspect(self) -> tuple[Spaces, int | None]:
        """Build it here, once, to check it. Returns its spaces and its limit on steps."""
        with global_seed(0), explained("cannot make the evaluation environment"), self() as env:
            if env.has_wrapper_attr("require_effect"):
                env.get_wrapper_attr("require_effect")()
            frames = env.frames if isinstance(env, _FrameStack) else 1
            found = Spaces.of(env, frames), time_limit(env)
        return found
