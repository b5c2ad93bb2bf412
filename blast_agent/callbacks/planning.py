"""Which task a step belongs to, what that task is called, and what it is measured on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from blast_agent.core.tasks import PlannedTask, check_env_spaces, check_task, plan_task
from blast_agent.data.spaces import Spaces
from blast_agent.detection.detector import refuse_images
from blast_agent.envs.description import EnvDescription
from blast_agent.errors import BlastError, StorageError, explained
from blast_agent.runtime.scheduler import Scheduler
from blast_agent.schema import PositiveCount, Schema
from blast_agent.seeds import global_seed
from blast_agent.settings import Boundaries

Params = Mapping[str, Any] | None
Label = str | None  # tells one environment's task from another's; None is the announced task


class BoundaryRule(Schema):
    boundaries: Boundaries
    boundary_every: PositiveCount | None
    boundary_key: str | None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.boundaries == "detect" and (self.boundary_key or self.boundary_every):
            raise ValueError(
                "boundaries='detect' goes with neither boundary_key nor boundary_every"
            )
        return self


class Planner:
    def __init__(self, scheduler: Scheduler, rule: BoundaryRule):
        self._scheduler = scheduler
        self._rule = rule
        self.detecting = rule.boundaries == "detect"
        self._spaces: Spaces | None = None  # known while a model is training
        self._labels: list[Label] = []
        self._steps = 0  # that this callback has seen, for `boundary_every`
        self._key_values: dict[str, Any] = {}  # of `boundary_key`, by label

    def announce(self, name: str, env: Any, params: Params, reference: float | None) -> None:
        if self._rule.boundary_key and env is None:  # the factory also needs the key's value
            self._planned = plan_task(name, None, params, reference, None)
        else:
            self._planned = self._plan(name, env, params, reference)
        self._name, self._env = name, env

    def start(self, spaces: Spaces, env_count: int) -> None:
        if self.detecting:
            refuse_images(spaces)
        self._check(self._planned, spaces)
        self._spaces = spaces
        self._labels = [None] * env_count

    def stop(self) -> None:
        self._spaces = None

    def _check(self, planned: PlannedTask, spaces: Spaces) -> None:
        folder = self._scheduler.folder
        if folder.exists():
            with suppress(StorageError), folder.read() as catalog:  # consolidation checks again
                check_task(catalog, planned.task, spaces)
        if planned.env:
            check_env_spaces(planned.env, spaces, planned.task.name)

    def _plan(self, name: str, env: Any, params: Params, reference: float | None) -> PlannedTask:
        planned = plan_task(name, env, params, reference, self._scheduler.supplies.factory)
        if self._spaces:
            self._check(planned, self._spaces)
        return planned

    def _plan_in_training(self, name: str, params: Params, reference: float | None) -> PlannedTask:
        """It is too late to refuse, so a task whose environment is at fault goes without one."""
        env = self._env
        try:
            if self.detecting and callable(env):  # workers would not see the state that it reads
                with global_seed(0), explained("cannot make the evaluation environment"):
                    env = env()
            return self._plan(name, env, params, reference)
        except BlastError as error:
            self._scheduler.report(name, "it is left unmeasured", error)
            return plan_task(name, None, params, reference, None)

    def name_detected_task(self, step: int, first: bool) -> None:
        """A task is named after the step at which it began, and measured as it is by now."""
        params, reference = self._planned.task.params, self._planned.task.own_reference
        if not first:  # what was said of the first task does not describe this one
            params, reference = None, None
            if isinstance(self._env, str | EnvDescription):
                self._env = None
        self._planned = self._plan_in_training(f"{self._name}-{step}", params, reference)

    def labels(self, infos: Sequence[Mapping[str, Any]]) -> list[Label]:
        """The next step's label in each environment. An `info` without the key keeps the last."""
        key, every = self._rule.boundary_key, self._rule.boundary_every
        if every:
            label = str(self._steps // every)
            self._steps += len(self._labels)
            return [label] * len(self._labels)
        if key:
            for index, info in enumerate(infos):
                if key in info:
                    self._labels[index] = self._label_of(info[key])
        return self._labels

    def _label_of(self, value: Any) -> Label:
        if value is None:
            return None
        if isinstance(value, np.ndarray):
            value = value.tolist()
        label = str(value)
        is_json = isinstance(value, str | int | float | list | tuple | dict | np.generic)
        self._key_values.setdefault(label, value if is_json else label)
        return label

    def task_for(self, label: Label) -> PlannedTask:
        task, key = self._planned.task, self._rule.boundary_key
        if label is None:
            return self._planned
        if key:
            params = {**(task.params or {}), key: self._key_values[label]}
            return self._plan_in_training(label, params, None)
        return self._plan_in_training(f"{task.name}-{label}", task.params, task.own_reference)
