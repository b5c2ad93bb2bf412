"""Networks and optimizers, some of them for d3rlpy's factories."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from d3rlpy.models import EncoderFactory
from d3rlpy.optimizers import OptimizerFactory
from torch import Tensor, nn
from torch.nn.functional import linear

from blast_agent.data.transitions import Array


class Encoder(nn.Module):
    """A ReLU perceptron. Its input layer and the head after it stay in fp32."""

    def __init__(self, sizes: Iterable[int], dtype: torch.dtype):
        super().__init__()
        self.linears = [nn.Linear(before, after) for before, after in pairwise(sizes)]
        self.layers = nn.ModuleList(self.linears)
        self._dtype = dtype

    def forward(self, inputs: Tensor, actions: Tensor | None = None) -> Tensor:
        x: Tensor = self.linears[0](inputs if actions is None else torch.cat([inputs, actions], 1))
        x = x.to(self._dtype).relu_()
        for layer in self.linears[1:]:
            x = linear(x, layer.weight.to(self._dtype), layer.bias.to(self._dtype)).relu_()
        return x.float()


@dataclass
class MixedPrecisionEncoders(EncoderFactory):  # type: ignore[misc]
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
    def create_optimizer(
        self, named_modules: Iterable[tuple[str, nn.Module]], lr: float
    ) -> torch.optim.Optimizer:
        parameters = [p for _, module in named_modules for p in module.parameters(recurse=False)]
        return torch.optim.Adam(parameters, lr=lr, fused=True)


def implementation(config: Any, input_size: int, action_size: int, device: torch.device) -> Any:
    """The object behind one of d3rlpy's algorithms, which takes mini-batches of tensors."""
    algorithm = config.create(device=f"{device.type}:{device.index or 0}")
    algorithm.create_impl((input_size,), action_size)
    return algorithm.impl


def annealed(optimizer: torch.optim.Optimizer, rate: float, total: int) -> Iterator[int]:
    """Counts updates from 1, while the learning rate falls from `rate` along a cosine."""
    for done in range(total):
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done / total)) / 2
        yield done + 1


def network_arrays(mean: Tensor, scale: Tensor, layers: Sequence[nn.Linear]) -> dict[str, Array]:
    """A perceptron as the memory policy holds it."""
    tensors = {"mean": mean, "scale": scale}
    for i, layer in enumerate(layers):
        tensors |= {f"weight{i}": layer.weight.T, f"bias{i}": layer.bias}
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}
