"""Training from scratch on independent rows: cloning first, then CQL. Runs only in workers."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from blast_agent.errors import DivergedError
from blast_agent.experience.agent import Agent, Critic
from blast_agent.offline.batches import TrainingRows
from blast_agent.offline.cql import AnchoredCQL, create_cql
from blast_agent.offline.policy import MemoryPolicy
from blast_agent.precision import available_device
from blast_agent.settings import Recipe
from blast_agent.spaces import Spaces
from blast_agent.stacked_mlp import linears
from blast_agent.transitions import Array, Observations, Transitions

CLONING_UPDATES_PER_TASK = 2500
CLONING_LEARNING_RATE = 3e-3
RESTART_SHARE = 0.25

Progress = Callable[[str, int, int], None]


class Training:
    """Draws from torch's global generator, which the caller seeds."""

    def __init__(
        self,
        tasks: Mapping[str, Transitions],
        spaces: Spaces,
        recipe: Recipe,
        anchored: Array | None = None,
    ):
        self._device = available_device(recipe.device)
        self._names, self._spaces, self._recipe = tuple(tasks), spaces, recipe
        self._rows = TrainingRows(tasks, spaces, recipe.context, self._device, anchored)
        self._learner = create_cql(self._rows.input_size, spaces, recipe, self._device)

    def checkpoints(self, progress: Progress, share: float = 1) -> Iterator[MemoryPolicy]:
        """Train for a `share` of the recipe, yielding the policy at its checkpoints and its end."""
        recipe = self._recipe
        cloning = recipe.cloning_updates
        if cloning is None:
            cloning = CLONING_UPDATES_PER_TASK * len(self._names)
        if recipe.anchor:
            self._clone(math.ceil(cloning * share), progress)
        updates = math.ceil(recipe.updates * share) if recipe.algo == "cql" else 0
        for done in range(1, updates + 1):
            if recipe.anchor:
                self._anneal(recipe.actor_learning_rate, done - 1, updates)
            try:
                self._learner.update(self._rows.batch(recipe.batch_size), done - 1)
            except ValueError as error:  # torch's distributions refuse NaN
                raise DivergedError(f"CQL diverged at update {done}") from error
            progress("CQL", done, updates)
            if done < updates and done % (recipe.checkpoint_every or updates) == 0:
                yield self.policy()
        yield self.policy()

    def restart(self, progress: Progress) -> MemoryPolicy:
        """Train on briefly from the full learning rate, with the other form of the anchor."""
        if isinstance(self._learner, AnchoredCQL):
            self._learner.squared = not self._learner.squared
        return list(self.checkpoints(progress, RESTART_SHARE))[-1]

    def _anneal(self, rate: float, done: int, total: int) -> None:
        cosine = (1 + math.cos(math.pi * done / total)) / 2
        self._learner.actor_optimizer.param_groups[0]["lr"] = rate * cosine

    def _clone(self, total: int, progress: Progress) -> None:
        optimizer = self._learner.actor_optimizer
        optimizer.state.clear()  # at each change of loss, the last one's moments mislead
        for done in range(total):
            self._anneal(CLONING_LEARNING_RATE, done, total)
            optimizer.zero_grad()
            batch = self._rows.cloning_batch(self._recipe.batch_size)
            torch.autograd.backward(self._learner.cloning_loss(*batch))
            optimizer.step()
            progress("cloning", done + 1, total)
        optimizer.state.clear()

    def policy(self) -> MemoryPolicy:
        arrays = {"mean": self._rows.mean, "scale": self._rows.scale}
        # The head after the hidden layers is the mean; a Gaussian's spread, after it, is left out.
        for i, layer in enumerate(
            linears(self._learner.actor)[: len(self._recipe.actor_hidden) + 1]
        ):
            arrays[f"weight{i}"] = layer.weight.detach().cpu().numpy().T.copy()
            arrays[f"bias{i}"] = layer.bias.detach().cpu().numpy().copy()
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise DivergedError("training diverged: the policy's weights are not finite")
        return MemoryPolicy(self._spaces, self._recipe.context, self._names, arrays)

    def agent(self) -> Agent:
        """The actor and the first critic, of a training without context."""
        policy = self.policy()
        *hidden, head = linears(self._learner.q_function[0])
        network = nn.Sequential(*(m for layer in hidden for m in (layer, nn.ReLU())), head)

        def inputs(observations: Observations) -> Tensor:
            scaled = (self._spaces.features(observations) - self._rows.mean) / self._rows.scale
            return torch.as_tensor(scaled, device=self._device)

        return Agent(self._spaces, lambda seen, _: policy.predict(seen)[0], Critic(network, inputs))
