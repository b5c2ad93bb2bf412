"""d3rlpy's CQL (Kumar et al., 2020), with a loss term that clones the local policy's action."""

import math
from dataclasses import replace
from typing import Any

import torch
from d3rlpy.algos import CQLConfig, DiscreteCQLConfig
from d3rlpy.algos.qlearning.torch.cql_impl import CQLImpl, DiscreteCQLImpl
from d3rlpy.algos.qlearning.torch.dqn_impl import DQNLoss
from d3rlpy.models.torch import build_squashed_gaussian_distribution
from torch import Tensor
from torch.nn.functional import huber_loss

from blast_agent.data.spaces import Spaces
from blast_agent.offline.batches import BatchWithLabels
from blast_agent.offline.networks import (
    FusedAdam,
    MixedPrecisionEncoders,
    build_learner,
    choice_loss,
)
from blast_agent.precision import hidden_dtype
from blast_agent.recipe import Recipe
from blast_agent.stacked_mlp import StackedMlp

# d3rlpy's defaults for these suit runs a hundred times longer than ours.
SHORT_RUN_TAU = 0.05
_SHORT_RUN_OPTIONS = {
    "initial_temperature": 0.01,
    "critic_learning_rate": 1e-3,
    "tau": SHORT_RUN_TAU,
}
_DISCRETE_TARGET_INTERVAL = 50

_ROWS_PER_PASS = 2048  # few enough for the critics' activations to stay in the CPU's cache
_DISTANCE_EPSILON = 1e-4  # keeps the square root's gradient finite at zero


