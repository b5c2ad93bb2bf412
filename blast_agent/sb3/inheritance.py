"""Starting a learner from the memory policy, or from an archived one."""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.utils import ConstantSchedule
from torch import nn

from blast_agent.data.spaces import laid_out
from blast_agent.data.transitions import Array, Observations, Transitions, each, rows_of
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.protected_actor import StreamSAC
from blast_agent.sb3.warm_start import Demonstrations, distil
from blast_agent.seeds import generator

_REHEARSED_ROWS = 5000
_DISTILLING_UPDATES = 4000
_LEAST_INHERITED = 0.25
_LOG_STD = -1.5
_TEMPERATURE = 0.02  # of a typical reward; SAC's usual start of 1 would drown a good policy


def _fill_buffer(model: Any, rows: Transitions, ends: Array) -> None:
    """Each environment's part of the buffer gets a stretch of `rows`. Returns stop at `ends`."""
    count = model.n_envs

    def model_input(observations: Observations) -> Any:
        return each(
            lambda a, space: laid_out(a, space.shape), observations, model.observation_space
        )

    stretches = np.arange(len(rows) // count * count).reshape(count, -1)
    ends = ends | np.isin(np.arange(len(rows)), stretches[:, -1:])
    for index in stretches.T:
        actions = rows.actions[index]
        model.replay_buffer.add(
            model_input(rows_of(rows.observations, index)),
            model_input(rows_of(rows.next_observations, index)),
            model.policy.scale_action(actions) if hasattr(model, "actor") else actions,
            rows.rewards[index],
            ends[index],
            [{"TimeLimit.truncated": cut} for cut in ends[index] & ~rows.terminals[index]],
        )


def resume_from(model: Any, agent: AgentSnapshot, rows: Transitions) -> None:
    """Give a new learner the networks and the whole local buffer of one of its own kind."""
    agent.load_into(model)
    goes_on = (np.diff(rows.episodes) == 0) & (np.diff(rows.steps) == 1)
    _fill_buffer(model, rows, ends=~np.append(goes_on, False))
    model.learning_starts = 0
    # Schedules go by the updates so far.
    model._n_updates = (
        len(rows) * model.gradient_steps // model.train_freq.frequency // model.n_envs
    )
    if isinstance(model, DQN):
        model.exploration_schedule = ConstantSchedule(model.exploration_final_eps)


def inherit(model: Any, shown: Demonstrations, rows: Transitions, seed: int) -> None:
    """Make a new learner act as it is shown, and give it some of `rows` to rehearse."""
    rng = generator(seed, "inherit")
    distil(model, shown, _DISTILLING_UPDATES, rng)
    rehearse(model, rows, _REHEARSED_ROWS, rng)
    if isinstance(model, StreamSAC):
        explore_gently(model, rows)


def rehearse(model: Any, rows: Transitions, count: int, rng: np.random.Generator) -> None:
    """Put a sample of `rows` in the replay buffer, where each stands alone."""
    sample = rows[rng.permutation(len(rows))[:count]]
    _fill_buffer(model, sample, ends=np.ones(len(sample), bool))


@torch.no_grad()
def explore_gently(model: Any, rows: Transitions) -> None:
    """The exploration that suits a new learner would drown a good actor."""
    if hasattr(model, "exploration_final_eps"):
        model.exploration_initial_eps = model.exploration_final_eps
        model.exploration_schedule = ConstantSchedule(model.exploration_final_eps)
    if getattr(model, "log_ent_coef", None) is not None:
        model.log_ent_coef.fill_(math.log(_TEMPERATURE * (np.abs(rows.rewards).mean() or 1)))
    log_std = getattr(getattr(model, "actor", model.policy), "log_std", None)
    if isinstance(log_std, nn.Linear):
        log_std.weight.zero_()
        log_std.bias.fill_(_LOG_STD)
    elif log_std is not None and not model.use_sde:  # on-policy, in the actions' own units
        half_range = (model.action_space.high - model.action_space.low).ravel() / 2
        log_std.copy_(log_std.new_tensor(np.log(half_range) + _LOG_STD))


def protect(model: Any, normalised_return: float | None) -> None:
    """Keep an inherited actor from its new critics, and for longer if it is good."""
    if isinstance(model, StreamSAC):
        model.inherited = max(normalised_return or 0, _LEAST_INHERITED)
