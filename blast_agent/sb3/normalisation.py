"""`VecNormalize` statistics, frozen at one moment."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from blast_agent.data.transitions import Array, Observations
from blast_agent.errors import explained

# All that a pickle needs of NumPy to rebuild arrays and scalars.
_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype")


class _Placeholder:
    """Replaces the other classes that a statistics file names. It only holds their attributes."""

    def __init__(self, *_: Any, **__: Any):
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _ArraysOnly(pickle.Unpickler):
    """Unpickles without running the file's code, so it also reads files with old Gym spaces."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in _NUMPY_NAMES:
            # NumPy 2 renamed this module.
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        return dict if name == "OrderedDict" else _Placeholder


@dataclass(frozen=True)
class Normalisation:
    """Call it on observations to normalise them as `VecNormalize` did.

    :param moments: The mean and standard deviation of each normalised key of a `Dict` observation.
        Any other observation has the one key None.
    :param clip: The largest absolute value of a normalised observation.
    """

    moments: dict[str | None, tuple[Array, Array]]
    clip: float

    @classmethod
    def of(cls, wrapper: Any) -> Self | None:
        """A copy of a `VecNormalize`'s statistics; None if observations are not normalised."""
        if wrapper is None or not wrapper.norm_obs:
            return None
        statistics = wrapper.obs_rms
        if not isinstance(statistics, dict):
            statistics = {None: statistics}
        moments = {}
        for key, running in statistics.items():
            moments[key] = (running.mean.copy(), np.sqrt(running.var + wrapper.epsilon))
        return cls(moments, wrapper.clip_obs)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """As `of`, from a file that `VecNormalize.save` wrote."""
        with explained(f"cannot read VecNormalize statistics from {path}"), path.open("rb") as file:
            return cls.of(_ArraysOnly(file).load())

    def __call__(self, observations: Observations) -> Observations:
        if isinstance(observations, dict):
            return {key: self._normalise(key, array) for key, array in observations.items()}
        return self._normalise(None, observations)

    def _normalise(self, key: str | None, array: Array) -> Array:
        if key not in self.moments:
            return array
        mean, deviation = self.moments[key]
        return np.asarray(np.clip((array - mean) / deviation, -self.clip, self.clip), np.float32)
