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
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.progress import waiting
from blast_agent.runtime.registry import once_there_is_room, scheduler_of
from blast_agent.sb3.warm_start import distil
from blast_agent.seeds import generator
from blast_agent.selection.probes import probed_observations, spread_of
from blast_agent.store.records import Returns, Start
from blast_agent.stream.definition import Learner
from blast_agent.stream.ewc import add_importance
from blast_agent.stream.inheriting import StreamSAC
from blast_agent.stream.learners import learned_state, set_learned_state

_START_EPISODES = 3  # for each start that is tried
_RANDOM_EPISODES = 10
_REHEARSED_ROWS = 5000
_DISTILLED_STATES = 50_000
_DISTILLING_UPDATES = 4000
_LEAST_INHERITED = 0.25
_LOG_STD = -1.5
_TEMPERATURE = 0.02  # of a typical reward; SAC's usual start of 1 would drown a good policy


@dataclass
class _BeliefLog:
    """A policy that acts as `policy` does, and adds up its belief in each task."""

    policy: MemoryPolicy
    totals: Counter[str] = field(default_factory=Counter)

    def predict(self, observation: Observations, state: Any) -> tuple[Array, Any]:
        action, state = self.policy.predict(observation, state)
        self.totals.update({task: p.sum() for task, p in self.policy.believed(state).items()})
        return action, state

    @property
    def likeliest_task(self) -> str | None:
        return self.totals.most_common(1)[0][0] if self.totals else self.policy.task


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
            np.ones(count, bool),  # rows stand alone, so a return over several steps ends at each
            [{"TimeLimit.truncated": not terminal} for terminal in rows.terminals[index]],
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


def _protect_last_task(model: Any, memory: Memory, seed: int) -> None:
    """EWC: make the parameters that matter to the last visit's task costly to change."""
    tasks = {task.name: task for task in once_there_is_room(lambda: memory.tasks)}
    with scheduler_of(memory.path).folder.read() as catalog:
        name = catalog.stream_position.task or [*tasks][-1]
        rows = catalog.pool(tasks[name]).in_memory()
    add_importance(model, rows, generator(seed, "ewc"))


def _start_from_experience(
    model: Any,
    mode: str,
    carried: dict[str, Any] | None,
    memory: Memory,
    make_env: EnvFactory,
    seed: int,
) -> None:
    policy, steps = once_there_is_room(memory.policy), 0

    def play(player: Policy, episodes: int = _START_EPISODES) -> Returns:
        nonlocal steps
        played = returns_of(player, make_env, episodes, seed)
        steps += played.steps
        return played

    # A policy that must be told its task is tried with each.
    variants = [policy.for_task(t) for t in policy.tasks] if policy.context == "task" else [policy]
    logs = [_BeliefLog(variant) for variant in variants]
    means = [play(log).mean for log in logs]
    likeliest = logs[means.index(max(means))].likeliest_task
    returns, fresh = {"memory": max(means)}, deepcopy(learned_state(model))
    if mode == "auto":
        chance = play(RandomPolicy(policy.spaces, generator(seed)), _RANDOM_EPISODES)
        returns["reset"] = chance.mean + 2 * chance.standard_error
        if carried:
            set_learned_state(model, carried)
            returns["carry"] = play(_Deterministic(model)).mean

    chosen = max(returns, key=lambda start: returns[start])
    if chosen != "carry":
        set_learned_state(model, fresh)
    if chosen == "memory":
        teacher = policy.for_task(likeliest) if likeliest else policy
        _inherit(model, teacher, memory.transitions(likeliest), seed)
    if chosen != "reset" and isinstance(model, StreamSAC):
        tasks = memory.tasks
        similar = next((task for task in tasks if task.name == likeliest), tasks[-1])
        model.inherited = max(similar.normalise(returns[chosen]) or 0, _LEAST_INHERITED)

    scheduler = scheduler_of(memory.path)
    start = Start.parse(
        {"step": scheduler.clock(), "chosen": chosen, "returns": returns, "steps": steps}
    )
    with scheduler.reserved():
        once_there_is_room(lambda: scheduler.writer.commit(lambda catalog: catalog.note(start)))


def begin(
    model: Any,
    config: Learner,
    carried: dict[str, Any] | None,
    memory: Memory,
    make_env: EnvFactory,
    seed: int,
) -> None:
    """Prepare a new `model` for a visit. `carried` is the last visit's learner, if there is one.

    `auto` plays each start briefly, and takes the best that beats chance.
    """
    if config.start == "carry" and carried:
        set_learned_state(model, carried)
        if config.ewc:
            _protect_last_task(model, memory, seed)
    elif config.start in ("memory", "auto"):
        with waiting("Starting the learner from the memory"):
            _start_from_experience(model, config.start, carried, memory, make_env, seed)
