"""What a process has been given that a folder cannot hold: environments and users' functions."""

from collections.abc import Iterable, Mapping

from blast_agent.core.evaluation import Environments
from blast_agent.core.tasks import TaskEnvFactory, stored_env
from blast_agent.data.spaces import Spaces
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.selection.heuristics import HEURISTICS, Heuristic
from blast_agent.selection.methods import Methods
from blast_agent.selection.pruners import PRUNERS, Pruner
from blast_agent.settings import Settings
from blast_agent.store.records import Task


class Supplies:
    """Everything here goes by name, and lasts as long as the process."""

    def __init__(self) -> None:
        self._heuristics = dict(HEURISTICS)
        self._pruners = dict(PRUNERS)
        self._environments: dict[str, EnvSnapshot] = {}
        self._failed: set[str] = set()  # tasks whose environment is left alone for now
        self._factory: TaskEnvFactory | None = None
        self._factory_copy: EnvSnapshot | None = None

    @property
    def pruners(self) -> Mapping[str, Pruner]:
        return self._pruners

    def add_functions(
        self, heuristics: Mapping[str, Heuristic], pruners: Mapping[str, Pruner]
    ) -> None:
        self._heuristics.update(heuristics)
        self._pruners.update(pruners)

    def methods(self, settings: Settings) -> Methods | None:
        """The functions that `settings` name, or None if one of them is not at hand."""
        pruner = settings.pruner or settings.training.pruner
        if pruner not in self._pruners or not self._heuristics.keys() >= {*settings.heuristics}:
            return None
        heuristics = {name: self._heuristics[name] for name in settings.heuristics}
        return Methods(heuristics, pruner, self._pruners[pruner])

    @property
    def factory(self) -> TaskEnvFactory | None:
        return self._factory

    def set_factory(self, factory: TaskEnvFactory) -> None:
        self._factory = factory

    def copy_factory(self) -> None:
        """Called from the user's thread, where the factory's variables are not changing."""
        if self._factory:
            self._factory_copy = EnvSnapshot.of(self._factory)

    def add_environment(self, task: str, env: EnvSnapshot) -> None:
        self._environments[task] = env
        self._failed.discard(task)

    def merge_environment(self, provisional: str, task: str) -> None:
        """A visit was to a known task, which takes the visit's environment if it has none."""
        if provisional != task and provisional in self._environments:
            self._environments.setdefault(task, self._environments.pop(provisional))

    def withdraw_environment(self, task: str) -> None:
        self._failed.add(task)

    def retry_environments(self) -> None:
        self._failed.clear()

    def forget_environments(self) -> None:
        self._environments.clear()
        self._failed.clear()

    def snapshot(self, task: Task, factory: EnvSnapshot | None = None) -> EnvSnapshot | None:
        """The environment that was given for the task, or else one made from its record."""
        return self._environments.get(task.name) or stored_env(task, factory or self._factory_copy)

    def environments(
        self,
        tasks: Iterable[Task],
        spaces: Spaces,
        settings: Settings,
        factory: EnvSnapshot | None = None,
    ) -> Environments:
        """The environments that have not failed. None of them is built until a job uses it."""
        found = {}
        for task in tasks:
            if task.name not in self._failed and (snapshot := self.snapshot(task, factory)):
                found[task.name] = TaskEnv(task.name, snapshot, spaces, settings.episode_seconds)
        return found
