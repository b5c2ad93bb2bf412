"""Whatever `Memory.add` is given, checked and put into one form."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blast_agent.core.consolidation import Experience
from blast_agent.core.local_policy import Snapshot
from blast_agent.core.tasks import PlannedTask, check_env, check_settings
from blast_agent.data.columns import infer_spaces, to_transitions
from blast_agent.data.datasets import Dataset, read_dataset
from blast_agent.data.spaces import Spaces
from blast_agent.envs.guard import TaskEnv
from blast_agent.errors import BlastError
from blast_agent.sb3.agents import AgentFile, AgentSnapshot
from blast_agent.sb3.normalisation import Normalisation
from blast_agent.selection.agent import AgentSource
from blast_agent.selection.methods import Methods
from blast_agent.settings import Settings

DEFAULT_ROLLOUT_STEPS = 50_000
MAX_ROLLOUT_STEPS = 10_000_000


@dataclass(frozen=True)
class Sources:
    """The arguments of `Memory.add` that say where a task's rows and local policy come from."""

    data: Any
    agent: Any
    vec_normalize: str | os.PathLike[str] | None
    rollout_steps: int
    trust_pickle: bool


def _agent_source(sources: Sources) -> AgentSource | None:
    agent = sources.agent
    statistics = Path(sources.vec_normalize) if sources.vec_normalize else None
    if agent is None:
        return None
    if isinstance(agent, str | os.PathLike):
        return AgentFile.at(Path(agent).expanduser(), statistics)
    if not hasattr(agent, "policy_class"):
        raise BlastError(f"an agent is an SB3 model or its file, not a {type(agent).__name__}")
    snapshot = AgentSnapshot.of(agent)
    if statistics:
        return replace(snapshot, normalisation=Normalisation.read(statistics))
    return snapshot


def _spaces(known: Spaces | None, dataset: Dataset | None, agent: Any) -> Spaces:
    """The `known` spaces, which the agent must have too, or else those of the data and agent."""
    likely = known or infer_spaces(dataset.columns if dataset else {})
    if isinstance(agent, AgentFile):
        likely = agent.acting_in(likely)
    elif agent is not None:
        likely = Spaces.of(agent, likely.frame_stack)
    if known:
        known.in_sb3.require(likely.in_sb3, "the agent")
    return known or likely


def gather(
    planned: PlannedTask,
    sources: Sources,
    settings: Settings,
    methods: Methods,
    folder_spaces: Spaces | None,
) -> Experience:
    task, env = planned.task, planned.env
    # The most trustworthy source of the spaces comes first: folder, environment, then dataset.
    known = folder_spaces or (env.inspect()[0] if env else None)
    agent = _agent_source(sources)
    if sources.data is None and not (agent and env):
        raise BlastError("give data, or an agent and an environment to roll it out in")
    if not 1 <= sources.rollout_steps <= MAX_ROLLOUT_STEPS:
        raise BlastError(
            f"rollout steps must be from 1 to {MAX_ROLLOUT_STEPS:,}, not {sources.rollout_steps}"
        )
    dataset = None
    if sources.data is not None:
        dataset = read_dataset(sources.data, sources.trust_pickle)
        known = known or dataset.spaces
    spaces = _spaces(known, dataset, agent if isinstance(agent, AgentFile) else sources.agent)
    check_settings(settings, spaces)
    time_limit = check_env(env, spaces, task.name) if env else None
    return Experience(
        task,
        spaces,
        settings,
        methods,
        rows=to_transitions(dataset.columns, spaces, time_limit) if dataset else None,
        snapshots=[Snapshot(0, agent)] if agent else [],
        env=TaskEnv(task.name, env, spaces, settings.episode_seconds) if env else None,
        rollout_steps=0 if dataset else sources.rollout_steps,
    )
