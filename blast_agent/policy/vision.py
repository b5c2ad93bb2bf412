"""The convolutions with which a memory policy sees images, on NumPy or torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from blast_agent.data.spaces import IMAGE_FEATURES, Part, Spaces

CHANNELS = 32
_KERNEL, _STRIDE = 3, 2
_LARGEST_MAP = 6  # convolutions go on until a side is this short


def _after_convolution(side: int) -> int:
    return (side - _KERNEL) // _STRIDE + 1


def vision_layers(spaces: Spaces) -> Iterator[tuple[str, int, int]]:
    """Each layer's name, inputs and outputs."""
    for number, part in enumerate(spaces.parts):
        if part.image:
            (height, width, depth), layer = part.upright_shape, 0
            while min(height, width) > _LARGEST_MAP:
                yield f"eye{number}_{layer}", _KERNEL**2 * depth, CHANNELS
                height, width = _after_convolution(height), _after_convolution(width)
                depth, layer = CHANNELS, layer + 1
            yield f"eye{number}_{layer}", height * width * depth, IMAGE_FEATURES


def _patches(x: Any, xp: Any) -> Any:
    height, width = (_STRIDE * (_after_convolution(side) - 1) + 1 for side in x.shape[1:3])
    corners = [(i, j) for i in range(_KERNEL) for j in range(_KERNEL)]
    return xp.concatenate(
        [x[:, i : i + height : _STRIDE, j : j + width : _STRIDE] for i, j in corners], axis=3
    )


def upright(part: Part, images: Any, xp: Any = np) -> Any:
    """(N, height, width, channels)."""
    images = images.reshape(-1, *part.shape)
    return xp.moveaxis(images, 1, 3) if part.channels_first else images


def see(arrays: Mapping[str, Any], spaces: Spaces, observations: Any, xp: Any = np) -> Any:
    """The observations of `spaces.seen`: each image has become its features."""
    if not spaces.has_images:
        return observations

    def look(part: Part, images: Any) -> Any:
        if not part.image:
            return images
        name, layer = f"eye{spaces.parts.index(part)}", 0
        x = (upright(part, images, xp) - arrays[f"{name}_mean"]) / arrays[f"{name}_scale"]
        while f"{name}_{layer + 1}_weight" in arrays:
            x = _patches(x, xp)
            flat = x.reshape(-1, x.shape[3]) @ arrays[f"{name}_{layer}_weight"]
            x = (flat + arrays[f"{name}_{layer}_bias"]).clip(min=0).reshape(*x.shape[:3], CHANNELS)
            layer += 1
        weight = arrays[f"{name}_{layer}_weight"]
        return x.reshape(-1, weight.shape[0]) @ weight + arrays[f"{name}_{layer}_bias"]

    return spaces.map_parts(look, observations)
