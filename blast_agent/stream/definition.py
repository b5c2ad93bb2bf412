"""A stream: which tasks come in which order, and the learner that meets them."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from blast_agent.envs.description import EnvDescription, Gravity, Scale
from blast_agent.errors import BlastError, explained, unknown
from blast_agent.schema import Count, Lowercase, PositiveCount, Schema, TaskName, given
from blast_agent.seeds import generator
from blast_agent.settings import Boundaries, Settings

MAX_FILE_BYTES = 1_000_000
MAX_VISITS = 10_000

Fraction = Annotated[float, Field(gt=0, le=1)]


class Learner(Schema):
    """SAC's arguments, or DQN's where actions are discrete."""

    start: Annotated[Literal["reset", "carry", "memory", "auto"], Lowercase] = "reset"
    ewc: Annotated[float, Field(ge=0)] = 0
    learning_rate: Fraction = 1e-3
    gamma: Fraction = 0.99
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 256
    net_arch: Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(max_length=8)] = (
        256,
        256,
    )
    learning_starts: Count = 1000
    buffer_size: Annotated[PositiveCount, Field(le=10_000_000)] = 1_000_000
    train_freq: PositiveCount = 1
    gradient_steps: PositiveCount = 1
    n_envs: Annotated[int, Field(ge=1, le=256)] = 1


class _Conditions(Schema):
    """What a task sets for itself, or the stream for all of them."""

    env: str | None = None
    steps: PositiveCount | None = None
    gravity: Gravity | None = None
    mass: Scale | None = None
    friction: Scale | None = None
    max_episode_steps: PositiveCount | None = None
    kwargs: dict[str, JsonValue] | None = None
    drift: Count | None = None


class StreamTask(_Conditions):
    name: TaskName
    reference: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_after_conditions(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "name" in data:
            return data
        words = [str(data["env"])] if "env" in data else []
        for key in ("gravity", "mass", "friction"):
            if key in data:
                text = str(data[key]).strip().lower()
                try:
                    words.append(f"{key}-{abs(float(text)):g}")
                except ValueError:
                    words.append(text)
        return data | {"name": "-".join(words) or "task"}

    @property
    def description(self) -> EnvDescription:
        physics = self.model_dump(include=set(EnvDescription.model_fields), exclude_none=True)
        return EnvDescription(id=self.env or "", **physics)


class Stream(_Conditions):
    env: str | None = "Hopper-v5"
    steps: PositiveCount | None = 100_000
    tasks: Annotated[tuple[StreamTask, ...], Field(min_length=1)]
    order: tuple[str, ...] | None = None
    cycles: PositiveCount = 1
    shuffle: bool = False
    boundaries: Boundaries = "announced"
    seed: Count = 0
    wait: Annotated[float, Field(ge=0)] = 60
    checkpoint_seconds: Annotated[float, Field(gt=0)] = 120
    learner: Learner = Learner()
    memory: Settings = Settings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        by_name: dict[str, StreamTask] = {}
        for task in map(self._completed, self.tasks):
            if by_name.setdefault(task.name, task).description != task.description:
                raise ValueError(f"two different tasks are named {task.name!r}")
        for name in self.order or ():
            if name not in by_name:
                raise ValueError(f"order: {unknown('task', name, by_name)}")
        if self.order == ():
            raise ValueError("order names no task")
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

    def _completed(self, task: StreamTask) -> StreamTask:
        shared = {key: getattr(self, key) for key in _Conditions.model_fields}
        kwargs = (self.kwargs or {}) | (task.kwargs or {})
        return task.model_copy(update=shared | given(dict(task)) | {"kwargs": kwargs})

    def visits(self) -> list[StreamTask]:
        """Every stay on a task, in order. Each cycle is shuffled on its own."""
        tasks = [self._completed(task) for task in self.tasks]
        if self.order:
            tasks = [next(task for task in tasks if task.name == name) for name in self.order]
        visits: list[StreamTask] = []
        for cycle in range(self.cycles):
            shuffled = generator(self.seed, "order", cycle).permutation(len(tasks))
            visits += [tasks[i] for i in shuffled] if self.shuffle else tasks
        return visits


def read_stream(path: Path) -> dict[str, Any]:
    with explained(f"cannot read {path}"):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BlastError(f"{path} is over {MAX_FILE_BYTES:,} bytes: is it a stream file?")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
