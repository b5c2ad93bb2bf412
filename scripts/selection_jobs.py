"""The measurements of selection_study.py: the product's own consolidate, train and play."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from blast_agent import EnvDescription
from blast_agent.core.evaluation import play_tasks
from blast_agent.core.experience import Experience
from blast_agent.core.local_policy import Snapshot
from blast_agent.core.loop import consolidate
from blast_agent.core.retention import normalised
from blast_agent.core.training import TaskRows, TrainingJob, train
from blast_agent.core.tuning import SCREENING_EPISODES
from blast_agent.data.columns import to_transitions
from blast_agent.data.datasets import read_dataset
from blast_agent.data.transitions import flat_columns
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.sb3.agents import AgentFile
from blast_agent.sb3.rollouts import roll_out
from blast_agent.seeds import derive, global_seed
from blast_agent.selection.methods import resolve
from blast_agent.selection.weights import Weights
from blast_agent.settings import HEURISTIC_NAMES
from blast_agent.store.records import Task

MEDIUM_ROWS = 100_000


def value(rows, agent, rng):
    return agent.q_values(rows.observations, rows.local_actions[:, None])[:, 0]


def surprise(rows, agent, rng):
    following = agent.act(rows.next_observations)[:, None]
    future = agent.q_values(rows.next_observations, following)[:, 0] * ~rows.terminals
    own = agent.q_values(rows.observations, rows.actions[:, None])[:, 0]
    return np.abs(rows.rewards + 0.99 * future - own)


def reward(rows, agent, rng):
    return rows.rewards


def episode_return(rows, agent, rng):
    return np.nan_to_num(rows.episode_returns, nan=np.nanmedian(rows.episode_returns))


def recency(rows, agent, rng):
    return rows.episodes


CANDIDATES = (surprise, reward, value, episode_return, recency)


@dataclass(frozen=True)
class Data:
    folder: Path  # with NAME.hdf5 and NAME.zip for each task, named after its gravity
    env: str
    kind: str  # replay, or medium: the final agent's sampled steps
    scratch: Path

    @property
    def tasks(self):
        return sorted(path.stem for path in self.folder.glob("*.zip"))

    def description(self, name):
        return EnvDescription(id=self.env, gravity=name)

    def agent(self, name):
        return self.folder / f"{name}.zip"

    def file(self, name):
        if self.kind == "replay":
            return self.folder / f"{name}.hdf5"
        path, env = self.scratch / f"medium-{name}.npz", EnvSnapshot.of(self.description(name).make)
        if not path.exists():
            agent = AgentFile.at(self.agent(name))(env.inspect()[0], "cpu")
            with global_seed(0):
                columns = roll_out(agent, env, MEDIUM_ROWS, 0).in_memory().columns()
            np.savez(path, **flat_columns(columns))
        return path


@cache
def _experience(data, name):
    env = EnvSnapshot.of(data.description(name).make)
    columns = read_dataset(data.file(name), False).columns
    spaces, time_limit = env.inspect()
    return to_transitions(columns, spaces, time_limit), TaskEnv(name, env, spaces, 60)


@lru_cache(1)
def _training_job(data, seed, options):
    """Each seed draws its own pools and plays its own reference episodes."""
    options = dict(options)
    heuristics = [*HEURISTIC_NAMES, *CANDIDATES * options.pop("candidates", False)]
    settings, methods = resolve({"seed": seed, "heuristics": heuristics, **options})
    tasks, environments = [], {}
    for name in data.tasks:
        rows, environments[name] = _experience(data, name)
        env, snapshots = environments[name], [Snapshot(0, AgentFile.at(data.agent(name)))]
        spaces = env.spaces
        experience = Experience(Task(name=name), spaces, settings, methods, rows, snapshots, env)
        revision = consolidate(experience, Weights()).revision
        tasks.append(TaskRows(revision.record, revision.pool, revision.kept, methods.pruner))
    return TrainingJob(spaces, tasks, environments, settings.training, seed)


def outcome(data, seed, options, weights, screening):
    """Normalised returns on episodes that chose nothing, and the bytes of a compacted task."""
    job = _training_job(data, seed, tuple(options.items()))
    if screening:
        job = replace(job, recipe=job.recipe.screening(len(data.tasks), job.spaces.motors))
    candidate = train(job, weights)
    episodes = SCREENING_EPISODES if screening else job.recipe.episodes
    returns = play_tasks(candidate.policy, job.environments, episodes, derive(seed, "report"))
    kept = [task.pool[candidate.kept[task.record.name]] for task in job.tasks]
    size = np.mean([len(safetensors.numpy.save(flat_columns(rows.columns()))) for rows in kept])
    return {
        "retention": np.mean([*normalised(returns, job.records).values()]),
        "returns": [round(played.mean) for played in returns.values()],
        "references": [round(record.reference) for record in job.records],
        "bytes": size,
    }


def outcomes(data, seed, options, selections, screening):
    return [outcome(data, seed, options, weights, screening) for weights in selections]
