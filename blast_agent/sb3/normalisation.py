"""`VecNormalize` statistics, frozen at one moment."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from blast_agent.data.transitions import Array, Observations
from blast_agent.errors import explained


class _Inert:
    """Stands in for every class that a statistics file names, keeping only attributes."""

    def __init__(self, *_: Any, **__: Any):
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _ArraysOnly(pickle.Unpickler):
    """Runs none of the file's code, and so also reads files that hold old Gym spaces."""

    def find_class(self, module: str, name: str) -> Any:
        array_parts = ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype")
        if module.split(".")[0] == "numpy" and name in array_parts:
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        return dict if name == "OrderedDict" else _Inert


@dataclass(frozen=True)
class Normalisation:
    moments: dict[str | None, tuple[Array, Array]]  # mean and deviation, by observation key
    clip: float

    @classmethod
    def of(cls, wrapper: Any) -> Self | None:
        if wrapper is None or not wrapper.norm_obs:
            return None
        keyed = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
        moments = {k: (s.mean.copy(), np.sqrt(s.var + wrapper.epsilon)) for k, s in keyed.items()}
        return cls(moments, wrapper.clip_obs)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        with explained(f"cannot read VecNormalize statistics from {path}"), path.open("rb") as file:
            return cls.of(_ArraysOnly(file).load())

    def __call__(self, observations: Observations) -> Observations:
        if isinstance(observations, dict):
            return {key: self._scaled(key, array) for key, array in observations.items()}
        return self._scaled(None, observations)

    def _scaled(self, key: str | None, array: Array) -> Array:
        if key not in self.moments:
            return array
        mean, deviation = self.moments[key]
        return np.asarray(np.clip((array - mean) / deviation, -self.clip, self.clip), np.float32)
