"""The steps that turn a task's experience into a labelled, scored pool. `loop.py` joins them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blast_agent.core import baselines
from blast_agent.core.baselines import Baselines
from blast_agent.core.env_check import disagreement, signature_of, signatures_differ
from blast_agent.core.local_policy import Snapshot, StateLog, best_snapshot
from blast_agent.data.episodes import best_episodes, sample, windows
from blast_agent.data.hashes import digest, fingerprints
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, rows_of
from blast_agent.detection.worlds import worlds_differ
from blast_agent.envs.guard import TaskEnv
from blast_agent.errors import BlastError, DivergedError, NameTakenError, explained
from blast_agent.progress import report_progress
from blast_agent.sb3.rollouts import roll_out
from blast_agent.seeds import derive, generator, global_seed
from blast_agent.selection.agent import Agent, AgentSource
from blast_agent.selection.methods import Methods
from blast_agent.selection.probes import probe, spread_of
from blast_agent.selection.pruners import rare_rows, select
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.records import Signature, Task, TaskRecord

VISITED_STATES = 2000
UNSAVED_POOL = "0" * 64  # in a record, until its pool has a file
_OPENING_STEPS = 50


@dataclass(frozen=True)
class Revision:
    """A consolidated task."""

    record: TaskRecord
    pool: Transitions
    kept: Array  # the pool's rows that are in the global buffer


@dataclass(frozen=True)
class Experience:
    """What a task leaves behind: its local buffer, snapshots of its learner, or both."""

    task: Task
    spaces: Spaces
    settings: Settings
    methods: Methods
    rows: Transitions | None
    snapshots: Sequence[Snapshot] = ()
    env: TaskEnv | None = None
    rollout_steps: int = 0  # with a learner and an environment, generate the rows instead
    earlier: Revision | None = None  # the task so far, if this extends it
    pieces: int = 1  # entries of the inbox that were joined into `rows`
    split_from: str | None = None
    may_be_another_world: bool = False  # than that of `earlier`
    env_may_disagree: bool = False  # with `rows`


@dataclass(frozen=True)
class EnvCheck:
    disagreement: str | None = None  # with the rows
    signature: Signature = ()


@dataclass(frozen=True)
class Consolidated:
    revision: Revision
    local_buffer: Transitions
    local_policy: AgentSource | None
    disagreement: str | None = None  # between the environment and the rows


@dataclass(frozen=True)
class Sample:
    """The rows of a new pool: all of the earlier pool, and some of the local buffer."""

    old: Transitions | None
    new: Transitions
    rows_seen: int  # in all of the task's revisions
    episodes_seen: int
    keep: int  # of the old and new rows together
    digests: tuple[str, ...]  # of every local buffer that the task has had

    @property
    def rows(self) -> Transitions:
        return Transitions.concatenate([self.old, self.new] if self.old else [self.new])


@dataclass(frozen=True)
class Labelled:
    """A pool with the local policy's actions, and what is known of that policy."""

    pool: Transitions
    agent: Agent
    probe_spread: tuple[float, ...]
    baselines: Baselines
    choosing_return: float | None
    state_log: StateLog | None = None


def selection_rng(seed: int, task: str) -> np.random.Generator:
    """The same for every λ, so that trials differ by their weights and not by luck."""
    return generator(seed, "select", task)


def episode_steps(experience: Experience) -> int | None:
    """A reference from logged episodes holds only for episodes of their length."""
    if experience.earlier:
        return experience.earlier.record.episode_steps
    if experience.snapshots or not experience.rows or experience.task.own_reference is not None:
        return None
    return baselines.logged_time_limit(experience.rows)


def with_time_limit(experience: Experience) -> Experience:
    if experience.env is None:
        return experience
    return replace(experience, env=replace(experience.env, episode_steps=episode_steps(experience)))


def check_env(experience: Experience) -> EnvCheck:
    rows, env = experience.rows, experience.env
    if env is None or not experience.env_may_disagree:
        return EnvCheck()
    if experience.earlier and not (rows or experience.snapshots):
        rows = experience.earlier.pool
    if rows and (cause := disagreement(rows, env, experience.settings.seed)):
        return EnvCheck(cause)  # its signature would not be that of the task's world
    return EnvCheck(signature=signature_of(env))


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
        with global_seed(seed), explained("the rollout failed"):
            rows = roll_out(agent, experience.env, experience.rollout_steps, seed % 2**30)
    if rows is None and experience.earlier:  # it only describes the task further
        return experience.earlier.pool[:0]
    if not rows:
        raise BlastError(f"task {name!r} has no usable rows")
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


