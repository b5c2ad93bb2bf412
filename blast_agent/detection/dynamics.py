"""A model of a task's dynamics and reward, which says how surprising other transitions are."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array
from blast_agent.detection.signs import PredictionErrors
from blast_agent.precision import hidden_dtype
from blast_agent.stacked_mlp import StackedMlp

_MEMBERS = 2
_HIDDEN = (128, 128)
_BATCH_SIZE = 128
_LEARNING_RATE = 3e-3
_AVERAGING_RATE = 0.02  # predictions use averaged weights: Adam's jitter would look like a change
_MIN_LOG_SCALE = -6.0
_MAX_ERROR_WEIGHT = 5  # relative to the batch's mean
_SCALE_LOSS_WEIGHT = 0.05

_CAPACITY = 2**22  # numbers stored; older rows are then replaced at random
_RECENT_ROWS = 3000
_KNOWN_RECENT_ROWS = 500
_KNOWN_OVERALL_ROWS = 300
# About 10,000. Every tenth of these is an evenly spaced sample of 1,000 of the original rows.
_MAX_EXPORTED_ROWS = 9991


def as_table(spaces: Spaces, columns: Mapping[str, Any]) -> Array:
    """(N, width) rows: state and action, then the outcomes, the change of state and the reward."""
    states = spaces.features(columns["observations"])
    change = spaces.features(columns["next_observations"]) - states
    actions = spaces.encode_actions(columns["actions"])
    return np.hstack([states, actions, change, columns["rewards"][:, None]], dtype=np.float32)


def _ensemble(sizes: list[int], seed: int) -> tuple[StackedMlp, list[nn.Parameter]]:
    generator = torch.Generator().manual_seed(seed)  # the global one is the learner's
    layers: list[list[Any]] = []
    parameters: list[nn.Parameter] = []
    for inputs, outputs in pairwise(sizes):
        members = [
            nn.utils.skip_init(nn.Linear, inputs, outputs)  # type: ignore[no-untyped-call]
            for _ in range(_MEMBERS)
        ]
        bound = 1 / math.sqrt(inputs)  # as in `nn.Linear`
        for member in members:
            for parameter in member.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator)
                parameters.append(parameter)
        layers.append(members)
    dtype = hidden_dtype("auto", torch.device("cpu"))
    return StackedMlp(layers, _MEMBERS, dtype), parameters


def _evenly_spaced(rows: Array, count: int) -> Array:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=int)]


class _RowBuffer:
    """A ring of the latest rows, followed in the same array by a reservoir sample of all rows."""

    def __init__(self, width: int, rng: np.random.Generator):
        self._rng = rng
        self._rows = np.zeros((max(_CAPACITY // width, 2 * _RECENT_ROWS), width), np.float32)
        self._ring = self._rows[:_RECENT_ROWS]
        self._reservoir = self._rows[_RECENT_ROWS:]
        self._added = 0

    def add(self, table: Array) -> None:
        numbers = self._added + np.arange(len(table))
        self._ring[numbers % _RECENT_ROWS] = table
        # Once the reservoir is full, row n draws one of n + 1 places, and is dropped if the
        # reservoir has no such place.
        capacity = len(self._reservoir)
        places = np.where(numbers < capacity, numbers, self._rng.integers(numbers + 1))
        kept = places < capacity
        self._reservoir[places[kept]] = table[kept]
        self._added += len(table)

    @property
    def recent(self) -> Array:
        return self._ring[: self._added]

    @property
    def overall(self) -> Array:
        return self._reservoir[: self._added]

    def batches(self, count: int) -> Array:
        """(count, batch size, width). Half of each batch is recent, to keep up with the learner."""
        shape = (count, _BATCH_SIZE // 2)
        recent = self._rng.integers(len(self.recent), size=shape)
        overall = self._rng.integers(len(self.overall), size=shape)
        places: Array = np.hstack([recent, _RECENT_ROWS + overall])
        return self._rows[places]


class DynamicsModel:
    """An ensemble that predicts each outcome's mean, and the log of its own error's size.

    A table is an array of rows as `as_table` makes them.
    """

    def __init__(self, spaces: Spaces, seed: int):
        self._state_size = spaces.feature_size
        self._input_size = spaces.feature_size + spaces.action_size
        outcome_size = spaces.feature_size + 1
        width = self._input_size + outcome_size
        sizes = [self._input_size, *_HIDDEN, 2 * outcome_size]
        self._network, parameters = _ensemble(sizes, seed)
        self._average, _ = _ensemble(sizes, seed)
        self._optimizer = torch.optim.Adam(parameters, _LEARNING_RATE, fused=True)
        self._buffer = _RowBuffer(width, np.random.default_rng(seed))
        self._sums = np.zeros((2, width))  # of each column, and of its squares
        self.row_count = 0
        self.update_count = 0

    def to_arrays(self, fallback_rows: list[Array]) -> dict[str, Array]:
        """Copies of its state, without Adam's, and with a bounded sample of its rows.

        A model that has no rows yet gives those of the tables in `fallback_rows` instead.
        """
        rows = self._buffer.overall
        if not self.row_count and fallback_rows:
            rows = np.concatenate(fallback_rows)
        return {
            "weights": self._network.flat.numpy().copy(),
            "averaged_weights": self._average.flat.numpy().copy(),
            "sums": self._sums.copy(),
            "row_count": np.array([self.row_count]),
            "update_count": np.array([self.update_count]),
            "rows": _evenly_spaced(rows, _MAX_EXPORTED_ROWS),
        }

    @classmethod
    def from_arrays(cls, spaces: Spaces, seed: int, arrays: Mapping[str, Array]) -> Self:
        """The model that `to_arrays` described."""
        model = cls(spaces, seed)
        model._network.flat.numpy()[:] = arrays["weights"]
        model._average.flat.numpy()[:] = arrays["averaged_weights"]
        model.update_count = int(arrays["update_count"][0])
        model.add(arrays["rows"])
        row_count = int(arrays["row_count"][0])
        if row_count:  # the weights were fitted to the statistics of all rows, not of this sample
            model.row_count = row_count
            model._sums[:] = arrays["sums"]
        return model

    def add(self, table: Array) -> None:
        """Store rows for `train` to draw from."""
        self._buffer.add(table)
        self._sums += [table.sum(0, dtype=float), np.square(table, dtype=float).sum(0)]
        self.row_count += len(table)

    def sample(self, count: int) -> Array:
        """Up to `count` evenly spaced rows from all that it was given."""
        return _evenly_spaced(self._buffer.overall, count)

    def known_rows(self) -> Array:
        """A few hundred rows that it has learned from, most of them recent."""
        recent = _evenly_spaced(self._buffer.recent, _KNOWN_RECENT_ROWS)
        return np.concatenate([recent, self.sample(_KNOWN_OVERALL_ROWS)])

    def _standardised(self, table: Array) -> tuple[Tensor, Tensor]:
        """The inputs and the outcomes, by the mean and deviation of all rows so far."""
        mean, mean_square = self._sums / self.row_count
        deviation = np.sqrt((mean_square - mean**2).clip(0))
        scaled = (table - mean) / np.where(deviation > 1e-6, deviation, 1)
        rows = torch.from_numpy(scaled.astype(np.float32))
        return rows[..., : self._input_size], rows[..., self._input_size :]

    @torch.no_grad()
    def train(self, updates: int) -> None:
        """Take Adam steps on the stored rows. The gradients are written out, for speed."""
        self.update_count += updates
        all_inputs, all_outcomes = self._standardised(self._buffer.batches(updates))
        for inputs, outcomes in zip(all_inputs, all_outcomes, strict=True):
            # Each is (members, batch, outcomes).
            mean, log_scale = self._network.forward(inputs).chunk(2, dim=2)
            error = mean - outcomes

            # An L1 loss for the mean, weighted toward the rows that it can predict.
            weight = log_scale.neg().exp_()
            weight.div_(weight.mean(1, keepdim=True)).clamp_(max=_MAX_ERROR_WEIGHT)
            mean_grad = error.sign() * weight
            # A Huber loss for the log scale, which takes it to about the error's median size.
            log_error = error.abs().log_().clamp_(min=_MIN_LOG_SCALE)
            scale_grad = (log_scale - log_error).clamp_(-1, 1).mul_(_SCALE_LOSS_WEIGHT)

            self._network.backward(torch.cat([mean_grad, scale_grad], dim=2).div_(_BATCH_SIZE))
            self._optimizer.step()
            self._average.flat.lerp_(self._network.flat, _AVERAGING_RATE)

    @torch.no_grad()
    def prediction_errors(self, table: Array, stride: int = 1) -> PredictionErrors:
        """The averaged ensemble's errors on the rows of `table`.

        An action's effect is how the prediction differs from that for the action `stride` rows
        earlier, in the same state.
        """
        inputs, outcomes = self._standardised(table)
        mean, log_scale = self._average.forward(inputs).chunk(2, dim=2)
        features = self._average.last_hidden[0].float()

        inputs[:, self._state_size :] = inputs[:, self._state_size :].roll(stride, 0)
        mean_for_earlier_action, _ = self._average.forward(inputs).chunk(2, dim=2)
        effect = (mean - mean_for_earlier_action).mean(0)

        # Where the members disagree the state is new, and an error there says little.
        precision = 1 / (log_scale.mean(0).exp() + mean.std(0))
        error = (outcomes - mean.mean(0)) * precision
        # The error in an outcome that never varied is a constant, which would look like a shift.
        error[:, (outcomes == 0).all(0)] = 0
        return PredictionErrors.of(
            error.numpy(), precision.numpy(), effect.numpy(), features.numpy()
        )
