"""d3rlpy's Decision Transformer, trained on the windows of consecutive rows that were kept."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from d3rlpy.algos import DecisionTransformerConfig
from d3rlpy.torch_utility import TorchTrajectoryMiniBatch

from blast_agent.data.episodes import best_episodes
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.offline.batches import Table
from blast_agent.offline.networks import (
    FusedAdam,
    MixedPrecisionEncoders,
    annealed_updates,
    build_learner,
    copy_to_numpy,
)
from blast_agent.policy.network import actor_inputs
from blast_agent.policy.transformer import TOKENS_PER_STEP
from blast_agent.recipe import Context, Recipe
from blast_agent.settings import TRANSFORMER_WINDOW

_POSITIONS = 100  # neighbouring steps share an embedding, so that few windows train them all
_MAX_GRADIENT_NORM = 0.25


class Transformer:
    """d3rlpy's learner, together with its training data."""

    def __init__(
        self, tasks: Sequence[Transitions], spaces: Spaces, recipe: Recipe, device: torch.device
    ):
        self._recipe = recipe
        columns = []
        for rows, one_hot in zip(tasks, np.eye(len(tasks), dtype=np.float32), strict=True):
            columns.append(_columns(rows, spaces, recipe.context, one_hot))
        self._table = Table(columns, device)
        flag_count = len(tasks) if recipe.context == "task" else 0
        self._mean, self._scale = self._table.input_statistics(flag_count)
        self._table.standardise(self._mean, self._scale)
        longest_episode = int(self._table.columns["steps"].max()) + 1
        self._steps_per_position = math.ceil(longest_episode / _POSITIONS)

        config = DecisionTransformerConfig(
            context_size=TRANSFORMER_WINDOW,
            max_timestep=_POSITIONS,
            num_layers=len(recipe.actor_hidden),
            encoder_factory=MixedPrecisionEncoders(recipe.actor_hidden[:1], torch.float32),
            optim_factory=FusedAdam(clip_grad_norm=_MAX_GRADIENT_NORM),
            # Drawing dropout's masks would take a third of an update on a CPU.
            attn_dropout=0.0,
            resid_dropout=0.0,
            embed_dropout=0.0,
        )
        self.learner = build_learner(config, len(self._mean), spaces.action_size, device)

    def updates(self) -> Iterator[int]:
        """Train, yielding the number of updates done after each one."""
        recipe = self._recipe
        optimizer = self.learner.modules.optim.optim
        for done in annealed_updates(optimizer, recipe.actor_learning_rate, recipe.updates):
            self.learner.update(self._batch(recipe.batch_size), grad_step=done - 1)
            yield done

    def arrays(self) -> dict[str, Array]:
        """A copy of the network, as `TransformerPolicy` reads it."""
        parameters = self.learner.modules.transformer.named_parameters()
        tensors = {_array_name(name): parameter for name, parameter in parameters}
        token_count = TOKENS_PER_STEP * TRANSFORMER_WINDOW - 1  # all but the last action
        tensors |= {
            "mean": self._mean,
            "scale": self._scale,
            "causal": torch.ones(token_count, token_count).tril(),
            "steps_per_position": torch.tensor([float(self._steps_per_position)]),
        }
        return copy_to_numpy(tensors)

    def _batch(self, count: int) -> TorchTrajectoryMiniBatch:
        """(count, window, ...) windows that end at random rows, masked before any gap."""
        last_rows = self._table.draw_indices(count)[:, None]
        steps_back = torch.arange(TRANSFORMER_WINDOW - 1, -1, -1, device=last_rows.device)
        masks = (steps_back <= self._table.columns["predecessors"][last_rows]).float()
        indices = (last_rows - steps_back).clamp(min=0)
        windows = {name: column[indices] for name, column in self._table.columns.items()}
        unused = torch.zeros_like(masks)[..., None]
        return TorchTrajectoryMiniBatch(
            observations=windows["inputs"],
            actions=windows["actions"],
            rewards=unused,
            returns_to_go=windows["returns_to_go"][..., None],
            terminals=unused,
            timesteps=windows["steps"].long() // self._steps_per_position,
            masks=masks,
            device=str(last_rows.device),
        )


def _columns(
    rows: Transitions, spaces: Spaces, context: Context, task_one_hot: Array
) -> dict[str, Array]:
    return {
        "inputs": actor_inputs(context, spaces.features(rows.observations), None, task_one_hot),
        "actions": spaces.encode_actions(rows.actions),
        "returns_to_go": _relative_returns_to_go(rows),
        "steps": rows.steps,
        "predecessors": _predecessor_counts(rows),
    }


def _relative_returns_to_go(rows: Transitions) -> Array:
    """(N,) return-to-go minus that of the best episodes at the same step, scaled to unit size."""
    is_best, _ = best_episodes(rows)
    best = rows[is_best]
    # Pruning leaves gaps in the best episodes, so a line is fitted through their rows.
    design = np.stack([np.ones(len(best)), best.steps], 1)
    intercept, slope = np.linalg.lstsq(design, best.returns_to_go)[0]
    relative = rows.returns_to_go - intercept - slope * rows.steps
    root_mean_square = np.sqrt(np.square(relative).mean())
    return np.asarray(relative / (root_mean_square or 1))


def _predecessor_counts(rows: Transitions) -> Array:
    """(N,) numbers of consecutive steps of the same episode that directly precede each row."""
    consecutive = (np.diff(rows.episodes) == 0) & (np.diff(rows.steps) == 1)
    follows_previous = np.append(False, consecutive)
    indices = np.arange(len(rows))
    run_starts = np.maximum.accumulate(np.where(follows_previous, 0, indices))
    return np.asarray(indices - run_starts)


def _array_name(parameter_name: str) -> str:
    """For example, `_gpt2._layer_norm.weight` becomes `gpt2_layer_norm_weight`."""
    return re.sub(r"\._?", "_", parameter_name).lstrip("_")
