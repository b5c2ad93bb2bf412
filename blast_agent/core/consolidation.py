"""The steps that turn a task's experience into a scored, pruned pool. `loop.py` joins them."""

from dataclasses import replace
from typing import Any

import numpy as np

from blast_agent.core.checks import EnvCheck, episode_steps
from blast_agent.core.experience import Experience, Revision, Sample
from blast_agent.core.labelling import Labelled, fit_critic
from blast_agent.core.local_policy import best_snapshot
from blast_agent.data.episodes import best_episodes, sample, windows
from blast_agent.data.hashes import digest, fingerprints
from blast_agent.data.transitions import Array, Observations, Transitions, rows_of
from blast_agent.errors import BlastError, DivergedError, explained
from blast_agent.progress import report_progress
from blast_agent.sb3.rollouts import roll_out
from blast_agent.seeds import derive, generator, global_seed
from blast_agent.selection.agent import Agent, AgentSource
from blast_agent.selection.pruners import rare_rows, select
from blast_agent.selection.weights import Weights
from blast_agent.store.records import TaskRecord

VISITED_STATES = 2000
UNSAVED_POOL = "0" * 64  # in a record, until its pool has a file
_OPENING_STEPS = 50


def selection_rng(seed: int, task: str) -> np.random.Generator:
    """The same for every λ, so that trials differ by their weights and not by luck."""
    return generator(seed, "select", task)


def choose_local_policy(experience: Experience) -> AgentSource | None:
    if not experience.snapshots:
        return None
    return best_snapshot(experience.snapshots, experience.env, experience.settings).agent


def local_buffer(experience: Experience, agent: Agent | None) -> Transitions:
    """The recorded rows, or for an on-policy learner those that its policy now generates."""
    rows, name = experience.rows, experience.task.name
    if agent and experience.env and experience.rollout_steps:
        revision = experience.earlier.record.revision if experience.earlier else 0
        seed = derive(experience.settings.seed, "rollout", name, revision)
        with global_seed(seed, experience.settings.device), explained("the rollout failed"):
            rows = roll_out(agent, experience.env, experience.rollout_steps, seed % 2**30)
    if rows is None and experience.earlier:  # it only describes the task further
        return experience.earlier.pool[:0]
    if not rows:
        raise BlastError(f"task {name!r} has no usable rows")
    if agent and agent.recurrent:  # it needs whole episodes, which the pool will not have
        return replace(rows, local_actions=agent.act_on(rows))
    return rows


def pool_rng(experience: Experience, rows: Transitions) -> np.random.Generator:
    rows_before = experience.earlier.record.rows_seen if experience.earlier else 0
    return generator(
        experience.settings.seed, "pool", experience.task.name, rows_before + len(rows)
    )


def adds_nothing(experience: Experience, rows: Transitions) -> bool:
    """Whether there are no rows, or the task has been given exactly these before."""
    return experience.earlier is not None and (
        not rows or digest(rows) in experience.earlier.record.digests
    )


def sample_pool(experience: Experience, rows: Transitions, rng: np.random.Generator) -> Sample:
    """A uniform sample of the local buffer and its rare rows, beside the task's earlier pool."""
    settings, earlier = experience.settings, experience.earlier
    episodes, own_share = int(rows.episodes.max()) + 1, settings.rows_to_keep(len(rows))
    rare = rare_rows(rows, len(rows), own_share, experience.methods.pruner)
    new = sample(rows, settings.pool_size(len(rows)), rng, settings.rows_per_window, first=rare)
    if earlier is None:
        keep = min(own_share, len(new))
        return Sample(None, new.in_memory(), len(rows), episodes, keep, (digest(rows),))

    record = earlier.record
    # A job that restarts from the same seed takes the same steps again.
    new = new[~np.isin(fingerprints(new), fingerprints(earlier.pool))].in_memory()
    new = replace(new, episodes=new.episodes + record.episodes_seen)
    added = settings.rows_to_add(len(rows), record.rows_seen, record.rows_kept)
    keep = record.rows_kept + min(added, len(new))
    if settings.keep:
        keep = min(settings.keep, record.pool_rows + len(new))
    return Sample(
        earlier.pool.in_memory(),
        new,
        record.rows_seen + len(rows),
        record.episodes_seen + episodes,
        keep,
        (*record.digests, digest(rows)),
    )


