"""d3rlpy's CQL, with a loss term that also clones the local policy's action."""

import math
from dataclasses import replace
from typing import Any

import torch
from d3rlpy.algos import CQLConfig, DiscreteCQLConfig
from d3rlpy.algos.qlearning.torch.cql_impl import CQLImpl, DiscreteCQLImpl
from d3rlpy.models.torch import build_squashed_gaussian_distribution
from torch import Tensor
from torch.nn.functional import cross_entropy

from blast_agent.data.spaces import Spaces
from blast_agent.offline.batches import AnchoredBatch
from blast_agent.offline.networks import FusedAdam, MixedPrecisionEncoders, implementation
from blast_agent.precision import hidden_dtype
from blast_agent.settings import Recipe
from blast_agent.stacked_mlp import StackedMlp

# d3rlpy's defaults for these suit runs a hundred times longer than ours.
SHORT_RUN_TAU = 0.05
_SHORT_RUN = {"initial_temperature": 0.01, "critic_learning_rate": 1e-3, "tau": SHORT_RUN_TAU}
_DISCRETE_TARGET_INTERVAL = 50
_ROWS_PER_PASS = 2048


class AnchoredCQL(CQLImpl):  # type: ignore[misc]
    anchor: float
    critics: StackedMlp
    squared: bool

    def cloning_loss(self, outputs: Tensor, anchors: Tensor) -> Tensor:
        """Squared, it hedges where tasks conflict; unsquared, it follows each more closely."""
        error: Tensor = (outputs.tanh() - anchors).square().sum(1)
        return (error if self.squared else (error + 1e-4).sqrt()).mean()

    @torch.no_grad()
    def update_critic(self, batch: AnchoredBatch) -> dict[str, float]:
        """d3rlpy's gradient, a few states at a time so that their activations stay in cache."""
        states, count = batch.observations, len(batch.actions)
        targets = batch.rewards + self._gamma * self.compute_target(batch) * (1 - batch.terminals)
        actions, log_densities = self._proposals(batch)
        actions = torch.cat([batch.actions[:, None], actions], 1)
        inputs = torch.cat([states[:, None].expand(-1, actions.shape[1], -1), actions], 2)
        step = count if states.is_cuda else max(_ROWS_PER_PASS // actions.shape[1], 1)
        for start in range(0, count, step):
            part = slice(start, start + step)
            values = self.critics.forward(inputs[part].flatten(0, 1))
            values = values.view(len(values), -1, actions.shape[1])
            # Of the loss (Q − target)² + weight × (logsumexp over proposals − Q).
            logged = 2 * (values[..., :1] - targets[part]) - self._conservative_weight
            proposed = self._conservative_weight * (values[..., 1:] - log_densities[part]).softmax(
                2
            )
            grad = torch.cat([logged, proposed], 2).div_(count).view(len(values), -1, 1)
            self.critics.backward(grad, accumulate=start > 0)
        self._modules.critic_optim.step()
        return {}

    def _proposals(self, batch: AnchoredBatch) -> tuple[Tensor, Tensor]:
        """(N, 3K, A) actions from the policy now, next and at random, and their log densities."""
        draws = [
            build_squashed_gaussian_distribution(self.policy(states)).sample_n_with_log_prob(
                self._n_action_samples
            )
            for states in (batch.observations, batch.next_observations)
        ]
        actions, log_densities = draws[0]
        uniform = actions.new_empty(actions.shape).uniform_(-1, 1)
        draws.append((uniform, torch.full_like(log_densities, self._action_size * math.log(0.5))))
        return torch.cat([a for a, _ in draws], 1), torch.cat([d for _, d in draws], 1)[..., 0]

    def compute_actor_loss(self, batch: AnchoredBatch, action: Any) -> Any:
        # The actor's step needs no gradient for the critics' weights.
        self._modules.q_funcs.requires_grad_(False)
        losses = super().compute_actor_loss(batch, action)
        self._modules.q_funcs.requires_grad_(True)
        if not self.anchor:
            return losses
        # As in TD3+BC, dividing by the size of Q makes one anchor weight suit every reward scale.
        size = losses.actor_loss.detach().abs().clamp(min=1)
        cloning = self.cloning_loss(self.policy(batch.anchor_inputs).mu, batch.anchors)
        return replace(losses, actor_loss=losses.actor_loss / size + self.anchor * cloning)


class AnchoredDiscreteCQL(DiscreteCQLImpl):  # type: ignore[misc]
    """The Q-values are also the policy, so the anchor treats them as logits."""

    anchor: float

    def cloning_loss(self, outputs: Tensor, anchors: Tensor) -> Tensor:
        return cross_entropy(outputs, anchors)

    def compute_loss(self, batch: AnchoredBatch, q_tpn: Tensor) -> Any:
        losses = super().compute_loss(batch, q_tpn)
        if not self.anchor:
            return losses
        network = self.q_function[0]
        values = network(batch.observations).q_value
        cloning = self.cloning_loss(network(batch.anchor_inputs).q_value, batch.anchors)
        size = values.detach().abs().mean().clamp(min=1)
        return replace(losses, loss=losses.loss / size + self.anchor * cloning)


def create_cql(
    input_size: int, spaces: Spaces, recipe: Recipe, device: torch.device
) -> AnchoredCQL | AnchoredDiscreteCQL:
    dtype = hidden_dtype(recipe.precision, device)
    encoders = MixedPrecisionEncoders(recipe.actor_hidden, dtype)
    config: Any
    if spaces.discrete:
        config = DiscreteCQLConfig(
            learning_rate=recipe.actor_learning_rate,
            encoder_factory=encoders,
            optim_factory=FusedAdam(),
            target_update_interval=_DISCRETE_TARGET_INTERVAL,
        )
    else:
        config = CQLConfig(
            actor_learning_rate=recipe.actor_learning_rate,
            alpha_learning_rate=0.0,  # no Lagrange tuning, as in d3rlpy's reproduction of CQL
            n_action_samples=recipe.action_samples,
            actor_encoder_factory=encoders,
            critic_encoder_factory=MixedPrecisionEncoders(recipe.critic_hidden, dtype),
            actor_optim_factory=FusedAdam(),
            critic_optim_factory=FusedAdam(),
            **_SHORT_RUN if recipe.anchor or recipe.algo == "plain-cql" else {},
        )
    # d3rlpy names the class of its implementation inside a long constructor; ours only
    # overrides methods, so the finished object is adopted instead of being built a second way.
    learner: AnchoredCQL | AnchoredDiscreteCQL = implementation(
        config, input_size, spaces.action_size, device
    )
    learner.__class__ = AnchoredDiscreteCQL if spaces.discrete else AnchoredCQL
    learner.anchor = recipe.anchor
    if not spaces.discrete:
        learner.squared = recipe.context in ("none", "history")
        learner.critics = StackedMlp.of(learner.q_function, dtype)
    return learner
