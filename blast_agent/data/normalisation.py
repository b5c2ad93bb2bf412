"""`VecNormalize` statistics, frozen at one moment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from blast_agent.data.frames import map_frames
from blast_agent.data.transitions import Array, Observations
from blast_agent.errors import BlastError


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

    def __call__(self, observations: Observations, frame_stack: int = 1) -> Observations:
        def normalise(array: Array, mean: Array, deviation: Array) -> Array:
            return np.asarray(np.clip((array - mean) / deviation, -self.clip, self.clip))

        return self._apply(normalise, observations, frame_stack)

    def undo(self, observations: Observations, frame_stack: int = 1) -> Observations:
        """The original observations, but for what was clipped."""
        return self._apply(lambda array, mean, sd: array * sd + mean, observations, frame_stack)

    def _apply(
        self, function: Callable[..., Array], observations: Observations, frame_stack: int
    ) -> Observations:
        def apply(key: str | None, array: Array) -> Array:
            if key not in self.moments:
                return array
            mean, deviation = self.moments[key]
            if array.shape[1:] == mean.shape:
                return function(array, mean, deviation).astype(np.float32)
            if frame_stack == 1 or array[0].size != frame_stack * mean.size:
                shapes = f"{mean.shape}, not {array.shape[1:]}"
                raise BlastError(f"the VecNormalize statistics are for observations of {shapes}")
            # The frames were normalised first, and then stacked.
            stacks = map_frames(lambda frame: function(frame, mean, deviation), array, mean.shape)
            return stacks.astype(np.float32)

        if isinstance(observations, dict):
            return {key: apply(key, array) for key, array in observations.items()}
        return apply(None, observations)
