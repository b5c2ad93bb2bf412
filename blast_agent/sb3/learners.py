"""Building the online learner of streams and `adapt`, and copying what it has learned."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from stable_baselines3 import DQN, SAC
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations
from blast_agent.envs.description import EnvFactory
from blast_agent.sb3.ewc import penalise
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.protected_actor import StreamCrossQ, StreamFastSAC
from blast_agent.settings import Settings

_DQN_OPTIONS: dict[str, Any] = {"target_update_interval": 250, "exploration_fraction": 0.2}


@dataclass
class DeterministicModel:
    """A learner in the form that evaluation expects of a policy."""

    model: Any

    def predict(self, observation: Observations, state: Any) -> tuple[Array, None]:
        return self.model.predict(observation, deterministic=True)[0], None


def learner_for(
    make_env: EnvFactory,
    config: Learner,
    settings: Settings,
    steps: int,
    seed: int,
) -> OffPolicyAlgorithm:
    """A new learner, with a replay buffer no larger than `steps` need."""
    env = DummyVecEnv([partial(_monitored, make_env)] * config.n_envs)
    spaces = Spaces.of(env)
    config = config.completed(spaces, settings)
    steps_per_rollout = config.n_envs * (
        config.train_freq or 1
    )  # the last one can overshoot `steps`
    options = config.model_dump(exclude={"algorithm", "start", "ewc", "net_arch", "n_envs"})
    options |= {
        "buffer_size": min(config.buffer_size, steps + steps_per_rollout),
        "policy_kwargs": {"net_arch": list(config.net_arch or ())},
        "seed": seed,
    }
    policy = policy_name(spaces)
    model: OffPolicyAlgorithm
    if config.algorithm == "fast-crossq":
        model = StreamCrossQ(policy, env, **options)
    elif config.algorithm == "fast-sac":
        precision = settings.precision
        model = StreamFastSAC(policy, env, device=settings.device, precision=precision, **options)
    elif config.algorithm == "sac" and config.start in ("memory", "auto"):
        # The same update as SB3's, which has no place for the penalty that protects an actor.
        model = StreamFastSAC(policy, env, device=settings.device, precision="fp32", **options)
    elif config.algorithm == "sac":
        model = SAC(policy, env, device=settings.device, **options)
    else:
        model = DQN(policy, env, device=settings.device, **(_DQN_OPTIONS | options))
    vars(model)["elastic"] = None  # EWC's state, which SB3's classes do not declare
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


def learned_state(model: Any) -> dict[str, Any]:
    """The networks, optimizers, SAC's entropy coefficient and EWC's state, not copied."""
    return {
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
