"""How long jobs will take, from costs measured on Hopper with one core that has native bf16."""

import math
from collections.abc import Sequence

from blast_agent.comparison.plan import Job, Learning, Scoring, Selection
from blast_agent.core.training import CHOOSING_EPISODES
from blast_agent.core.tuning import SCREENING_EPISODES, share_out
from blast_agent.settings import Recipe

_ONLINE_UPDATE, _CLONING_UPDATE, _EPISODE, _SCORING_A_TASK = 0.0033, 0.0015, 0.07, 4.0
_UPDATES = {"bc": 0, "iql": 0.006, "td3+bc": 0.004, "dt": 0.015}
_CQL_ROW = 2.8e-6  # for each state and action that the critics see
_RESTARTS_USED = 0.4


def _training(recipe: Recipe, tasks: int, episodes: int) -> float:
    cql = _CQL_ROW * recipe.batch_size * (1 + 3 * recipe.action_samples)
    seconds = recipe.updates * _UPDATES.get(recipe.algo, cql)
    seconds += _CLONING_UPDATE * recipe.cloning_for(tasks) * bool(recipe.anchor)
    restarts = _RESTARTS_USED * recipe.restarts
    candidates = restarts + math.ceil(recipe.updates / (recipe.checkpoint_every or recipe.updates))
    episodes += round(CHOOSING_EPISODES * candidates * (candidates > 1))
    return seconds * (1 + restarts / 4) + _EPISODE * episodes * tasks


def _seconds(job: Job) -> float:
    if isinstance(job, Learning):
        learner = job.stream.learner
        updates = learner.gradient_steps / learner.train_freq / learner.n_envs
        return _ONLINE_UPDATE * updates * job.own_steps
    if isinstance(job, Scoring):
        return _SCORING_A_TASK * job.source.task_count
    selection = job if isinstance(job, Selection) else job.selection
    recipe, tasks = selection.settings.training, selection.source.task_count
    if isinstance(job, Selection):
        _, screening, finals = share_out(job.settings.trials)
        cheap = _training(recipe.screening(tasks), tasks, SCREENING_EPISODES)
        return screening * cheap + finals * _training(recipe, tasks, CHOOSING_EPISODES)
    stages = [tasks] if job.final_only else range(1, tasks + 1)
    if selection.method.plays != "memory":
        return _EPISODE * recipe.episodes * sum(stages)
    return sum(_training(recipe, count, recipe.episodes) for count in stages)


def phase_seconds(jobs: Sequence[Job], workers: int) -> float:
    loads = [0.0] * workers
    for job in jobs:
        loads[loads.index(min(loads))] += _seconds(job)
    return max(loads)
