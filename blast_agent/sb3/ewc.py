"""Elastic weight consolidation (Kirkpatrick et al., 2017) of a stream learner's policy.

As in Continual World, the critics are not penalised, and the importances of all tasks are summed
around the latest parameters.

`model.elastic` is None during the first task. After it, it holds two lists with a tensor for each
parameter: "importance", and the old parameters under the key "anchors".
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal

from blast_agent.data.transitions import Transitions, rows_of

_FISHER_SAMPLES = 2560


def add_importance(model: Any, rows: Transitions, rng: np.random.Generator) -> None:
    """Add the importance of a finished task's `rows`, and keep the present parameters as old."""
    importance = _fisher_diagonal(model, rows, rng)
    if model.elastic:
        torch._foreach_add_(importance, model.elastic["importance"])
    network, _ = _network_and_optimizer(model)
    old_parameters = [parameter.detach().clone() for parameter in network.parameters()]
    model.elastic = {"importance": importance, "anchors": old_parameters}


def penalise(model: Any, strength: float) -> None:
    """Add strength / 2 × Σ importance × (θ − old θ)² to the loss of every later update."""
    network, optimizer = _network_and_optimizer(model)
    parameters: list[Any] = list(network.parameters())

    @torch.no_grad()
    def add_penalty_gradient(*_: Any) -> None:
        if not model.elastic:
            return
        old_parameters = model.elastic["anchors"]
        differences = torch._foreach_sub(parameters, old_parameters)
        gradients = [parameter.grad for parameter in parameters]
        torch._foreach_addcmul_(gradients, model.elastic["importance"], differences, strength)

    optimizer.register_step_pre_hook(add_penalty_gradient)


def _fisher_diagonal(model: Any, rows: Transitions, rng: np.random.Generator) -> list[Tensor]:
    """The mean squared gradient of log π(sampled action), for each of the policy's parameters."""
    network, _ = _network_and_optimizer(model)
    parameters = list(network.parameters())
    fisher = [torch.zeros_like(parameter) for parameter in parameters]
    for index in rng.integers(len(rows), size=_FISHER_SAMPLES):
        observation, _ = model.policy.obs_to_tensor(rows_of(rows.observations, index))
        distribution = _action_distribution(network, observation)
        log_probability = distribution.log_prob(distribution.sample()).sum()
        gradients = torch.autograd.grad(log_probability, parameters)
        torch._foreach_addcmul_(fisher, gradients, gradients, 1 / _FISHER_SAMPLES)
    return fisher


def _network_and_optimizer(model: Any) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    if hasattr(model, "actor"):  # SAC
        return model.actor, model.actor.optimizer
    return model.q_net, model.policy.optimizer


def _action_distribution(network: Any, observation: Any) -> Distribution:
    """SAC's Gaussian before the tanh, or a softmax of DQN's Q-values."""
    if hasattr(network, "get_action_dist_params"):
        mean, log_std, _ = network.get_action_dist_params(observation)
        return Normal(mean, log_std.exp())
    return Categorical(logits=network(observation))
