"""How a stream's learner begins a new task: afresh, as it was, or as the memory policy."""

import math
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from blast_agent.core.evaluation import Policy, RandomPolicy, returns_of
from blast_agent.data.spaces import laid_out
from blast_agent.data.transitions import Array, Observations, Transitions, each, rows_of
from blast_agent.envs.description import EnvFactory
from blast_agent.memory import Memory
from blast_agent.pipeline.boundaries import record_event
from blast_agent.pipeline.owner import owner_of
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.sb3.warm_start import distil
from blast_agent.seeds import generator
from blast_agent.selection.probes import probed_observations, spread_of
from blast_agent.store.records import Returns, Start
from blast_agent.stream.definition import Learner
from blast_agent.stream.ewc import anchor
from blast_agent.stream.learners import StreamSAC, learned_state, set_learned_state

PROBE_EPISODES = 3
_RANDOM_EPISODES = 10
_REHEARSED_ROWS = 5000
_DISTILLED_STATES, _DISTILLING_UPDATES = 50_000, 4000
_LEAST_TRUST = 0.25
_LOG_STD = -1.5
_TEMPERATURE = 0.02  # of a typical reward; SAC's usual start of 1 would drown a good policy


@dataclass
class _Believer:
    """The memory policy, adding up which task it takes itself to be in."""

    policy: MemoryPolicy
    belief: Counter[str] = field(default_factory=Counter)

    def predict(self, observation: Observations, state: Any) -> tuple[Array, Any]:
        action, state = self.policy.predict(observation, state)
        self.belief.update({task: p.sum() for task, p in self.policy.believed(state).items()})
        return action, state

    @property
    def task(self) -> str:
        return max(self.belief, key=self.belief.__getitem__, default=self.policy.task or "")


@dataclass
class _Deterministic:
    model: Any

    def predict(self, observation: Observations, state: Any) -> tuple[Array, None]:
        return self.model.predict(observation, deterministic=True)[0], None


def _rehearse(model: Any, rows: Transitions, rng: np.random.Generator) -> None:
    """Stored rows join the empty replay buffer, where new ones soon outnumber them."""
    count = model.n_envs

    def model_input(observations: Observations) -> Any:
        return each(
            lambda a, space: laid_out(a, space.shape), observations, model.observation_space
        )

    chosen = rng.permutation(len(rows))[:_REHEARSED_ROWS]
    for index in chosen[: len(chosen) // count * count].reshape(-1, count):
        actions = rows.actions[index]
        model.replay_buffer.add(
            model_input(rows_of(rows.observations, index)),
            model_input(rows_of(rows.next_observations, index)),
            model.policy.scale_action(actions) if isinstance(model, StreamSAC) else actions,
            rows.rewards[index],
            rows.terminals[index],
            [{}] * count,
        )


def _inherit(model: Any, policy: MemoryPolicy, rows: Transitions, seed: int) -> None:
    rng = generator(seed, "inherit")
    # A history would show the displacement as a jolt, so such a policy teaches on the rows alone.
    spread = () if policy.context == "history" else spread_of(rows, policy.spaces)
    count = _DISTILLED_STATES // len(rows) if spread else 0
    around = probed_observations(rows.observations, policy.spaces, spread, count)
    states = Transitions.concatenate([rows, *(replace(rows, observations=o) for o in around)])
    distil(model, policy, states, _DISTILLING_UPDATES, rng)
    _rehearse(model, rows, rng)
    if isinstance(model, StreamSAC) and model.log_ent_coef is not None:
        log_std: Any = model.actor.log_std
        with torch.no_grad():
            log_std.weight.zero_()
            log_std.bias.fill_(_LOG_STD)
            model.log_ent_coef.fill_(math.log(_TEMPERATURE * (np.abs(rows.rewards).mean() or 1)))


def begin(
    model: Any,
    config: Learner,
    carried: dict[str, Any] | None,
    memory: Memory,
    make_env: EnvFactory,
    seed: int,
) -> None:
    """`model` is new. `auto` plays each start briefly, and takes the best that beats chance."""
    mode, owner = config.start, owner_of(memory.path)
    if mode == "carry" and carried:
        set_learned_state(model, carried)
    if config.ewc:
        owner.settle()
        with owner.folder.read() as catalog:
            last = catalog.latest_measurement("live_learner")
            task = next((t for t in catalog.tasks if last and t.name == last.current_task), None)
            anchor(model, catalog.pool(task or catalog.tasks[-1]), generator(seed, "ewc"))
    if mode in ("reset", "carry"):
        return
    policy, steps = memory.policy(), 0

    def probe(player: Policy, episodes: int = PROBE_EPISODES) -> Returns:
        nonlocal steps
        returns = returns_of(player, make_env, episodes, seed)
        steps += returns.steps
        return returns

    told = policy.tasks if policy.context == "task" else [None]
    believers = [_Believer(policy.for_task(task) if task else policy) for task in told]
    recalled, believer = max(((probe(b), b) for b in believers), key=lambda pair: pair[0].mean)
    returns, fresh = {"memory": recalled.mean}, deepcopy(learned_state(model))
    if mode == "auto":
        chance = probe(RandomPolicy(policy.spaces, generator(seed)), _RANDOM_EPISODES)
        returns["reset"] = chance.mean + 2 * chance.standard_error
        if carried:
            set_learned_state(model, carried)
            returns["carry"] = probe(_Deterministic(model)).mean
    chosen = max(returns, key=returns.__getitem__)
    if chosen != "carry":
        set_learned_state(model, fresh)
    if chosen == "memory":
        name = believer.task
        _inherit(
            model, policy.for_task(name) if name else policy, memory.transitions(name or None), seed
        )
    if chosen != "reset" and isinstance(model, StreamSAC):
        like = next((t for t in memory.tasks if t.name == believer.task), memory.tasks[-1])
        model.inherited = max(like.normalise(returns[chosen]) or 0, _LEAST_TRUST)
    start = {"step": owner.clock, "chosen": chosen, "returns": returns, "steps": steps}
    record_event(owner, Start.parse(start))