def _visited_states(labelled: Labelled, rng: np.random.Generator) -> Observations:
    """States that the local policy reaches, from its own episodes or else the pool's best."""
    if labelled.state_log:
        states, steps, counts = labelled.state_log.states()
        positions = np.arange(len(steps))
    else:
        positions = np.flatnonzero(best_episodes(labelled.pool)[0])
        states, steps = labelled.pool.observations, labelled.pool.steps[positions]
        counts = np.ones(len(positions))
    # Early steps are drawn more often: every episode passes there, and a slip costs all of it.
    weights = counts / (steps + _OPENING_STEPS)
    drawn = rng.choice(positions, VISITED_STATES, p=weights / weights.sum())
    visited: Observations = rows_of(states, drawn)
    return visited


def score(experience: Experience, labelled: Labelled, rng: np.random.Generator) -> Transitions:
    """The pool with every heuristic's scores."""
    pool, agent = labelled.pool, labelled.agent
    critic = agent.critic or fit_critic(experience, labelled)
    agent = replace(agent, critic=critic, visited=_visited_states(labelled, rng))
    heuristics, seed = experience.methods.heuristics, experience.settings.seed
    scores = {}
    with global_seed(seed, experience.settings.device):
        for done, (name, heuristic) in enumerate(heuristics.items()):
            report_progress("scoring", done, len(heuristics))
            with explained(f"heuristic {name} failed"):
                result = heuristic(pool, agent, generator(seed, "score", experience.task.name))
                scores[name] = np.asarray(result, np.float32)
            if scores[name].shape != (len(pool),):
                shapes = f"{scores[name].shape}, not ({len(pool)},)"
                raise BlastError(f"heuristic {name} gave shape {shapes}")
            if not np.isfinite(scores[name]).all():
                raise DivergedError(
                    f"heuristic {name} gave NaN or infinity: has the critic diverged?"
                )
    report_progress("scoring", len(heuristics), len(heuristics))
    return replace(pool, scores=scores)


def prune(experience: Experience, sampled: Sample, pool: Transitions, weights: Weights) -> Array:
    """The pool's rows that go into the global buffer under λ.

    Rows that an earlier revision kept stay, unless `keep` caps the whole selection.
    """
    settings, earlier, pruner = experience.settings, experience.earlier, experience.methods.pruner
    staying, first = np.zeros(0, int), 0
    if earlier and not settings.keep:
        staying, first = earlier.kept, earlier.record.pool_rows
    rows, count = pool[first:], sampled.keep - len(staying)
    if not count:
        return staying
    rng = selection_rng(settings.seed, experience.task.name)
    groups = windows(rows, settings.rows_per_window)
    rare = rare_rows(rows, sampled.rows_seen, count, pruner)
    with global_seed(settings.seed):
        chosen = select(rows.scores, weights, pruner, count, rng, groups, rare)
    return np.concatenate([staying, first + chosen])


def _told(experience: Experience) -> dict[str, Any]:
    """What the user says of the task. What they did not say this time stays as it was."""
    told = dict(experience.task)
    if earlier := experience.earlier:
        told = {k: getattr(earlier.record, k) if told[k] is None else told[k] for k in told}
    return told


def redescribed(experience: Experience) -> Revision:
    """The task so far, with no new rows."""
    assert experience.earlier is not None
    return replace(
        experience.earlier, record=experience.earlier.record.updated(**_told(experience))
    )


def score_quartiles(pool: Transitions) -> dict[str, Any]:
    return {name: np.percentile(s, [25, 50, 75]).tolist() for name, s in pool.scores.items()}


def describe_task(
    experience: Experience, sampled: Sample, labelled: Labelled, pool: Transitions, check: EnvCheck
) -> TaskRecord:
    """The new revision's record."""
    settings = experience.settings
    earlier = experience.earlier.record if experience.earlier else None
    return TaskRecord(
        **_told(experience),
        revision=(earlier.revision if earlier else 0) + experience.pieces,
        rows_seen=sampled.rows_seen,
        rows_kept=sampled.keep,
        pool_rows=len(pool),
        episodes_seen=sampled.episodes_seen,
        pool=UNSAVED_POOL,
        heuristics=tuple(pool.scores),
        score_quartiles=score_quartiles(pool),
        pruner=experience.methods.pruner_name,
        seed=settings.seed,
        window=settings.rows_per_window,
        probe_spread=labelled.probe_spread,
        digests=sampled.digests,
        local_returns=labelled.baselines.local,
        random_returns=labelled.baselines.random,
        by_chance=labelled.baselines.by_chance,
        choosing_return=labelled.choosing_return,
        episode_steps=episode_steps(experience),
        signature=check.signature or (earlier.signature if earlier else ()),
        split_from=earlier.split_from if earlier else experience.split_from,
        blend=labelled.blend,
        recurrent=labelled.recurrent,
        blends_adopted=earlier.blends_adopted if earlier else 0,
    )
