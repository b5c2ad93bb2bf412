"""Improving old tasks: a blend that beats a task's own actions becomes its local policy."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from blast_agent.core import consolidation
from blast_agent.core.baselines import CHOOSING_EPISODES, Baselines
from blast_agent.core.blends import BlendAgent, BlendSearch
from blast_agent.core.calibration import CalibrationSearch
from blast_agent.core.evaluation import Episode, play_episodes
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
from blast_agent.selection.agent import Agent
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
    hopes: Mapping[str, float]  # the most relative return that each search may yet add
    budget: float  # in episodes
    seconds: float = 0.0  # that the workers have spent on those episodes
    calibrations: Mapping[str, CalibrationSearch] = field(default_factory=dict)  # of best blends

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
        blending = sum(search.steps for search in self.searches.values())
        return blending + sum(search.steps for search in self.calibrations.values())

    @property
    def promising(self) -> list[str]:
        """The tasks with most to gain for each episode so far, as many as the budget allows."""
        tasks = [task for task, hope in self.hopes.items() if hope > LEAST_GAIN]
        tasks.sort(
            key=lambda task: self.hopes[task] / max(self.searches[task].episodes, 1), reverse=True
        )
        return tasks[: int((self.budget - self.episodes) // _EPISODES_PER_ROUND)]

    @property
    def without_rows(self) -> Self:
        """A copy that is quick to send to a worker."""
        return replace(self, job=replace(self.job, tasks=[]))

    def best_blend(self, task: TaskRecord) -> dict[str, float]:
        """The search's leader, or the task alone unless that is expected to gain enough."""
        search = self.searches[task.name]
        if search.episodes:
            trials = search.trials
            expected = trials.expected(trials.leader), trials.expected(trials.blends[0])
            if task.gain(*expected) >= LEAST_GAIN:
                return search.shares(trials.leader)
        return {task.name: 1.0}

    def with_calibrations(self) -> Self:
        """Ready to calibrate the best blends, which ends the search for others."""
        if self.job.spaces.discrete:
            return self
        begin = partial(CalibrationSearch.begin, self.job.spaces)
        return replace(self, calibrations={n: begin(s.seed) for n, s in self.searches.items()})

    @property
    def calibrating(self) -> list[TaskRecord]:
        """The tasks whose calibration goes on, those with the fewest generations first."""
        going_on = {n: s.generations for n, s in self.calibrations.items() if not s.is_over}
        tasks = [task for task in self.job.records if task.name in going_on]
        return sorted(tasks, key=lambda task: going_on[task.name])

    @property
    def adoption_seconds(self) -> float:
        """The processor time that `adopt` and the retraining after it are expected to take."""
        return self.seconds / max(self.episodes, 1) * _EPISODES_PER_ADOPTION * len(self.job.tasks)


def _play_round(
    search: BlendSearch, policy: MemoryPolicy, env: TaskEnv, task: TaskRecord
) -> tuple[BlendSearch, float, float]:
    """The search after its episodes, the most that it may yet gain, and their seconds."""
    import skopt  # noqa: F401 - so that importing it is not timed

    start = time.monotonic()
    for _ in range(_EPISODES_PER_ROUND):
        search = search.advanced(policy, env)
    trials = search.trials
    hope = task.gain(trials.upper_bound(search.seed), trials.expected(trials.leader))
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


def _play_generation(tuning: BlendTuning, task: TaskRecord) -> CalibrationSearch:
    agent = BlendAgent(tuning.policy.for_blend(tuning.best_blend(task)))(tuning.job.spaces, "cpu")
    env = tuning.job.environments[task.name]
    return tuning.calibrations[task.name].advanced(agent, env, task, LEAST_GAIN)


def next_generations(tuning: BlendTuning, workers: Workers) -> BlendTuning:
    """Each worker plays one generation of a task's calibration."""
    tasks = tuning.calibrating[: workers.count]
    played = workers.run_all(
        [partial(_play_generation, tuning.without_rows, task) for task in tasks]
    )
    advanced = {task.name: search for task, search in zip(tasks, played, strict=True)}
    return replace(tuning, calibrations={**tuning.calibrations, **advanced})


@dataclass(frozen=True)
class _Contender:
    """A blend that has played the episodes that confirm it, with all that they showed."""

    source: BlendAgent
    agent: Agent
    log: StepLog
    visited: StateLog
    episodes: list[Episode]

    @classmethod
    def after_playing(cls, source: BlendAgent, env: TaskEnv, seed: int) -> Self:
        agent, log = source(env.spaces, "cpu"), StepLog(env)
        visited = StateLog(agent)
        return cls(
            source, agent, log, visited, play_episodes(visited, log, CHOOSING_EPISODES, seed)
        )

    @property
    def returns(self) -> Returns:
        return Returns.of([episode.total for episode in self.episodes], len(self.log))


