"""What the catalog and the inbox hold. Every record is validated when it is read."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue

from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvDescription
from blast_agent.recipe import Recipe
from blast_agent.schema import Schema, TaskName
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings

Checksum = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # also the name of its array file
Coverage = dict[str, int]  # the revision of each task
Signature = tuple[float, ...]  # what an environment does under fixed seeds and actions

LOW_ESTIMATE = 0.875  # it flagged nine in ten of the lost tasks that the estimate was fitted to
LEARNED_ERRORS = 2  # the standard errors by which a reference must beat random play


def on_cpu[Options: (Recipe, Settings)](options: Options) -> Options:
    """A folder never remembers a device, as the next machine to open it may not have that one."""
    return options.model_copy(update={"device": "cpu"})


StoredRecipe = Annotated[Recipe, AfterValidator(on_cpu)]
StoredSettings = Annotated[Settings, AfterValidator(on_cpu)]


class Returns(Schema):
    mean: float
    deviation: float
    episodes: Annotated[int, Field(ge=1)]
    steps: int = 0  # of the simulator, where they were counted
    success: float | None = None  # the share of episodes, where the environment tells

    @classmethod
    def of(cls, returns: Sequence[float], steps: int = 0, success: float | None = None) -> Self:
        deviation = stdev(returns) if len(returns) > 1 else 0.0
        return cls(
            mean=fmean(returns),
            deviation=deviation,
            episodes=len(returns),
            steps=steps,
            success=success,
        )

    @property
    def standard_error(self) -> float:
        return self.deviation / math.sqrt(self.episodes)

    def errors_above(self, other: Returns) -> float:
        """The difference of the means, in its own standard errors."""
        noise = math.hypot(self.standard_error, other.standard_error)
        return (self.mean - other.mean) / max(noise, 1e-12)


class Blend(Schema):
    """A blend of tasks that has taken the place of a task's local policy."""

    shares: dict[TaskName, float]
    returns: Returns
    calibrated: bool = False  # each motor's action also has a gain and an offset


class Task(Schema):
    """What users say about a task."""

    name: TaskName
    env: EnvDescription | None = None
    params: dict[str, JsonValue] | None = None
    own_reference: float | None = None


class TaskRecord(Task):
    """One revision of a task, as it was consolidated."""

    revision: int
    rows_seen: int
    rows_kept: int
    pool_rows: int
    episodes_seen: int
    pool: Checksum
    heuristics: tuple[TaskName, ...]
    score_quartiles: dict[TaskName, tuple[float, float, float]] = Field(default_factory=dict)
    pruner: TaskName
    seed: int
    frozen: bool = False  # compacted, so no other rows can be selected
    window: int = 1  # consecutive rows that are kept or dropped together
    probe_spread: tuple[float, ...] = ()
    digests: tuple[str, ...] = ()  # of the local buffers that it was given
    local_returns: Returns | None = None  # the local policy's, or a dataset's best episodes'
    random_returns: Returns | None = None
    by_chance: bool = False  # a dataset that is no better than one of random actions
    choosing_return: float | None = None  # the local policy's, on episodes that do not report
    episode_steps: int | None = None  # where a dataset's episodes were cut off, and so ours are
    signature: Signature = ()
    split_from: TaskName | None = None  # the name that it was given, which another world had
    blend: Blend | None = None  # whose actions the rows now hold. The reference stays as it was
    blends_adopted: int = 0  # each made a revision
    recurrent: bool = False  # the local policy's actions depend on the episode so far

    @property
    def reference(self) -> float | None:
        if self.own_reference is not None:
            return self.own_reference
        return self.local_returns.mean if self.local_returns else None

    @property
    def learned(self) -> bool | None:
        """Whether the reference is two standard errors above random; None if unmeasured."""
        if self.reference is None or self.random_returns is None:
            return None
        if self.own_reference is not None:
            return (
                Returns.of([self.own_reference]).errors_above(self.random_returns) > LEARNED_ERRORS
            )
        assert self.local_returns is not None
        clearly_better = self.local_returns.errors_above(self.random_returns) > LEARNED_ERRORS
        return clearly_better and not self.by_chance

    def relative(self, raw_return: float) -> float | None:
        """0 for random play's return or less, and 1 for the reference; None unless learned."""
        if not self.learned or self.reference is None or self.random_returns is None:
            return None
        floor = self.random_returns.mean
        return max((raw_return - floor) / (self.reference - floor), 0.0)

    def gain(self, better: float, worse: float) -> float:
        """The difference of two returns, in relative return; 0 unless learned."""
        return (self.relative(better) or 0) - (self.relative(worse) or 0)

    def normalise(self, raw_return: float) -> float | None:
        """The relative return, clipped at 1."""
        relative = self.relative(raw_return)
        return None if relative is None else min(relative, 1.0)

    def imitated(self, raw_return: float) -> float | None:
        """As `normalise`, but 1 is the return of the task's blend if that beats the reference."""
        relative = self.relative(raw_return)
        if relative is None:
            return None
        goal = self.relative(self.blend.returns.mean) if self.blend else None
        return min(relative / max(goal or 1, 1), 1.0)


