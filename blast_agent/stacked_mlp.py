"""ReLU networks of one shape, run as one batch and differentiated by hand.

At these sizes autograd's bookkeeping costs as much as the matrix products.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn


def linears(network: nn.Module) -> list[nn.Linear]:
    """The network's `Linear` modules, in the order in which they were registered."""
    return [module for module in network.modules() if isinstance(module, nn.Linear)]


def flatten(parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """One vector of all values and one of their gradients, of which `parameters` become views."""
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    flat_grad = torch.zeros_like(flat)
    start = 0
    for parameter in parameters:
        end = start + parameter.numel()
        parameter.data = flat[start:end].view_as(parameter)
        parameter.grad = flat_grad[start:end].view_as(parameter)
        start = end
    return flat, flat_grad


def _bits(x: Tensor) -> Tensor:
    """View bf16 as integers of the same sign, so that ReLU need not convert it to fp32."""
    return x.view(torch.int16) if x.dtype == torch.bfloat16 else x


class _Layer(NamedTuple):
    """One depth of all the networks, as views of the flat parameters and gradients."""

    weight: Tensor  # (count, out, in)
    bias: Tensor  # (count, 1, out)
    weight_grad: Tensor
    bias_grad: Tensor
    forward_dtype: torch.dtype


class StackedMlp:
    """Runs `count` networks at once, on their modules' own parameters.

    The parameters are moved into one vector, `flat`, and the modules keep views of it. Their
    optimizers and state dicts therefore work as before.

    :param layers: `layers[i]` lists the `Linear` modules at depth i. Their outputs, side by side,
        are divided evenly among the networks, so one network may have several heads.
    :param count: The number of networks.
    :param dtype: The number format of the hidden layers and of the backward pass. The first and
        last layers run forward in fp32, as bf16 is too coarse for observations and large Q-values.
    """

    def __init__(self, layers: Sequence[Sequence[nn.Linear]], count: int, dtype: torch.dtype):
        self._count = count
        self._dtype = dtype
        parameters: list[Tensor] = []
        for modules in layers:
            parameters += [module.weight for module in modules]
            parameters += [module.bias for module in modules]
        self.flat, self._flat_grad = flatten(parameters)
        self._views = [(parameter, parameter.data, parameter.grad) for parameter in parameters]
        self._layers = self._stack(layers)
        self._tape: list[tuple[Tensor, Tensor]] = []  # each layer's last input and cast weight

    @classmethod
    def of(cls, networks: Sequence[nn.Module], dtype: torch.dtype) -> Self:
        """Stack networks of the same shape."""
        layers_by_network = [linears(network) for network in networks]
        layers_by_depth = list(zip(*layers_by_network, strict=True))
        return cls(layers_by_depth, len(networks), dtype)

    @classmethod
    def single(cls, layers: Sequence[nn.Linear], dtype: torch.dtype) -> Self:
        """A stack of one network."""
        return cls([[layer] for layer in layers], 1, dtype)

    def _stack(self, layers: Sequence[Sequence[nn.Linear]]) -> list[_Layer]:
        stacked = []
        start = 0
        for depth, modules in enumerate(layers):
            inputs = modules[0].weight.shape[1]
            outputs = sum(len(module.weight) for module in modules)
            weights = slice(start, start + outputs * inputs)
            biases = slice(weights.stop, weights.stop + outputs)
            is_hidden = 0 < depth < len(layers) - 1
            layer = _Layer(
                weight=self.flat[weights].view(self._count, -1, inputs),
                bias=self.flat[biases].view(self._count, 1, -1),
                weight_grad=self._flat_grad[weights].view(self._count, -1, inputs),
                bias_grad=self._flat_grad[biases].view(self._count, 1, -1),
                forward_dtype=self._dtype if is_hidden else torch.float32,
            )
            stacked.append(layer)
            start = biases.stop
        return stacked

    def attached(self) -> bool:
        """False once `zero_grad`, a copy or freezing has separated the modules from `flat`."""
        return all(
            parameter.grad is grad
            and parameter.requires_grad
            and parameter.data_ptr() == value.data_ptr()
            for parameter, value, grad in self._views
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """(rows, in) -> (count, rows, out)."""
        self._tape = []
        x = inputs.expand(self._count, -1, -1)
        for depth, layer in enumerate(self._layers):
            if depth > 0:
                x = x.to(self._dtype)
                _bits(x).clamp_min_(0)  # ReLU
            dtype = layer.forward_dtype
            weight = layer.weight.to(dtype)
            self._tape.append((x, weight))
            x = torch.baddbmm(layer.bias.to(dtype), x.to(dtype), weight.mT)
        return x

    @property
    def last_hidden(self) -> Tensor:
        """(count, rows, width) activations of the last hidden layer in the latest `forward`."""
        activations, _ = self._tape[-1]
        return activations

    def backward(self, grad: Tensor, accumulate: bool = False) -> None:
        """Set the parameters' `.grad`, or add to it if `accumulate`.

        `grad` is the (count, rows, out) gradient of the latest `forward`'s outputs. If it has fewer
        rows than they do, it belongs to the first ones.
        """
        store = Tensor.add_ if accumulate else Tensor.copy_
        rows = grad.shape[1]
        for depth in reversed(range(len(self._tape))):
            layer = self._layers[depth]
            store(layer.bias_grad, grad.sum(1, keepdim=True))
            grad = grad.to(self._dtype)
            x, _ = self._tape[depth]
            x = x[:, :rows].to(self._dtype)
            # The CPU kernels are much faster with the thin matrix on the left.
            if x.shape[2] < grad.shape[2]:
                store(layer.weight_grad, torch.bmm(x.mT, grad).mT)
            else:
                store(layer.weight_grad, torch.bmm(grad.mT, x))
            if depth > 0:
                grad = self._backpropagate(depth, grad)

    def input_gradient(self, grad: Tensor, first_column: int) -> Tensor:
        """(rows, in − first_column) gradient of the latest inputs, summed over the networks.

        `grad` is as for `backward`. The parameters' `.grad` is left alone.
        """
        for depth in reversed(range(1, len(self._tape))):
            grad = self._backpropagate(depth, grad.to(self._dtype))
        weight = self._layers[0].weight[:, :, first_column:]
        return torch.bmm(weight.mT, grad.float().mT).sum(0).T

    def _backpropagate(self, depth: int, grad: Tensor) -> Tensor:
        """Carry a gradient back through the layer at `depth` and the ReLU before it."""
        x, weight = self._tape[depth]
        weight = weight.to(self._dtype)
        has_one_output = weight.shape[1] == 1  # then broadcasting does the matrix product
        grad = grad * weight if has_one_output else torch.bmm(grad, weight)
        # ReLU's own backward kernel: it zeroes `grad`, in place, wherever `x` is zero.
        grad_bits = _bits(grad)
        x_bits = _bits(x[:, : grad.shape[1]])
        torch.ops.aten.threshold_backward.grad_input(grad_bits, x_bits, 0, grad_input=grad_bits)
        return grad
