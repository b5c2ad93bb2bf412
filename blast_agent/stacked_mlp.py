"""ReLU networks of one shape, run as one batch and differentiated by hand.

At these sizes autograd's bookkeeping costs as much as the matrix products.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn


def linears(network: nn.Module) -> list[nn.Linear]:
    return [module for module in network.modules() if isinstance(module, nn.Linear)]


def _bits(x: Tensor) -> Tensor:
    """bf16 as integers of the same sign, which ReLU and its mask can use without widening."""
    return x.view(torch.int16) if x.dtype == torch.bfloat16 else x


class StackedMlp:
    """A view of `count` networks whose parameters stay the modules' own.

    `layers[i]` lists the `Linear` modules at depth i; their outputs, side by side, are shared
    evenly among the networks. Going forward, the first and last layers run in fp32 whatever
    `dtype` is: bf16 resolves neither observations nor large Q-values. Gradients need no such care.
    """

    def __init__(self, layers: Sequence[Sequence[nn.Linear]], count: int, dtype: torch.dtype):
        groups = [
            [getattr(m, name) for m in layer] for layer in layers for name in ("weight", "bias")
        ]
        self.flat = torch.cat([p.detach().reshape(-1) for group in groups for p in group])
        flat_grad = torch.zeros_like(self.flat)
        values, grads, end = [], [], 0
        self._views: list[tuple[Tensor, Tensor, Tensor]] = []
        for group in groups:
            start = end
            for parameter in group:
                span = slice(end, end := end + parameter.numel())
                parameter.data = self.flat[span].view_as(parameter)
                parameter.grad = flat_grad[span].view_as(parameter)
                self._views.append((parameter, parameter.data, parameter.grad))
            shape = (count, -1, group[0].shape[1]) if group[0].ndim == 2 else (count, 1, -1)
            values.append(self.flat[start:end].view(shape))
            grads.append(flat_grad[start:end].view(shape))
        self._count, self._dtype = count, dtype
        self._weights, self._biases = values[::2], values[1::2]
        self._weight_grads, self._bias_grads = grads[::2], grads[1::2]
        self._dtypes = [
            dtype if 0 < i < len(layers) - 1 else torch.float32 for i in range(len(layers))
        ]
        self._tape: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def of(cls, networks: Sequence[nn.Module], dtype: torch.dtype) -> Self:
        return cls(list(zip(*map(linears, networks), strict=True)), len(networks), dtype)

    def attached(self) -> bool:
        """False once `zero_grad`, a copy or freezing has parted the modules from this view."""
        return all(
            p.grad is grad and p.requires_grad and p.data_ptr() == value.data_ptr()
            for p, value, grad in self._views
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """(rows, in) -> (count, rows, out)."""
        self._tape = []
        x = inputs.expand(self._count, -1, -1)
        for weight, bias, dtype in zip(self._weights, self._biases, self._dtypes, strict=True):
            if self._tape:
                x = x.to(self._dtype)
                _bits(x).clamp_min_(0)
            weight = weight.to(dtype)
            self._tape.append((x, weight))
            x = torch.baddbmm(bias.to(dtype), x.to(dtype), weight.mT)
        return x

    @property
    def last_hidden(self) -> Tensor:
        """(count, rows, width): what the last forward's final layer was given."""
        return self._tape[-1][0]

    def backward(self, grad: Tensor, accumulate: bool = False) -> None:
        """Set the parameters' `.grad` from the gradient of the last forward's leading rows."""
        store = Tensor.add_ if accumulate else Tensor.copy_
        for depth in reversed(range(len(self._tape))):
            store(self._bias_grads[depth], grad.sum(1, keepdim=True))
            grad = grad.to(self._dtype)
            x = self._tape[depth][0][:, : grad.shape[1]].to(self._dtype)
            # The CPU kernels are much faster with the thin matrix on the left.
            thin_input = x.shape[2] < grad.shape[2]
            product = torch.bmm(x.mT, grad).mT if thin_input else torch.bmm(grad.mT, x)
            store(self._weight_grads[depth], product)
            if depth:
                grad = self._through(depth, grad)

    def input_gradient(self, grad: Tensor, first_column: int) -> Tensor:
        """Gradient of the last forward's inputs from `first_column` on, summed over networks."""
        for depth in reversed(range(1, len(self._tape))):
            grad = self._through(depth, grad.to(self._dtype))
        return torch.bmm(self._weights[0][:, :, first_column:].mT, grad.float().mT).sum(0).T

    def _through(self, depth: int, grad: Tensor) -> Tensor:
        x, weight = self._tape[depth]
        weight = weight.to(self._dtype)
        grad = grad * weight if weight.shape[1] == 1 else torch.bmm(grad, weight)
        bits, active = _bits(grad), _bits(x[:, : grad.shape[1]])
        torch.ops.aten.threshold_backward.grad_input(bits, active, 0, grad_input=bits)
        return grad
