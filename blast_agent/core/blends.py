"""Searching for the blend of a policy's tasks that earns most in one world."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from blast_agent.core.calibration import calibrated
from blast_agent.core.evaluation import Policy, play_episodes, returns_of
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, length
from blast_agent.envs.description import EnvFactory
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.policy.vision import encode_images
from blast_agent.seeds import derive, generator
from blast_agent.selection.agent import Agent
from blast_agent.store.records import Returns, TaskRecord
from blast_agent.tuning.blends import BlendTrials, prior_blends

ENOUGH = 0.9  # the relative return at which a new world counts as met
CONFIRMING_EPISODES = 2
_BLENDED_TASKS = 3  # more would need many more episodes, and distant tasks seldom help


class Blendable(Protocol):
    def for_blend(self, shares: Mapping[str, float]) -> Policy: ...

    def neighbours(self, task: str) -> list[str]: ...


@dataclass(frozen=True)
class BlendAgent:
    """A blend as the source of a task's local policy."""

    policy: MemoryPolicy  # that has been told its blend
    calibration: Array | None = None

    def __call__(self, spaces: Spaces, device: str) -> Agent:
        import torch

        policy = self.policy

        def act(observations: Observations, deterministic: bool) -> Array:
            state = np.zeros((length(observations), policy.state_size), np.float32)
            actions = np.asarray(policy.step(observations, state)[0])
            if self.calibration is None:
                return actions
            return calibrated(actions, self.calibration, spaces)

        def embed(observations: Observations) -> torch.Tensor:
            encoded = encode_images(policy.arrays, policy.spaces, observations)
            return torch.as_tensor(policy.spaces.seen.features(encoded))

        return Agent(spaces, act, embed=embed)


@dataclass(frozen=True)
class BlendSearch:
    """A search in one world, between two of its episodes."""

    tasks: tuple[str, ...]
    trials: BlendTrials
    seed: int
    steps: int = 0  # of the simulator
    at_random: bool = False  # in place of GP-UCB, for comparison

    @classmethod
    def around(cls, policy: Blendable, task: str, unlearned: Sequence[str], seed: int) -> Self:
        """Among `task` and its nearest neighbours that were learned."""
        neighbours = [name for name in policy.neighbours(task) if name not in unlearned]
        tasks = (task, *neighbours)[:_BLENDED_TASKS]
        return cls(tasks, BlendTrials(np.zeros((0, len(tasks))), np.zeros(0)), seed)

    @property
    def episodes(self) -> int:
        return len(self.trials.returns)

    def shares(self, blend: Array) -> dict[str, float]:
        return {
            task: share for task, share in zip(self.tasks, blend.tolist(), strict=True) if share
        }

    def after_playing(
        self, policy: Blendable, make_env: EnvFactory, blend: Array, count: int = 1
    ) -> Self:
        """Every episode has a new seed."""
        seed = derive(self.seed, "blend", self.episodes)
        episodes = play_episodes(policy.for_blend(self.shares(blend)), make_env, count, seed)
        trials = self.trials.extended(blend, [episode.total for episode in episodes])
        return replace(self, trials=trials, steps=self.steps + sum(e.steps for e in episodes))

    def advanced(self, policy: Blendable, make_env: EnvFactory) -> Self:
        """After one more episode. The first is of the first task alone."""
        if not self.episodes:
            blend = np.eye(len(self.tasks))[0]
        elif self.at_random:
            (blend,) = prior_blends(1, len(self.tasks), generator(self.seed, self.episodes))
        else:
            blend = self.trials.propose(self.seed)
        return self.after_playing(policy, make_env, blend)


@dataclass(frozen=True)
class FoundBlend:
    shares: dict[str, float]
    mean_return: float  # on episodes that did not choose it
    enough: float  # the return at which this world counts as met
    steps: int  # of the simulator

    @property
    def largest_task(self) -> str:
        return max(self.shares, key=lambda task: self.shares[task])


@dataclass
class _BeliefLog:
    """A policy that acts as `policy` does, and adds up its belief in each task."""

    policy: MemoryPolicy
    totals: dict[str, float] = field(default_factory=dict)

    def predict(self, observation: Observations, state: Any) -> tuple[Array, Any]:
        action, state = self.policy.predict(observation, state)
        for task, chances in self.policy.believed(state).items():
            self.totals[task] = self.totals.get(task, 0) + float(chances.sum())
        return action, state


def _resemblance(
    policy: MemoryPolicy, make_env: EnvFactory, seed: int
) -> tuple[dict[str, float], Returns]:
    """How much a world is like each task, and what acting on that earns.

    The belief tells, or without one the task whose actions earn most.
    """

    def play(player: Policy) -> Returns:
        return returns_of(player, make_env, 1, derive(seed, "resemblance"))

    if policy.context == "belief":
        log = _BeliefLog(policy)
        return log.totals, play(log)
    played = {task: play(policy.for_task(task)) for task in policy.tasks}
    best = max(played, key=lambda task: played[task].mean)
    return {best: 1}, played[best].updated(steps=sum(one.steps for one in played.values()))


def _enough(shares: Mapping[str, float], records: Sequence[TaskRecord]) -> float:
    """A new world has no reference, so those of the tasks that it is like stand in for one."""
    returns, weights = [], []
    for task in records:
        if task.name in shares and task.learned and task.random_returns:
            assert task.reference is not None
            returns.append(ENOUGH * task.reference + (1 - ENOUGH) * task.random_returns.mean)
            weights.append(shares[task.name])
    return float(np.average(returns, weights=weights)) if returns else np.inf


def find_blend(
    policy: MemoryPolicy,
    records: Sequence[TaskRecord],
    make_env: EnvFactory,
    seed: int,
    most_episodes: int,
    most_steps: float = np.inf,
    enough: float | None = None,
) -> FoundBlend:
    """Search in a new world, until a blend earns `enough` on new episodes or a limit is passed."""
    likeness, first = _resemblance(policy, make_env, seed)
    unlearned = [task.name for task in records if task.learned is False]
    search = BlendSearch.around(policy, max(likeness, key=lambda t: likeness[t]), unlearned, seed)
    blend = np.array([likeness.get(task, 0) for task in search.tasks], float)
    blend = (blend / blend.sum()).round(2)
    blend /= blend.sum()
    search = replace(search, trials=search.trials.extended(blend, [first.mean]), steps=first.steps)
    if enough is None:
        enough = _enough(search.shares(blend), records)

    while True:
        is_last = search.episodes >= most_episodes or search.steps >= most_steps
        is_last = is_last or len(search.tasks) == 1
        if is_last or search.trials.returns[-1] >= enough:
            blend = search.trials.leader if is_last else search.trials.blends[-1]
            search = search.after_playing(policy, make_env, blend, CONFIRMING_EPISODES)
            confirmed = float(search.trials.returns[-CONFIRMING_EPISODES:].mean())
            if is_last or confirmed >= enough:
                return FoundBlend(search.shares(blend), confirmed, enough, search.steps)
        search = search.advanced(policy, make_env)
