"""Which task a step belongs to, what that task is called, and what it is measured on."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import model_validator

from blast_agent.data.spaces import Spaces
from blast_agent.detection.detector import refuse_images
from blast_agent.envs.description import EnvDescription
from blast_agent.errors import BlastError, explained
from blast_agent.pipeline.boundaries import admit
from blast_agent.pipeline.environments import Plan, fitted, plan_task
from blast_agent.pipeline.owner import Owner
from blast_agent.schema import PositiveCount, Schema
from blast_agent.seeds import global_seed
from blast_agent.settings import Boundaries, Settings

Params = Mapping[str, Any] | None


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
    """`plan` is of the task that the user last named, or that was last detected."""

    def __init__(self, owner: Owner, settings: Settings, rule: BoundaryRule):
        self._owner, self._settings, self._rule = owner, settings, rule
        self.detecting = rule.boundaries == "detect"
        self._spaces: Spaces | None = None

    def announce(self, name: str, env: Any, params: Params, reference: float | None) -> None:
        self.plan = self._checked(name, env, params, reference)
        self._name, self._env = name, env

    def start(self, spaces: Spaces, env_count: int) -> None:
        if self.detecting:
            refuse_images(spaces)
        self._spaces = spaces
        self._labels: list[Any] = [None] * env_count
        self._check(self.plan)

    def stop(self) -> None:
        self._spaces = None

    def _check(self, plan: Plan) -> Plan:
        if self._spaces:
            admit(self._owner, plan.task, self._spaces, self._settings)
            if plan.snapshot:
                fitted(plan.snapshot, self._spaces, plan.task.name)
        return plan

    def _checked(self, name: str, env: Any, params: Params, reference: float | None) -> Plan:
        factory = self._owner.environments.factory
        return self._check(plan_task(name, env, params, reference, factory))

    def _anyway(self, name: str, params: Params, reference: float | None) -> Plan:
        env = self._env
        try:
            if self.detecting and callable(env):  # workers would not see the state that it reads
                with global_seed(0), explained("cannot make the evaluation environment"):
                    env = env()
            return self._checked(name, env, params, reference)
        except BlastError as error:  # too late to refuse: the rows are kept, unmeasured
            self._owner.report(f"task {name!r} cannot be measured", error)
            return plan_task(name, None, params, reference, None)

    def detected(self, changed: bool) -> None:
        """A task is named after the step at which it began, and measured as it is by now."""
        params, reference = self.plan.task.params, self.plan.task.own_reference
        if changed:  # what was said of the first task does not describe this one
            self._env = None if isinstance(self._env, str | EnvDescription) else self._env
            params = reference = None
        self.plan = self._anyway(f"{self._name}-{self._owner.clock}", params, reference)

    def labels(self, infos: Sequence[Mapping[str, Any]]) -> list[Any]:
        """For each environment, what tells its task from others: None for the planned task."""
        key, every = self._rule.boundary_key, self._rule.boundary_every
        if key:
            pairs = zip(infos, self._labels, strict=True)
            self._labels = [info.get(key, last) for info, last in pairs]
        elif every:
            return [self._owner.clock // every] * len(self._labels)
        return self._labels

    def plan_for(self, label: Any) -> Plan:
        task, key = self.plan.task, self._rule.boundary_key
        if label is None:
            return self.plan
        if key:
            return self._anyway(str(label), {**(task.params or {}), key: label}, None)
        return self._anyway(f"{task.name}-{label}", task.params, task.own_reference)
