"""The convolutions that turn a memory policy's images into features, on NumPy or torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from blast_agent.data.spaces import IMAGE_FEATURES, Part, Spaces

_CHANNELS = 32
_KERNEL = 3
_STRIDE = 2
_FINAL_SIDE = 6  # convolutions are added until the shorter side is at most this long


def encoder_name(spaces: Spaces, part: Part) -> str:
    """The prefix of the stored arrays that encode one image of the observation."""
    return f"eye{spaces.parts.index(part)}"


def vision_layers(spaces: Spaces) -> Iterator[tuple[str, int, int]]:
    """Each layer's name, input size and output size: convolutions, then one linear layer."""
    for part in spaces.parts:
        if not part.image:
            continue
        name = encoder_name(spaces, part)
        height, width, channels = part.upright_shape
        layer = 0
        while min(height, width) > _FINAL_SIDE:
            yield f"{name}_{layer}", _KERNEL**2 * channels, _CHANNELS
            height = _side_after_convolution(height)
            width = _side_after_convolution(width)
            channels = _CHANNELS
            layer += 1
        yield f"{name}_{layer}", height * width * channels, IMAGE_FEATURES


def channels_last(part: Part, images: Any, xp: Any = np) -> Any:
    """One image or a batch, as (N, height, width, channels)."""
    images = images.reshape(-1, *part.shape)
    return xp.moveaxis(images, 1, 3) if part.channels_first else images


def encode_images(
    arrays: Mapping[str, Any], spaces: Spaces, observations: Any, xp: Any = np
) -> Any:
    """Replace each image by (N, IMAGE_FEATURES) features, giving observations of `spaces.seen`."""
    if not spaces.has_images:
        return observations

    def encode_part(part: Part, values: Any) -> Any:
        if not part.image:
            return values
        return _encode(arrays, encoder_name(spaces, part), channels_last(part, values, xp), xp)

    return spaces.map_parts(encode_part, observations)


def _encode(arrays: Mapping[str, Any], name: str, images: Any, xp: Any) -> Any:
    x = (images - arrays[f"{name}_mean"]) / arrays[f"{name}_scale"]
    layer = 0
    while f"{name}_{layer + 1}_weight" in arrays:  # every layer but the last is a convolution
        patches = _patches(x, xp)
        flat = patches.reshape(-1, patches.shape[3]) @ arrays[f"{name}_{layer}_weight"]
        flat = (flat + arrays[f"{name}_{layer}_bias"]).clip(min=0)
        x = flat.reshape(*patches.shape[:3], _CHANNELS)
        layer += 1
    weight = arrays[f"{name}_{layer}_weight"]
    return x.reshape(-1, weight.shape[0]) @ weight + arrays[f"{name}_{layer}_bias"]


def _patches(x: Any, xp: Any) -> Any:
    """im2col: (N, height, width, C) -> (N, output height, output width, kernel² × C)."""
    # The stretch of each side over which the kernel's top left corner moves.
    height = _STRIDE * (_side_after_convolution(x.shape[1]) - 1) + 1
    width = _STRIDE * (_side_after_convolution(x.shape[2]) - 1) + 1
    shifted = []
    for top in range(_KERNEL):
        for left in range(_KERNEL):
            shifted.append(x[:, top : top + height : _STRIDE, left : left + width : _STRIDE])
    return xp.concatenate(shifted, axis=3)


def _side_after_convolution(side: int) -> int:
    return (side - _KERNEL) // _STRIDE + 1