def _confirmed(
    tuning: BlendTuning, record: TaskRecord, env: TaskEnv
) -> tuple[_Contender | None, int]:
    """The best blend, calibrated or not, if it wins on new episodes; and their steps."""
    shares, sources = tuning.best_blend(record), []
    blend = tuning.policy.for_blend(shares)
    if shares != {record.name: 1.0}:
        sources.append(BlendAgent(blend))
    search = tuning.calibrations.get(record.name)
    if search and search.generations and not search.gave_up:
        sources.append(BlendAgent(blend, search.calibration))
    if not sources:
        return None, 0

    seed = derive(tuning.searches[record.name].seed, "confirm")
    contenders = [_Contender.after_playing(source, env, seed) for source in sources]
    own = play_episodes(tuning.policy.for_task(record.name), env, CHOOSING_EPISODES, seed)
    steps = sum(len(one.log) for one in contenders) + sum(episode.steps for episode in own)
    best = max(contenders, key=lambda one: one.returns.mean)
    # Both played the same starts, whose luck the differences leave out.
    gains = Returns.of([new.total - old.total for new, old in zip(best.episodes, own, strict=True)])
    # A blend that only makes up for a poor clone must not displace a better local policy.
    teacher = record.blend.returns if record.blend else record.local_returns
    to_beat = max(best.returns.mean - gains.mean, teacher.mean if teacher else -math.inf)
    is_clear = gains.mean > _CLEAR_ERRORS * gains.standard_error
    wins = is_clear and record.gain(best.returns.mean, to_beat) >= LEAST_GAIN
    return best if wins else None, steps


def _taught_by_winner(
    tuning: BlendTuning, experience: Experience, weights: Weights
) -> tuple[TaskRows | None, int]:
    """The task as its winning blend teaches it, if it has one; and the steps to confirm that."""
    task, env = experience.earlier, experience.env
    assert isinstance(task, TaskRows) and env is not None
    record = task.record
    winner, steps = _confirmed(tuning, record, env)
    if winner is None:
        return None, steps

    agent, blended = winner.agent, winner.returns
    rng = generator(tuning.searches[record.name].seed, "rows")
    rows = to_transitions(winner.log.columns(), experience.spaces)
    new = sample(rows, record.rows_kept, rng, record.window)
    new = replace(new, episodes=new.episodes + record.episodes_seen)
    old = task.pool.in_memory()
    pool = Transitions.concatenate([old, new])
    pool = with_labels(pool, agent, record.probe_spread, old.probe_actions.shape[1])
    labelled = Labelled(
        pool, agent, record.probe_spread, Baselines.of(record), None, winner.visited
    )
    pool = consolidation.score(experience, labelled, rng)
    record = record.updated(
        revision=record.revision + 1,
        rows_seen=record.rows_seen + len(rows),
        episodes_seen=record.episodes_seen + blended.episodes,
        pool=consolidation.UNSAVED_POOL,
        pool_rows=len(pool),
        score_quartiles=consolidation.score_quartiles(pool),
        choosing_return=blended.mean,
        blend=Blend(
            shares=tuning.best_blend(record),
            returns=blended,
            calibrated=winner.source.calibration is not None,
        ),
        blends_adopted=record.blends_adopted + 1,
    )
    improved = replace(task, record=record, pool=pool)
    return replace(improved, kept=improved.selected(weights)), steps


def with_winning_blends(
    tuning: BlendTuning, settings: Settings, weights: Weights, workers: Workers
) -> tuple[TrainingJob, int]:
    """The job with the rows that winning blends have labelled, and the steps to confirm them."""
    job, calls = tuning.job, {}
    # A blend has no critic. One that is fitted at length would take as long as the retraining.
    settings = settings.updated(updates=job.recipe.updates)
    for task in job.tasks:
        name = task.record.name
        if name in tuning.searches:
            methods, env = tuning.methods[name], job.environments[name]
            experience = Experience(
                Task(name=name), job.spaces, settings, methods, None, env=env, earlier=task
            )
            calls[name] = partial(_taught_by_winner, tuning.without_rows, experience, weights)
    results = dict(zip(calls, workers.run_all([*calls.values()]), strict=True))
    improved = {name: rows for name, (rows, _) in results.items() if rows}
    tasks = [improved.get(task.record.name, task) for task in job.tasks]
    return replace(job, tasks=tasks), sum(steps for _, steps in results.values())
