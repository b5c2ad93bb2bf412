"""Replaying an update as one CUDA graph.

A small network's update is a hundred tiny kernels, and launching them takes longer than they run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_EAGER_CALLS = 3  # in which optimizers and libraries allocate what they keep


def graphed(update: Callable[..., Any], optimizers: Sequence[Optimizer]) -> Callable[..., Any]:
    """`update`, replayed as a graph if its `optimizers` are fused Adams on CUDA.

    It must take tensors of fixed shapes, and read nothing else that changes but tensors and the
    learning rates. What it returns is overwritten by the next call.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    are_adams = all(isinstance(optimizer, torch.optim.Adam) for optimizer in optimizers)
    if are_adams and all(group["fused"] and group["params"][0].is_cuda for group in groups):
        return _Graph(update, groups)
    return update


class _Graph:
    def __init__(self, update: Callable[..., Any], groups: list[dict[str, Any]]):
        self._update = update
        self._groups = groups
        self._device = groups[0]["params"][0].device
        self._rates = [torch.zeros((), device=self._device) for _ in groups]
        self._calls = 0

    def __call__(self, *inputs: Tensor) -> Any:
        self._calls += 1
        if self._calls <= _EAGER_CALLS:
            return self._update(*inputs)
        if self._calls == _EAGER_CALLS + 1:
            self._capture(inputs)
        for captured, new in zip(self._inputs, inputs, strict=True):
            captured.copy_(new)
        for rate, group in zip(self._rates, self._groups, strict=True):
            rate.fill_(group["lr"])
        self._graph.replay()
        return self._output

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        """The optimizers are left as they were, so that a saved model still loads on a CPU."""
        self._inputs, self._graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
        usual = [dict(group) for group in self._groups]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            with (
                torch.cuda.device(self._device),
                # The user's other threads may be using the GPU meanwhile.
                torch.cuda.graph(self._graph, capture_error_mode="thread_local"),
            ):
                self._output = self._update(*self._inputs)
        finally:
            for group, values in zip(self._groups, usual, strict=True):
                group.update(values)
