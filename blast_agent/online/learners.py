"""The stream's SB3 learner, and its logs."""

from functools import partial
from typing import Any

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from blast_agent.envs.description import EnvDescription
from blast_agent.envs.stream import Learner
from blast_agent.online.fast_sac import FastSAC
from blast_agent.reporting.tensorboard import Dashboard
from blast_agent.settings import Settings
from blast_agent.spaces import Spaces

_DQN: dict[str, Any] = {"target_update_interval": 250, "exploration_fraction": 0.2}


class LearnerLog(KVWriter):
    """SB3's usual tags on the stream's own step axis, which runs on across boundaries."""

    def __init__(self, dashboard: Dashboard, first_step: int):
        self._dashboard, self._first_step = dashboard, first_step

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        scalars = {
            key: value
            for key, value in key_values.items()
            if isinstance(value, int | float | np.number) and "tensorboard" not in key_excluded[key]
        }
        self._dashboard.scalars("learner", self._first_step + step, scalars)  # type: ignore[arg-type]

    def close(self) -> None:
        """The dashboard belongs to the folder's owner."""


def _monitored(description: EnvDescription) -> Any:
    return Monitor(description.make())


def learner_for(
    description: EnvDescription,
    config: Learner,
    settings: Settings,
    steps: int,
    seed: int,
) -> OffPolicyAlgorithm:
    """A new learner with an empty local buffer."""
    env = DummyVecEnv([partial(_monitored, description)] * config.n_envs)
    spaces = Spaces.of(env)
    algorithm: Any = (
        partial(DQN, **_DQN) if spaces.discrete else partial(FastSAC, precision=settings.precision)
    )
    model: OffPolicyAlgorithm = algorithm(
        "MultiInputPolicy" if spaces.keyed else "MlpPolicy",
        env,
        **config.model_dump(exclude={"start", "net_arch", "n_envs", "buffer_size"}),
        buffer_size=min(config.buffer_size, steps + config.n_envs * config.train_freq),
        policy_kwargs={"net_arch": list(config.net_arch)},
        seed=seed,
        device=settings.device,
    )
    return model


def learned_state(model: Any) -> dict[str, Any]:
    """Networks, optimizers and SAC's entropy coefficient, as tensors."""
    return {"parameters": model.get_parameters(), "entropy": getattr(model, "log_ent_coef", None)}


def set_learned_state(model: Any, state: dict[str, Any]) -> None:
    model.set_parameters(state["parameters"])
    if state["entropy"] is not None:
        model.log_ent_coef.data.copy_(state["entropy"].data)
