"""Starting a network from the one that the last memory policy has."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from blast_agent.data.transitions import Array


@torch.no_grad()
def take_over(
    layers: Sequence[nn.Linear],
    mean: Tensor,
    scale: Tensor,
    arrays: Mapping[str, Array],
    prefix: str = "",
) -> None:
    """Make `layers` compute what the stored network in `arrays` does. It undoes `mlp_arrays`.

    `layers` take inputs that are standardised by `mean` and `scale`. They may have more inputs,
    hidden units and outputs than the stored network, whose own then come first. The further
    ones keep their random weights, but do not yet affect the old outputs.
    """

    def stored(name: str) -> Tensor:
        return torch.tensor(arrays[f"{prefix}{name}"], device=mean.device)

    for number, layer in enumerate(layers):
        weight, bias = stored(f"weight{number}").T, stored(f"bias{number}")
        outputs, inputs = weight.shape
        if number == 0:  # the new rows have changed the statistics
            weight = weight / stored("scale")
            bias = bias + weight @ (mean[:inputs] - stored("mean"))
            weight = weight * scale[:inputs]
        layer.weight[:outputs] = 0
        layer.weight[:outputs, :inputs] = weight
        layer.bias[:outputs] = bias
