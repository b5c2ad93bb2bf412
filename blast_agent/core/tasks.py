"""A task as users describe it, and whether a folder can take it."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from blast_agent.core.budget import check_budget
from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvDescription
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import NameTakenError, StorageError, explained
from blast_agent.settings import Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Task, TaskRecord
from blast_agent.task_names import spelled_as

TaskEnvFactory = Callable[..., Any]  # takes a task's parameters, and its `name` if it asks for it


@dataclass(frozen=True)
class PlannedTask:
    task: Task
    env: EnvSnapshot | None

    def named(self, name: str) -> PlannedTask:
        return replace(self, task=self.task.updated(name=name))


def takes_name(factory: Any) -> bool:
    """Whether an `env_factory` has a parameter `name` after the task's parameters."""
    try:
        return "name" in list(inspect.signature(factory).parameters)[1:]
    except TypeError, ValueError:  # it has no signature
        return False


@dataclass(frozen=True)
class CopiedFactory:
    """An `env_factory` as it was at one moment."""

    snapshot: EnvSnapshot
    takes_name: bool

    @classmethod
    def of(cls, factory: TaskEnvFactory) -> Self:
        return cls(EnvSnapshot.of(factory), takes_name(factory))

    def can_tell(self, task: Task) -> bool:
        """Whether it is given anything that tells this task from another."""
        return self.takes_name or task.params is not None or task.env is not None

    def env_of(self, task: Task) -> EnvSnapshot:
        params = task.params
        if params is None:
            params = task.env.model_dump() if task.env else {}
        keywords = {"name": task.name} if self.takes_name else {}
        return replace(self.snapshot, arguments=(params,), keywords=keywords)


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
    elif env is None and factory and (params is not None or takes_name(factory)):
        return PlannedTask(task, CopiedFactory.of(factory).env_of(task))
    return PlannedTask(task, None if env is None else EnvSnapshot.of(env))


def stored_env(task: Task, factory: CopiedFactory | None) -> EnvSnapshot | None:
    """The environment of a task that another process recorded, if this one can make it."""
    if task.env and (make := task.env.stored_factory()):
        return EnvSnapshot.of(make)
    return factory.env_of(task) if factory and factory.can_tell(task) else None


def check_env_spaces(env: EnvSnapshot, spaces: Spaces, task: str) -> int | None:
    """Refuse an environment that does not have these spaces. Returns its time limit in steps."""
    own_spaces, time_limit = replace(env, spaces=spaces).inspect()
    spaces.require(own_spaces, f"the environment of task {task!r}")
    return time_limit


def check_same_task(known: Task, task: Task) -> None:
    """Refuse to extend a task with one that is described differently."""
    for old, new in ((known.env, task.env), (known.params, task.params)):
        if old is not None and new is not None and old != new:
            raise NameTakenError(f"task {task.name!r} is already ({old}), not ({new}): rename one")


def namesakes(catalog: Catalog, name: str) -> list[TaskRecord]:
    """The tasks that rows of this name may extend, latest first. The last has the name itself."""
    record = catalog.task(spelled_as(name, catalog.revisions))
    return [*catalog.split_from(record.name), record] if record else []


def under_folder_budget(catalog: Catalog, settings: Settings) -> Settings:
    """A folder's budget lasts until another is given."""
    return settings if settings.budget else settings.updated(budget=catalog.budget)


def known_spaces(catalog: Catalog) -> Spaces | None:
    """The spaces of the folder's tasks, pending or not, if it has any."""
    stored = catalog.spaces if catalog.tasks else None
    if stored and not stored.actions_inferred:
        return stored
    # A pending task has a learner's spaces, so its actions are the real ones.
    return next((entry.spaces for entry in catalog.pending), stored)


def _tasks_and_pending(catalog: Catalog) -> list[Task]:
    return [*catalog.tasks, *(entry.task for entry in catalog.pending)]


def check_task(catalog: Catalog, task: Task, spaces: Spaces) -> None:
    """Refuse a task that does not fit those in the folder and in its inbox."""
    if known := known_spaces(catalog):
        known.require(spaces, f"task {task.name!r}")
    others = _tasks_and_pending(catalog)
    name = spelled_as(task.name, [other.name for other in others])
    for other in others:
        if other.name == name:
            check_same_task(other, task)


def check_room(
    folder: RunFolder, new_names: Sequence[str], spaces: Spaces, settings: Settings
) -> None:
    """Refuse a new budget, or new tasks under the folder's, that leave each task too few rows."""
    names: list[str] = []
    if folder.exists():
        with suppress(StorageError), folder.read() as catalog:
            if settings.budget or catalog.budget:
                names = [task.name for task in _tasks_and_pending(catalog)]
            if any(spelled_as(name, names) not in names for name in new_names):
                settings = under_folder_budget(catalog, settings)
    check_budget(settings, spaces, [*names, *new_names])
