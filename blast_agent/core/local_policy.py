"""Choosing a task's local policy among snapshots of its learner, and measuring it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blast_agent.core.evaluation import play_task
from blast_agent.data.transitions import Array, Observations, each, length, rows_of
from blast_agent.envs.guard import TaskEnv
from blast_agent.errors import DivergedError
from blast_agent.seeds import derive
from blast_agent.selection.agent import Agent, AgentSource
from blast_agent.settings import Settings

CURVE_EPISODES = 5
_SHORTLIST = 3
# After this many, each step keeps one episode's image, or they would outweigh the local buffer.
_IMAGES_KEPT_IN_FULL = 1000


@dataclass(frozen=True)
class Snapshot:
    """The learner at one step of a visit."""

    step: int
    agent: AgentSource
    score: float | None = None  # its mean return on the visit's task, once that is measured


def curve_seed(settings: Settings) -> int:
    return derive(settings.seed, "curve")


def _best_scored(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """The few with the highest scores, best first. The later one wins a tie."""
    scored = [snapshot for snapshot in snapshots if snapshot.score is not None]
    return sorted(scored, key=lambda s: (s.score, s.step), reverse=True)[:_SHORTLIST]


def still_needed(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """The snapshots on which the choice of the local policy can still depend, oldest first."""
    in_order = sorted(snapshots, key=lambda snapshot: snapshot.step)
    scored = [snapshot for snapshot in in_order if snapshot.score is not None]
    steps = {snapshot.step for snapshot in [*_best_scored(scored), *scored[-1:]]}
    return [s for s in in_order if s.score is None or s.step in steps]


def best_without_playing(snapshots: Sequence[Snapshot]) -> Snapshot:
    """The last snapshot, unless the curve is up to date and the learner is past its peak."""
    scored = [snapshot for snapshot in snapshots if snapshot.score is not None]
    up_to_date = len(snapshots) - len(scored) <= 2  # the last one, and one that was under way
    if scored and up_to_date and _best_scored(scored)[0] is not scored[-1]:
        return _best_scored(scored)[0]
    return snapshots[-1]


def best_snapshot(
    snapshots: Sequence[Snapshot], env: TaskEnv | None, settings: Settings
) -> Snapshot:
    """SAC's last policy is often not its best, so each of `snapshots`, oldest first, is tried."""
    if env is None or len(snapshots) == 1:
        return best_without_playing(snapshots)
    scored = []
    for snapshot in snapshots:
        score = snapshot.score
        if score is None:
            try:
                score = play_task(snapshot.agent, env, CURVE_EPISODES, curve_seed(settings)).mean
            except DivergedError:  # an earlier snapshot may be sound
                continue
        scored.append(replace(snapshot, score=score))

    # A curve's few episodes flatter an erratic policy, so the best few play many more.
    def mean_return(snapshot: Snapshot) -> float:
        seed = derive(settings.seed, "finals")
        return play_task(snapshot.agent, env, settings.training.episodes, seed).mean

    return max(_best_scored(scored), key=mean_return, default=snapshots[-1])


class StateLog:
    """A policy that acts as `agent` does, and keeps the states that its episodes reach."""

    def __init__(self, agent: Agent):
        self._agent = agent
        self.takes_masks = agent.takes_masks
        self._batches: list[Observations] = []
        self._steps: list[int] = []
        self._counts: list[int] = []

    def predict(
        self, observation: Observations, state: Any, action_masks: Array | None = None
    ) -> tuple[Array, tuple[Array, ...]]:
        step = 0 if state is None else self._steps[-1] + 1
        kept, episodes = observation, length(observation)
        if self._agent.spaces.has_images and len(self._steps) >= _IMAGES_KEPT_IN_FULL:
            kept = rows_of(observation, [step % episodes])
        self._batches.append(kept)
        self._steps += [step] * length(kept)
        self._counts += [episodes // length(kept)] * length(kept)
        actions, after = self._agent.predict(observation, state or None, action_masks=action_masks)
        return actions, after or ()

    def states(self) -> tuple[Observations, Array, Array]:
        """The states, each one's step in its episode, and how many states each represents."""
        states = each(lambda *parts: np.concatenate(parts), *self._batches)
        return states, np.array(self._steps), np.array(self._counts)
