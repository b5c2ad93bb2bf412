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
from blast_agent.offline.networks import FusedAdam, MixedPrecisionEncoders, annealed, implementation
from blast_agent.policy.memory_policy import network_inputs
from blast_agent.settings import TRANSFORMER_WINDOW, Recipe

_POSITIONS = 100  # steps share them, so that few windows cover them all
_LARGEST_GRADIENT = 0.25


def surplus(rows: Transitions) -> Array:
    """Return-to-go beyond that of the best episodes at the same step, of unit size."""
    best = rows[best_episodes(rows)[0]]
    design = np.stack([np.ones(len(best)), best.steps], 1)
    level, slope = np.linalg.lstsq(design, best.returns_to_go)[0]
    beyond = rows.returns_to_go - level - slope * rows.steps
    return np.asarray(beyond / (np.sqrt(np.square(beyond).mean()) or 1))


def run_lengths(rows: Transitions) -> Array:
    """How many of the rows just before each are the steps that led to it."""
    follows = np.append(False, (np.diff(rows.episodes) == 0) & (np.diff(rows.steps) == 1))
    index = np.arange(len(rows))
    return np.asarray(index - np.maximum.accumulate(np.where(follows, 0, index)))


class Transformer:
    def __init__(
        self, tasks: Sequence[Transitions], spaces: Spaces, recipe: Recipe, device: torch.device
    ):
        self._recipe, columns = recipe, []
        for rows, task in zip(tasks, np.eye(len(tasks), dtype=np.float32), strict=True):
            features, runs = spaces.features(rows.observations), run_lengths(rows)
            inputs = network_inputs(recipe.context, features, None, task)
            actions = spaces.encode_actions(rows.actions)
            columns.append(
                {"inputs": inputs, "actions": actions, "surplus": surplus(rows)}
                | {"steps": rows.steps, "runs": runs}
            )
        self._table = table = Table(columns, device)
        self._mean, self._scale = table.scaling(len(tasks) * (recipe.context == "task"))
        table.standardise(self._mean, self._scale, history=0)
        self._stride = math.ceil((int(table.columns["steps"].max()) + 1) / _POSITIONS)
        config = DecisionTransformerConfig(
            context_size=TRANSFORMER_WINDOW,
            max_timestep=_POSITIONS,
            num_layers=len(recipe.actor_hidden),
            encoder_factory=MixedPrecisionEncoders(recipe.actor_hidden[:1], torch.float32),
            optim_factory=FusedAdam(clip_grad_norm=_LARGEST_GRADIENT),
            # Drawing dropout's masks would take a third of an update on a CPU.
            **dict.fromkeys(("attn_dropout", "resid_dropout", "embed_dropout"), 0.0),
        )
        self.learner = implementation(config, len(self._mean), spaces.action_size, device)

    def batch(self, count: int) -> TorchTrajectoryMiniBatch:
        """Windows that end at random rows, padded in front where their run of rows began."""
        last = self._table.indices(count)[:, None]
        back = torch.arange(TRANSFORMER_WINDOW - 1, -1, -1, device=last.device)
        masks = (back <= self._table.columns["runs"][last]).float()
        rows = {
            name: column[(last - back).clamp(0)] for name, column in self._table.columns.items()
        }
        unused = torch.zeros_like(masks)[..., None]
        return TorchTrajectoryMiniBatch(
            observations=rows["inputs"],
            actions=rows["actions"],
            rewards=unused,
            returns_to_go=rows["surplus"][..., None],
            terminals=unused,
            timesteps=rows["steps"].long() // self._stride,
            masks=masks,
            device=str(last.device),
        )

    def updates(self) -> Iterator[int]:
        recipe, optimizer = self._recipe, self.learner.modules.optim.optim
        for done in annealed(optimizer, recipe.actor_learning_rate, recipe.updates):
            self.learner.update(self.batch(recipe.batch_size), done - 1)
            yield done

    def arrays(self) -> dict[str, Array]:
        network, tokens = self.learner.modules.transformer, 3 * TRANSFORMER_WINDOW - 1
        tensors = {re.sub(r"\._?", "_", k).lstrip("_"): v for k, v in network.named_parameters()}
        tensors |= {
            "mean": self._mean,
            "scale": self._scale,
            "causal": torch.ones(tokens, tokens).tril(),
            "steps_per_position": torch.tensor([float(self._stride)]),
        }
        return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}
