"""Mini-batches of independent rows, for d3rlpy and for cloning.

d3rlpy's own datasets take each next observation from the next row, which pruning has removed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from d3rlpy.torch_utility import TorchMiniBatch
from torch import Tensor

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.offline.networks import FORBIDDEN
from blast_agent.policy.network import actor_inputs, history_after, history_before
from blast_agent.recipe import Context
from blast_agent.selection.probes import labelled_states

# This share of each batch has its history hidden, so the policy also acts sensibly without any:
# on an episode's first step, and for callers who do not pass its state back.
_HISTORY_DROPOUT = 0.2
_UNLEARNED_WEIGHT = 0.1  # how often such a task is drawn, beside one that was learned
_MIN_DEVIATION = 1e-6  # an input that varies less counts as constant, and is not scaled
_RANDOM_RANGE = 2**62  # so large that its remainders are uniform in practice


@dataclass(frozen=True)
class TrainingTask:
    """One task's part of the training data.

    :param rows: Its kept rows.
    :param spread: How far its probes move each feature.
    :param cloned: A (N,) mask of the rows whose local actions are cloned, or None for all rows.
    :param unlearned: Whether its local policy is no better than random play.
    :param effort: The share of the usual training that it needs: less than 1 if the policy that
        training starts from already knows it.
    :param recurrent: Whether its local actions depend on the episode so far.
    """

    rows: Transitions
    spread: Sequence[float] = ()
    cloned: Array | None = None
    unlearned: bool = False
    effort: float = 1
    recurrent: bool = False

    @property
    def cloned_index(self) -> Array | slice:
        return slice(None) if self.cloned is None else self.cloned


@dataclass(frozen=True)
class BatchWithLabels(TorchMiniBatch):  # type: ignore[misc]
    """d3rlpy's mini-batch, with a separately drawn batch for the cloning loss."""

    # The base class ends in a field with a default, so these need defaults too.
    cloning_inputs: Tensor = torch.empty(0)  # noqa: RUF009
    labels: Tensor = torch.empty(0)  # noqa: RUF009


class BalancedSampler:
    """Draws from tasks whose rows lie end to end, equally often unless they have `weights`."""

    def __init__(
        self, task_sizes: Sequence[int], device: torch.device, weights: Sequence[float] = ()
    ):
        self._weights = torch.tensor(weights, device=device) if len(set(weights)) > 1 else None
        self._sizes = torch.tensor(task_sizes, device=device)
        self._starts = self._sizes.cumsum(0) - self._sizes

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """The (count,) task numbers and (count,) row indices of a sample with replacement."""
        device = self._sizes.device
        if self._weights is None:
            tasks = torch.randint(len(self._sizes), (count,), device=device)
        else:
            tasks = torch.multinomial(self._weights, count, replacement=True)
        # `randint` takes only one upper bound, and each task has its own.
        offsets = torch.randint(_RANDOM_RANGE, (count,), device=device) % self._sizes[tasks]
        return tasks, self._starts[tasks] + offsets


class Table:
    """The columns of all tasks, joined as float32 tensors on the device.

    One column must be `inputs`, of (N, input size). Call `standardise` before drawing batches.
    """

    def __init__(
        self,
        tasks: Sequence[Mapping[str, Array]],
        device: torch.device,
        weights: Sequence[float] = (),
    ):
        self.columns: dict[str, Tensor] = {}
        for name in tasks[0]:
            joined = np.concatenate([task[name] for task in tasks], dtype=np.float32)
            self.columns[name] = torch.as_tensor(joined, device=device)
        self._sampler = BalancedSampler([len(task["inputs"]) for task in tasks], device, weights)

    def input_statistics(self, flag_count: int) -> tuple[Tensor, Tensor]:
        """The mean and scale of each input.

        The last `flag_count` inputs are 0 or 1. They keep a scale of 1, because dividing a rare
        flag by its deviation would make it huge.
        """
        inputs = self.columns["inputs"].double()
        deviation = inputs.std(0, correction=0).float()
        scale = torch.where(deviation > _MIN_DEVIATION, deviation, 1)
        scale[len(scale) - flag_count :] = 1
        return inputs.mean(0).float(), scale

    def standardise(self, mean: Tensor, scale: Tensor, history_size: int = 0) -> None:
        """Standardise the inputs in place. The last `history_size` of them are the history."""
        for name in ("inputs", "next_inputs"):
            if name in self.columns:
                self.columns[name].sub_(mean).div_(scale)
        standardised_zeros = -mean / scale
        self._empty_history = standardised_zeros[len(mean) - history_size :]

    def draw_indices(self, count: int) -> Tensor:
        _, indices = self._sampler.draw(count)
        return indices

    def draw(self, count: int) -> dict[str, Tensor]:
        """A batch of every column, with the history of some rows hidden."""
        indices = self.draw_indices(count)
        batch = {name: column.index_select(0, indices) for name, column in self.columns.items()}
        self.drop_history(batch["inputs"])
        return batch

    def drop_history(self, inputs: Tensor) -> None:
        """Hide the history of a batch's first rows, in place."""
        history_size = len(self._empty_history)
        if history_size > 0:
            dropped_rows = int(len(inputs) * _HISTORY_DROPOUT)
            inputs[:dropped_rows, -history_size:] = self._empty_history


