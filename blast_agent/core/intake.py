"""Whatever `Memory.add` is given, checked and put into one form."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from blast_agent.core.consolidation import Experience
from blast_agent.data.columns import infer_spaces, to_transitions
from blast_agent.data.datasets import Dataset, read_dataset
from blast_agent.data.spaces import Spaces
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import BlastError
from blast_agent.pipeline.environments import fitted, plan_task
from blast_agent.pipeline.owner import Owner
from blast_agent.sb3.agents import AgentFile, AgentSnapshot
from blast_agent.sb3.normalisation import Normalisation
from blast_agent.selection.agent import AgentSource
from blast_agent.selection.methods import resolve

MAX_ROLLOUT_STEPS = 10_000_000


def _agent_source(agent: Any, statistics: str | os.PathLike[str] | None) -> AgentSource | None:
    statistics = Path(statistics) if statistics else None
    if agent is None:
        return None
    if isinstance(agent, str | os.PathLike):
        return AgentFile.at(Path(agent).expanduser(), statistics)
    if not hasattr(agent, "policy_class"):
        raise BlastError(f"an agent is an SB3 model or its file, not a {type(agent).__name__}")
    snapshot = AgentSnapshot.of(agent)
    return (
        replace(snapshot, normalisation=Normalisation.read(statistics)) if statistics else snapshot
    )


def _spaces(owner: Owner, env: EnvSnapshot | None, dataset: Dataset | None, agent: Any) -> Spaces:
    """From the most trustworthy source at hand; the agent must then agree with it."""
    spaces = None
    if owner.folder.exists():
        with owner.folder.read() as catalog:
            spaces = catalog.spaces if catalog.tasks else None
    spaces = spaces or (env.spaces() if env else None) or (dataset.spaces if dataset else None)
    likely = spaces or infer_spaces(dataset.columns if dataset else {})
    if isinstance(agent, AgentFile):
        likely = agent.acting_in(likely)
    elif agent is not None:
        likely = Spaces.of(agent, likely.frame_stack)
    if spaces:
        spaces.in_sb3.require(likely.in_sb3, "the agent")
    return spaces or likely


def gather(
    owner: Owner,
    task: Mapping[str, Any],
    data: Any,
    env: Any,
    agent: Any,
    statistics: str | os.PathLike[str] | None,
    rollout_steps: int,
    trust_pickle: bool,
    options: Mapping[str, Any],
) -> Experience:
    settings, methods = resolve(options)
    plan = plan_task(env=env, factory=owner.environments.factory, **task)
    source = _agent_source(agent, statistics)
    snapshot = plan.snapshot
    if snapshot is None:  # a task that is being extended may have one already
        owner.rebuild_environments()
        snapshot = owner.environments.get(plan.task.name)
    if data is None and not (source and snapshot):
        raise BlastError("give data, or an agent and an environment to roll it out in")
    if not 1 <= rollout_steps <= MAX_ROLLOUT_STEPS:
        raise BlastError(
            f"rollout steps must be from 1 to {MAX_ROLLOUT_STEPS:,}, not {rollout_steps}"
        )
    dataset = None if data is None else read_dataset(data, trust_pickle)
    spaces = _spaces(owner, snapshot, dataset, source if isinstance(source, AgentFile) else agent)
    environment = snapshot and fitted(snapshot, spaces, plan.task.name)
    if dataset is None:
        return Experience(
            plan.task, spaces, settings, methods, None, source, environment, rollout_steps
        )
    rows = to_transitions(dataset.columns, spaces, environment.time_limit if environment else None)
    return Experience(plan.task, spaces, settings, methods, rows, source, environment)
