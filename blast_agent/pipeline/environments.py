"""The environments on which a memory's tasks can be measured in this process."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvDescription
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import explained
from blast_agent.store.records import Task

TaskEnvFactory = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Plan:
    task: Task
    snapshot: EnvSnapshot | None


def plan_task(
    name: str,
    env: Any,
    params: Mapping[str, Any] | None,
    reference: float | None,
    factory: TaskEnvFactory | None,
) -> Plan:
    """`env` is an id, a description, an environment, a function that makes one, or None.

    It is copied now, because a loop's lambda binds its variables late.
    """
    with explained("task_params must be JSON"):
        params = json.loads(json.dumps(params, default=lambda value: value.tolist()))
    if isinstance(env, str):
        env = EnvDescription(id=env)
    description = env if isinstance(env, EnvDescription) else None
    task = Task.parse(
        {"name": name, "env": description, "params": params, "own_reference": reference}
    )
    if description:
        env = description.make
    elif env is None and factory and params is not None:
        env = partial(factory, params)
    return Plan(task, None if env is None else EnvSnapshot.of(env))


def fitted(snapshot: EnvSnapshot, spaces: Spaces, task: str) -> EnvSnapshot:
    snapshot = replace(snapshot, frame_stack=spaces.frame_stack)
    spaces.require(snapshot.spaces(), f"the environment of task {task!r}")
    return snapshot


class Environments(dict[str, EnvSnapshot]):
    """By task name. Fill it from the caller's thread: making an environment may draw randomly."""

    factory: TaskEnvFactory | None = None

    def rebuild(self, tasks: Iterable[Task], spaces: Spaces) -> None:
        for task in tasks:
            if task.name in self:
                continue
            source: Any = task.env.stored_factory() if task.env else None
            params = task.env.model_dump() if task.env and task.params is None else task.params
            if source is None and self.factory and params is not None:
                source = partial(self.factory, dict(params))
            if source:
                self[task.name] = fitted(EnvSnapshot.of(source), spaces, task.name)

    def of(self, tasks: Iterable[Task]) -> dict[str, EnvSnapshot]:
        return {task.name: self[task.name] for task in tasks if task.name in self}
