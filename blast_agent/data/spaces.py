"""The observations and actions that every task of a memory shares, as plain data."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError
from blast_agent.schema import Schema

if TYPE_CHECKING:
    import gymnasium

MAX_FEATURES = 4096
MAX_IMAGE_BYTES = 2**18
IMAGE_FEATURES = 64  # the output size of the memory policy's convolutions
MAX_ENCODED_ACTION = 1.001  # leaves room for rounding at the bounds
CONSTANT_ACTION_ROOM = 1e-4  # the relative half range inferred for an action that never changes
PROBE_SCALE = 127  # an encoded action in [-1, 1] times this fits in an int8


def stored_dtype(dtype: Any) -> str:
    """float32 for any float, as networks compute in it. Other types stay as they are."""
    return "float32" if np.issubdtype(dtype, np.floating) else np.dtype(dtype).name


def laid_out(images: Array, shape: tuple[int, ...]) -> Array:
    """`images` with their channels where `shape` has them, since SB3 moves them to the front.

    Arrays that are not images are returned as they are.
    """
    if len(shape) != 3 or images.ndim < 3 or images.shape[-3:] == shape:
        return images
    channels_first = np.moveaxis(images, -1, -3)
    if channels_first.shape[-3:] == shape:
        return channels_first
    return np.moveaxis(images, -3, -1)


class Part(Schema):
    """An observation, or one key of it."""

    key: str | None = None
    shape: tuple[int, ...]
    dtype: str = "float32"
    categories: tuple[int, ...] = ()  # how many values each entry can take, if it is discrete
    image: bool = False

    @classmethod
    def of_array(cls, key: str | None, shape: tuple[int, ...], dtype: Any) -> Self:
        image = len(shape) == 3 and dtype == np.uint8
        if image and math.prod(shape) > MAX_IMAGE_BYTES:
            raise BlastError(f"images of {shape} are over {MAX_IMAGE_BYTES:,} bytes: shrink them")
        return cls(key=key, shape=shape, dtype=stored_dtype(dtype), image=image)

    @classmethod
    def of(cls, space: gymnasium.Space[Any], key: str | None = None) -> Self:
        from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

        if isinstance(space, Box | MultiBinary):
            return cls.of_array(key, space.shape, space.dtype)
        if isinstance(space, Discrete | MultiDiscrete) and not np.any(space.start):
            counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
            return cls(key=key, shape=space.shape or (), dtype="int64", categories=counts.tolist())
        raise BlastError(f"observations of {space} are not supported")

    @property
    def size(self) -> int:
        """The number of features that it gives."""
        if self.image:
            return IMAGE_FEATURES
        if self.categories:
            return sum(self.categories)
        return math.prod(self.shape)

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
    """An observation space and an action space.

    Where a method takes `xp`, that is `numpy` or `torch`, so that an exported policy does the same
    arithmetic.
    """

    parts: tuple[Part, ...]
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    action_count: int = 0  # 0 when actions are continuous; the sum of any `action_choices`
    action_choices: tuple[int, ...] = ()  # for each entry of a MultiDiscrete or MultiBinary action
    binary_actions: bool = False  # MultiBinary, for which SB3 has one output for each entry
    actions_inferred: bool = False  # from data alone, so the real ones may range more widely
    frame_stack: int = 1  # `parts` describe the whole stack

    @classmethod
    def of(cls, owner: Any, frame_stack: int = 1) -> Self:
        """From anything with Gymnasium's `observation_space` and `action_space`."""
        from gymnasium.spaces import Dict

        observations = owner.observation_space
        if isinstance(observations, Dict):
            parts = tuple(Part.of(space, key) for key, space in sorted(observations.items()))
        else:
            parts = (Part.of(observations),)
        size = sum(part.size for part in parts)
        if size > MAX_FEATURES:
            raise BlastError(f"observations have {size} features; the limit is {MAX_FEATURES}")

        return cls(parts=parts, frame_stack=frame_stack).acting_in(owner.action_space)

    def require_algo(self, algo: str) -> None:
        """Refuse an offline learner that cannot take these actions."""
        if self.discrete and algo in ("iql", "td3+bc"):
            raise BlastError(f"algo {algo} needs continuous actions")
        if self.action_choices and algo == "dt":
            raise BlastError("algo dt takes no MultiDiscrete or MultiBinary actions")

    def acting_in(self, actions: gymnasium.Space[Any]) -> Self:
        """These observations, and the actions of a Gymnasium space."""
        from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

        with_actions = partial(type(self), parts=self.parts, frame_stack=self.frame_stack)
        if isinstance(actions, Discrete) and actions.start == 0:
            return with_actions(action_count=int(actions.n))
        if isinstance(actions, Box) and actions.is_bounded() and np.all(actions.low < actions.high):
            return with_actions(
                action_shape=actions.shape,
                action_low=tuple(actions.low.astype(np.float32).ravel().tolist()),
                action_high=tuple(actions.high.astype(np.float32).ravel().tolist()),
            )
        if isinstance(actions, MultiBinary) and len(actions.shape) == 1:
            choices = [2] * actions.shape[0]
        elif (
            isinstance(actions, MultiDiscrete)
            and actions.nvec.ndim == 1
            and not actions.start.any()
        ):
            choices = actions.nvec.tolist()
        else:
            raise BlastError(
                "actions must be a bounded Box, or Discrete, MultiDiscrete or MultiBinary that "
                f"count from 0 and have at most one axis, not {actions}"
            )
        if sum(choices) > MAX_FEATURES:
            raise BlastError(f"actions have {sum(choices)} choices; the limit is {MAX_FEATURES}")
        return with_actions(
            action_shape=actions.shape,
            action_count=sum(choices),
            action_choices=tuple(choices),
            binary_actions=isinstance(actions, MultiBinary),
        )

    def __str__(self) -> str:
        if self.binary_actions:
            actions = f"actions of {len(self.action_choices)} bits"
        elif self.action_choices:
            actions = f"actions of {list(self.action_choices)} choices"
        elif self.discrete:
            actions = f"{self.action_count} discrete actions"
        else:
            actions = f"actions from {list(self.action_low)} to {list(self.action_high)}"
        stack = f" ({self.frame_stack} stacked frames)" if self.frame_stack > 1 else ""
        return f"observations {', '.join(map(str, self.parts))}{stack} and {actions}"

    def require(self, other: Spaces, what: str) -> None:
        """Raise unless `other` matches. `what` names its owner in the message.

        Actions that were inferred match any that include them.
        """
        may_widen = self.actions_inferred and other._includes_actions_of(self)
        expected = self.with_actions_of(other) if may_widen else self
        if str(other) != str(expected):
            wider = ", or a wider range of actions" if self.actions_inferred else ""
            raise BlastError(
                f"mismatched spaces: {what} has {other}, and should have {self}{wider}"
            )

    def _includes_actions_of(self, other: Spaces) -> bool:
        if self.action_choices or other.action_choices:
            return False  # these are never inferred
        if self.discrete or other.discrete:
            return self.action_count >= other.action_count > 0
        if self.action_size != other.action_size:
            return False
        bounds = np.array([other.action_low, other.action_high])
        centre, half_range = np.array(self._centre_and_half_range)
        room = 2 * CONSTANT_ACTION_ROOM * np.maximum(np.abs(bounds), 1)
        return bool((np.abs(bounds - centre) <= half_range * MAX_ENCODED_ACTION + room).all())

    def with_actions_of(self, other: Spaces) -> Spaces:
        """These observations, and the actions of `other`."""
        return other.updated(parts=self.parts, frame_stack=self.frame_stack)

    def converted_probes(self, probe_actions: Array, encoded_in: Spaces) -> Array:
        """(N, probes, action_size) bytes of the same actions, encoded for these spaces instead."""
        count, probes, size = probe_actions.shape
        if probe_actions.size == 0:
            return np.zeros((count, probes, self.action_size if size else 0), np.int8)
        actions = encoded_in.decode_actions(probe_actions.reshape(-1, size) / PROBE_SCALE)
        encoded = self.encode_actions(actions).clip(-1, 1).reshape(count, probes, -1)
        return np.asarray((encoded * PROBE_SCALE).round(), np.int8)

    @property
    def discrete(self) -> bool:
        return self.action_count > 0

    @cached_property
    def choice_counts(self) -> tuple[int, ...]:
        """How many values each entry of a discrete action can take. `Discrete` has one entry."""
        return self.action_choices or (self.action_count,)

    def choice_columns(self, encoded: Any) -> list[Any]:
        """The columns of (N, action_size) that belong to each entry of a discrete action."""
        edges = pairwise(accumulate(self.choice_counts, initial=0))
        return [encoded[:, start:end] for start, end in edges]

    @property
    def keyed(self) -> bool:
        """Whether observations are dictionaries."""
        return self.parts[0].key is not None

    @cached_property
    def has_images(self) -> bool:
        return any(part.image for part in self.parts)

    def _with_images(self, change: Callable[[Part], Part]) -> Spaces:
        parts = tuple(change(part) if part.image else part for part in self.parts)
        return self.updated(parts=parts)

    @cached_property
    def seen(self) -> Spaces:
        """These spaces after the convolutions, with a vector of features in place of each image."""
        return self._with_images(lambda part: Part(key=part.key, shape=(IMAGE_FEATURES,)))

    @property
    def in_sb3(self) -> Spaces:
        """These spaces as SB3's models have them, with each image's channels first."""

        def channels_first(part: Part) -> Part:
            height, width, channels = part.upright_shape
            return part.updated(shape=(channels, height, width))

        return self._with_images(channels_first)

    @property
    def feature_size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def action_size(self) -> int:
        """The width of an encoded action."""
        return self.action_count or len(self.action_low)

    @property
    def motors(self) -> int:
        """The number of continuous actions."""
        return len(self.action_low)

    @property
    def action_dtype(self) -> str:
        return "int64" if self.discrete else "float32"

    def first_array(self, observations: Any) -> Any:
        return observations[self.parts[0].key] if self.keyed else observations

    def map_parts(self, function: Callable[[Part, Any], Any], observations: Any) -> Any:
        """`function(part, array)` for each part, in the observations' own structure."""
        if self.keyed:
            return {part.key: function(part, observations[part.key]) for part in self.parts}
        return function(self.parts[0], observations)

    def laid_out(self, observations: Any) -> Any:
        """Observations with each image's channels where these spaces have them."""
        return self.map_parts(lambda part, array: laid_out(array, part.shape), observations)

    def features(self, observations: Any, xp: Any = np) -> Any:
        """A batch of observations as (N, feature_size) float32, with discrete entries one-hot.

        Images have no features here: pass them through the convolutions, and use `seen`.
        """
        one = xp.ones(1, dtype=xp.float32)  # multiplying by it casts in both NumPy and torch
        blocks = []
        for part in self.parts:
            array = observations if part.key is None else observations[part.key]
            flat = array.reshape(-1, math.prod(part.shape))
            if part.categories:
                for entry, count in enumerate(part.categories):
                    one_hot = flat[:, entry : entry + 1] == xp.arange(count)
                    blocks.append(one_hot * one)
            else:
                blocks.append(flat * one)
        joined = xp.concatenate(blocks, axis=1)
        return joined.astype(np.float32, copy=False) if xp is np else joined

    @cached_property
    def _centre_and_half_range(self) -> tuple[list[float], list[float]]:
        low, high = np.array(self.action_low), np.array(self.action_high)
        return ((high + low) / 2).tolist(), ((high - low) / 2).tolist()

    def encode_actions(self, actions: Array) -> Array:
        """A batch of actions as networks take them: (N, action_size), one-hot or in [-1, 1]."""
        if self.discrete:
            entries = actions.reshape(-1, len(self.choice_counts), 1)
            one_hots = [entries[:, i] == np.arange(n) for i, n in enumerate(self.choice_counts)]
            return np.concatenate(one_hots, axis=1, dtype=np.float32)
        centre, half_range = self._centre_and_half_range
        return np.asarray((actions.reshape(-1, self.action_size) - centre) / half_range, np.float32)

    def decode_actions(self, encoded: Any, xp: Any = np) -> Any:
        """The inverse of `encode_actions`: (N, *action_shape), in the environment's units."""
        if self.action_choices:
            return xp.stack([columns.argmax(1) for columns in self.choice_columns(encoded)], axis=1)
        if self.discrete:
            return encoded.argmax(1)
        centre, half_range = self._centre_and_half_range
        centre = xp.asarray(centre, dtype=xp.float32)
        half_range = xp.asarray(half_range, dtype=xp.float32)
        return (centre + half_range * encoded).reshape(-1, *self.action_shape)

    @property
    def extreme_actions(self) -> Array:
        """The least action and the greatest."""
        if self.discrete:
            return np.array([0, self.action_count - 1])
        return np.array([self.action_low, self.action_high], np.float32)

    def random_actions(
        self, count: int, rng: np.random.Generator, masks: Array | None = None
    ) -> Array:
        """(count, *action_shape) uniformly random actions, among those that `masks` allow."""
        if masks is not None:
            return np.asarray(self.decode_actions(rng.random(masks.shape) + masks))
        if self.discrete:
            high = self.action_choices or self.action_count
            return np.asarray(rng.integers(high, size=(count, *self.action_shape)))
        actions = rng.uniform(self.action_low, self.action_high, (count, self.action_size))
        return actions.astype(np.float32).reshape(count, *self.action_shape)

    def allowed_instead_of(self, actions: Array, masks: Array | None) -> Array:
        """`actions`, with the first allowed choice in place of each that `masks` forbid."""
        if masks is None:
            return actions
        return np.asarray(self.decode_actions(self.encode_actions(actions) + 2 * masks))
