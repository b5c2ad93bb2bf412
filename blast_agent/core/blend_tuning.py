"""Improving old tasks: a blend that beats a task's own actions becomes its local policy."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from blast_agent.core import consolidation
from blast_agent.core.baselines import CHOOSING_EPISODES, Baselines
from blast_agent.core.blends import BlendAgent, BlendSearch
from blast_agent.core.evaluation import play_episodes
from blast_agent.core.experience import Experience
from blast_agent.core.labelling import Labelled, with_labels
from blast_agent.core.local_policy import StateLog
from blast_agent.core.training import TaskRows, TrainingJob
from blast_agent.core.workers import Workers
from blast_agent.data.columns import to_transitions
from blast_agent.data.episodes import sample
from blast_agent.data.transitions import Transitions
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.step_log import StepLog
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.seeds import derive, generator
from blast_agent.selection.methods import Methods
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.records import Blend, Returns, Task, TaskRecord

LEAST_GAIN = 0.03  # in relative return; cloning a blend may lose that much
_CLEAR_ERRORS = 2  # the standard errors by which a blend must win
_EPISODES_PER_ROUND = 4
_MOST_EPISODES = 60  # for each task
# Confirming, scoring, retraining and promotion take about as long as this many, for each task.
_EPISODES_PER_ADOPTION = 100


def can_improve(job: TrainingJob) -> list[str]:
    """The tasks that a blend could improve. Only a learner that clones would follow its labels."""
    if sum(task.learned is not False for task in job.records) < 2 or not job.recipe.anchor:
        return []
    if not all(task.needs_only_observations for task in job.tasks):
        return []
    playable = [task for task in job.records if task.name in job.environments]
    return [task.name for task in playable if task.learned and not task.frozen]


@dataclass(frozen=True)
class BlendTuning:
    """The searches of all tasks, between two rounds."""

    job: TrainingJob
    policy: MemoryPolicy
    methods: Mapping[str, Methods]  # of each task that can be improved
    searches: Mapping[str, BlendSearch]
    hopes: Mapping[
        str, float
    ]  # the most that each search may yet add to its task's relative return
    budget: float  # in episodes
    seconds: float = 0.0  # that the workers have spent

    @classmethod
    def begin(
        cls, job: TrainingJob, policy: MemoryPolicy, methods: Mapping[str, Methods], trials: float
    ) -> Self:
        """The budget is `trials` episodes for each task. A task without `methods` is left out."""
        unlearned = [task.name for task in job.records if task.learned is False]
        searches = {}
        for name in can_improve(job):
            if name in methods:
                seed = derive(job.seed, "blends", name, policy.id)
                searches[name] = BlendSearch.around(policy, name, unlearned, seed)
        budget = min(trials, _MOST_EPISODES) * len(searches)
        return cls(job, policy, methods, searches, dict.fromkeys(searches, math.inf), budget)

    @property
    def episodes(self) -> int:
        return sum(search.episodes for search in self.searches.values())

    @property
    def steps(self) -> int:
        return sum(search.steps for search in self.searches.values())

    @property
    def promising(self) -> list[str]:
        """The tasks with most to gain for each episode so far, as many as the budget allows."""
        tasks = [task for task, hope in self.hopes.items() if hope > LEAST_GAIN]
        tasks.sort(
            key=lambda task: self.hopes[task] / max(self.searches[task].episodes, 1), reverse=True
        )
        return tasks[: int((self.budget - self.episodes) // _EPISODES_PER_ROUND)]

    @property
    def adoption_seconds(self) -> float:
        """The processor time that `adopt` and the retraining after it are expected to take."""
        return self.seconds / max(self.episodes, 1) * _EPISODES_PER_ADOPTION * len(self.job.tasks)


def _gain(task: TaskRecord, better: float, worse: float) -> float:
    return (task.relative(better) or 0) - (task.relative(worse) or 0)


def _play_round(
    search: BlendSearch, policy: MemoryPolicy, env: TaskEnv, task: TaskRecord
) -> tuple[BlendSearch, float, float]:
    """The search after its episodes, the most that it may yet gain, and their seconds."""
    import skopt  # noqa: F401 - so that importing it is not timed

    start = time.monotonic()
    for _ in range(_EPISODES_PER_ROUND):
        search = search.advanced(policy, env)
    trials = search.trials
    hope = _gain(task, trials.upper_bound(search.seed), trials.expected(trials.leader))
    return search, hope, time.monotonic() - start


def next_round(tuning: BlendTuning, workers: Workers) -> BlendTuning:
    """Each worker plays a few blends, on one of the tasks that have most to gain."""
    records, names = {t.name: t for t in tuning.job.records}, tuning.promising[: workers.count]
    calls = [
        partial(
            _play_round, tuning.searches[n], tuning.policy, tuning.job.environments[n], records[n]
        )
        for n in names
    ]
    searches, hopes, seconds = dict(tuning.searches), dict(tuning.hopes), tuning.seconds
    for name, (search, hope, spent) in zip(names, workers.run_all(calls), strict=True):
        searches[name], hopes[name], seconds = search, hope, seconds + spent
    return replace(tuning, searches=searches, hopes=hopes, seconds=seconds)


def _taught_by_leader(
    search: BlendSearch, policy: MemoryPolicy, experience: Experience, weights: Weights
) -> tuple[TaskRows | None, int]:
    """The task as its leading blend teaches it, if that wins on new episodes; and their steps."""
    task, env, trials = experience.earlier, experience.env, search.trials
    assert isinstance(task, TaskRows) and env is not None
    record, shares = task.record, search.shares(trials.leader)
    if (
        _gain(record, trials.expected(trials.leader), trials.expected(trials.blends[0]))
        < LEAST_GAIN
    ):
        return None, 0
    agent, log = BlendAgent(policy.for_blend(shares))(experience.spaces, "cpu"), StepLog(env)
    visited, seed = StateLog(agent), derive(search.seed, "confirm")
    played = play_episodes(visited, log, CHOOSING_EPISODES, seed)
    own = play_episodes(policy.for_task(record.name), env, CHOOSING_EPISODES, seed)
    steps = sum(episode.steps for episode in [*played, *own])
    blended = Returns.of([episode.total for episode in played], len(log))
    # Both played the same starts, whose luck the differences leave out.
    gains = Returns.of([new.total - old.total for new, old in zip(played, own, strict=True)])
    # A blend that only makes up for a poor clone must not displace a better local policy.
    teacher = record.blend.returns if record.blend else record.local_returns
    to_beat = max(blended.mean - gains.mean, teacher.mean if teacher else -math.inf)
    is_clear = gains.mean > _CLEAR_ERRORS * gains.standard_error
    if not is_clear or _gain(record, blended.mean, to_beat) < LEAST_GAIN:
        return None, steps

    rng, rows = generator(search.seed, "rows"), to_transitions(log.columns(), experience.spaces)
    new = sample(rows, record.rows_kept, rng, record.window)
    new = replace(new, episodes=new.episodes + record.episodes_seen)
    old = task.pool.in_memory()
    pool = Transitions.concatenate([old, new])
    pool = with_labels(pool, agent, record.probe_spread, old.probe_actions.shape[1])
    labelled = Labelled(pool, agent, record.probe_spread, Baselines.of(record), None, visited)
    pool = consolidation.score(experience, labelled, rng)
    record = record.updated(
        revision=record.revision + 1,
        rows_seen=record.rows_seen + len(rows),
        episodes_seen=record.episodes_seen + blended.episodes,
        pool=consolidation.UNSAVED_POOL,
        pool_rows=len(pool),
        score_quartiles=consolidation.score_quartiles(pool),
        choosing_return=blended.mean,
        blend=Blend(shares=shares, returns=blended),
        blends_adopted=record.blends_adopted + 1,
    )
    improved = replace(task, record=record, pool=pool)
    return replace(improved, kept=improved.selected(weights)), steps


def with_winning_blends(
    tuning: BlendTuning, settings: Settings, weights: Weights, workers: Workers
) -> tuple[TrainingJob, int]:
    """The job with the rows that winning blends have labelled, and the steps to confirm them."""
    job, calls = tuning.job, {}
    for task in job.tasks:
        name = task.record.name
        if name in tuning.searches and tuning.searches[name].episodes:
            methods, env = tuning.methods[name], job.environments[name]
            experience = Experience(
                Task(name=name), job.spaces, settings, methods, None, env=env, earlier=task
            )
            search = tuning.searches[name]
            calls[name] = partial(_taught_by_leader, search, tuning.policy, experience, weights)
    results = dict(zip(calls, workers.run_all([*calls.values()]), strict=True))
    improved = {name: rows for name, (rows, _) in results.items() if rows}
    tasks = [improved.get(task.record.name, task) for task in job.tasks]
    return replace(job, tasks=tasks), sum(steps for _, steps in results.values())
