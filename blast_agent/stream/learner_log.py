"""The learner's own scalars in the run's TensorBoard logs."""

from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter

from blast_agent.reporting.tensorboard import Dashboard


class LearnerLog(KVWriter):
    """Writes SB3's usual scalars against the stream's step count, which runs across tasks."""

    def __init__(self, dashboard: Dashboard, first_step: int):
        self._dashboard = dashboard
        self._first_step = first_step

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        scalars: dict[str, Any] = {}
        for key, value in key_values.items():
            is_number = isinstance(value, int | float | np.number)
            if is_number and "tensorboard" not in key_excluded[key]:
                scalars[key] = value
        self._dashboard.scalars("learner", self._first_step + step, scalars)

    def close(self) -> None:
        """Leave the dashboard open: it outlives this learner."""
