"""How long jobs will take, from costs measured on Hopper with one core that has native bf16."""

import math
from collections.abc import Sequence

from blast_agent.comparison.methods import LEARNING_RIVALS
from blast_agent.comparison.plan import Cell, Job, Learning, Scoring, Selection
from blast_agent.comparison.rivals import episodes_for_blends
from blast_agent.core.baselines import CHOOSING_EPISODES
from blast_agent.core.tuning import SCREENING_EPISODES, share_out
from blast_agent.recipe import Recipe

_CROSSQ_UPDATE_SECONDS = 0.0007
_SAC_UPDATE_SECONDS = 0.0033
_CLONING_UPDATE_SECONDS = 0.0015
_EPISODE_SECONDS = 0.07
_EPISODE_STEPS = 1000
_SCORING_SECONDS_PER_TASK = 4.0
_UPDATE_SECONDS = {"bc": 0, "iql": 0.006, "td3+bc": 0.004, "dt": 0.015}  # the others are CQL
_CQL_SECONDS_PER_ROW = 2.8e-6  # for each state and action that the critics see
_SHARE_OF_RESTARTS_USED = 0.4
_RESTART_LENGTH = 0.25  # as a share of the first training


def _training_seconds(recipe: Recipe, tasks: int, episodes: int) -> float:
    """The time to train one policy, and then play `episodes` on each of `tasks` tasks."""
    # CQL values the logged action, and samples of three kinds: random, current and next.
    actions_per_row = 1 + 3 * recipe.action_samples
    cql_update_seconds = _CQL_SECONDS_PER_ROW * recipe.batch_size * actions_per_row
    seconds = recipe.updates * _UPDATE_SECONDS.get(recipe.algo, cql_update_seconds)
    if recipe.anchor:
        seconds += _CLONING_UPDATE_SECONDS * recipe.cloning_for(tasks)

    restarts = _SHARE_OF_RESTARTS_USED * recipe.restarts
    updates_per_candidate = recipe.candidate_every or recipe.updates
    candidates = restarts + math.ceil(recipe.updates / updates_per_candidate)
    if candidates > 1:  # each one plays, so that the best can be chosen
        episodes += round(CHOOSING_EPISODES * candidates)
    return seconds * (1 + restarts * _RESTART_LENGTH) + _EPISODE_SECONDS * episodes * tasks


def _tuning_seconds(selection: Selection) -> float:
    recipe = selection.settings.training
    tasks = selection.source.task_count
    _, screening_trials, final_trials = share_out(selection.trials)
    screening_seconds = _training_seconds(recipe.screening(tasks), tasks, SCREENING_EPISODES)
    final_seconds = _training_seconds(recipe, tasks, CHOOSING_EPISODES)
    return screening_trials * screening_seconds + final_trials * final_seconds


def _cell_seconds(cell: Cell) -> float:
    recipe = cell.selection.settings.training
    tasks = cell.selection.source.task_count
    task_counts = [tasks] if cell.final_only else range(1, tasks + 1)
    method = cell.selection.method
    blend_episodes = episodes_for_blends(cell.selection.settings)
    if method.rival in LEARNING_RIVALS:
        source, steps = cell.selection.source, _EPISODE_STEPS * blend_episodes * tasks
        if method.rival != "trained-on" and isinstance(source, Learning):
            stream_steps = sum(visit.steps or 0 for visit in source.stream.tasks)
            steps = stream_steps + (steps if method.rival == "joint" else 0)
        return _CROSSQ_UPDATE_SECONDS * steps
    if method.rival:
        searched = blend_episodes if method.rival == "blended-actors" else 0
        return _training_seconds(recipe, tasks, recipe.episodes + searched)
    if method.plays != "memory":
        return _EPISODE_SECONDS * recipe.episodes * sum(task_counts)
    seconds = sum(_training_seconds(recipe, count, recipe.episodes) for count in task_counts)
    if method.blends:
        seconds += sum(_training_seconds(recipe, count, blend_episodes) for count in task_counts)
    return seconds


def _job_seconds(job: Job) -> float:
    if isinstance(job, Learning):
        learner = job.stream.learner
        updates_per_step = learner.gradient_steps / (learner.train_freq or 1) / learner.n_envs
        is_crossq = learner.algorithm in (None, "fast-crossq")
        update_seconds = _CROSSQ_UPDATE_SECONDS if is_crossq else _SAC_UPDATE_SECONDS
        return update_seconds * updates_per_step * job.own_steps
    if isinstance(job, Scoring):
        return _SCORING_SECONDS_PER_TASK * job.source.task_count
    if isinstance(job, Selection):
        return _tuning_seconds(job)
    return _cell_seconds(job)


def phase_seconds(jobs: Sequence[Job], workers: int) -> float:
    """The time until all `jobs` are done, if each goes to the first worker that is free."""
    loads = [0.0] * workers
    for job in jobs:
        first_free = loads.index(min(loads))
        loads[first_free] += _job_seconds(job)
    return max(loads)
