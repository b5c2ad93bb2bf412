"""Measuring a task's local policy, and giving each row of its pool that policy's actions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from blast_agent.core import baselines
from blast_agent.core.baselines import Baselines
from blast_agent.core.experience import Experience, Revision, Sample
from blast_agent.core.local_policy import StateLog
from blast_agent.data.episodes import best_episodes
from blast_agent.data.transitions import Array, Transitions, no_probes
from blast_agent.errors import DivergedError
from blast_agent.progress import report_progress
from blast_agent.recipe import Recipe
from blast_agent.seeds import derive, global_seed
from blast_agent.selection.agent import Agent, Critic
from blast_agent.selection.probes import probe, spread_of
from blast_agent.store.records import Blend, TaskRecord

if TYPE_CHECKING:
    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining

_CLONING_FOR_CRITIC = 500  # updates


@dataclass(frozen=True)
class Labelled:
    """A pool with the local policy's actions, and what is known of that policy."""

    pool: Transitions
    agent: Agent
    probe_spread: tuple[float, ...]
    baselines: Baselines
    choosing_return: float | None
    state_log: StateLog | None = None
    blend: Blend | None = None  # if the actions are a blend's
    recurrent: bool = False  # if they depend on the episode so far


def _trained(experience: Experience, task: TrainingTask, recipe: Recipe) -> ActorTraining:
    from blast_agent.offline.training import ActorTraining

    name, settings = experience.task.name, experience.settings
    with global_seed(derive(settings.seed, "fit", name), settings.device):
        training = ActorTraining({name: task}, experience.spaces, recipe)
        list(training.candidates(report_progress))
    return training


def fit_agent(
    experience: Experience,
    rows: Transitions,
    spread: Sequence[float] = (),
    cloned: Array | None = None,
) -> Agent:
    """CQL takes the place of an agent that is not at hand."""
    from blast_agent.offline.batches import TrainingTask

    task = TrainingTask(rows.in_memory(), spread, cloned)
    return _trained(experience, task, experience.settings.for_fitted_agent).agent()


def fit_critic(experience: Experience, labelled: Labelled) -> Critic | None:
    """For an agent that lacks one. CQL's actor only proposes next actions, so a rough one does."""
    settings = experience.settings
    usual = settings.for_fitted_agent.cloning_for(1, experience.spaces.motors)
    brief = settings.model_copy(update={"cloning_updates": min(usual, _CLONING_FOR_CRITIC)})
    agent = fit_agent(replace(experience, settings=brief), labelled.pool, labelled.probe_spread)
    return agent.critic


def _labelled_like(experience: Experience, rows: Transitions, shown: Transitions) -> Transitions:
    """A recurrent policy cannot act in single rows, so a clone of it in `shown` does."""
    from blast_agent.offline.batches import TrainingTask

    recipe = experience.settings.training.told_task
    clone = _trained(experience, TrainingTask(shown.in_memory(), recurrent=True), recipe).policy()
    actions = clone.for_task(experience.task.name).act_on(rows)
    return replace(rows, local_actions=actions, probe_actions=no_probes(len(rows)))


def with_labels(
    rows: Transitions, agent: Agent, spread: Sequence[float], probes: int
) -> Transitions:
    actions = rows.local_actions if agent.recurrent else agent.act_on(rows)
    if not np.isfinite(actions).all():
        raise DivergedError("the agent has diverged: its actions are not finite")
    probe_actions = probe(agent, rows.observations, spread, probes, rows.masks)
    return replace(rows, local_actions=actions, probe_actions=probe_actions)


def label(
    experience: Experience, sampled: Sample, rows: Transitions, agent: Agent | None
) -> Labelled:
    """Measure the local policy, and give each row its action there and in the row's probes.

    Without an agent, the best episodes among `rows` set the reference and are cloned.
    """
    env, settings, earlier = experience.env, experience.settings, experience.earlier
    before = Baselines.of(earlier.record) if earlier else Baselines()
    found, choosing_return, state_log, best_rows = Baselines(), None, None, None
    if agent is None:
        best_rows, found = best_episodes(rows)[0], baselines.of_log(rows, env, settings)
        choosing_return = found.local.mean if found.local else None
    elif env:
        choosing_return = baselines.choosing_return(agent, env, settings)
    if earlier and _earlier_was_better(earlier.record, choosing_return):
        return _label_as_before(experience, sampled, earlier)

    if agent and env:
        state_log = StateLog(agent)
        found = baselines.of_agent(state_log, env, settings, before.random)
    if found.local is None:
        found = replace(before, random=found.random)
    found = replace(found, random=found.random or before.random)
    agent = agent or fit_agent(experience, rows, cloned=best_rows)
    is_recurrent = agent.recurrent is not None
    if is_recurrent and sampled.old:
        sampled = replace(sampled, old=_labelled_like(experience, sampled.old, rows))
    pool = sampled.rows
    spread = () if is_recurrent else spread_of(pool, experience.spaces)
    probes = settings.probes_for(sampled.keep, experience.spaces.motors) if any(spread) else 0
    pool = with_labels(pool, agent, spread, probes)
    return Labelled(pool, agent, spread, found, choosing_return, state_log, recurrent=is_recurrent)


def _earlier_was_better(record: TaskRecord, choosing_return: float | None) -> bool:
    if choosing_return is None or record.local_returns is None:
        return False
    if record.choosing_return is None:
        return record.local_returns.mean > choosing_return
    return record.choosing_return > choosing_return


def _label_as_before(experience: Experience, sampled: Sample, earlier: Revision) -> Labelled:
    """The earlier agent was better. It is gone, so one fitted to its labels labels the new rows."""
    spread = earlier.record.probe_spread
    agent = fit_agent(experience, earlier.pool, spread)
    parts = [sampled.old] if sampled.old else []
    if sampled.new and earlier.record.recurrent:
        parts.append(_labelled_like(experience, sampled.new, earlier.pool))
    elif sampled.new:
        probes = earlier.pool.probe_actions.shape[1]
        parts.append(with_labels(sampled.new, agent, spread, probes))
    env, settings = experience.env, experience.settings
    record = baselines.with_baselines(earlier.record, earlier.pool, env, settings)
    pool = Transitions.concatenate(parts)
    labelled = Labelled(pool, agent, spread, Baselines.of(record), record.choosing_return)
    return replace(labelled, blend=record.blend, recurrent=record.recurrent)
