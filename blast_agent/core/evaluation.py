"""Episodes run side by side, so that the policy is called once for each step of all of them."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, each, length, rows_of, stacked
from blast_agent.envs.description import EnvFactory
from blast_agent.envs.snapshot import time_limit
from blast_agent.errors import BlastError, explained
from blast_agent.seeds import global_seed
from blast_agent.store.records import Returns

ENDLESS_EPISODE_STEPS = 10_000  # where an environment declares no time limit
_SIDE_BY_SIDE = 20


class Policy(Protocol):
    def predict(self, observation: Observations, state: Any, /) -> tuple[Array, Any]: ...


@dataclass(frozen=True)
class RandomPolicy:
    spaces: Spaces
    rng: np.random.Generator

    def predict(self, observation: Observations, state: Any) -> tuple[Array, None]:
        return self.spaces.random_actions(length(observation), self.rng), None


class Watched:
    """A policy that keeps each step's observations."""

    def __init__(self, policy: Policy):
        self._policy = policy
        self._seen: list[Observations] = []
        self.times: list[int] = []  # within their episodes

    def predict(self, observation: Observations, state: Any) -> tuple[Array, Any]:
        self._seen.append(observation)
        self.times += [0 if state is None else self.times[-1] + 1] * length(observation)
        action, state = self._policy.predict(observation, state)
        return action, state or ()

    def seen(self) -> Observations:
        return each(lambda *parts: np.concatenate(parts), *self._seen)  # type: ignore[no-any-return]


@dataclass
class Episode:
    total: float = 0.0
    steps: int = 0
    success: bool | None = None  # at any step


def play_episodes(policy: Policy, make_env: EnvFactory, count: int, seed: int) -> list[Episode]:
    """Episode i starts from `seed + i`, whichever policy plays it."""
    with global_seed(seed), ExitStack() as stack, explained("evaluation failed"):
        envs = [stack.enter_context(make_env()) for _ in range(min(count, _SIDE_BY_SIDE))]
        episodes: list[Episode] = []
        while len(episodes) < count:
            episodes += _play(policy, envs[: count - len(episodes)], seed + len(episodes))
    if not all(math.isfinite(episode.total) for episode in episodes):
        raise BlastError("evaluation failed: an episode's return is NaN or infinite")
    return episodes


def returns_of(policy: Policy, make_env: EnvFactory, count: int, seed: int) -> Returns:
    episodes = play_episodes(policy, make_env, count, seed)
    told = any(episode.success is not None for episode in episodes)
    return Returns.of(
        [episode.total for episode in episodes],
        sum(episode.steps for episode in episodes),
        sum(bool(episode.success) for episode in episodes) / count if told else None,
    )


def _play(policy: Policy, envs: list[Any], seed: int) -> list[Episode]:
    observations = [env.reset(seed=seed + i)[0] for i, env in enumerate(envs)]
    episodes = [Episode() for _ in envs]
    playing, state = list(zip(envs, episodes, strict=True)), None
    for _ in range(time_limit(envs[0]) or ENDLESS_EPISODE_STEPS):
        actions, state = policy.predict(stacked(observations), state)
        observations, going = [], []
        for row, ((env, episode), action) in enumerate(zip(playing, actions, strict=True)):
            observation, reward, terminated, truncated, info = env.step(action)
            episode.total += float(reward)
            episode.steps += 1
            if (success := info.get("success", info.get("is_success"))) is not None:
                episode.success = episode.success or bool(success)
            if not (terminated or truncated):
                observations.append(observation)
                going.append(row)
        if not going:
            break
        if len(going) < len(playing):
            playing = [playing[row] for row in going]
            state = state and tuple(rows_of(array, going) for array in state)
    return episodes
