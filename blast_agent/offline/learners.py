"""The offline learner that a recipe names."""

from typing import Any

import torch
from d3rlpy.algos import IQLConfig, TD3PlusBCConfig

from blast_agent.data.spaces import Spaces
from blast_agent.offline.cql import SHORT_RUN_TAU, create_cql
from blast_agent.offline.networks import FusedAdam, MixedPrecisionEncoders, build_learner
from blast_agent.precision import hidden_dtype
from blast_agent.recipe import Recipe


def create_learner(input_size: int, spaces: Spaces, recipe: Recipe, device: torch.device) -> Any:
    """An untrained learner. IQL and TD3+BC are d3rlpy's own; the other algorithms use CQL's."""
    if recipe.algo not in ("iql", "td3+bc"):
        return create_cql(input_size, spaces, recipe, device)
    spaces.require_algo(recipe.algo)
    dtype = hidden_dtype(recipe.precision, device)
    critic_encoders = MixedPrecisionEncoders(recipe.critic_hidden, dtype)
    shared = {
        "actor_learning_rate": recipe.actor_learning_rate,
        "critic_learning_rate": recipe.actor_learning_rate,
        "actor_encoder_factory": MixedPrecisionEncoders(recipe.actor_hidden, dtype),
        "critic_encoder_factory": critic_encoders,
        "actor_optim_factory": FusedAdam(),
        "critic_optim_factory": FusedAdam(),
    }
    if recipe.algo == "iql":
        config = IQLConfig(value_encoder_factory=critic_encoders, **shared)
    else:
        config = TD3PlusBCConfig(tau=SHORT_RUN_TAU, **shared)
    return build_learner(config, input_size, spaces.action_size, device)
