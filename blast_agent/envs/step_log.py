"""Keeping the steps that are taken in an environment, as the columns of a dataset."""

from copy import deepcopy
from typing import Any

import gymnasium

from blast_agent.data.transitions import stacked
from blast_agent.envs.description import EnvFactory

_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals")


class _Logged(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, episodes: list[list[tuple[Any, ...]]]):
        super().__init__(env)
        self._episodes = episodes

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        self._observation = deepcopy(observation)  # an environment may reuse its array
        self._steps: list[tuple[Any, ...]] = []
        self._episodes.append(self._steps)
        return observation, info

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        following, reward, terminated = deepcopy(outcome[0]), outcome[1], outcome[2]
        self._steps.append((self._observation, deepcopy(action), reward, following, terminated))
        self._observation = following
        return outcome


class StepLog:
    """Makes environments as `make_env` does, and keeps every step of them all."""

    def __init__(self, make_env: EnvFactory):
        self._make_env = make_env
        self._episodes: list[list[tuple[Any, ...]]] = []

    def __call__(self) -> Any:
        return _Logged(self._make_env(), self._episodes)

    def __len__(self) -> int:
        return sum(map(len, self._episodes))

    def columns(self) -> dict[str, Any]:
        """An episode that was left unfinished ends as if by a time limit."""
        steps = [step for episode in self._episodes for step in episode]
        columns = dict(zip(_COLUMNS, map(stacked, zip(*steps, strict=True)), strict=True))
        ends = [step is episode[-1] for episode in self._episodes for step in episode]
        return columns | {"timeouts": stacked(ends) & ~columns["terminals"].astype(bool)}
