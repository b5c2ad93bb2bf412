"""Training a memory policy on the kept rows. Runs only in workers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from blast_agent.cuda_graphs import graphed
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions
from blast_agent.errors import DivergedError
from blast_agent.offline.batches import TrainingRows, TrainingTask
from blast_agent.offline.belief_training import fit_belief
from blast_agent.offline.continuing import take_over
from blast_agent.offline.cql import AnchoredCQL
from blast_agent.offline.learners import create_learner
from blast_agent.offline.networks import annealed_updates, mlp_arrays
from blast_agent.offline.transformer_training import Transformer
from blast_agent.offline.vision_training import encode_rows, fit_vision
from blast_agent.offline.worlds_between import worlds_of
from blast_agent.policy.belief import CHANGE_UNIT, UNLEARNED, WORLDS
from blast_agent.policy.memory_policy import MASKED, MemoryPolicy
from blast_agent.policy.transformer import TransformerPolicy
from blast_agent.policy.vision import encode_images
from blast_agent.precision import hidden_dtype
from blast_agent.recipe import Recipe
from blast_agent.selection.agent import Agent, Critic
from blast_agent.stacked_mlp import StackedMlp, linears

_CLONING_LEARNING_RATE = 3e-3
_NARROW_LEARNING_RATE = 7e-3  # a narrow actor learns best at a higher rate
_NARROW_WIDTH = 128
_RESTART_SHARE = 0.25  # of the updates of a full training
_PRETRAINING_SHARE = 0.3  # of the cloning updates, each for the convolutions and for the belief

# Called after every update with the stage's name, the updates done and their total.
Progress = Callable[[str, int, int], None]


class Training(ABC):
    """One training of a memory policy. The caller seeds torch's global generator, which it uses.

    The convolutions and the belief, where needed, are trained on construction and then frozen.
    """

    def __init__(self, tasks: Mapping[str, TrainingTask], spaces: Spaces, recipe: Recipe):
        self._device = torch.device(recipe.device)
        self._spaces = spaces
        self._recipe = recipe.sized_for(len(tasks), spaces.motors)
        self._task_names = tuple(tasks)
        self._tasks = list(tasks.values())
        effort = sum(task.effort for task in self._tasks) / len(tasks)
        usual_updates = recipe.cloning_for(len(tasks), spaces.motors)
        self._cloning_updates = round(effort * usual_updates)
        # A large body gets more cloning, which only its actor needs, and not every actor.
        self.quick_share = recipe.cloning_for(len(tasks)) / max(usual_updates, 1) or 1
        main_updates = self.quick_share * self._cloning_updates or recipe.updates
        self._pretraining_updates = math.ceil(_PRETRAINING_SHARE * main_updates)

        self._frozen_arrays: dict[str, Array] = {}
        if any(task.rows.masks is not None for task in self._tasks):
            self._frozen_arrays[MASKED] = np.ones(1, np.float32)
        if spaces.has_images:
            self._frozen_arrays |= fit_vision(
                self._rows_by_task, spaces, self._pretraining_updates, self._device
            )
            self._tasks = [
                replace(task, rows=encode_rows(self._frozen_arrays, spaces, task.rows))
                for task in self._tasks
            ]

    @abstractmethod
    def candidates(self, progress: Progress) -> Iterator[MemoryPolicy]:
        """Train, yielding the policy at the recipe's interval, if it has one, and at the end."""

    @property
    def _rows_by_task(self) -> list[Transitions]:
        return [task.rows for task in self._tasks]

    def _early_candidate_due(self, done: int, total: int) -> bool:
        interval = self._recipe.candidate_every
        if not interval:
            return False
        return done < total and done % interval == 0

    def _build_policy(
        self, policy_class: type[MemoryPolicy], arrays: dict[str, Array]
    ) -> MemoryPolicy:
        arrays = arrays | self._frozen_arrays
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise DivergedError("training diverged: the policy's weights are not finite")
        return policy_class(self._spaces, self._recipe.context, self._task_names, arrays)


class TransformerTraining(Training):
    """Trains a Decision Transformer."""

    def candidates(self, progress: Progress) -> Iterator[MemoryPolicy]:
        transformer = Transformer(self._rows_by_task, self._spaces.seen, self._recipe, self._device)
        total = self._recipe.updates
        for done in transformer.updates():
            progress("transformer", done, total)
            if done == total or self._early_candidate_due(done, total):
                yield self._build_policy(TransformerPolicy, transformer.arrays())


