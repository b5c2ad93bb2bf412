"""A stream: which tasks come in which order, and the learner that meets them."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from blast_agent.envs.description import EnvDescription, Gravity, Scale
from blast_agent.envs.named_wrappers import Wrappers
from blast_agent.errors import BlastError, explained, unknown
from blast_agent.sb3.learner_config import Learner
from blast_agent.schema import Count, PositiveCount, Schema, TaskName, given
from blast_agent.seeds import generator
from blast_agent.settings import Boundaries, Settings
from blast_agent.task_names import name_key

MAX_FILE_BYTES = 1_000_000
MAX_VISITS = 10_000


class _Conditions(Schema):
    """What a task sets for itself, or the stream for all of them."""

    env: str | None = Field(
        default=None, description="A Gymnasium id, or module:Id to import its module first."
    )
    steps: PositiveCount | None = Field(
        default=None, description="Environment steps on each visit."
    )
    gravity: Gravity | None = Field(
        default=None, description="Gravity in m/s², or a name such as moon or mars."
    )
    mass: Scale | None = Field(default=None, description="A factor on the environment's masses.")
    friction: Scale | None = Field(
        default=None, description="A factor on the environment's friction."
    )
    max_episode_steps: PositiveCount | None = Field(
        default=None, description="The time limit of an episode."
    )
    kwargs: dict[str, JsonValue] | None = Field(
        default=None, description="Further arguments of gymnasium.make."
    )
    wrappers: Wrappers | None = Field(
        default=None,
        exclude_if=lambda wrappers: wrappers is None,
        description="Wrappers around the environment, by name, innermost first.",
    )
    drift: Count | None = Field(
        default=None,
        description="Steps over which the physics move linearly from the last visit's.",
    )


class StreamTask(_Conditions):
    """One of a stream's `[[tasks]]`."""

    name: TaskName = Field(description="The task's name, by default made from its own keys.")
    reference: float | None = Field(
        default=None, description="The return that counts as 1, by default the local policy's."
    )

    @model_validator(mode="before")
    @classmethod
    def _name_after_conditions(cls, data: Any) -> Any:
        """Give an unnamed task a name such as `moon` or `gravity-15-mass-1.3`."""
        if not isinstance(data, dict) or "name" in data:
            return data
        words = [str(data["env"])] if "env" in data else []
        for key in ("gravity", "mass", "friction"):
            if key in data:
                text = str(data[key]).strip().lower()
                try:
                    words.append(f"{key}-{abs(float(text)):g}")
                except ValueError:  # a named gravity
                    words.append(text)
        return data | {"name": "-".join(words) or "task"}

    @property
    def description(self) -> EnvDescription:
        """The environment of a task that `Stream.visits` has filled in."""
        physics = self.model_dump(include=set(EnvDescription.model_fields), exclude_none=True)
        return EnvDescription(id=self.env or "", **physics)


class Stream(_Conditions):
    """A stream file. Its conditions apply to every task that does not set its own."""

    env: str | None = Field(
        default="Hopper-v5", description="A Gymnasium id, or module:Id to import its module first."
    )
    steps: PositiveCount | None = Field(
        default=100_000, description="Environment steps on each visit."
    )
    tasks: Annotated[tuple[StreamTask, ...], Field(min_length=1)] = Field(
        description="The tasks; a repeated name extends that task."
    )
    order: tuple[str, ...] | None = Field(
        default=None, description="Task names in the order of their visits, by default as listed."
    )
    cycles: PositiveCount = Field(default=1, description="Passes over the order of tasks.")
    shuffle: bool = Field(default=False, description="Shuffle each pass, by the seed.")
    boundaries: Boundaries = Field(
        default="announced",
        description="Whether changes of task are announced, or the learner must detect them.",
    )
    seed: Count = Field(default=0, description="The seed of the whole run.")
    wait: Annotated[float, Field(ge=0)] = Field(
        default=60, description="Seconds that tuning gets after the last retraining."
    )
    checkpoint_seconds: Annotated[float, Field(gt=0)] = Field(
        default=120,
        description="Seconds between the checkpoints that a stopped stream resumes from.",
    )
    learner: Learner = Field(default=Learner(), description="The online learner's arguments.")
    memory: Settings = Field(
        default=Settings(), description="Any of the memory's settings but seed."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        by_name: dict[str, StreamTask] = {}
        for task in self._completed_tasks():
            first = by_name.setdefault(name_key(task.name), task)
            if first.description != task.description:
                raise ValueError(
                    f"two different tasks are named {task.name!r}, case and spaces aside"
                )
        if self.order is not None:
            if not self.order:
                raise ValueError("order names no task")
            for name in self.order:
                if name_key(name) not in by_name:
                    names = [task.name for task in by_name.values()]
                    raise ValueError(f"order: {unknown('task', name, names)}")
        if self.cycles * len(self.order or self.tasks) > MAX_VISITS:
            raise ValueError(f"cycles: a stream is limited to {MAX_VISITS:,} visits")
        if "seed" in self.memory.model_fields_set:
            raise ValueError("memory.seed: put seed at the top of the file, for the whole run")
        if {"prune", "keep"} <= self.memory.model_fields_set:
            raise ValueError("memory: give prune or keep, not both")
        if self.learner.ewc and self.learner.start != "carry":
            raise ValueError("learner.ewc holds a policy that is carried on: set start = 'carry'")
        if self.learner.start in ("memory", "auto") and self.memory.retrain == "never":
            raise ValueError(f"learner.start {self.learner.start!r} needs a memory policy to train")
        return self

    def _completed_tasks(self) -> list[StreamTask]:
        """The tasks, with the stream's conditions wherever they set none of their own."""
        shared = {key: getattr(self, key) for key in _Conditions.model_fields}
        tasks, spellings = [], dict[str, str]()
        for task in self.tasks:
            values = shared | given(dict(task))
            values["name"] = spellings.setdefault(name_key(task.name), task.name)
            values["kwargs"] = (self.kwargs or {}) | (task.kwargs or {})
            tasks.append(task.model_copy(update=values))
        return tasks

    def visits(self) -> list[StreamTask]:
        """The task of each visit, in order. Each cycle is shuffled on its own."""
        tasks = self._completed_tasks()
        if self.order:
            first_of = {name_key(task.name): task for task in reversed(tasks)}
            tasks = [first_of[name_key(name)] for name in self.order]
        visits: list[StreamTask] = []
        for cycle in range(self.cycles):
            if self.shuffle:
                shuffled = generator(self.seed, "order", cycle).permutation(len(tasks))
                visits += [tasks[i] for i in shuffled]
            else:
                visits += tasks
        return visits


def read_stream(path: Path) -> dict[str, Any]:
    """The contents of a stream file, for `Stream.parse` to check."""
    with explained(f"cannot read {path}"):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BlastError(f"{path} is over {MAX_FILE_BYTES:,} bytes: is it a stream file?")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
