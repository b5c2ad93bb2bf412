"""A task as users describe it, and whether a folder can take it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from blast_agent.core.budget import check_budget
from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvDescription
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import NameTakenError, explained
from blast_agent.settings import Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import Task

TaskEnvFactory = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class PlannedTask:
    task: Task
    env: EnvSnapshot | None


def plan_task(
    name: str,
    env: Any,
    params: Mapping[str, Any] | None,
    reference: float | None,
    factory: TaskEnvFactory | None,
) -> PlannedTask:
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
    return PlannedTask(task, None if env is None else EnvSnapshot.of(env))


def stored_env(task: Task, factory: EnvSnapshot | None) -> EnvSnapshot | None:
    """The environment of a task that another process recorded, if this one can make it."""
    if task.env and (make := task.env.stored_factory()):
        return EnvSnapshot.of(make)
    params = task.params
    if params is None and task.env:
        params = task.env.model_dump()
    if factory is None or params is None:
        return None
    return replace(factory, arguments=(params,))


def check_env(env: EnvSnapshot, spaces: Spaces, task: str) -> int | None:
    """Refuse an environment that does not have these spaces. Returns its time limit in steps."""
    own_spaces, time_limit = replace(env, spaces=spaces).inspect()
    spaces.require(own_spaces, f"the environment of task {task!r}")
    return time_limit


def check_settings(settings: Settings, spaces: Spaces) -> None:
    check_budget(settings, spaces)
    settings.training.require_actions(spaces.discrete)


def check_same_task(known: Task, task: Task) -> None:
    """Refuse to extend a task with one that is described differently."""
    for old, new in ((known.env, task.env), (known.params, task.params)):
        if old is not None and new is not None and old != new:
            raise NameTakenError(f"task {task.name!r} is already ({old}), not ({new}): rename one")


def known_spaces(catalog: Catalog) -> Spaces | None:
    """The spaces of the folder's tasks, pending or not, if it has any."""
    stored = catalog.spaces if catalog.tasks else None
    if stored and not stored.actions_inferred:
        return stored
    # A pending task has a learner's spaces, so its actions are the real ones.
    return next((entry.spaces for entry in catalog.pending), stored)


def check_task(catalog: Catalog, task: Task, spaces: Spaces) -> None:
    """Refuse a task that does not fit those in the folder and in its inbox."""
    if known := known_spaces(catalog):
        known.require(spaces, f"task {task.name!r}")
    for other in [*catalog.tasks, *(entry.task for entry in catalog.pending)]:
        if other.name == task.name:
            check_same_task(other, task)
