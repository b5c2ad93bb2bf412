"""Elastic weight consolidation (Kirkpatrick et al., 2017) of a stream learner's policy.

As in Continual World, the critics are left free, and one anchor carries every task's importance.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal

from blast_agent.data.transitions import Transitions, rows_of

_STATES = 2560


def _policy(model: Any) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    if hasattr(model, "actor"):
        return model.actor, model.actor.optimizer
    return model.q_net, model.policy.optimizer


def _distribution(network: Any, observation: Any) -> Distribution:
    if hasattr(network, "get_action_dist_params"):
        mean, log_std, _ = network.get_action_dist_params(observation)
        return Normal(mean, log_std.exp())
    return Categorical(logits=network(observation))


def fisher(model: Any, rows: Transitions, rng: np.random.Generator) -> list[Tensor]:
    """The diagonal of the Fisher information, for each of the policy's parameters."""
    network = _policy(model)[0]
    parameters = list(network.parameters())
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for index in rng.integers(len(rows), size=_STATES):
        seen = model.policy.obs_to_tensor(rows_of(rows.observations, index))[0]
        actions = _distribution(network, seen)
        scores = torch.autograd.grad(actions.log_prob(actions.sample()).sum(), parameters)
        torch._foreach_addcmul_(totals, scores, scores, 1 / _STATES)
    return totals


def anchor(model: Any, rows: Transitions, rng: np.random.Generator) -> None:
    """Add the importance of the task that `rows` are of, and hold the policy where it is now."""
    importance = fisher(model, rows, rng)
    if model.elastic:
        torch._foreach_add_(importance, model.elastic["importance"])
    anchors = [parameter.detach().clone() for parameter in _policy(model)[0].parameters()]
    model.elastic = {"importance": importance, "anchors": anchors}


def penalise(model: Any, strength: float) -> None:
    """From now on the loss has strength / 2 × Σ importance × (θ − anchor)² added."""
    network, optimizer = _policy(model)
    parameters: list[Any] = list(network.parameters())

    @torch.no_grad()
    def pull(*_: Any) -> None:
        if model.elastic:
            strayed = torch._foreach_sub(parameters, model.elastic["anchors"])
            gradients = [parameter.grad for parameter in parameters]
            torch._foreach_addcmul_(gradients, model.elastic["importance"], strayed, strength)

    optimizer.register_step_pre_hook(pull)
