"""Stacked frames: a plain environment's observations as a learner had them."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np

from blast_agent.data.frames import stacking_axis
from blast_agent.data.spaces import Part, Spaces, laid_out
from blast_agent.data.transitions import Array, each


def _frame_shape(own: Part, wanted: Part, frames: int) -> tuple[int, ...] | None:
    """The layout in which `frames` observations of `own` join into `wanted`, if there is one."""
    layouts = [own.shape]
    if own.image:
        first, second, third = own.shape
        layouts += [(third, first, second), (second, third, first)]
    for layout in layouts:
        stacks = [layout]
        if frames > 1 and layout:
            stacks = [(*layout[:-1], layout[-1] * frames), (layout[0] * frames, *layout[1:])]
        if wanted.shape in stacks:
            return layout
    return None


class _Frames(gymnasium.Wrapper[Any, Any, Any, Any]):
    """What SB3's `VecTransposeImage` and `VecFrameStack` do. Zeros come before the first frame."""

    def __init__(self, env: Any, spaces: Spaces, layouts: dict[str | None, Any], frames: int):
        super().__init__(env)
        self._spaces = spaces
        self._layouts = layouts
        self._recent: deque[Any] = deque(maxlen=frames)

        def widened(part: Part, space: Any) -> Any:
            if space.shape == part.shape:
                return space
            low = self._joined(part, *[space.low] * frames)
            high = self._joined(part, *[space.high] * frames)
            return gymnasium.spaces.Box(low, high, dtype=space.dtype)

        wide = spaces.map_parts(widened, env.observation_space)
        self.observation_space = gymnasium.spaces.Dict(wide) if spaces.keyed else wide

    def _joined(self, part: Part, *frames: Array) -> Array:
        layout = self._layouts[part.key]
        if len(frames) == 1:
            return laid_out(frames[0], layout)
        axis = stacking_axis(layout, part.shape)
        return np.concatenate([laid_out(frame, layout) for frame in frames], axis)

    def _push(self, frame: Any) -> Any:
        self._recent.append(each(np.array, frame))
        by_part = each(lambda *frames: frames, *self._recent)
        return self._spaces.map_parts(lambda part, frames: self._joined(part, *frames), by_part)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(**options)
        self._recent.extend([each(np.zeros_like, frame)] * self._spaces.frame_stack)
        return self._push(frame), info

    def step(self, action: Any) -> Any:
        frame, *outcome = self.env.step(action)
        return self._push(frame), *outcome


def observing(env: Any, spaces: Spaces) -> Any:
    """`env`, transposed and stacked as `spaces` need, if that is possible."""
    own = Spaces.of(env).parts
    if own == spaces.parts or [p.key for p in own] != [p.key for p in spaces.parts]:
        return env
    for frames in (spaces.frame_stack, 1):  # it may stack its frames itself
        pairs = zip(own, spaces.parts, strict=True)
        layouts = {part.key: _frame_shape(part, wanted, frames) for part, wanted in pairs}
        if None not in layouts.values():
            return _Frames(env, spaces, layouts, frames)
    return env
