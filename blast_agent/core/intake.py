"""Whatever `Memory.add` is given, checked and put into one form."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blast_agent.core.experience import Experience, Revision
from blast_agent.core.local_policy import Snapshot
from blast_agent.core.tasks import PlannedTask, check_env_spaces
from blast_agent.data.columns import infer_spaces, to_transitions, widened_for
from blast_agent.data.datasets import Dataset, read_dataset
from blast_agent.data.spaces import Spaces
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.envs.vectorised import spaces_of
from blast_agent.errors import BlastError
from blast_agent.policy.own_units import watch
from blast_agent.sb3.agents import AgentFile, AgentSnapshot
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
    scaled_actions: bool | None = None
    snapshots: Sequence[Snapshot] = ()  # from `adapt`, in place of `agent`

    def dataset(self) -> Dataset | None:
        """`data`, which is read now unless it has been."""
        if self.data is None or isinstance(self.data, Dataset):
            return self.data
        return read_dataset(self.data, self.trust_pickle, self.scaled_actions)


def _agent_source(sources: Sources) -> AgentSource | None:
    agent = sources.agent
    statistics = Path(sources.vec_normalize) if sources.vec_normalize else None
    if agent is None:
        return None
    if isinstance(agent, str | os.PathLike):
        return AgentFile.at(Path(agent).expanduser(), statistics, trust=sources.trust_pickle)
    if not hasattr(agent, "policy_class"):
        raise BlastError(f"an agent is an SB3 model or its file, not a {type(agent).__name__}")
    watch(agent.get_vec_normalize_env())
    return AgentSnapshot.with_statistics(agent, statistics)


def _described_spaces(
    folder_spaces: Spaces | None, env: EnvSnapshot | None, dataset: Dataset | None
) -> Spaces | None:
    """The most trustworthy source comes first: the folder, the environment, then the dataset.

    Actions that were only inferred give way to real ones.
    """
    if folder_spaces and not folder_spaces.actions_inferred:
        return folder_spaces
    if env:
        described, what = env.inspect()[0], "the environment"
    elif dataset and dataset.spaces:
        described, what = dataset.spaces, "the data"
    else:
        return folder_spaces
    if folder_spaces is None:
        return described
    if described.actions_inferred:
        return folder_spaces
    folder_spaces.require(described, what)
    return folder_spaces.with_actions_of(described)


def _with_agent(known: Spaces | None, dataset: Dataset | None, agent: Any) -> Spaces:
    """The `known` spaces, which the agent must have too, or else those of the data and agent."""
    likely = known
    if likely is None:
        columns = dataset.columns if dataset else {}
        # The agent knows whether integers are discrete actions.
        likely = infer_spaces(columns | {"actions": columns["actions"].astype("float32")})
    if isinstance(agent, AgentFile):
        own = agent.acting_in(likely).updated(actions_inferred=False)
    else:
        own = spaces_of(agent.env) if agent.env else Spaces.of(agent, likely.frame_stack)
    if known is None:
        return own
    known.in_sb3.require(own.in_sb3, "the agent")
    return known.with_actions_of(own) if known.actions_inferred else known


def _without_agent(known: Spaces | None, dataset: Dataset) -> Spaces:
    spaces = known or infer_spaces(dataset.columns)
    for name in ("actions", "local_actions"):
        if spaces.actions_inferred and name in dataset.columns:
            spaces = widened_for(spaces, dataset.columns[name])
    return spaces


def gather(
    planned: PlannedTask,
    sources: Sources,
    settings: Settings,
    methods: Methods,
    folder_spaces: Spaces | None,
    earlier: Revision | None,
) -> Experience:
    task, env = planned.task, planned.env
    agent = _agent_source(sources)
    only_describes = earlier is not None and sources.data is None and agent is None
    if sources.data is None and not ((agent and env) or only_describes):
        raise BlastError("give data, or an agent and an environment to roll it out in")
    if not 1 <= sources.rollout_steps <= MAX_ROLLOUT_STEPS:
        raise BlastError(
            f"rollout steps must be from 1 to {MAX_ROLLOUT_STEPS:,}, not {sources.rollout_steps}"
        )
    dataset = sources.dataset()
    known = _described_spaces(folder_spaces, env, dataset)
    if only_describes:
        assert known is not None
        spaces = known
    elif dataset and agent is None:
        spaces = _without_agent(known, dataset)
    else:
        model_or_file = agent if isinstance(agent, AgentFile) else sources.agent
        spaces = _with_agent(known, dataset, model_or_file)
    spaces.require_algo(settings.training.algo)
    time_limit = check_env_spaces(env, spaces, task.name) if env else None
    return Experience(
        task,
        spaces,
        settings,
        methods,
        rows=to_transitions(dataset.columns, spaces, time_limit) if dataset else None,
        snapshots=[Snapshot(0, agent)] if agent else sources.snapshots,
        env=TaskEnv(task.name, env, spaces, settings.episode_seconds) if env else None,
        rollout_steps=0 if dataset else sources.rollout_steps,
        earlier=earlier,
        may_be_another_world=True,
        env_may_disagree=True,
    )
