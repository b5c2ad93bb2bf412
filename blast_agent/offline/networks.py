"""What the offline learners share: d3rlpy's factories, the schedule, and conversion to NumPy."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from d3rlpy.models import EncoderFactory
from d3rlpy.optimizers import OptimizerFactory
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array

FORBIDDEN = -1  # the label of a choice that a mask ruled out


class Encoder(nn.Module):
    """The hidden layers of a ReLU network. All but the first run in `dtype`; outputs are fp32."""

    def __init__(self, sizes: Iterable[int], dtype: torch.dtype):
        super().__init__()
        # The list is typed and quick to slice. The `ModuleList` registers the parameters.
        self.linears = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        self.layers = nn.ModuleList(self.linears)
        self._dtype = dtype

    def forward(self, inputs: Tensor, actions: Tensor | None = None) -> Tensor:
        if actions is not None:
            inputs = torch.cat([inputs, actions], 1)
        x: Tensor = self.linears[0](inputs)
        x = x.to(self._dtype).relu_()
        for layer in self.linears[1:]:
            x = linear(x, layer.weight.to(self._dtype), layer.bias.to(self._dtype)).relu_()
        return x.float()


@dataclass
class MixedPrecisionEncoders(EncoderFactory):  # type: ignore[misc]
    """Makes d3rlpy build `Encoder`s."""

    hidden: tuple[int, ...]
    dtype: torch.dtype

    def create(self, observation_shape: Any) -> Any:
        return Encoder([observation_shape[0], *self.hidden], self.dtype)

    def create_with_action(
        self, observation_shape: Any, action_size: int, discrete_action: bool = False
    ) -> Any:
        return Encoder([observation_shape[0] + action_size, *self.hidden], self.dtype)


@dataclass
class FusedAdam(OptimizerFactory):  # type: ignore[misc]
    """Makes d3rlpy use torch's fused Adam, which is faster on small networks."""

    def create_optimizer(
        self, named_modules: Iterable[tuple[str, nn.Module]], lr: float
    ) -> torch.optim.Optimizer:
        parameters: list[nn.Parameter] = []
        for _, module in named_modules:
            parameters += module.parameters(recurse=False)
        return torch.optim.Adam(parameters, lr=lr, fused=True)


def build_learner(config: Any, input_size: int, action_size: int, device: torch.device) -> Any:
    """The `impl` of a d3rlpy algorithm, which updates on tensors and needs no d3rlpy dataset."""
    algorithm = config.create(device=f"{device.type}:{device.index or 0}")
    algorithm.create_impl((input_size,), action_size)
    return algorithm.impl


def choice_loss(spaces: Spaces, logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy with encoded discrete actions, summed over an action's entries.

    A choice that is labelled `FORBIDDEN` was not passed over, so nothing is learned of it.
    """
    logits, labels = logits.masked_fill(labels == FORBIDDEN, -1e4), labels.clamp(min=0)
    entries = zip(spaces.choice_columns(logits), spaces.choice_columns(labels), strict=True)
    return torch.stack([cross_entropy(*entry) for entry in entries]).sum()


def annealed_updates(optimizer: torch.optim.Optimizer, rate: float, total: int) -> Iterator[int]:
    """Count from 1 to `total`, while the learning rate falls from `rate` along a cosine."""
    for done in range(total):
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done / total)) / 2
        yield done + 1


def copy_to_numpy(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}


def mlp_arrays(
    mean: Tensor, scale: Tensor, layers: Sequence[nn.Linear], prefix: str = ""
) -> dict[str, Array]:
    """A copy of a network, as `mlp_forward` reads it."""
    tensors = {f"{prefix}mean": mean, f"{prefix}scale": scale}
    for number, layer in enumerate(layers):
        tensors[f"{prefix}weight{number}"] = layer.weight.T
        tensors[f"{prefix}bias{number}"] = layer.bias
    return copy_to_numpy(tensors)
