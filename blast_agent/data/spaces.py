"""The observations and actions that every task of a memory shares, as plain data."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError
from blast_agent.schema import Schema

if TYPE_CHECKING:
    import gymnasium

MAX_FEATURES = 4096
MAX_IMAGE_BYTES = 2**18
IMAGE_FEATURES = 64  # that the memory policy's convolutions make of an image


def stored_dtype(dtype: Any) -> str:
    """Networks compute in float32, so wider floats would only take up room."""
    return "float32" if np.issubdtype(dtype, np.floating) else np.dtype(dtype).name


def laid_out(images: Array, shape: tuple[int, ...]) -> Array:
    """With the channels where `shape` has them: SB3 moves them first. Other arrays pass."""
    if len(shape) != 3 or images.shape[-3:] == shape:
        return images
    first = np.moveaxis(images, -1, -3)
    return first if first.shape[-3:] == shape else np.moveaxis(images, -3, -1)


class Part(Schema):
    """An observation, or one key of it."""

    key: str | None = None
    shape: tuple[int, ...]
    dtype: str = "float32"
    categories: tuple[int, ...] = ()  # of each entry, when it is discrete
    image: bool = False

    @classmethod
    def of_array(cls, key: str | None, shape: tuple[int, ...], dtype: Any) -> Self:
        image = len(shape) == 3 and dtype == np.uint8
        if image and math.prod(shape) > MAX_IMAGE_BYTES:
            raise BlastError(f"images of {shape} are over {MAX_IMAGE_BYTES:,} bytes: shrink them")
        return cls(key=key, shape=shape, dtype=stored_dtype(dtype), image=image)

    @classmethod
    def of(cls, space: "gymnasium.Space[Any]", key: str | None = None) -> Self:
        from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

        if isinstance(space, Box | MultiBinary):
            return cls.of_array(key, space.shape, space.dtype)
        if isinstance(space, Discrete | MultiDiscrete) and not np.any(space.start):
            counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
            return cls(key=key, shape=space.shape or (), dtype="int64", categories=counts.tolist())
        raise BlastError(f"observations of {space} are not supported")

    @property
    def size(self) -> int:
        return IMAGE_FEATURES if self.image else sum(self.categories) or math.prod(self.shape)

    @property
    def channels_first(self) -> bool:
        """By SB3's rule: an image has fewer channels than rows or columns."""
        return self.shape[0] == min(self.shape)

    @property
    def upright_shape(self) -> tuple[int, ...]:
        """An image's height, width and channels."""
        return (*self.shape[1:], self.shape[0]) if self.channels_first else self.shape

    def __str__(self) -> str:
        kind = f"discrete{list(self.categories)}" if self.categories else str(self.shape)
        return kind if self.key is None else f"{self.key}: {kind}"