class TrainingRows:
    """The global buffer on the device, with standardised inputs and rewards of unit size.

    With the context `belief`, the actor trains on the true task in place of the belief.
    """

    def __init__(
        self, tasks: Sequence[TrainingTask], spaces: Spaces, context: Context, device: torch.device
    ):
        one_hots = np.eye(len(tasks), dtype=np.float32)
        with_history = context in ("task", "belief") and any(task.recurrent for task in tasks)
        transitions = []
        for task, one_hot in zip(tasks, one_hots, strict=True):
            inputs_of = partial(actor_inputs, context, task=one_hot, with_history=with_history)
            transitions.append(_transition_columns(task.rows, spaces, inputs_of))
        weights = [task.effort * (_UNLEARNED_WEIGHT if task.unlearned else 1.0) for task in tasks]
        self._transitions = Table(transitions, device, weights)
        self._labels = Table([_label_columns(task, spaces) for task in tasks], device, weights)
        self._row_of_label = torch.as_tensor(_row_of_each_label(tasks), device=device)

        rewards = self._transitions.columns["rewards"]
        root_mean_square = float(rewards.double().square().mean().sqrt())
        if root_mean_square != 0:
            rewards /= root_mean_square

        feature_size = spaces.feature_size
        self.input_size = self._transitions.columns["inputs"].shape[1]
        context_size = self.input_size - feature_size
        if context == "history":
            flag_count = 1  # whether there was a last step
            history_size = context_size
        elif with_history:
            flag_count, history_size = 1 + len(tasks), 0
        else:
            flag_count = context_size  # the one-hot task, if there is one
            history_size = 0
        self.mean, self.scale = self._transitions.input_statistics(flag_count)
        self._transitions.standardise(self.mean, self.scale, history_size)
        self._labels.standardise(self.mean[:feature_size], self.scale[:feature_size])

    def cloning_batch(self, count: int) -> tuple[Tensor, Tensor]:
        """(count, input_size) inputs of rows and probes, and their (count, action_size) labels.

        A probe takes the context of its row, which teaches that the state decides the action.
        """
        indices = self._labels.draw_indices(count)
        features = self._labels.columns["inputs"].index_select(0, indices)
        labels = self._labels.columns["labels"].index_select(0, indices)
        inputs = self._transitions.columns["inputs"].index_select(0, self._row_of_label[indices])
        inputs[:, : features.shape[1]] = features
        self._transitions.drop_history(inputs)
        return inputs, labels

    def batch(self, count: int) -> BatchWithLabels:
        """`count` transitions for a d3rlpy update, and as many labelled states."""
        batch = self._transitions.draw(count)
        actions = batch["actions"]
        rewards = batch["rewards"]
        cloning_inputs, labels = self.cloning_batch(count)
        return BatchWithLabels(
            observations=batch["inputs"],
            actions=actions,
            rewards=rewards,
            next_observations=batch["next_inputs"],
            terminals=batch["terminals"],
            intervals=torch.ones_like(rewards),
            next_actions=actions,  # required, but unread by these learners
            returns_to_go=rewards,  # likewise
            device=str(actions.device),
            cloning_inputs=cloning_inputs,
            labels=labels,
        )


def _transition_columns(
    rows: Transitions, spaces: Spaces, inputs_of: Callable[[Array, Array], Array]
) -> dict[str, Array]:
    features = spaces.features(rows.observations)
    next_features = spaces.features(rows.next_observations)
    encoded_actions = spaces.encode_actions(rows.actions)
    history = history_before(rows, spaces)
    next_history = history_after(features, encoded_actions)
    return {
        "inputs": inputs_of(features, history),
        "next_inputs": inputs_of(next_features, next_history),
        "actions": rows.actions.reshape(len(rows), -1) if spaces.discrete else encoded_actions,
        "rewards": rows.rewards[:, None],
        "terminals": rows.terminals[:, None],
    }


def _label_columns(task: TrainingTask, spaces: Spaces) -> dict[str, Array]:
    # The context is left out to save memory: it can have a column for every task.
    rows = task.rows[task.cloned_index]
    features, labels = labelled_states(rows, spaces, task.spread)
    if rows.masks is not None:  # a probe has the masks of its row
        labels[~np.tile(rows.masks, (len(labels) // len(rows), 1))] = FORBIDDEN
    return {"inputs": features, "labels": labels}


def _row_of_each_label(tasks: Sequence[TrainingTask]) -> Array:
    """Indices into the rows of all tasks, in the order of `labelled_states`."""
    indices = []
    start = 0
    for task in tasks:
        end = start + len(task.rows)
        cloned_rows = np.arange(start, end)[task.cloned_index]
        probe_count = task.rows.probe_actions.shape[1]
        indices.append(np.tile(cloned_rows, 1 + probe_count))
        start = end
    return np.concatenate(indices)
