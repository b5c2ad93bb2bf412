"""Building the online learner of streams and `adapt`, and copying what it has learned."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations
from blast_agent.envs.description import EnvFactory
from blast_agent.errors import BlastError, explained
from blast_agent.sb3.algorithms import ALGORITHMS
from blast_agent.sb3.arguments import constructor_arguments
from blast_agent.sb3.ewc import penalise
from blast_agent.sb3.learner_config import OFF_POLICY_KEYS, Learner
from blast_agent.sb3.protected_actor import StreamFastSAC
from blast_agent.settings import Settings
from blast_agent.user_code import load_named

_DQN_OPTIONS: dict[str, Any] = {"target_update_interval": 250, "exploration_fraction": 0.2}


@dataclass
class DeterministicModel:
    """A learner in the form that evaluation expects of a policy."""

    model: Any

    def predict(self, observation: Observations, state: Any) -> tuple[Array, None]:
        if normaliser := self.model.get_vec_normalize_env():
            observation = normaliser.normalize_obs(observation)
        return self.model.predict(observation, deterministic=True)[0], None


def _class_of(config: Learner) -> Any:
    assert config.algorithm is not None
    path = ALGORITHMS[config.algorithm].path
    if path.startswith("sb3_contrib") and not find_spec("sb3_contrib"):
        raise BlastError(f"learner.algorithm {config.algorithm} needs `pip install sb3-contrib`")
    if config.algorithm == "sac" and config.start in ("memory", "auto"):
        # The same update as SB3's, which has no place for the penalty that protects an actor.
        return StreamFastSAC
    return load_named(path)


def _options(config: Learner, algorithm: type, spaces: Spaces, steps: int) -> dict[str, Any]:
    """The constructor's arguments. Those in `config.arguments` come before all others."""
    assert config.algorithm is not None
    keys = {"learning_rate", "gamma", "batch_size"}
    if ALGORITHMS[config.algorithm].off_policy:
        keys |= {*OFF_POLICY_KEYS}
    options = config.model_dump(include=keys, exclude_none=True)
    if config.algorithm == "dqn":
        options |= _DQN_OPTIONS
    options = constructor_arguments(algorithm, options | config.arguments, spaces.action_shape)
    policy = policy_name(spaces)
    if config.algorithm == "recurrent-ppo":
        policy = policy.replace("Policy", "LstmPolicy")
    options.setdefault("policy", policy)
    if config.net_arch is not None:
        options.setdefault("policy_kwargs", {}).setdefault("net_arch", list(config.net_arch))
    if "buffer_size" in options:
        steps_per_rollout = config.n_envs * (config.train_freq or 1)  # the last can overshoot
        options["buffer_size"] = min(options["buffer_size"], steps + steps_per_rollout)
    return options


def learner_for(
    make_env: EnvFactory, config: Learner, settings: Settings, steps: int, seed: int
) -> Any:
    """A new learner, with a replay buffer no larger than `steps` need."""
    env: VecEnv = DummyVecEnv([partial(_monitored, make_env)] * config.n_envs)
    spaces = Spaces.of(env)
    config = config.completed(spaces, settings)
    algorithm = _class_of(config)
    with explained(f"cannot build the learner {config.algorithm}"):
        options = _options(config, algorithm, spaces, steps)
        if config.algorithm != "fast-crossq":
            options["device"] = settings.device
        if algorithm is StreamFastSAC:
            options["precision"] = settings.precision if config.algorithm == "fast-sac" else "fp32"
        if config.normalize:
            env = VecNormalize(env, gamma=options.get("gamma", 0.99))
        model = algorithm(env=env, seed=seed, **options)
    model.elastic = None  # EWC's state, which SB3's classes do not declare
    if config.ewc:
        penalise(model, config.ewc)
    return model


def exploration_over(model: DQN, steps: int, total_steps: int) -> LinearSchedule:
    """ε's schedule for a task of `steps`, in a `learn()` that may go on for `total_steps`."""
    share = model.exploration_fraction * min(steps / total_steps, 1)
    return LinearSchedule(model.exploration_initial_eps, model.exploration_final_eps, share)


def _monitored(make_env: EnvFactory) -> Any:
    return Monitor(make_env())


def policy_name(spaces: Spaces) -> str:
    if spaces.keyed:
        return "MultiInputPolicy"
    if spaces.has_images:
        return "CnnPolicy"
    return "MlpPolicy"


def _running_statistics(model: Any) -> list[Any]:
    """Those of its `VecNormalize`, if it has one."""
    normaliser = model.get_vec_normalize_env()
    if normaliser is None:
        return []
    by_key = (
        normaliser.obs_rms if isinstance(normaliser.obs_rms, dict) else {"": normaliser.obs_rms}
    )
    return [normaliser.ret_rms, *by_key.values()]


def learned_state(model: Any) -> dict[str, Any]:
    """The networks, optimizers, entropy coefficient, EWC's state and statistics, not copied."""
    statistics = [
        {name: torch.as_tensor(np.asarray(value)) for name, value in vars(running).items()}
        for running in _running_statistics(model)
    ]
    return {
        "statistics": statistics,
        "parameters": model.get_parameters(),
        "entropy": getattr(model, "log_ent_coef", None),
        "elastic": model.elastic,
    }


def set_learned_state(model: Any, state: dict[str, Any]) -> None:
    """Load what `learned_state` returned into a model of the same shape."""
    model.set_parameters(state["parameters"])
    model.elastic = state["elastic"] and {
        name: [tensor.to(model.device) for tensor in tensors]
        for name, tensors in state["elastic"].items()
    }
    if state["entropy"] is not None:
        model.log_ent_coef.data.copy_(state["entropy"].data)
    for running, saved in zip(_running_statistics(model), state["statistics"], strict=True):
        vars(running).update({name: tensor.numpy().copy() for name, tensor in saved.items()})
