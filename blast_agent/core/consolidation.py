"""The steps that turn a task's experience into a labelled, scored pool. `loop.py` joins them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from blast_agent.core.evaluation import Policy, RandomPolicy, returns_of
from blast_agent.core.local_policy import Snapshot, StateLog, best_snapshot
from blast_agent.data.episodes import best_episodes, sample, windows
from blast_agent.data.hashes import digest, fingerprints
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, rows_of
from blast_agent.envs.guard import TaskEnv
from blast_agent.errors import BlastError, DivergedError, explained
from blast_agent.progress import report_progress
from blast_agent.sb3.rollouts import roll_out
from blast_agent.seeds import derive, generator, global_seed
from blast_agent.selection.agent import Agent, AgentSource
from blast_agent.selection.methods import Methods
from blast_agent.selection.probes import probe, spread_of
from blast_agent.selection.pruners import rare_rows, select
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.records import Returns, Task, TaskRecord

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


@dataclass(frozen=True)
class Consolidated:
    revision: Revision
    local_buffer: Transitions
    local_policy: AgentSource | None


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
    returns: Returns | None
    state_log: StateLog | None = None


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
        with global_seed(seed), explained("the rollout failed"):
            rows = roll_out(agent, experience.env, experience.rollout_steps, seed % 2**30)
    if not rows:
        raise BlastError(f"task {name!r} has no usable rows")
    return rows


def pool_rng(experience: Experience, rows: Transitions) -> np.random.Generator:
    rows_before = experience.earlier.record.rows_seen if experience.earlier else 0
    return generator(
        experience.settings.seed, "pool", experience.task.name, rows_before + len(rows)
    )


def is_repeat(experience: Experience, rows: Transitions) -> bool:
    """Whether the task has been given exactly these rows before."""
    return experience.earlier is not None and digest(rows) in experience.earlier.record.digests


def sample_pool(experience: Experience, rows: Transitions, rng: np.random.Generator) -> Sample:
    """A uniform sample of the local buffer and its rare rows, beside the task's earlier pool."""
    settings, earlier = experience.settings, experience.earlier
    episodes, new_keep = int(rows.episodes.max()) + 1, settings.rows_to_keep(len(rows))
    rare = rare_rows(rows, len(rows), new_keep, experience.methods.pruner)
    new = sample(rows, settings.pool_size(len(rows)), rng, settings.rows_per_window, first=rare)
    if earlier is None:
        keep = min(new_keep, len(new))
        return Sample(None, new.in_memory(), len(rows), episodes, keep, (digest(rows),))

    record = earlier.record
    # A job that restarts from the same seed takes the same steps again.
    new = new[~np.isin(fingerprints(new), fingerprints(earlier.pool))].in_memory()
    new = replace(new, episodes=new.episodes + record.episodes_seen)
    # Rounding each piece of a task alone would add up the errors.
    before = record.rows_seen
    new_keep = settings.rows_to_keep(before + len(rows)) - settings.rows_to_keep(before)
    keep = record.rows_kept + min(new_keep, len(new))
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


def _reference_returns(experience: Experience, policy: Policy) -> Returns | None:
    if experience.env is None:
        return None
    settings = experience.settings
    seed = derive(settings.seed, "reference", experience.task.name)
    return returns_of(policy, experience.env, settings.training.episodes, seed)


def label(
    experience: Experience, sampled: Sample, rows: Transitions, agent: Agent | None
) -> Labelled:
    """Measure the local policy, and give each row its action there and in the row's probes.

    Without an agent, the best episodes among `rows` set the reference and are cloned.
    """
    state_log, best_rows = None, None
    if agent:
        state_log = StateLog(agent) if experience.env else None
        returns = _reference_returns(experience, state_log or agent)
    else:
        best_rows, episode_returns = best_episodes(rows)
        returns = Returns.of(episode_returns) if episode_returns else None

    earlier = experience.earlier
    earlier_returns = earlier.record.local_returns if earlier else None
    if earlier and earlier_returns and returns and earlier_returns.mean > returns.mean:
        return _label_as_before(experience, sampled, earlier)

    agent = agent or _fit_agent(experience, rows, cloned=best_rows)
    pool = sampled.rows
    spread = spread_of(pool, experience.spaces)
    probes = experience.settings.probes_for(sampled.keep) if any(spread) else 0
    pool = _with_labels(pool, agent, spread, probes)
    return Labelled(pool, agent, spread, returns or earlier_returns, state_log)


def _label_as_before(experience: Experience, sampled: Sample, earlier: Revision) -> Labelled:
    """The earlier agent was better. It is gone, so one fitted to its labels labels the new rows."""
    spread = earlier.record.probe_spread
    agent = _fit_agent(experience, earlier.pool, spread)
    parts = [sampled.old] if sampled.old else []
    if sampled.new:
        probes = earlier.pool.probe_actions.shape[1]
        parts.append(_with_labels(sampled.new, agent, spread, probes))
    return Labelled(Transitions.concatenate(parts), agent, spread, earlier.record.local_returns)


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


def describe_task(
    experience: Experience, sampled: Sample, labelled: Labelled, pool: Transitions
) -> TaskRecord:
    """The new revision's record. What the user did not say this time stays as it was."""
    settings = experience.settings
    earlier = experience.earlier.record if experience.earlier else None
    told = dict(experience.task)
    if earlier:
        told = {key: getattr(earlier, key) if told[key] is None else told[key] for key in told}
    random_returns = earlier.random_returns if earlier else None
    if random_returns is None:
        random_policy = RandomPolicy(experience.spaces, generator(settings.seed, "random"))
        random_returns = _reference_returns(experience, random_policy)
    quartiles = {name: np.percentile(s, [25, 50, 75]).tolist() for name, s in pool.scores.items()}
    return TaskRecord(
        **told,
        revision=earlier.revision + 1 if earlier else 1,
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
        local_returns=labelled.returns,
        random_returns=random_returns,
    )
