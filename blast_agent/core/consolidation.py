"""A worker's job at a boundary: measure the local policy, then label, score and prune its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blast_agent.core.evaluation import Policy, RandomPolicy, Watched, returns_of
from blast_agent.data.episodes import best_episodes, sample, windows
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, flat_columns, rows_of
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import BlastError, DivergedError, explained
from blast_agent.runtime.workers import report_progress
from blast_agent.sb3.agents import AgentFile, AgentSnapshot
from blast_agent.sb3.rollouts import roll_out
from blast_agent.sb3.stored_agents import stored
from blast_agent.seeds import derive, generator, global_seed
from blast_agent.selection.agent import Agent, AgentSource
from blast_agent.selection.methods import Methods
from blast_agent.selection.probes import probe, spread_of
from blast_agent.selection.pruners import select
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.records import Returns, Task, TaskRecord

VISITED_STATES = 2000
_OPENING_STEPS = 50


@dataclass(frozen=True)
class Experience:
    """What a task leaves behind: its local buffer, its local policy, or both."""

    task: Task
    spaces: Spaces
    settings: Settings
    methods: Methods
    rows: Transitions | None
    agent: AgentSource | None
    make_env: EnvSnapshot | None
    rollout_steps: int = 0  # with an agent and an environment, generate the rows instead


@dataclass(frozen=True)
class Consolidated:
    pool: Transitions
    kept: Array
    record: dict[str, Any]  # a `TaskRecord`, but for the file that its pool has yet to get
    new_rows: int
    archived_rows: Transitions | None = None
    archived_agent: tuple[dict[str, Any], dict[str, Array]] | None = None


def _fit_agent(
    rows: Transitions, job: Experience, spread: Sequence[float] = (), cloned: Array | None = None
) -> Agent:
    """CQL stands in for an agent that is not at hand, or for the Q-function that one lacks."""
    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining

    recipe = job.settings.for_fitted_agent
    with global_seed(derive(job.settings.seed, "fit", job.task.name)):
        training = ActorTraining(
            {job.task.name: TrainingTask(rows, spread, cloned)}, job.spaces, recipe
        )
        list(training.checkpoints(report_progress))
    return training.agent()


def _labelled(
    rows: Transitions, agent: Agent, spread: Sequence[float] = (), probes: int = 0
) -> Transitions:
    try:
        actions = agent.act(rows.observations)
    except ValueError as error:  # torch's distributions refuse NaN
        raise DivergedError(f"the agent has diverged or does not fit: {error}") from error
    if not np.isfinite(actions).all():
        raise DivergedError("the agent has diverged: its actions are not finite")
    probed = probe(agent, rows.observations, spread, probes)
    return replace(rows, local_actions=actions, probe_actions=probed)


def _scored(rows: Transitions, agent: Agent, job: Experience) -> Transitions:
    scores = {}
    for done, (name, heuristic) in enumerate(job.methods.heuristics.items()):
        report_progress("scoring", done, len(job.methods.heuristics))
        with explained(f"heuristic {name} failed"):
            rng = generator(job.settings.seed, "score", job.task.name)
            scores[name] = np.asarray(heuristic(rows, agent, rng), np.float32)
        if scores[name].shape != (len(rows),):
            raise BlastError(
                f"heuristic {name} gave shape {scores[name].shape}, not ({len(rows)},)"
            )
        if not np.isfinite(scores[name]).all():
            raise DivergedError(f"heuristic {name} gave NaN or infinity: has the critic diverged?")
    report_progress("scoring", len(scores), len(scores))
    return replace(rows, scores=scores)


def _measured(policy: Policy, job: Experience) -> Returns | None:
    if job.make_env is None:
        return None
    seed = derive(job.settings.seed, "reference", job.task.name)
    return returns_of(policy, job.make_env, job.settings.training.episodes, seed)


def _visited(states: Observations, steps: Array, rng: np.random.Generator) -> Observations:
    """Early steps are drawn more often: every episode passes there, and a slip costs all of it."""
    weights = 1 / (steps + _OPENING_STEPS)
    return rows_of(states, rng.choice(len(steps), VISITED_STATES, p=weights / weights.sum()))  # type: ignore[no-any-return]


def _without(rows: Transitions, known: Transitions) -> Transitions:
    """A job that restarts from the same seed takes the same steps again."""
    if not (rows and known):
        return rows

    def keys(part: Transitions) -> Array:
        step = {"from": part.observations, "by": part.actions, "to": part.next_observations}
        arrays = [np.ascontiguousarray(array) for _, array in sorted(flat_columns(step).items())]
        table = np.hstack([array.reshape(len(part), -1).view(np.uint8) for array in arrays])
        return table.view(f"V{table[0].nbytes}")[:, 0]

    return rows[~np.isin(keys(rows), keys(known))]


def _for_archive(job: Experience) -> tuple[dict[str, Any], dict[str, Array]] | None:
    agent = job.agent if job.settings.archive else None
    agent = agent.snapshot(job.spaces) if isinstance(agent, AgentFile) else agent
    return stored(agent) if isinstance(agent, AgentSnapshot) else None


def selection_rng(seed: int, task: str) -> np.random.Generator:
    """The same for every λ, so that trials differ by their weights and not by luck."""
    return generator(seed, "select", task)


def consolidate(
    job: Experience, weights: Weights, earlier: tuple[TaskRecord, Transitions] | None
) -> Consolidated:
    """`earlier` is the task's current revision and pool, when `job` extends it."""
    settings, name = job.settings, job.task.name
    agent = job.agent(job.spaces, settings.device) if job.agent else None
    archived_agent = _for_archive(job)
    rows = job.rows
    if agent and job.make_env and job.rollout_steps:
        seed = derive(settings.seed, "rollout", name, earlier[0].revision if earlier else 0)
        with global_seed(seed), explained("the rollout failed"):
            rows = roll_out(agent, job.make_env, job.rollout_steps, seed % 2**30)
    if not rows:
        raise BlastError(f"task {name!r} has no usable rows")

    old, old_pool = earlier or (None, rows[:0])
    seen = len(rows) + (old.rows_seen if old else 0)
    size = settings.pool_size(seen)
    rng = generator(settings.seed, "pool", name, seen)
    share = min(round(size * (1 - len(rows) / seen)), len(old_pool))
    window = settings.rows_per_window
    new_rows = _without(sample(rows, size - share, rng, window), old_pool)
    old_rows = sample(old_pool, size - len(new_rows), rng, window)
    episodes_before = old.episodes_seen if old else 0
    new_rows = replace(new_rows, episodes=new_rows.episodes + episodes_before)
    pool = Transitions.concatenate([old_rows, new_rows])

    keep = min(settings.rows_to_keep(seen), len(pool))

    player = None
    if agent:
        _labelled(pool[:1], agent)  # names a diverged agent before its episodes fail
        player = Watched(agent)
        best, local = None, _measured(player, job)
    else:
        best, returns = best_episodes(rows)
        local = Returns.of(returns) if returns else None
    if old and old.local_returns and local and old.local_returns.mean > local.mean:
        # The earlier agent is gone, but its labels are not: they stay, and teach a stand-in.
        spread, local, player = old.probe_spread, old.local_returns, None
        agent = _fit_agent(old_pool, job, spread)
        pool = old_rows
        if new_rows:
            new_rows = _labelled(new_rows, agent, spread, old_pool.probe_actions.shape[1])
            pool = Transitions.concatenate([old_rows, new_rows])
    else:
        agent, spread = agent or _fit_agent(rows, job, cloned=best), spread_of(pool, job.spaces)
        pool = _labelled(pool, agent, spread, settings.probes_for(keep) * any(spread))
    if player and player.times:
        states, steps = player.seen(), np.array(player.times)
    else:
        stand_in = pool[best_episodes(pool)[0]]
        states, steps = stand_in.observations, stand_in.steps
    agent = replace(
        agent,
        critic=agent.critic or _fit_agent(pool, job, spread).critic,
        visited=_visited(states, steps, rng),
    )
    with global_seed(settings.seed):
        pool = _scored(pool, agent, job)
        rng = selection_rng(settings.seed, name)
        kept = select(pool.scores, weights, job.methods.pruner, keep, rng, windows(pool, window))

    random = old.random_returns if old else None
    told = {
        key: value if value is not None or not old else getattr(old, key) for key, value in job.task
    }
    record = told | {
        "revision": old.revision + 1 if old else 1,
        "rows_seen": seen,
        "rows_kept": keep,
        "pool_rows": len(pool),
        "episodes_seen": episodes_before + int(rows.episodes.max()) + 1,
        "heuristics": tuple(pool.scores),
        "score_quartiles": {
            n: np.percentile(s, [25, 50, 75]).tolist() for n, s in pool.scores.items()
        },
        "pruner": job.methods.pruner_name,
        "seed": settings.seed,
        "window": window,
        "probe_spread": spread,
        "local_returns": local or (old.local_returns if old else None),
        "random_returns": random
        or _measured(RandomPolicy(job.spaces, generator(settings.seed, "random")), job),
    }
    return Consolidated(
        pool, kept, record, len(rows), rows if settings.archive else None, archived_agent
    )
