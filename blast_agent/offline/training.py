"""Training a memory policy from scratch on the kept rows. Runs only in workers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations
from blast_agent.errors import DivergedError
from blast_agent.offline.batches import TrainingRows, TrainingTask
from blast_agent.offline.cql import AnchoredCQL
from blast_agent.offline.learners import create_learner
from blast_agent.offline.networks import annealed, network_arrays
from blast_agent.offline.recognition import fit_recognition
from blast_agent.offline.transformer_training import Transformer
from blast_agent.offline.vision_training import fit_vision, seen_rows
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.policy.transformer import TransformerPolicy
from blast_agent.policy.vision import see
from blast_agent.precision import available_device, hidden_dtype
from blast_agent.selection.agent import Agent, Critic
from blast_agent.settings import Recipe
from blast_agent.stacked_mlp import StackedMlp, linears

CLONING_LEARNING_RATE = 3e-3
RESTART_SHARE = 0.25
FIRST_SHARE = 0.3  # of the cloning updates: for the convolutions, and for the belief

Progress = Callable[[str, int, int], None]


class Training(ABC):
    """Draws from torch's global generator, which the caller seeds."""

    def __init__(self, tasks: Mapping[str, TrainingTask], spaces: Spaces, recipe: Recipe):
        self._device = available_device(recipe.device)
        self._names, self._spaces, self._recipe = tuple(tasks), spaces, recipe
        self._lessons = list(tasks.values())
        self._cloning_updates = recipe.cloning_for(len(tasks))
        self._fixed: dict[str, Array] = {}  # the policy's arrays that are trained first, and once
        if spaces.has_images:
            rows = [lesson.rows for lesson in self._lessons]
            self._fixed = fit_vision(rows, spaces, self._first_updates, self._device)
            self._lessons = [
                replace(lesson, rows=seen_rows(self._fixed, spaces, lesson.rows))
                for lesson in self._lessons
            ]

    @property
    def _first_updates(self) -> int:
        return math.ceil(FIRST_SHARE * (self._cloning_updates or self._recipe.updates))

    @abstractmethod
    def checkpoints(self, progress: Progress) -> Iterator[MemoryPolicy]:
        """Train, yielding the policy at the recipe's checkpoints and at the end."""

    def _is_checkpoint(self, done: int, total: int) -> bool:
        return done < total and done % (self._recipe.checkpoint_every or total) == 0

    def _policy(self, kind: type[MemoryPolicy], arrays: dict[str, Array]) -> MemoryPolicy:
        arrays |= self._fixed
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise DivergedError("training diverged: the policy's weights are not finite")
        return kind(self._spaces, self._recipe.context, self._names, arrays)


class TransformerTraining(Training):
    def checkpoints(self, progress: Progress) -> Iterator[MemoryPolicy]:
        rows, total = [lesson.rows for lesson in self._lessons], self._recipe.updates
        transformer = Transformer(rows, self._spaces.seen, self._recipe, self._device)
        for done in transformer.updates():
            progress("transformer", done, total)
            if done == total or self._is_checkpoint(done, total):
                yield self._policy(TransformerPolicy, transformer.arrays())


class ActorTraining(Training):
    """Cloning first if the recipe is anchored, then its actor-critic or Q-learning."""

    def __init__(self, tasks: Mapping[str, TrainingTask], spaces: Spaces, recipe: Recipe):
        super().__init__(tasks, spaces, recipe)
        device, spaces = self._device, spaces.seen
        self._rows = TrainingRows(self._lessons, spaces, recipe.context, device)
        self._learner = learner = create_learner(self._rows.input_size, spaces, recipe, device)
        # Where actions are discrete, the Q-values are also the policy.
        actor = learner.q_function[0] if spaces.discrete else learner.policy
        self._optimizer = learner.q_function_optim if spaces.discrete else learner.policy_optim
        # The head after the hidden layers is the mean; a Gaussian's spread, after it, is left out.
        self._layers = linears(actor)[: len(recipe.actor_hidden) + 1]
        self._dtype = hidden_dtype(recipe.precision, device)
        if recipe.context == "belief":
            rows = [lesson.rows for lesson in self._lessons]
            self._fixed |= fit_recognition(rows, spaces, self._first_updates, self._dtype, device)

    def checkpoints(self, progress: Progress, share: float = 1) -> Iterator[MemoryPolicy]:
        recipe = self._recipe
        updates = 0 if recipe.algo == "bc" else math.ceil(recipe.updates * share)
        counts: Iterable[int] = range(1, updates + 1)
        if recipe.anchor:
            self._clone(math.ceil(self._cloning_updates * share), progress)
        if recipe.anchor or recipe.algo != "cql":
            counts = annealed(self._optimizer, recipe.actor_learning_rate, updates)
        for done in counts:
            try:
                self._learner.update(self._rows.batch(recipe.batch_size), done - 1)
            except ValueError as error:  # torch's distributions refuse NaN
                raise DivergedError(f"{recipe.algo.upper()} diverged at update {done}") from error
            progress(recipe.algo.upper(), done, updates)
            if self._is_checkpoint(done, updates):
                yield self.policy()
        yield self.policy()

    def restart(self, progress: Progress) -> MemoryPolicy:
        """Train on briefly from the full learning rate, with the other form of the anchor."""
        if isinstance(self._learner, AnchoredCQL):
            self._learner.squared = not self._learner.squared
        return list(self.checkpoints(progress, RESTART_SHARE))[-1]

    def _clone(self, total: int, progress: Progress) -> None:
        optimizer = self._optimizer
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
        return self._policy(MemoryPolicy, arrays)

    def agent(self) -> Agent:
        """The actor and the first critic, of a training without context."""
        policy = self.policy()
        *hidden, head = linears(self._learner.q_function[0])
        network = nn.Sequential(*(m for layer in hidden for m in (layer, nn.ReLU())), head)

        def inputs(observations: Observations) -> Tensor:
            seen = see(self._fixed, self._spaces, observations)
            features = torch.as_tensor(self._spaces.seen.features(seen), device=self._device)
            return (features - self._rows.mean) / self._rows.scale

        critic = Critic(network, inputs)
        return Agent(self._spaces, lambda seen, _: policy.predict(seen)[0], critic, embed=inputs)
