"""One task's policy as a model that stock SB3 loads: a SAC, DQN or PPO, by its actions."""

import io
from typing import Any

import gymnasium
import stable_baselines3
import torch
from stable_baselines3 import DQN, PPO, SAC

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.envs.guard import TaskEnv
from blast_agent.policy.export import sb3_algorithm
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.sb3.agents import gym_spaces
from blast_agent.sb3.initialising import prepare_for_training
from blast_agent.sb3.learners import policy_name
from blast_agent.sb3.warm_start import (
    Demonstrations,
    actor_layers,
    copy_to_target_networks,
    distil,
    fold_standardisation,
)
from blast_agent.seeds import generator, global_seed

_DISTILLING_UPDATES = 8000
_CRITIC_UPDATES = 1000
_DISTILLED_ACTOR = [256, 256]
_CRITIC = [256, 256]
_BUFFER_SIZE = 100_000
_LEARNING_STARTS = 100  # SB3's default
_SQUARED_GRADIENT = 1e4  # Adam forgets it at 0.999 an update, so over about 15,000


def _is_plain_mlp(policy: MemoryPolicy) -> bool:
    has_other_inputs = policy.spaces.has_images or policy.sees_history
    return "weight0" in policy.arrays and not has_other_inputs


def _weights(policy: MemoryPolicy) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """(out, in) weights and biases. The task's one-hot input becomes part of the first bias."""
    arrays = {name: torch.tensor(array) for name, array in policy.arrays.items()}
    depth = sum(name.startswith("weight") for name in arrays)
    layers = [(arrays[f"weight{i}"].T, arrays[f"bias{i}"]) for i in range(depth)]
    if policy.takes_task:
        size, (weight, bias) = policy.spaces.feature_size, layers[0]
        one_hot = torch.tensor([float(task == policy.task) for task in policy.tasks])
        standardised = (one_hot - arrays["mean"][size:]) / arrays["scale"][size:]
        layers[0] = weight[:, :size], bias + weight[:, size:] @ standardised
    return layers


def _copy_actor(model: Any, policy: MemoryPolicy) -> None:
    layers, size = actor_layers(model.policy), policy.spaces.feature_size
    weights = _weights(policy)
    if policy.spaces.binary_actions:  # SB3 has one logit for each bit, and the policy two
        weight, bias = weights[-1]
        weights[-1] = weight[1::2] - weight[::2], bias[1::2] - bias[::2]
    for layer, (weight, bias) in zip(layers, weights, strict=True):
        layer.weight.data.copy_(weight)
        layer.bias.data.copy_(bias)
    mean, scale = (torch.tensor(policy.arrays[name][:size]) for name in ("mean", "scale"))
    fold_standardisation(layers[0], mean, scale)
    copy_to_target_networks(model.policy)


def _start_slowly(optimizer: torch.optim.Optimizer) -> None:
    """Make Adam's first steps tiny, until the critics have seen enough new rows to guide them.

    A stock model's file has no other place for a warm-up: Adam is told of huge past gradients.
    """
    for parameter in optimizer.param_groups[0]["params"]:
        optimizer.state[parameter] = {
            "step": torch.tensor(1e6),  # so that no correction for bias applies
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.full_like(parameter, _SQUARED_GRADIENT),
        }


def _spaces_only(policy: MemoryPolicy, env: TaskEnv | None) -> gymnasium.Env[Any, Any]:
    """SB3 refuses an environment whose bounds differ from a model's, so real ones are used."""
    world: gymnasium.Env[Any, Any] = gymnasium.Env()
    world.observation_space, world.action_space = gym_spaces(policy.spaces, (), {})
    if env:
        with env() as real:
            world.observation_space, world.action_space = real.observation_space, real.action_space
    return world


def _new_model(spaces: Spaces, world: gymnasium.Env[Any, Any], actor: list[int], rows: int) -> Any:
    options: dict[str, dict[str, Any]] = {
        "PPO": {"net_arch": {"pi": actor, "vf": _CRITIC}, "activation_fn": torch.nn.ReLU},
        "DQN": {"net_arch": actor},
        "SAC": {"net_arch": {"pi": actor, "qf": _CRITIC}},
    }
    name = sb3_algorithm(spaces)
    others = {"device": "cpu"} if name == "PPO" else {"device": "cpu", "buffer_size": rows}
    algorithm = getattr(stable_baselines3, name)
    return algorithm(policy_name(spaces), world, policy_kwargs=options[name], **others)


def stock_model(
    policy: MemoryPolicy, kept: Transitions, pool: Transitions, env: TaskEnv | None
) -> bytes:
    """The content of the `.zip`. `policy` has been told its task."""
    spaces, rng, world = policy.spaces, generator(0, "export"), _spaces_only(policy, env)
    observations = world.observation_space
    # SB3 joins a `Dict`'s keys in the space's own order, and the policy in sorted order.
    keys = list(observations) if isinstance(observations, gymnasium.spaces.Dict) else []
    has_same_actions = str(spaces.with_actions_of(Spaces.of(world))) == str(spaces)
    is_copied = _is_plain_mlp(policy) and keys == sorted(keys) and has_same_actions
    actor = [len(bias) for _, bias in _weights(policy)[:-1]] if is_copied else _DISTILLED_ACTOR
    with global_seed(0):
        model = _new_model(spaces, world, actor, len(pool))
        shown = Demonstrations.of([(policy, kept)])
        if is_copied:
            _copy_actor(model, policy)
        else:
            distil(model, shown, _DISTILLING_UPDATES, rng)
        if not isinstance(model, DQN):  # whose values are its policy, which fitting would change
            prepare_for_training(model, pool, shown, _CRITIC_UPDATES, rng)
    if not isinstance(model, PPO):
        model.buffer_size, model.learning_starts = _BUFFER_SIZE, _LEARNING_STARTS
    if isinstance(model, SAC):
        _start_slowly(model.actor.optimizer)
    content = io.BytesIO()
    model.save(content)
    return content.getvalue()
