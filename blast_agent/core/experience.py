"""What goes into a consolidation, and what comes out of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from blast_agent.core.local_policy import Snapshot
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.envs.guard import TaskEnv
from blast_agent.selection.agent import AgentSource
from blast_agent.selection.methods import Methods
from blast_agent.settings import Settings
from blast_agent.store.records import Task, TaskRecord


@dataclass(frozen=True)
class Revision:
    """A consolidated task."""

    record: TaskRecord
    pool: Transitions
    kept: Array  # the pool's rows that are in the global buffer

    @property
    def needs_only_observations(self) -> bool:
        """Whether its local policy acts without masks, and without a memory of the episode."""
        return self.pool.masks is None and not self.record.recurrent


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
