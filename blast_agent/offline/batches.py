"""Independent rows as d3rlpy mini-batches.

d3rlpy's own datasets take each next observation from the next row, which pruning has removed.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from d3rlpy.torch_utility import TorchMiniBatch
from torch import Tensor

from blast_agent.offline.policy import network_inputs, remembered, state_before
from blast_agent.settings import Context
from blast_agent.spaces import Spaces
from blast_agent.transitions import Array, Transitions

# This share of cloned rows hides its history, so the policy also acts sensibly without any:
# on an episode's first step, and for callers who do not pass its state back.
HISTORY_DROPOUT = 0.2


@dataclass(frozen=True)
class AnchoredBatch(TorchMiniBatch):  # type: ignore[misc]
    anchors: Tensor = torch.empty(0)  # noqa: RUF009
    anchor_weights: Tensor = torch.empty(0)  # noqa: RUF009


class TrainingRows:
    """The global buffer, scaled and resident on the device. Every task is drawn equally often."""

    def __init__(
        self,
        tasks: Mapping[str, Transitions],
        spaces: Spaces,
        context: Context,
        device: torch.device,
        anchored: Array | None = None,
    ):
        rows = Transitions.concatenate(list(tasks.values()))
        sizes = np.array([len(part) for part in tasks.values()])
        task = np.repeat(np.eye(len(tasks), dtype=np.float32), sizes, axis=0)
        features, actions = spaces.features(rows.observations), spaces.encode_actions(rows.actions)
        before = state_before(rows, spaces)
        inputs = network_inputs(context, features, before, task)
        self.mean: Array = inputs.mean(0, dtype=np.float64).astype(np.float32)
        spread = inputs.std(0, dtype=np.float64)
        self.scale: Array = np.where(spread > 1e-6, spread, 1).astype(np.float32)
        if context != "none":
            # Flags are already of unit size, and nearly constant ones must not be magnified.
            self.scale[-1 if context == "history" else -len(tasks) :] = 1

        def tensor(array: Array) -> Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device)

        def scaled(raw: Array) -> Tensor:
            return tensor((raw - self.mean) / self.scale)

        following = spaces.features(rows.next_observations)
        after = remembered(features, actions)
        self._inputs = scaled(inputs)
        self._blind_inputs = scaled(network_inputs(context, features, before * 0, task))
        self._next_inputs = scaled(network_inputs(context, following, after, task))
        self._actions = tensor(rows.actions[:, None] if spaces.discrete else actions)
        self._anchors = tensor(spaces.encode_actions(rows.local_actions))
        reward_size = np.sqrt(np.mean(np.square(rows.rewards, dtype=np.float64))) or 1
        self._rewards = tensor(rows.rewards[:, None] / reward_size)
        self._terminals = tensor(rows.terminals[:, None])
        self._anchored = tensor(np.ones(len(rows)) if anchored is None else anchored)
        self._cloned = None if anchored is None else self._anchored.nonzero()[:, 0]
        self._sizes = torch.tensor(sizes, device=device)
        self._starts = self._sizes.cumsum(0) - self._sizes
        self._device = device
        self.input_size = inputs.shape[1]

    def _draw(self, count: int) -> Tensor:
        task = torch.randint(len(self._sizes), (count,), device=self._device)
        offset = torch.randint(2**62, (count,), device=self._device) % self._sizes[task]
        return self._starts[task] + offset

    def _dropped_out(self, index: Tensor) -> Tensor:
        blind = int(len(index) * HISTORY_DROPOUT)
        return torch.cat([self._blind_inputs[index[:blind]], self._inputs[index[blind:]]])

    def cloning_batch(self, count: int) -> tuple[Tensor, Tensor]:
        if self._cloned is None:
            index = self._draw(count)
        else:
            index = self._cloned[torch.randint(len(self._cloned), (count,), device=self._device)]
        return self._dropped_out(index), self._anchors[index]

    def batch(self, count: int) -> AnchoredBatch:
        index = self._draw(count)
        actions, rewards = self._actions[index], self._rewards[index]
        weights = self._anchored[index]
        return AnchoredBatch(
            observations=self._dropped_out(index),
            actions=actions,
            rewards=rewards,
            next_observations=self._next_inputs[index],
            terminals=self._terminals[index],
            intervals=torch.ones_like(rewards),
            next_actions=actions,  # CQL reads neither this nor the next
            returns_to_go=rewards,
            device=str(self._device),
            anchors=self._anchors[index],
            anchor_weights=weights / weights.sum().clamp(min=1),
        )
