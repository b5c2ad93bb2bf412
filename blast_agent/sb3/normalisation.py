"""`VecNormalize` statistics, frozen at one moment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from blast_agent.data.transitions import Array, Observations
from blast_agent.errors import BlastError, explained
from blast_agent.sb3.pickles import read_data


@dataclass(frozen=True)
class Normalisation:
    """Call it on a batch of observations to normalise them as `VecNormalize` did.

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
            return cls.of(read_data(file))

    def __call__(self, observations: Observations) -> Observations:
        if isinstance(observations, dict):
            return {key: self._normalise(key, array) for key, array in observations.items()}
        return self._normalise(None, observations)

    def _normalise(self, key: str | None, array: Array) -> Array:
        if key not in self.moments:
            return array
        mean, deviation = self.moments[key]
        if array.shape[1:] != mean.shape:
            shapes = f"{mean.shape}, not {array.shape[1:]}"
            raise BlastError(f"the VecNormalize statistics are for observations of {shapes}")
        return np.asarray(np.clip((array - mean) / deviation, -self.clip, self.clip), np.float32)
