"""Teaching an SB3 model's actor what the memory policy does, as a start for further training.

The weights cannot simply be copied: the memory policy has inputs and scaling of its own.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, mse_loss

from blast_agent.data.transitions import Transitions, rows_of
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.sb3.normalisation import Normalisation

_BATCH_SIZE = 256
_LEARNING_RATE = 2e-3


def _outputs(network: Any, observations: Any, discrete: bool) -> Any:
    """Actions, or for discrete ones their logits."""
    if not discrete:
        return network._predict(observations, deterministic=True)
    if hasattr(network, "q_net"):
        return network.q_net(observations)
    if hasattr(network, "quantile_net"):
        return network.quantile_net(observations).mean(1)
    return network.get_distribution(observations).distribution.logits


def distil(
    model: Any, policy: MemoryPolicy, rows: Transitions, updates: int, rng: np.random.Generator
) -> None:
    network, spaces = model.policy, policy.spaces
    actions = policy.act_on(rows)
    if not spaces.discrete and network.squash_output:
        actions = spaces.encode_actions(actions)
    targets = torch.as_tensor(actions, device=model.device)
    observations = rows.observations
    if normaliser := model.get_vec_normalize_env():
        # Fresh statistics would change at once, and with them what the actor's inputs mean.
        moments = getattr(normaliser, "obs_rms", {})
        for key, moment in (moments if isinstance(moments, dict) else {None: moments}).items():
            moment.update(observations if key is None else observations[key])
        observations = (Normalisation.of(normaliser) or (lambda same: same))(observations)
    inputs = network.obs_to_tensor(observations)[0]

    network.set_training_mode(False)
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        batch = torch.as_tensor(rng.integers(len(rows), size=_BATCH_SIZE))
        outputs = _outputs(network, rows_of(inputs, batch), spaces.discrete)
        optimizer.zero_grad()
        if spaces.discrete:
            torch.autograd.backward(cross_entropy(outputs, targets[batch]))
        else:
            torch.autograd.backward(mse_loss(outputs, targets[batch].view_as(outputs)))
        optimizer.step()
        schedule.step()
    for name in ("actor", "q_net", "quantile_net"):
        if target := getattr(network, f"{name}_target", None):
            target.load_state_dict(getattr(network, name).state_dict())
