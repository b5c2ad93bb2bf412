"""Independent rows as d3rlpy mini-batches.

d3rlpy's own datasets take each next observation from the next row, which pruning has removed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from d3rlpy.torch_utility import TorchMiniBatch
from torch import Tensor

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.policy.memory_policy import network_inputs, remembered, state_before
from blast_agent.selection.probes import labelled_states
from blast_agent.settings import Context

# This share of rows hides its history, so the policy also acts sensibly without any:
# on an episode's first step, and for callers who do not pass its state back.
HISTORY_DROPOUT = 0.2


@dataclass(frozen=True)
class TrainingTask:
    """One task's rows, with the spread of their probes."""

    rows: Transitions
    spread: Sequence[float] = ()
    cloned: Array | None = None  # a mask, if only some rows' local actions are worth cloning

    @property
    def chosen(self) -> Array | slice:
        return slice(None) if self.cloned is None else self.cloned


@dataclass(frozen=True)
class AnchoredBatch(TorchMiniBatch):  # type: ignore[misc]
    anchor_inputs: Tensor = torch.empty(0)  # noqa: RUF009
    anchors: Tensor = torch.empty(0)  # noqa: RUF009


class Table:
    """Columns resident on the device. Every task is drawn equally often."""

    def __init__(self, tasks: Sequence[Mapping[str, Array]], device: torch.device):
        self.columns = {
            name: torch.as_tensor(
                np.concatenate([task[name] for task in tasks], dtype=np.float32), device=device
            )
            for name in tasks[0]
        }
        self._sizes = torch.tensor([len(task["inputs"]) for task in tasks], device=device)
        self._starts = self._sizes.cumsum(0) - self._sizes

    def scaling(self, flags: int) -> tuple[Tensor, Tensor]:
        """The inputs' mean and scale. The last `flags` are of unit size, however seldom set."""
        inputs = self.columns["inputs"]
        spread = inputs.double().std(0, correction=0).float()
        scale = torch.where(spread > 1e-6, spread, 1)
        scale[len(scale) - flags :] = 1
        return inputs.double().mean(0).float(), scale

    def standardise(self, mean: Tensor, scale: Tensor, history: int) -> None:
        """`history` counts the last inputs, which dropout hides."""
        for name in self.columns.keys() & {"inputs", "next_inputs"}:
            self.columns[name].sub_(mean).div_(scale)
        self._hidden = (-mean / scale)[len(mean) - history :]

    def indices(self, count: int) -> Tensor:
        device = self._sizes.device
        task = torch.randint(len(self._sizes), (count,), device=device)
        offset = torch.randint(2**62, (count,), device=device) % self._sizes[task]
        return self._starts[task] + offset

    def draw(self, count: int) -> dict[str, Tensor]:
        index = self.indices(count)
        batch = {name: column.index_select(0, index) for name, column in self.columns.items()}
        self.drop_history(batch["inputs"])
        return batch

    def drop_history(self, inputs: Tensor) -> None:
        if len(self._hidden):
            inputs[: int(len(inputs) * HISTORY_DROPOUT), -len(self._hidden) :] = self._hidden


def _steps(rows: Transitions, spaces: Spaces, context: Context, task: Array) -> dict[str, Array]:
    features, actions = spaces.features(rows.observations), spaces.encode_actions(rows.actions)
    following, after = spaces.features(rows.next_observations), remembered(features, actions)
    return {
        "inputs": network_inputs(context, features, state_before(rows, spaces), task),
        "next_inputs": network_inputs(context, following, after, task),
        "actions": rows.actions[:, None] if spaces.discrete else actions,
        "rewards": rows.rewards[:, None],
        "terminals": rows.terminals[:, None],
    }


def _labels(lesson: TrainingTask, spaces: Spaces) -> dict[str, Array]:
    """Without their context, which is as wide as the tasks are many."""
    states, actions = labelled_states(lesson.rows[lesson.chosen], spaces, lesson.spread)
    return {"inputs": states, "anchors": actions}


def _labelled_rows(tasks: Sequence[TrainingTask]) -> Array:
    """The row of each label, numbered across the tasks."""
    numbers, first = [], 0
    for lesson in tasks:
        own = np.arange(first, first := first + len(lesson.rows))[lesson.chosen]
        numbers.append(np.tile(own, 1 + lesson.rows.probe_actions.shape[1]))
    return np.concatenate(numbers)


class TrainingRows:
    """The global buffer, scaled and resident on the device."""

    def __init__(
        self, tasks: Sequence[TrainingTask], spaces: Spaces, context: Context, device: torch.device
    ):
        steps = [
            _steps(lesson.rows, spaces, context, task)
            for lesson, task in zip(tasks, np.eye(len(tasks), dtype=np.float32), strict=True)
        ]
        self._steps = Table(steps, device)
        self._labels = Table([_labels(lesson, spaces) for lesson in tasks], device)
        self._labelled_rows = torch.as_tensor(_labelled_rows(tasks), device=device)
        rewards = self._steps.columns["rewards"]
        rewards /= float(rewards.double().square().mean().sqrt()) or 1
        flags = {"none": 0, "history": 1}.get(context, len(tasks))
        self.mean, self.scale = self._steps.scaling(flags)
        self.input_size = len(self.mean)
        history = self.input_size - spaces.feature_size if context == "history" else 0
        self._steps.standardise(self.mean, self.scale, history)
        size = spaces.feature_size
        self._labels.standardise(self.mean[:size], self.scale[:size], history=0)

    def cloning_batch(self, count: int) -> tuple[Tensor, Tensor]:
        """A probe borrows its row's context, which teaches that the state decides the action."""
        index = self._labels.indices(count)
        states, anchors = (part.index_select(0, index) for part in self._labels.columns.values())
        inputs = self._steps.columns["inputs"].index_select(0, self._labelled_rows[index])
        inputs[:, : states.shape[1]] = states
        self._steps.drop_history(inputs)
        return inputs, anchors

    def batch(self, count: int) -> AnchoredBatch:
        batch = self._steps.draw(count)
        actions, rewards = batch["actions"], batch["rewards"]
        anchor_inputs, anchors = self.cloning_batch(count)
        return AnchoredBatch(
            observations=batch["inputs"],
            actions=actions,
            rewards=rewards,
            next_observations=batch["next_inputs"],
            terminals=batch["terminals"],
            intervals=torch.ones_like(rewards),
            next_actions=actions,  # no learner here reads this or the next
            returns_to_go=rewards,
            device=str(actions.device),
            anchor_inputs=anchor_inputs,
            anchors=anchors,
        )
