"""Starting a user's own SB3 model from the memory, so that further training does not undo it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import ConstantSchedule
from torch.nn.functional import mse_loss
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from blast_agent.data.transitions import Transitions, rows_of
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.progress import report_progress
from blast_agent.sb3.inheritance import explore_gently, inherit, rehearse
from blast_agent.sb3.protected_actor import StreamSAC
from blast_agent.sb3.warm_start import (
    BATCH_SIZE,
    Demonstrations,
    actor_optimizer,
    as_inputs,
    copy_to_target_networks,
    distil,
)
from blast_agent.seeds import generator

_REHEARSED_ROWS = 20_000
_START_UPDATES = 2000
_CRITIC_LEARNING_RATE = 2e-3
_CRITIC_TAU = 0.1  # values propagate one step in about 1/τ updates
_UPDATES_PER_TARGET = 10  # the same, for targets that are copied whole

# The first weight of the anchor, in the units of each kind of loss.
_ANCHOR_PER_VALUE = 1.0  # times the size of Q, as in TD3+BC
_ANCHOR_OF_Q_LEARNING = 1.0
_ANCHOR_OF_POLICY_GRADIENT = 10.0
_ANCHOR_HALF_LIFE = 8000  # steps
_ANCHORED_STEPS = 100_000

_anchors: WeakKeyDictionary[Optimizer, RemovableHandle] = WeakKeyDictionary()


def initialise(
    model: Any,
    teachers: Sequence[tuple[MemoryPolicy, Transitions]],
    pool: Transitions,
    updates: int,
    seed: int,
) -> None:
    """Each of `teachers` is a policy and the rows to show its actions in. `pool` is rehearsed."""
    rng, shown = generator(seed, "initialise"), Demonstrations.of(teachers)
    distil(model, shown, updates, rng)
    anchor = _Anchor(model, shown, _anchor_weight(model, pool), rng)
    optimizer = actor_optimizer(model)
    if earlier := _anchors.get(optimizer):
        earlier.remove()
    _anchors[optimizer] = optimizer.register_step_pre_hook(anchor.add_gradient)
    prepare_for_training(model, pool, shown, updates, rng)


def start_from(
    model: Any, policy: MemoryPolicy, rows: Transitions, seed: int, *also_shown: Transitions
) -> None:
    """Make the learner of a stream or of `adapt` act as `policy` does around `rows`.

    `rows` are of the learner's own world, and are rehearsed. `also_shown` only add states.
    """
    teachers = [(policy, shown) for shown in (rows, *also_shown)]
    if isinstance(model, StreamSAC | DQN):  # quicker, as these need no fitted critics
        inherit(model, Demonstrations.of(teachers), rows, seed)
    else:
        initialise(model, teachers, rows, _START_UPDATES, seed)


def prepare_for_training(
    model: Any, pool: Transitions, shown: Demonstrations, updates: int, rng: np.random.Generator
) -> None:
    """Give a model whose actor is ready its exploration, its critics and rows to rehearse."""
    explore_gently(model, pool)
    if not isinstance(model, OffPolicyAlgorithm):
        _fit_values(model, pool, shown, updates, rng)
        return
    # These buffers need whole episodes, and stored rows stand alone.
    if isinstance(model.replay_buffer, HerReplayBuffer) or model.optimize_memory_usage:
        return
    rehearse(model, pool, min(_REHEARSED_ROWS, model.buffer_size), rng)
    model.learning_starts = 0  # the actor collects better first steps than random actions do
    with _own_training(model):
        for done in range(0, updates, _UPDATES_PER_TARGET):
            report_progress("fitting critics", done, updates)
            model.train(_UPDATES_PER_TARGET, BATCH_SIZE)
            copy_to_target_networks(model.policy)
    report_progress("fitting critics", updates, updates)


def _anchor_weight(model: Any, rows: Transitions) -> float:
    if not isinstance(model, OffPolicyAlgorithm):
        return _ANCHOR_OF_POLICY_GRADIENT
    if not hasattr(model, "actor"):
        return _ANCHOR_OF_Q_LEARNING
    normaliser = model.get_vec_normalize_env()
    reward = float(np.abs(rows.rewards).mean())
    value = reward * min(1 / max(1 - model.gamma, 1e-6), int(rows.steps.max()) + 1)
    return _ANCHOR_PER_VALUE * (1 if normaliser and normaliser.norm_reward else value)


class _Anchor:
    """Adds a fading cloning loss to each of the actor's updates, as new critics would undo it."""

    def __init__(self, model: Any, shown: Demonstrations, weight: float, rng: np.random.Generator):
        self._model, self._shown, self._weight, self._rng = model, shown, weight, rng
        self._steps, self._model_steps = 0, model.num_timesteps

    def add_gradient(self, *_: Any) -> None:
        now = self._model.num_timesteps  # which each `learn()` may set back to zero
        self._steps += now - self._model_steps if now >= self._model_steps else now
        self._model_steps = now
        if self._steps >= _ANCHORED_STEPS:
            return
        weight = self._weight * 0.5 ** (self._steps / _ANCHOR_HALF_LIFE)
        parameters = [one for one in self._model.policy.parameters() if one.requires_grad]
        with torch.enable_grad():
            loss = weight * self._shown.loss(self._model, self._rng)
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None and parameter.grad is not None:
                parameter.grad.add_(gradient)


def _zero_gradients(optimizer: Optimizer, *_: Any) -> None:
    optimizer.zero_grad(set_to_none=False)


@contextmanager
def _own_training(model: Any) -> Iterator[None]:
    """Lets the model's own `train` fit its critics quickly, with any separate actor frozen."""
    hurried = {
        "tau": _CRITIC_TAU,
        "lr_schedule": ConstantSchedule(_CRITIC_LEARNING_RATE),
        "_logger": Logger(None, []),
        "_n_updates": 0,
    }
    usual = {name: vars(model)[name] for name in hurried if name in vars(model)}
    optimizers = [model.actor.optimizer] if hasattr(model, "actor") else []
    optimizers += filter(None, [getattr(model, "ent_coef_optimizer", None)])
    vars(model).update(hurried)
    try:
        with ExitStack() as hooks:
            for optimizer in optimizers:
                optimizer.state = defaultdict(dict)  # momentum would move it without a gradient
                hooks.enter_context(optimizer.register_step_pre_hook(_zero_gradients))
            yield
    finally:
        del model._logger
        vars(model).update(usual)
        for optimizer in optimizers:
            optimizer.state = defaultdict(dict)  # Adam would take a long run of zeros for calm


def _fit_values(
    model: Any, rows: Transitions, shown: Demonstrations, updates: int, rng: np.random.Generator
) -> None:
    """Temporal-difference learning of an on-policy model's value head, on the logged steps."""
    network = model.policy
    parameters = [*network.mlp_extractor.value_net.parameters(), *network.value_net.parameters()]
    optimizer = torch.optim.Adam(parameters, _CRITIC_LEARNING_RATE)
    rewards, normaliser = rows.rewards, model.get_vec_normalize_env()
    if normaliser and normaliser.norm_reward:  # whose scale is only known once training begins
        return
    for _ in range(updates):
        batch = rng.integers(len(rows), size=BATCH_SIZE)
        now, later = (
            network.predict_values(as_inputs(model, rows_of(column, batch), shown.spaces))[:, 0]
            for column in (rows.observations, rows.next_observations)
        )
        discounts = later.new_tensor(model.gamma * ~rows.terminals[batch])
        loss = mse_loss(now, later.new_tensor(rewards[batch]) + discounts * later.detach())
        network.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
