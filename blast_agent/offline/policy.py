"""The memory policy: a small network in NumPy, with SB3's `predict`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from blast_agent.errors import BlastError, unknown
from blast_agent.settings import Context
from blast_agent.spaces import Spaces
from blast_agent.transitions import Array, Observations, Transitions, each


def remembered(features: Any, encoded_actions: Any, xp: Any = np) -> Any:
    """The state after a step: its observation, its action, and 1 to say that there was a step."""
    return xp.concatenate([features, encoded_actions, xp.ones_like(features[:, :1])], axis=1)


def state_before(rows: Transitions, spaces: Spaces) -> Array:
    """The state that a policy would have had on reaching each row."""
    features = spaces.features(rows.previous_observations)
    state = remembered(features, spaces.encode_actions(rows.previous_actions))
    return np.asarray(state * (rows.steps > 0)[:, None])


def network_inputs(context: Context, features: Any, state: Any, task: Any, xp: Any = np) -> Any:
    """Observation features beside the context. `state` is all zero at an episode's start."""
    if context == "none":
        return features
    if context == "task":
        return xp.concatenate([features, task * xp.ones_like(features[:, :1])], axis=1)
    size = features.shape[1]
    change = (features - state[:, :size]) * state[:, -1:]
    return xp.concatenate([features, change, state[:, size:]], axis=1)


@dataclass(frozen=True, eq=False)
class MemoryPolicy:
    """One deterministic policy for all of `tasks`, in the environment's own units."""

    spaces: Spaces
    context: Context
    tasks: tuple[str, ...]
    arrays: Mapping[str, Any]  # mean, scale, then weight{i} (in, out) and bias{i} of each layer
    id: int | None = None  # in the catalog
    task: str | None = None

    @property
    def state_size(self) -> int:
        return self.spaces.feature_size + self.spaces.action_size + 1

    def for_task(self, task: str) -> Self:
        """Tell the policy its task. Only `context="task"` needs this, or makes use of it."""
        if self.context == "task" and task not in self.tasks:
            raise BlastError(unknown("task", task, self.tasks))
        return replace(self, task=task)

    def step(self, observations: Any, state: Any, xp: Any = np) -> tuple[Any, Any]:
        """Actions and the next state for a batch, on NumPy or torch."""
        if self.context == "task" and self.task is None:
            raise BlastError("this policy needs its task: use policy.for_task(name) or --task")
        task = None
        if self.context == "task":
            task = xp.asarray([name == self.task for name in self.tasks], dtype=xp.float32)
        features = self.spaces.features(observations, xp)
        x = network_inputs(self.context, features, state, task, xp)
        x = (x - self.arrays["mean"]) / self.arrays["scale"]
        for layer in range(len(self.arrays) // 2 - 1):
            x = x.clip(min=0) if layer else x
            x = x @ self.arrays[f"weight{layer}"] + self.arrays[f"bias{layer}"]
        if self.spaces.discrete:
            encoded = (x.argmax(1)[:, None] == xp.arange(x.shape[1])) * xp.ones_like(x)
        else:
            encoded = xp.tanh(x)
        return self.spaces.decode_actions(encoded, xp), remembered(features, encoded, xp)

    def predict(
        self,
        observation: Observations,
        state: tuple[Array, ...] | None = None,
        episode_start: Array | None = None,
        deterministic: bool = True,
    ) -> tuple[Array, tuple[Array, ...]]:
        """As in SB3, for one observation or a batch. Pass the returned state to the next call."""
        observation = each(np.asarray, observation)
        part = self.spaces.parts[0]
        shape = self.spaces.first_array(observation).shape
        if part.shape not in (shape, shape[1:]):
            raise BlastError(f"got an observation of shape {shape}; the policy has {self.spaces}")
        single = shape == part.shape
        if state is None:
            state = (np.zeros((1 if single else shape[0], self.state_size), np.float32),)
        history = state[0]
        if episode_start is not None:
            history = history * ~np.asarray(episode_start, bool).reshape(-1, 1)
        actions, history = self.step(observation, history)
        return actions[0] if single else actions, (history,)