class AnchoredCQL(CQLImpl):  # type: ignore[misc]
    """CQL for continuous actions. `create_cql` sets the attributes."""

    anchor: float  # the weight of the cloning loss
    squared_error: bool  # whether that loss is the squared error or the Euclidean distance
    critics: StackedMlp

    def cloning_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean error of (N, action_size) actor outputs, which are given before their tanh.

        The squared error hedges where tasks conflict. The distance follows each task more closely.
        """
        error: Tensor = (outputs.tanh() - labels).square().sum(1)
        if self.squared_error:
            return error.mean()
        return (error + _DISTANCE_EPSILON).sqrt().mean()

    def compute_actor_loss(self, batch: BatchWithLabels, action: Any) -> Any:
        # The actor's step needs no gradient for the critics' weights.
        self._modules.q_funcs.requires_grad_(False)
        losses = super().compute_actor_loss(batch, action)
        self._modules.q_funcs.requires_grad_(True)
        if not self.anchor:
            return losses
        # As in TD3+BC, dividing by the size of Q makes one anchor suit every reward scale.
        q_size = losses.actor_loss.detach().abs().clamp(min=1)
        cloning_loss = self.cloning_loss(self.policy(batch.cloning_inputs).mu, batch.labels)
        return replace(losses, actor_loss=losses.actor_loss / q_size + self.anchor * cloning_loss)

    @torch.no_grad()
    def update_critic(self, batch: BatchWithLabels) -> dict[str, float]:
        """d3rlpy's critic update, with the gradient computed by hand.

        The loss is (Q − target)² + weight × (logsumexp of Q over sampled actions − Q), where the
        plain Q is that of the logged action, and the logsumexp is importance-weighted.
        """
        states = batch.observations
        batch_size = len(batch.actions)
        targets = batch.rewards + self._gamma * self.compute_target(batch) * (1 - batch.terminals)
        sampled_actions, log_densities = self._sample_actions(batch)
        actions = torch.cat([batch.actions[:, None], sampled_actions], 1)  # the logged one first
        actions_per_state = actions.shape[1]
        inputs = torch.cat([states[:, None].expand(-1, actions_per_state, -1), actions], 2)

        states_per_pass = max(_ROWS_PER_PASS // actions_per_state, 1)
        if states.is_cuda:
            states_per_pass = batch_size
        weight = self._conservative_weight
        for start in range(0, batch_size, states_per_pass):
            part = slice(start, start + states_per_pass)
            values = self.critics.forward(inputs[part].flatten(0, 1))
            critic_count = len(values)
            values = values.view(critic_count, -1, actions_per_state)
            logged_grad = 2 * (values[..., :1] - targets[part]) - weight
            sampled_grad = weight * (values[..., 1:] - log_densities[part]).softmax(2)
            grad = torch.cat([logged_grad, sampled_grad], 2).div_(batch_size)
            self.critics.backward(grad.view(critic_count, -1, 1), accumulate=start > 0)
        self._modules.critic_optim.step()
        return {}

    def _sample_actions(self, batch: BatchWithLabels) -> tuple[Tensor, Tensor]:
        """(N, 3K, action_size) actions and their (N, 3K) log densities.

        K come from the policy in the state, K from it in the next state, and K are uniform.
        """
        current, current_log_densities = self._sample_policy(batch.observations)
        following, following_log_densities = self._sample_policy(batch.next_observations)
        uniform = current.new_empty(current.shape).uniform_(-1, 1)
        uniform_log_density = self._action_size * math.log(0.5)
        log_densities = [
            current_log_densities,
            following_log_densities,
            torch.full_like(current_log_densities, uniform_log_density),
        ]
        return torch.cat([current, following, uniform], 1), torch.cat(log_densities, 1)[..., 0]

    def _sample_policy(self, states: Tensor) -> tuple[Tensor, Tensor]:
        distribution = build_squashed_gaussian_distribution(self.policy(states))
        actions, log_densities = distribution.sample_n_with_log_prob(self._n_action_samples)
        return actions, log_densities


class AnchoredDiscreteCQL(DiscreteCQLImpl):  # type: ignore[misc]
    """CQL for discrete actions. The Q-values are the policy, so cloning treats them as logits."""

    anchor: float  # the weight of the cloning loss
    spaces: Spaces

    def cloning_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return choice_loss(self.spaces, outputs, labels)

    def cql_losses(self, batch: BatchWithLabels, next_values: Tensor) -> Any:
        return super().compute_loss(batch, next_values)

    def compute_loss(self, batch: BatchWithLabels, q_tpn: Tensor) -> Any:
        losses = self.cql_losses(batch, q_tpn)
        if not self.anchor:
            return losses
        network = self.q_function[0]
        values = network(batch.observations).q_value
        cloning_loss = self.cloning_loss(network(batch.cloning_inputs).q_value, batch.labels)
        q_size = values.detach().abs().mean().clamp(min=1)
        return replace(losses, loss=losses.loss / q_size + self.anchor * cloning_loss)


class AnchoredMultiDiscreteCQL(AnchoredDiscreteCQL):
    """For actions of several entries. Q is a sum over the entries (Sunehag et al., 2018).

    Its maximum and its logsumexp over all actions are then sums too.
    """

    def _values(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """(N, 1), from (N, action_size) outputs and (N, entries) actions."""
        columns = self.spaces.choice_columns(outputs)
        chosen = [own.gather(1, actions[:, [i]]) for i, own in enumerate(columns)]
        return torch.stack(chosen).sum(0)

    @torch.no_grad()
    def compute_target(self, batch: BatchWithLabels) -> Tensor:
        outputs = self.q_function[0](batch.next_observations).q_value
        target_outputs = self._modules.targ_q_funcs[0](batch.next_observations).q_value
        return self._values(target_outputs, self.spaces.decode_actions(outputs, torch))

    def cql_losses(self, batch: BatchWithLabels, next_values: Tensor) -> Any:
        outputs = self.q_function[0](batch.observations).q_value
        values = self._values(outputs, batch.actions.long())
        targets = batch.rewards + self._gamma * next_values * (1 - batch.terminals)
        columns = self.spaces.choice_columns(outputs)
        logsumexp = sum(own.logsumexp(1, keepdim=True) for own in columns)
        return DQNLoss(huber_loss(values, targets) + self._alpha * (logsumexp - values).mean())


def create_cql(
    input_size: int, spaces: Spaces, recipe: Recipe, device: torch.device
) -> AnchoredCQL | AnchoredDiscreteCQL:
    """An untrained learner of the class that suits the actions."""
    dtype = hidden_dtype(recipe.precision, device)
    make_config = _discrete_config if spaces.discrete else _continuous_config
    learner: AnchoredCQL | AnchoredDiscreteCQL = build_learner(
        make_config(recipe, dtype), input_size, spaces.action_size, device
    )
    # d3rlpy offers no way to choose the class that it builds. Ours have no constructor of their
    # own, so the class of the finished object can be swapped.
    if spaces.discrete:
        learner.__class__ = (
            AnchoredMultiDiscreteCQL if spaces.action_choices else AnchoredDiscreteCQL
        )
        learner.spaces = spaces
    else:
        learner.__class__ = AnchoredCQL
        # Tasks conflict where the actor cannot tell them apart.
        learner.squared_error = recipe.context in ("none", "history")
        learner.critics = StackedMlp.of(learner.q_function, dtype)
    learner.anchor = recipe.anchor
    return learner


def _discrete_config(recipe: Recipe, dtype: torch.dtype) -> Any:
    return DiscreteCQLConfig(
        learning_rate=recipe.actor_learning_rate,
        encoder_factory=MixedPrecisionEncoders(recipe.actor_hidden, dtype),
        optim_factory=FusedAdam(),
        target_update_interval=_DISCRETE_TARGET_INTERVAL,
    )


def _continuous_config(recipe: Recipe, dtype: torch.dtype) -> Any:
    is_short_run = recipe.anchor != 0 or recipe.algo == "plain-cql"
    options = _SHORT_RUN_OPTIONS if is_short_run else {}
    return CQLConfig(
        actor_learning_rate=recipe.actor_learning_rate,
        alpha_learning_rate=0.0,  # no Lagrange tuning, as in d3rlpy's reproduction of CQL
        n_action_samples=recipe.action_samples,
        actor_encoder_factory=MixedPrecisionEncoders(recipe.actor_hidden, dtype),
        critic_encoder_factory=MixedPrecisionEncoders(recipe.critic_hidden, dtype),
        actor_optim_factory=FusedAdam(),
        critic_optim_factory=FusedAdam(),
        **options,
    )
