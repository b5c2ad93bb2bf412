"""PackNet (Mallya and Lazebnik, 2018): each task owns a share of one actor's hidden weights.

As in Continual World, the shares are equal, the hidden biases are fixed after the first task, and
each task has an output layer of its own. A task plays with the weights of later ones at zero, so
the actor as it was at the end of a task is that task's policy for good.
"""

import math
from typing import Any

import torch
from torch import nn

from blast_agent.sb3.crossq_policy import FastCrossQPolicy
from blast_agent.sb3.warm_start import actor_layers, actor_optimizer, copy_to_target_networks


def _hidden_layers(model: Any) -> list[nn.Linear]:
    return actor_layers(model.policy)[:-1]


class PackNet:
    """For each task, call `attach` on its learner, and later `prune` and then `freeze`."""

    def __init__(self, task_count: int):
        self._task_count = task_count
        self._tasks_done = 0
        self._owned: list[torch.Tensor] = []  # by finished tasks: a mask for each layer
        self._pruned: list[torch.Tensor] = []  # held at zero for the rest of this task
        self._weights: list[torch.Tensor] = []
        self._biases: list[torch.Tensor] = []

    def attach(self, model: Any) -> None:
        """From now on, undo what each update does to weights that are not free."""
        weights = [layer.weight for layer in _hidden_layers(model)]
        self._pruned = [torch.zeros_like(weight, dtype=torch.bool) for weight in weights]
        self._owned = self._owned or self._pruned
        actor_optimizer(model).register_step_post_hook(lambda *_: self._enforce(model))

    @torch.no_grad()
    def _enforce(self, model: Any) -> None:
        for number, layer in enumerate(_hidden_layers(model)):
            layer.weight.masked_fill_(self._pruned[number], 0)
            if self._tasks_done:
                kept = torch.where(self._owned[number], self._weights[number], layer.weight)
                layer.weight.copy_(kept)
                layer.bias.copy_(self._biases[number])

    @torch.no_grad()
    def prune(self, model: Any) -> None:
        """Leave this task its largest free weights, and the tasks to come as many each."""
        _take_the_playing_weights(model)
        self._pruned = []
        for layer, owned in zip(_hidden_layers(model), self._owned, strict=True):
            sizes = layer.weight.abs().masked_fill(owned, -1).flatten()
            share = int((~owned).sum()) // (self._task_count - self._tasks_done)
            is_kept = torch.zeros_like(sizes, dtype=torch.bool)
            is_kept[sizes.topk(share).indices] = True
            self._pruned.append(~(owned | is_kept.view_as(owned)))
        self._enforce(model)
        copy_to_target_networks(model.policy)

    def freeze(self, model: Any) -> None:
        """The weights that this task has kept never change again."""
        _take_the_playing_weights(model)
        self._owned = [~pruned for pruned in self._pruned]
        self._weights = [layer.weight.detach().clone() for layer in _hidden_layers(model)]
        self._biases = [layer.bias.detach().clone() for layer in _hidden_layers(model)]
        self._tasks_done += 1

    def bytes(self, model: Any) -> int:
        """The hidden layers, the number of each weight's task, and every output layer."""
        output_layer = actor_layers(model.policy)[-1]
        outputs = self._task_count * sum(one.nbytes for one in output_layer.parameters())
        owner_bits = math.ceil(math.log2(self._task_count))
        owners = sum(weight.numel() for weight in self._weights) * owner_bits // 8
        return sum(one.nbytes for one in [*self._weights, *self._biases]) + owners + outputs


def _take_the_playing_weights(model: Any) -> None:
    """FastCrossQ plays with an average of its actor, so that is what has to be kept."""
    if isinstance(model.policy, FastCrossQPolicy):
        model.actor.load_state_dict(model.policy.actor_target.state_dict())