class ActorTraining(Training):
    """Trains an MLP actor: by cloning if the recipe has an anchor, then by offline RL.

    It starts from the `previous` policy, if given, whose tasks must be the first of `tasks`.
    """

    def __init__(
        self,
        tasks: Mapping[str, TrainingTask],
        spaces: Spaces,
        recipe: Recipe,
        previous: MemoryPolicy | None = None,
    ):
        super().__init__(tasks, spaces, recipe)
        recipe = self._recipe
        self._dtype = hidden_dtype(recipe.precision, self._device)
        self._rows = TrainingRows(self._tasks, spaces.seen, recipe.context, self._device)
        self._learner = create_learner(self._rows.input_size, spaces.seen, recipe, self._device)
        if spaces.discrete:  # the Q-values are also the policy
            actor = self._learner.q_function[0]
            self._actor_optimizer = self._learner.q_function_optim
        else:
            actor = self._learner.policy
            self._actor_optimizer = self._learner.policy_optim
        # The hidden layers and the mean. A Gaussian's log deviation comes later, and is left out.
        self._actor_layers = linears(actor)[: len(recipe.actor_hidden) + 1]
        if previous:
            take_over(self._actor_layers, self._rows.mean, self._rows.scale, previous.arrays)

        if recipe.context == "belief":
            self._frozen_arrays |= fit_belief(
                self._rows_by_task,
                spaces.seen,
                self._pretraining_updates,
                self._dtype,
                self._device,
                previous.arrays if previous else None,
            )
            unlearned = np.array([task.unlearned for task in self._tasks], np.float32)
            if unlearned.any():
                self._frozen_arrays[UNLEARNED] = unlearned
            learned = unlearned == 0
            if learned.sum() > 1 and CHANGE_UNIT in self._frozen_arrays and not spaces.discrete:
                self._frozen_arrays[WORLDS] = worlds_of(
                    self._frozen_arrays, self._rows_by_task, spaces.seen, learned
                )

    def candidates(self, progress: Progress, share: float = 1) -> Iterator[MemoryPolicy]:
        """As `Training.candidates`, for `share` of the recipe's updates."""
        recipe = self._recipe
        if recipe.anchor:
            self._clone(math.ceil(self._cloning_updates * share), progress)

        total = 0 if recipe.algo == "bc" else math.ceil(recipe.updates * share)
        stage = recipe.algo.upper()
        for done in self._offline_updates(total):
            try:
                self._learner.update(self._rows.batch(recipe.batch_size), grad_step=done - 1)
            except ValueError as error:  # torch's distributions refuse NaN
                raise DivergedError(f"{stage} diverged at update {done}") from error
            progress(stage, done, total)
            if self._early_candidate_due(done, total):
                yield self.policy()
        yield self.policy()

    def restart(self, progress: Progress) -> MemoryPolicy:
        """A warm restart: train on briefly from the full learning rate.

        With continuous actions, each restart switches between the two cloning losses.
        """
        if isinstance(self._learner, AnchoredCQL):
            self._learner.squared_error = not self._learner.squared_error
        candidates = list(self.candidates(progress, _RESTART_SHARE))
        return candidates[-1]

    def policy(self) -> MemoryPolicy:
        """A copy of the policy as it is now."""
        arrays = mlp_arrays(self._rows.mean, self._rows.scale, self._actor_layers)
        return self._build_policy(MemoryPolicy, arrays)

    def agent(self) -> Agent:
        """The actor and the first critic as an `Agent`. The recipe's context must be `none`."""
        policy = self.policy()
        *hidden_layers, head = linears(self._learner.q_function[0])
        q_network = nn.Sequential()
        for layer in hidden_layers:
            q_network.extend([layer, nn.ReLU()])
        q_network.append(head)

        def act(
            observations: Observations, deterministic: bool, action_masks: Array | None = None
        ) -> Array:
            actions, _ = policy.predict(observations, action_masks=action_masks)
            return actions

        def network_inputs(observations: Observations) -> Tensor:
            encoded = encode_images(self._frozen_arrays, self._spaces, observations)
            features = torch.as_tensor(self._spaces.seen.features(encoded), device=self._device)
            return (features - self._rows.mean) / self._rows.scale

        critic = Critic(q_network, network_inputs)
        return Agent(
            self._spaces, act, critic, embed=network_inputs, takes_masks=policy.takes_masks
        )

    def _offline_updates(self, total: int) -> Iterable[int]:
        recipe = self._recipe
        if recipe.algo == "cql" and not recipe.anchor:  # the paper's CQL has a constant rate
            return range(1, total + 1)
        return annealed_updates(self._actor_optimizer, recipe.actor_learning_rate, total)

    def _clone(self, total: int, progress: Progress) -> None:
        optimizer = self._actor_optimizer
        optimizer.state.clear()  # Adam's moments from one loss would mislead it on the next
        optimizer.zero_grad()
        network = StackedMlp.single(self._actor_layers, self._dtype)
        is_narrow = max(self._recipe.actor_hidden) <= _NARROW_WIDTH
        rate = _NARROW_LEARNING_RATE if is_narrow else _CLONING_LEARNING_RATE

        def clone_one_batch() -> None:
            inputs, labels = self._rows.cloning_batch(self._recipe.batch_size)
            outputs = network.forward(inputs).requires_grad_()
            loss = self._learner.cloning_loss(outputs[0], labels)
            (output_grad,) = torch.autograd.grad(loss, outputs)
            network.backward(output_grad)
            optimizer.step()

        update = graphed(clone_one_batch, [optimizer])
        for done in annealed_updates(optimizer, rate, total):
            update()
            progress("cloning", done, total)
        optimizer.state.clear()
