"""The two returns that a task is measured against: its local policy's, and random play's."""

from dataclasses import dataclass

import numpy as np

from blast_agent.core.evaluation import Policy, RandomPolicy, returns_of
from blast_agent.data.episodes import best_episodes, returns_of_episodes
from blast_agent.data.transitions import Transitions
from blast_agent.envs.guard import TaskEnv
from blast_agent.seeds import derive, generator
from blast_agent.settings import Settings
from blast_agent.store.records import LEARNED_ERRORS, Returns, TaskRecord

CHOOSING_EPISODES = 10  # on each task, to choose between two policies
_SECOND_LOOK_FACTOR = 5  # on the episodes, where the first ones leave it open whether it learned
_SECOND_LOOK_STEPS = 100_000  # the most for each policy
_LEAST_CHANCE_EPISODES = 100
_CLEAR_ERRORS = 4.0  # standard errors that need no second look
# Whatever their distribution, a fifth of random episodes cannot be over two deviations up.
_LUCKY_DEVIATIONS = 3
_LOG_ERRORS = 2.5  # more than for an agent, as a log has two ways to pass


@dataclass(frozen=True)
class Baselines:
    local: Returns | None = None  # the local policy's, or those of a log's best episodes
    random: Returns | None = None
    by_chance: bool = False  # the log is no better than one of random actions

    @classmethod
    def of(cls, record: TaskRecord) -> Baselines:
        return cls(record.local_returns, record.random_returns, record.by_chance)


def _play(policy: Policy, env: TaskEnv, episodes: int, settings: Settings, look: str) -> Returns:
    return returns_of(policy, env, episodes, derive(settings.seed, look, env.task))


def _random(env: TaskEnv, episodes: int, settings: Settings, look: str) -> Returns:
    policy = RandomPolicy(env.spaces, generator(settings.seed, "random"))
    return _play(policy, env, episodes, settings, look)


def _affordable(episodes: int, played: Returns) -> int:
    return min(episodes, _SECOND_LOOK_STEPS * played.episodes // max(played.steps, 1))


def choosing_return(agent: Policy, env: TaskEnv, settings: Settings) -> float:
    """Decides between a task's agents. The reference would only ever rise if it did that too."""
    episodes = min(settings.training.episodes, CHOOSING_EPISODES)
    return _play(agent, env, episodes, settings, "choice").mean


def of_agent(agent: Policy, env: TaskEnv, settings: Settings, random: Returns | None) -> Baselines:
    """`random` is what the task already has. A few successes in a few episodes prove little."""
    episodes = settings.training.episodes
    local = _play(agent, env, episodes, settings, "reference")
    random = random or _random(env, episodes, settings, "reference")
    more = _affordable(_SECOND_LOOK_FACTOR * episodes, local)
    if 0 < local.errors_above(random) <= LEARNED_ERRORS and more > episodes:
        local = _play(agent, env, more, settings, "second look")
        if (more := _affordable(more, random)) > random.episodes:
            random = _random(env, more, settings, "second look")
    return Baselines(local, random)


def of_log(rows: Transitions, env: TaskEnv | None, settings: Settings) -> Baselines:
    """The best episodes of any log beat random play's mean, so its others have a say too."""
    _, best = best_episodes(rows)
    local = Returns.of(best) if best else None
    if env is None:
        return Baselines(local)
    random = _random(env, settings.training.episodes, settings, "reference")
    if local is None:
        return Baselines(None, random)
    logged = Returns.of(returns_of_episodes(rows))
    # One episode has no spread of its own, and would have random play's if it were random.
    logged = logged.updated(deviation=max(logged.deviation, random.deviation))
    if logged.errors_above(random) > _CLEAR_ERRORS:
        return Baselines(local, random)
    more = _affordable(max(logged.episodes, _LEAST_CHANCE_EPISODES), random)
    if more > random.episodes:
        random = _random(env, more, settings, "second look")
    beyond_luck = min(best) > random.mean + _LUCKY_DEVIATIONS * random.deviation
    return Baselines(local, random, not beyond_luck and logged.errors_above(random) <= _LOG_ERRORS)


def with_baselines(
    record: TaskRecord, pool: Transitions, env: TaskEnv | None, settings: Settings
) -> TaskRecord:
    """The record of a task that had no environment until now. Its agent is gone by then."""
    if env is None or record.random_returns:
        return record
    found = of_log(pool, env, settings)
    local = record.local_returns or found.local
    return record.updated(
        local_returns=local, random_returns=found.random, by_chance=found.by_chance
    )


def logged_time_limit(rows: Transitions) -> int | None:
    """The step at which a log's best episodes were cut off, if they were."""
    best, returns = best_episodes(rows)
    if not returns:
        return None
    # A last row that lacked its next observation is gone, but the returns hold its reward.
    lengths = (rows.steps + 1 + ~np.isclose(rows.returns_to_go, rows.rewards))[best]
    last_rows = rows.steps[best] == rows.steps[best].max()
    return None if rows.terminals[best][last_rows].all() else int(lengths[last_rows].max())