def refuse_another_world(experience: Experience, rows: Transitions, check: EnvCheck) -> None:
    earlier = experience.earlier
    if earlier is None or not experience.may_be_another_world:
        return
    other_env = signatures_differ(earlier.record.signature, check.signature)
    if other_env or worlds_differ(experience.spaces, earlier.pool, rows):
        raise NameTakenError(
            f"these rows are of another world than task {earlier.record.name!r}, as the same "
            "states and actions lead to other states or rewards: give each world its own name"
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


def _fit_agent(
    experience: Experience,
    rows: Transitions,
    spread: Sequence[float] = (),
    cloned: Array | None = None,
) -> Agent:
    """CQL takes the place of an agent that is not at hand, or of the Q-function that one lacks."""
    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining

    name, settings = experience.task.name, experience.settings
    tasks = {name: TrainingTask(rows.in_memory(), spread, cloned)}
    with global_seed(derive(settings.seed, "fit", name)):
        training = ActorTraining(tasks, experience.spaces, settings.for_fitted_agent)
        list(training.candidates(report_progress))
    return training.agent()


def _with_labels(
    rows: Transitions, agent: Agent, spread: Sequence[float], probes: int
) -> Transitions:
    actions = agent.act(rows.observations)
    if not np.isfinite(actions).all():
        raise DivergedError("the agent has diverged: its actions are not finite")
    probe_actions = probe(agent, rows.observations, spread, probes)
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
    agent = agent or _fit_agent(experience, rows, cloned=best_rows)
    pool = sampled.rows
    spread = spread_of(pool, experience.spaces)
    probes = settings.probes_for(sampled.keep, experience.spaces.motors) if any(spread) else 0
    pool = _with_labels(pool, agent, spread, probes)
    return Labelled(pool, agent, spread, found, choosing_return, state_log)


def _earlier_was_better(record: TaskRecord, choosing_return: float | None) -> bool:
    if choosing_return is None or record.local_returns is None:
        return False
    if record.choosing_return is None:
        return record.local_returns.mean > choosing_return
    return record.choosing_return > choosing_return


def _label_as_before(experience: Experience, sampled: Sample, earlier: Revision) -> Labelled:
    """The earlier agent was better. It is gone, so one fitted to its labels labels the new rows."""
    spread = earlier.record.probe_spread
    agent = _fit_agent(experience, earlier.pool, spread)
    parts = [sampled.old] if sampled.old else []
    if sampled.new:
        probes = earlier.pool.probe_actions.shape[1]
        parts.append(_with_labels(sampled.new, agent, spread, probes))
    env, settings = experience.env, experience.settings
    record = baselines.with_baselines(earlier.record, earlier.pool, env, settings)
    pool = Transitions.concatenate(parts)
    return Labelled(pool, agent, spread, Baselines.of(record), record.choosing_return)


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
    critic = agent.critic or _fit_agent(experience, pool, labelled.probe_spread).critic
    agent = replace(agent, critic=critic, visited=_visited_states(labelled, rng))
    heuristics, seed = experience.methods.heuristics, experience.settings.seed
    scores = {}
    with global_seed(seed):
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


def describe_task(
    experience: Experience, sampled: Sample, labelled: Labelled, pool: Transitions, check: EnvCheck
) -> TaskRecord:
    """The new revision's record."""
    settings = experience.settings
    earlier = experience.earlier.record if experience.earlier else None
    quartiles = {name: np.percentile(s, [25, 50, 75]).tolist() for name, s in pool.scores.items()}
    return TaskRecord(
        **_told(experience),
        revision=(earlier.revision if earlier else 0) + experience.pieces,
        rows_seen=sampled.rows_seen,
        rows_kept=sampled.keep,
        pool_rows=len(pool),
        episodes_seen=sampled.episodes_seen,
        pool=UNSAVED_POOL,
        heuristics=tuple(pool.scores),
        score_quartiles=quartiles,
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
    )
