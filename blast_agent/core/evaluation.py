"""Playing episodes. They run side by side, so the policy is called once for a step of them all."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, Protocol

import numpy as np

from blast_agent.core.workers import IN_PLACE, Workers
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, length, rows_of, stacked
from blast_agent.envs.description import EnvFactory
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.snapshot import time_limit
from blast_agent.envs.vectorised import has_masks, masks_of
from blast_agent.errors import BlastError, DivergedError, explained
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.progress import report_progress
from blast_agent.seeds import derive, generator, global_seed
from blast_agent.selection.agent import AgentSource
from blast_agent.store.records import Returns

ENDLESS_EPISODE_STEPS = 10_000  # where an environment declares no time limit
_SIDE_BY_SIDE = 20

Environments = Mapping[str, TaskEnv]  # by task name


class Policy(Protocol):
    """One whose `takes_masks` is true also gets `action_masks`, if the environment has them."""

    def predict(self, observation: Observations, state: Any, /) -> tuple[Array, Any]: ...


@dataclass(frozen=True)
class RandomPolicy:
    spaces: Spaces
    rng: np.random.Generator
    takes_masks = True

    def predict(
        self, observation: Observations, state: Any, action_masks: Array | None = None
    ) -> tuple[Array, None]:
        return self.spaces.random_actions(length(observation), self.rng, action_masks), None


@dataclass
class Episode:
    total: float = 0.0
    steps: int = 0
    success: bool | None = None  # at any step; None if the environment does not tell


def _play_side_by_side(policy: Policy, envs: list[Any], seeds: Sequence[int]) -> list[Episode]:
    observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    episodes = [Episode() for _ in envs]
    playing = list(zip(envs, episodes, strict=True))
    state = None
    if isinstance(policy, MemoryPolicy):
        policy.reset()
    limit = time_limit(envs[0]) or ENDLESS_EPISODE_STEPS
    is_masked = getattr(policy, "takes_masks", False) and has_masks(envs[0])
    for step in range(limit):
        report_progress("playing episodes", step, limit)
        masks = {"action_masks": masks_of([env for env, _ in playing])} if is_masked else {}
        actions, state = policy.predict(stacked(observations), state, **masks)
        if not np.isfinite(actions).all():
            raise DivergedError("the policy has diverged: its actions are not finite")
        observations, unfinished = [], []
        for row, (env, episode) in enumerate(playing):
            observation, reward, terminated, truncated, info = env.step(actions[row])
            episode.total += float(reward)
            episode.steps += 1
            success = info.get("success", info.get("is_success"))
            if success is not None:
                episode.success = episode.success or bool(success)
            if not (terminated or truncated):
                observations.append(observation)
                unfinished.append(row)
        if not unfinished:
            break
        if len(unfinished) < len(playing):
            playing = [playing[row] for row in unfinished]
            if state:
                state = tuple(rows_of(array, unfinished) for array in state)
    report_progress("playing episodes", limit, limit)
    return episodes


def play_episodes(
    policy: Policy, make_env: EnvFactory, count: int, seed: int, same_start: bool = False
) -> list[Episode]:
    """Episode i starts from `seed + i`, whichever policy plays it, or all start from `seed`."""
    seeds = [seed if same_start else seed + number for number in range(count)]
    with global_seed(seed), explained("evaluation failed"), ExitStack() as stack:
        envs = [stack.enter_context(make_env()) for _ in range(min(count, _SIDE_BY_SIDE))]
        episodes: list[Episode] = []
        for batch in batched(seeds, _SIDE_BY_SIDE, strict=False):
            episodes += _play_side_by_side(policy, envs[: len(batch)], batch)
    if not all(math.isfinite(episode.total) for episode in episodes):
        raise BlastError("evaluation failed: an episode's return is NaN or infinite")
    return episodes


def returns_of(policy: Policy, make_env: EnvFactory, count: int, seed: int) -> Returns:
    episodes = play_episodes(policy, make_env, count, seed)
    success = None
    if any(episode.success is not None for episode in episodes):
        success = sum(bool(episode.success) for episode in episodes) / count
    steps = sum(episode.steps for episode in episodes)
    return Returns.of([episode.total for episode in episodes], steps, success)


def play_task(
    player: MemoryPolicy | AgentSource, env: TaskEnv, episodes: int, seed: int
) -> Returns:
    policy: Policy
    if isinstance(player, MemoryPolicy):
        policy = player.as_deployed_in(env.task)
    else:
        policy = player(env.spaces, "cpu")
    return returns_of(policy, env, episodes, derive(seed, env.task))


def play_tasks(
    player: MemoryPolicy | AgentSource,
    environments: Environments,
    episodes: int,
    seed: int,
    workers: Workers = IN_PLACE,
) -> dict[str, Returns]:
    """The returns of a memory policy or a learner on each task, one task for each worker."""
    calls = [partial(play_task, player, env, episodes, seed) for env in environments.values()]
    return dict(zip(environments, workers.run_all(calls), strict=True))


def steps_in(returns: Mapping[str, Returns]) -> int:
    return sum(played.steps for played in returns.values())


def try_out(environments: Environments) -> None:
    """Take one step in each environment, so that a broken one fails before a long training."""
    for make_env in environments.values():
        with global_seed(0), make_env() as env:
            env.reset(seed=0)
            masks = masks_of([env]) if has_masks(env) else None
            env.step(make_env.spaces.random_actions(1, generator(0), masks)[0])
