"""Training from scratch on independent rows: cloning first, then CQL. Runs only in workers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from blast_agent.errors import DivergedError
from blast_agent.experience.agent import Agent, Critic
from blast_agent.offline.batches import Lesson, TrainingRows
from blast_agent.offline.cql import AnchoredCQL, create_cql
from blast_agent.offline.networks import annealed, network_arrays
from blast_agent.offline.policy import RECOGNISER, MemoryPolicy
from blast_agent.offline.recognition import fit_recogniser
from blast_agent.precision import available_device, hidden_dtype
from blast_agent.settings import Recipe
from blast_agent.spaces import Spaces
from blast_agent.stacked_mlp import StackedMlp, linears
from blast_agent.transitions import Array, Observations

CLONING_LEARNING_RATE = 3e-3
RESTART_SHARE = 0.25
RECOGNITION_SHARE = 0.3  # of the cloning updates

Progress = Callable[[str, int, int], None]


class Training:
    """Draws from torch's global generator, which the caller seeds."""

    def __init__(self, tasks: Mapping[str, Lesson], spaces: Spaces, recipe: Recipe):
        self._device = device = available_device(recipe.device)
        self._names, self._spaces, self._recipe = tuple(tasks), spaces, recipe
        self._rows = TrainingRows(list(tasks.values()), spaces, recipe.context, device)
        self._learner = create_cql(self._rows.input_size, spaces, recipe, device)
        # The head after the hidden layers is the mean; a Gaussian's spread, after it, is left out.
        self._layers = linears(self._learner.actor)[: len(recipe.actor_hidden) + 1]
        self._dtype = hidden_dtype(recipe.precision, device)
        self._cloning_updates = recipe.cloning_for(len(tasks))
        self._recogniser: dict[str, Array] = {}
        if recipe.context == "belief":
            updates = math.ceil(RECOGNITION_SHARE * (self._cloning_updates or recipe.updates))
            rows = [lesson.rows for lesson in tasks.values()]
            self._recogniser = fit_recogniser(rows, spaces, updates, self._dtype, device)

    def checkpoints(self, progress: Progress, share: float = 1) -> Iterator[MemoryPolicy]:
        """Train for a `share` of the recipe, yielding the policy at its checkpoints and its end."""
        recipe = self._recipe
        updates = math.ceil(recipe.updates * share) if recipe.algo == "cql" else 0
        counts: Iterable[int] = range(1, updates + 1)
        if recipe.anchor:
            self._clone(math.ceil(self._cloning_updates * share), progress)
            counts = annealed(self._learner.actor_optimizer, recipe.actor_learning_rate, updates)
        for done in counts:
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

    def _clone(self, total: int, progress: Progress) -> None:
        optimizer = self._learner.actor_optimizer
        optimizer.state.clear()  # at each change of loss, the last one's moments mislead
        optimizer.zero_grad()
        network = StackedMlp([[layer] for layer in self._layers], 1, self._dtype)
        for done in annealed(optimizer, CLONING_LEARNING_RATE, total):
            inputs, anchors = self._rows.cloning_batch(self._recipe.batch_size)
            outputs = network.forward(inputs).requires_grad_()
            loss = self._learner.cloning_loss(outputs[0], anchors)
            network.backward(torch.autograd.grad(loss, outputs)[0])
            optimizer.step()
            progress("cloning", done, total)
        optimizer.state.clear()

    def policy(self) -> MemoryPolicy:
        arrays = network_arrays(self._rows.mean, self._rows.scale, self._layers)
        arrays |= {RECOGNISER + name: array for name, array in self._recogniser.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise DivergedError("training diverged: the policy's weights are not finite")
        return MemoryPolicy(self._spaces, self._recipe.context, self._names, arrays)

    def agent(self) -> Agent:
        """The actor and the first critic, of a training without context."""
        policy = self.policy()
        *hidden, head = linears(self._learner.q_function[0])
        network = nn.Sequential(*(m for layer in hidden for m in (layer, nn.ReLU())), head)

        def inputs(observations: Observations) -> Tensor:
            features = torch.as_tensor(self._spaces.features(observations), device=self._device)
            return (features - self._rows.mean) / self._rows.scale

        return Agent(self._spaces, lambda seen, _: policy.predict(seen)[0], Critic(network, inputs))
