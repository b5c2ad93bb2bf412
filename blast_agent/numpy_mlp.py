"""Small ReLU networks with batch norm, run as one batch in NumPy and differentiated by hand.

At these sizes a call costs more than its arithmetic, and NumPy's calls cost less than torch's.
Activations are held as (networks, features, rows), so that NumPy's inner loops are long.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from blast_agent.stacked_mlp import flatten

Array = NDArray[Any]


class _Weights(NamedTuple):
    """One depth's parameters, or their gradients, as (networks, rows, columns) views."""

    weight: Array
    bias: Array
    norm_scale: Any = None  # of the batch norm before the layer, if there is one
    norm_shift: Any = None


class _Pass(NamedTuple):
    """What the backward pass needs of one layer's forward pass."""

    inputs: Array  # after the ReLU, and before the batch norm
    weight: Array  # with the batch norm folded in
    mean: Any = None
    inverse_deviation: Any = None


def _views(flat: Array, groups: Sequence[Sequence[Any]], count: int) -> list[Array]:
    """Each group of equal tensors as one (count, rows, columns) array. A vector is a column."""
    ends = np.cumsum([sum(tensor.numel() for tensor in group) for group in groups])
    views = []
    for group, values in zip(groups, np.split(flat, ends[:-1]), strict=True):
        columns = group[0].shape[1] if group[0].ndim == 2 else 1
        views.append(values.reshape(count, -1, columns))
    return views


class NumpyMlp:
    """Runs `count` networks at once, on their modules' own parameters, which must be on the CPU.

    The parameters are moved into one vector, `flat`, whose gradient is `flat_grad`.

    :param layers: `layers[i]` lists the `Linear` modules at depth i, as for `StackedMlp`.
    :param count: The number of networks.
    :param norms: `norms[i]` lists the batch norms just before depth i. Empty if there are none.
    """

    def __init__(
        self,
        layers: Sequence[Sequence[nn.Linear]],
        count: int,
        norms: Sequence[Sequence[nn.BatchNorm1d]] = (),
    ):
        groups: list[list[Any]] = []
        for depth, modules in enumerate(layers):
            groups += [[layer.weight for layer in modules], [layer.bias for layer in modules]]
            if norms:
                groups.append([norm.weight for norm in norms[depth]])
                groups.append([norm.bias for norm in norms[depth]])
        self.flat, self.flat_grad = flatten([tensor for group in groups for tensor in group])

        def by_depth(flat: Array) -> list[_Weights]:
            views, each = _views(flat, groups, count), len(groups) // len(layers)
            return [_Weights(*views[start : start + each]) for start in range(0, len(views), each)]

        self._layers, self._grads = by_depth(self.flat.numpy()), by_depth(self.flat_grad.numpy())
        self._norms = [modules[0] for modules in norms]
        self._running: list[list[Array]] = []  # each depth's mean and variance
        for same_depth in norms:
            means: list[Any] = [norm.running_mean for norm in same_depth]
            variances: list[Any] = [norm.running_var for norm in same_depth]
            statistics, _ = flatten(means + variances)
            self._running.append(_views(statistics.numpy(), [means, variances], count))
        self._tape: list[_Pass] = []

    def forward(self, inputs: Array, learning: bool = False) -> Array:
        """(rows, in) -> (count, rows, out). While `learning`, batch norm uses these rows."""
        self._tape = []
        x = inputs.T
        for depth, layer in enumerate(self._layers):
            if depth > 0:
                np.maximum(x, 0, out=x)  # ReLU
            weight, bias, mean, inverse_deviation = layer.weight, layer.bias, None, None
            if self._norms:  # it is applied to the weights, which are fewer than the activations
                mean, inverse_deviation = self._statistics(depth, x, learning)
                scale = layer.norm_scale * inverse_deviation
                bias = bias + weight @ (layer.norm_shift - scale * mean)
                weight = weight * scale.mT
            self._tape.append(_Pass(x, weight, mean, inverse_deviation))
            x = weight @ x
            x += bias
        return x.mT

    def _statistics(self, depth: int, x: Array, learning: bool) -> tuple[Array, Array]:
        norm: Any = self._norms[depth]
        running_mean, running_variance = mean, variance = self._running[depth]
        if learning:
            rows = x.shape[-1]
            mean = x @ np.full((rows, 1), 1 / rows, np.float32)
            if depth == 0:  # an observation's mean can dwarf its spread, and swamp it in rounding
                variance = np.vecdot(x - mean, x - mean)[..., None] / rows
            else:
                variance = np.abs(np.vecdot(x, x)[..., None] / rows - mean * mean)
            running_mean += norm.momentum * (mean - running_mean)
            running_variance += norm.momentum * (variance - running_variance)
        return mean, 1 / np.sqrt(variance + norm.eps)

    def backward(self, grad: Array) -> None:
        """Set `flat_grad`, from the (count, rows, out) gradient of the latest outputs.

        If `grad` has fewer rows than they do, it belongs to the first ones. These then also stand
        for the others in the gradient through batch norm's statistics, which saves their work.
        """
        grad = grad.mT
        rows = grad.shape[2]
        ones = np.ones((rows, 1), np.float32)
        for depth in reversed(range(len(self._tape))):
            last, grads = self._tape[depth], self._grads[depth]
            x = last.inputs[..., :rows]
            np.matmul(grad, ones, out=grads.bias)
            np.matmul(grad, x.mT, out=grads.weight)
            if self._norms:
                self._unfold_gradients(depth)
            if depth == 0:
                break
            grad = _product(last.weight.mT, grad)
            if self._norms:  # each row also moves the batch's mean and deviation
                factor = self._layers[depth].norm_scale * last.inverse_deviation / rows
                slope = factor * last.inverse_deviation * grads.norm_scale
                grad -= slope * x
                grad -= factor * grads.norm_shift - slope * last.mean
            grad *= x > 0

    def _unfold_gradients(self, depth: int) -> None:
        """From the gradients of the folded layer to those of the layer and its batch norm."""
        layer, grads, last = self._layers[depth], self._grads[depth], self._tape[depth]
        # What the weights' gradient would be without batch norm's scale and shift.
        standardised = (grads.weight - grads.bias * last.mean.mT) * last.inverse_deviation.mT
        (standardised * layer.weight).sum(1, out=grads.norm_scale[..., 0])
        np.matmul(layer.weight.mT, grads.bias, out=grads.norm_shift)
        grads.weight[:] = standardised * layer.norm_scale.mT + grads.bias * layer.norm_shift.mT

    def input_gradient(self, grad: Array) -> Array:
        """(rows, in) gradient of the latest inputs, summed over the networks.

        The latest `forward` must not have been `learning`. `flat_grad` is left alone.
        """
        grad = grad.mT
        for depth in reversed(range(len(self._tape))):
            grad = _product(self._tape[depth].weight.mT, grad)
            if depth > 0:
                grad *= self._tape[depth].inputs > 0
        return np.asarray(grad.sum(0).T)


def _product(left: Array, right: Array) -> Array:
    """`left @ right`. Broadcasting is quicker when the inner size is 1, as after a Q-value."""
    product: Array = left * right if left.shape[-1] == 1 else left @ right
    return product
