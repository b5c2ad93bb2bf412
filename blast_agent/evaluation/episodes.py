"""Episodes run side by side, so that the policy is called once for each step of all of them."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from blast_agent.envs.description import EnvFactory
from blast_agent.envs.snapshot import time_limit
from blast_agent.errors import BlastError, explained
from blast_agent.seeds import global_seed
from blast_agent.spaces import Spaces
from blast_agent.transitions import Array, Observations, each, length, rows_of, stacked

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
    """A policy that counts its steps, and with `remember` keeps each step's observations."""

    def __init__(self, policy: Policy, remember: bool = False):
        self._policy, self._remember = policy, remember
        self._seen: list[Observations] = []
        self._times: list[int] = []
        self._time = self.steps = 0

    def predict(self, observation: Observations, state: Any) -> tuple[Array, Any]:
        self.steps += length(observation)
        if self._remember:
            self._time = 0 if state is None else self._time + 1
            self._seen.append(observation)
            self._times += [self._time] * length(observation)
        action, state = self._policy.predict(observation, state)
        return action, state or ()

    def seen(self) -> tuple[Observations, Array]:
        """Every observation, and its step within its episode."""
        return each(lambda *parts: np.concatenate(parts), *self._seen), np.array(self._times)


def episode_returns(policy: Policy, make_env: EnvFactory, episodes: int, seed: int) -> list[float]:
    """Episode i starts from `seed + i`, whichever policy plays it."""
    with global_seed(seed), ExitStack() as stack, explained("evaluation failed"):
        envs = [stack.enter_context(make_env()) for _ in range(min(episodes, _SIDE_BY_SIDE))]
        returns: list[float] = []
        while len(returns) < episodes:
            returns += _play(policy, envs[: episodes - len(returns)], seed + len(returns))
    if not np.isfinite(returns).all():
        raise BlastError("evaluation failed: an episode's return is NaN or infinite")
    return returns


def _play(policy: Policy, envs: list[Any], seed: int) -> list[float]:
    observations = [env.reset(seed=seed + i)[0] for i, env in enumerate(envs)]
    returns = [0.0] * len(envs)
    playing, state = list(range(len(envs))), None
    for _ in range(time_limit(envs[0]) or ENDLESS_EPISODE_STEPS):
        actions, state = policy.predict(stacked(observations), state)
        observations, going = [], []
        for row, (i, action) in enumerate(zip(playing, actions, strict=True)):
            observation, reward, terminated, truncated, _ = envs[i].step(action)
            returns[i] += float(reward)
            if not (terminated or truncated):
                observations.append(observation)
                going.append(row)
        if not going:
            break
        if len(going) < len(playing):
            playing = [playing[row] for row in going]
            state = state and tuple(rows_of(array, going) for array in state)
    return returns