def heuristic_names(tasks: Sequence[TaskRecord]) -> list[str]:
    return sorted({name for task in tasks for name in task.heuristics})


def coverage_of(tasks: Sequence[TaskRecord]) -> Coverage:
    return {task.name: task.revision for task in tasks}


class Estimate(Schema):
    """Of a normalised return, from rows alone. It is never a measurement."""

    retention: float
    held_out: bool  # or else the pool had too few rows that the policy was not trained on

    @property
    def is_low(self) -> bool:
        return self.retention < LOW_ESTIMATE


class PolicyRecord(Schema):
    id: int
    file: Checksum
    tasks: tuple[str, ...]
    covers: Coverage
    weights: Weights
    recipe: StoredRecipe
    seed: int
    returns: dict[str, Returns]  # on episodes that had no part in choosing it
    estimates: dict[str, Estimate] = Field(default_factory=dict)  # for tasks that were not played
    confusions: tuple[tuple[str, str], ...] = ()  # pairs of tasks that it cannot tell apart
    kept_for: Coverage = Field(default_factory=dict)  # the revisions when it was rolled back to
    # Normalised returns on episodes that do not report, by which a budget is shared out.
    choosing_scores: dict[str, float] = Field(default_factory=dict)
    spaces: Spaces | None = None  # those that it was trained in, if the folder's have since changed


class TrialRecord(Schema):
    weights: Weights
    loss: float  # χ_T; 1 if training diverged
    surplus: float = 0  # the mean relative return above 1, which χ_T leaves out
    covers: Coverage
    recipe: StoredRecipe
    seed: int
    screening: bool = False  # with a cheaper learner than `recipe`
    steps: int = 0  # of the simulator

    @property
    def unclipped_loss(self) -> float:
        """What the search minimises: 1 − the mean relative return."""
        return self.loss - self.surplus


class EarlyStop(Schema):
    """Why the search for λ in the background ended before its trials ran out."""

    covers: Coverage
    reason: str


class Checkpoint(Schema):
    """Where `run --resume` takes up the stream."""

    visit: int
    steps: int  # into that visit
    file: Checksum


class Archived(Schema):
    """All that one consolidation was given."""

    task: TaskName
    step: int
    rows: Checksum
    agent: Checksum | None = None
    description: dict[str, JsonValue] | None = None  # of the agent


class Boundary(Schema):
    """A change that was noticed from the transitions alone, in steps of the folder's clock."""

    began: int
    noticed: int


class Start(Schema):
    """How a stream's learner began a visit, and the mean return of each start that was tried."""

    step: int
    chosen: Literal["reset", "carry", "memory"]
    returns: dict[str, float]
    steps: int  # of the simulator


class Measurement(Schema):
    """A point of the retention curves."""

    source: Literal["live_learner", "memory_policy"]
    step: int
    current_task: str
    returns: dict[str, Returns]
    partial: bool = False  # only some of the earlier tasks were played

    def of_task(self, task: str) -> Self:
        """The same point, with `task` as the name of its current task."""
        renamed = {self.current_task: task}
        returns = {renamed.get(name, name): played for name, played in self.returns.items()}
        return self.updated(current_task=task, returns=returns)


DISAGREEMENT = "its environment disagrees with its rows"  # how that failure's message begins


class Failure(Schema):
    """Something that went wrong in the background."""

    message: str
    task: str | None = None
    entry: Checksum | None = None  # of the inbox, if this is why that entry is still pending

    def __str__(self) -> str:
        text = self.message if self.task is None else f"task {self.task!r}: {self.message}"
        return "".join(character if character.isprintable() else " " for character in text)


class StreamPosition(Schema):
    """How far `run` has got, in the stream's own steps, which nothing else advances."""

    visits: int = 0  # that are finished
    steps: int = 0
    noticed: int = 0  # the step at which the last change was detected
    task: str | None = None  # of the last finished visit


class StoredSnapshot(Schema):
    """The learner at one step. Its weights are beside it in the same file."""

    step: int
    score: float | None  # its mean return on the task, if that has been measured
    description: dict[str, JsonValue]


class InboxEntry(Schema):
    """The steps of a visit since its start or its last entry, and how to consolidate them."""

    id: str = ""  # the checksum of its file
    task: Task
    spaces: Spaces
    settings: StoredSettings
    visit: str
    owner: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]  # the scheduler that saved it
    saved_at: int  # in nanoseconds; gives the inbox its order
    step: int  # of the folder's clock
    rows: int
    ends_visit: bool
    rollout_steps: int = 0  # for an on-policy learner, the rows to generate in its environment
    # Empty for a policy with classes of the user's own. Its actions are then in the rows.
    snapshots: tuple[StoredSnapshot, ...] = ()
    detected: bool = False  # its name is provisional, as it may be a known task
    change: Boundary | None = None  # the detected change that ended the visit
    stream: StreamPosition | None = None