class Spaces(Schema):
    """Methods with `xp` run on NumPy or torch, so an exported policy shares their arithmetic."""

    parts: tuple[Part, ...]
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    action_count: int = 0  # 0 when actions are continuous
    frame_stack: int = 1  # `parts` describe the whole stack

    @classmethod
    def of(cls, owner: Any, frame_stack: int = 1) -> Self:
        """From anything with Gymnasium's `observation_space` and `action_space`."""
        from gymnasium.spaces import Box, Dict, Discrete

        seen, acted = owner.observation_space, owner.action_space
        keyed = sorted(seen.items()) if isinstance(seen, Dict) else [(None, seen)]
        parts = tuple(Part.of(space, key) for key, space in keyed)
        if (size := sum(part.size for part in parts)) > MAX_FEATURES:
            raise BlastError(f"observations have {size} features; the limit is {MAX_FEATURES}")
        if isinstance(acted, Discrete) and acted.start == 0:
            return cls(parts=parts, action_count=int(acted.n), frame_stack=frame_stack)
        if not (isinstance(acted, Box) and acted.is_bounded() and np.all(acted.low < acted.high)):
            raise BlastError(f"actions must be a bounded Box or Discrete from 0, not {acted}")
        return cls(
            parts=parts,
            action_shape=acted.shape,
            action_low=acted.low.astype("f4").ravel().tolist(),
            action_high=acted.high.astype("f4").ravel().tolist(),
            frame_stack=frame_stack,
        )

    def __str__(self) -> str:
        bounds = f"actions from {list(self.action_low)} to {list(self.action_high)}"
        actions = f"{self.action_count} discrete actions" if self.discrete else bounds
        stack = f" ({self.frame_stack} stacked frames)" if self.frame_stack > 1 else ""
        return f"observations {', '.join(map(str, self.parts))}{stack} and {actions}"

    def require(self, other: "Spaces", what: str) -> None:
        if str(other) != str(self):
            raise BlastError(f"mismatched spaces: {what} has {other}, and should have {self}")

    @property
    def discrete(self) -> bool:
        return self.action_count > 0

    @property
    def keyed(self) -> bool:
        return self.parts[0].key is not None

    @cached_property
    def has_images(self) -> bool:
        return any(part.image for part in self.parts)

    def _with_images(self, change: Callable[[Part], Part]) -> "Spaces":
        return self.updated(parts=tuple(change(p) if p.image else p for p in self.parts))

    @cached_property
    def seen(self) -> "Spaces":
        """With features in place of each image. Only these spaces have `features`."""
        return self._with_images(lambda part: Part(key=part.key, shape=(IMAGE_FEATURES,)))

    @property
    def in_sb3(self) -> "Spaces":
        """As SB3's models have them, with each image's channels first."""
        return self._with_images(lambda p: p.updated(shape=np.roll(p.upright_shape, 1).tolist()))

    @property
    def feature_size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def action_size(self) -> int:
        return self.action_count or len(self.action_low)

    @property
    def action_dtype(self) -> str:
        return "int64" if self.discrete else "float32"

    def first_array(self, observations: Any) -> Any:
        return observations[self.parts[0].key] if self.keyed else observations

    def map_parts(self, function: Any, observations: Any) -> Any:
        """`function(part, array)` for each part, in the observations' own structure."""
        if self.keyed:
            return {part.key: function(part, observations[part.key]) for part in self.parts}
        return function(self.parts[0], observations)

    def features(self, observations: Any, xp: Any = np) -> Any:
        """A batch of observations as (N, feature_size) float32, discrete entries one-hot."""
        blocks = []
        for part in self.parts:
            array = observations if part.key is None else observations[part.key]
            flat = array.reshape(-1, math.prod(part.shape))
            one_hots = [flat[:, i : i + 1] == xp.arange(n) for i, n in enumerate(part.categories)]
            blocks += [block * xp.ones(1, dtype=xp.float32) for block in one_hots or [flat]]
        joined = xp.concatenate(blocks, axis=1)
        return joined.astype(np.float32, copy=False) if xp is np else joined

    @cached_property
    def _centre_and_reach(self) -> tuple[list[float], list[float]]:
        low, high = np.array(self.action_low), np.array(self.action_high)
        return ((high + low) / 2).tolist(), ((high - low) / 2).tolist()

    def encode_actions(self, actions: Array) -> Array:
        """A batch of actions as networks take them: (N, action_size), one-hot or in [-1, 1]."""
        if self.discrete:
            return np.asarray(actions.reshape(-1, 1) == np.arange(self.action_count), np.float32)
        centre, reach = self._centre_and_reach
        return np.asarray((actions.reshape(-1, self.action_size) - centre) / reach, np.float32)

    def decode_actions(self, encoded: Any, xp: Any = np) -> Any:
        if self.discrete:
            return encoded.argmax(1)
        centre, reach = (xp.asarray(v, dtype=xp.float32) for v in self._centre_and_reach)
        return (centre + reach * encoded).reshape(-1, *self.action_shape)

    def random_actions(self, count: int, rng: np.random.Generator) -> Array:
        if self.discrete:
            return rng.integers(self.action_count, size=count)
        actions = rng.uniform(self.action_low, self.action_high, (count, self.action_size))
        return actions.astype(np.float32).reshape(count, *self.action_shape)
