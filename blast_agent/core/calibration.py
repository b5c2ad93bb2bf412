"""Calibration: a gain and an offset for each motor's action, found by an evolution strategy.

A body that never falls gains little from other tasks' actions, and much from these. They are too
many for GP-UCB, and a generation's episodes are quick, as they run side by side.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from blast_agent.core.evaluation import play_episodes
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations
from blast_agent.envs.description import EnvFactory
from blast_agent.seeds import derive, generator
from blast_agent.selection.agent import Agent
from blast_agent.store.records import TaskRecord

_PAIRS = 6  # of opposite changes in a generation. The better half of them all leads to the next
_FIRST_DEVIATION = 0.15  # for actions in [-1, 1]
_DEVIATION_DECAY = 0.95  # in each generation
_MOST_GENERATIONS = 24
_FRUITLESS_GENERATIONS = 3  # in a row, after which the search gives up


def calibrated(actions: Array, calibration: Array, spaces: Spaces) -> Array:
    """`calibration` is (2, motors), or that for each action: each gain less 1, and each offset."""
    gains, offsets = 1 + calibration[..., 0, :], calibration[..., 1, :]
    encoded = (gains * spaces.encode_actions(actions) + offsets).clip(-1, 1)
    return np.asarray(spaces.decode_actions(encoded.astype(np.float32), np))


@dataclass(frozen=True)
class _Generation:
    """A policy whose episodes each have their own calibration, which is their state."""

    agent: Agent
    calibrations: Array

    def predict(
        self, observation: Observations, state: tuple[Array] | None
    ) -> tuple[Array, tuple[Array]]:
        (calibrations,) = state or (self.calibrations,)
        actions = calibrated(self.agent.act(observation), calibrations, self.agent.spaces)
        return actions, (calibrations,)


@dataclass(frozen=True)
class CalibrationSearch:
    """A search in one world, between two of its generations."""

    calibration: Array  # the best guess so far
    seed: int
    generations: int = 0
    fruitless: int = 0  # the latest generations in which nothing clearly beat the plain actions
    steps: int = 0  # of the simulator

    @classmethod
    def begin(cls, spaces: Spaces, seed: int) -> Self:
        return cls(np.zeros((2, spaces.action_size)), seed)

    @property
    def gave_up(self) -> bool:
        return self.fruitless >= _FRUITLESS_GENERATIONS

    @property
    def is_over(self) -> bool:
        return self.gave_up or self.generations >= _MOST_GENERATIONS

    def advanced(
        self, agent: Agent, make_env: EnvFactory, task: TaskRecord, least_gain: float
    ) -> Self:
        """After one more generation. `least_gain` is in relative return."""
        seed = derive(self.seed, "calibration", self.generations)
        deviation = _FIRST_DEVIATION * _DEVIATION_DECAY**self.generations
        changes = generator(seed).normal(0, deviation, (_PAIRS, *self.calibration.shape))
        tried = self.calibration + np.concatenate([changes, -changes])
        plain = np.zeros_like(tried[:1])
        players = _Generation(agent, np.concatenate([plain, tried]))
        episodes = play_episodes(players, make_env, 1 + len(tried), seed, same_start=True)
        plain_return, *returns = [episode.total for episode in episodes]

        # Only ranks count, as in CMA-ES, so that one fall does not swamp the rest.
        weights = np.log(_PAIRS + 0.5) - np.log(np.arange(1, _PAIRS + 1))
        best_first = np.argsort(returns)[::-1]
        is_fruitful = task.gain(max(returns), plain_return) >= least_gain
        return replace(
            self,
            calibration=np.average(tried[best_first[:_PAIRS]], axis=0, weights=weights),
            generations=self.generations + 1,
            fruitless=0 if is_fruitful else self.fruitless + 1,
            steps=self.steps + sum(episode.steps for episode in episodes),
        )
