"""What a process has been given that a folder cannot hold: environments, functions and a device."""

from collections.abc import Iterable, Mapping

from blast_agent.core.evaluation import Environments
from blast_agent.core.tasks import CopiedFactory, TaskEnvFactory, stored_env
from blast_agent.data.spaces import Spaces
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.selection.heuristics import HEURISTICS, Heuristic
from blast_agent.selection.methods import Methods
from blast_agent.selection.pruners import PRUNERS, Pruner
from blast_agent.settings import Settings
from blast_agent.store.records import Task, TaskRecord


def _key(task: str, env: EnvSnapshot) -> tuple[str, int]:
    return task, hash(env.pickled)


class Supplies:
    """Everything here goes by name, and lasts as long as the process."""

    def __init__(self) -> None:
        self.device = "cpu"  # of the latest learner's callback
        self._heuristics = dict(HEURISTICS)
        self._pruners = dict(PRUNERS)
        self._environments: dict[str, EnvSnapshot] = {}
        self._failed: set[str] = set()  # tasks whose environment is left alone for now
        self._factory: TaskEnvFactory | None = None
        self._factory_copy: CopiedFactory | None = None
        self._checked: set[tuple[str, int]] = set()  # factories' environments
        self._refuted: set[tuple[str, int]] = set()  # those that disagreed with their rows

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
            self._factory_copy = CopiedFactory.of(self._factory)

    def add_environment(self, task: str, env: EnvSnapshot) -> None:
        self._environments[task] = env

    def retry_environment(self, task: str) -> None:
        self._failed.discard(task)

    def is_unchecked(self, env: TaskEnv) -> bool:
        """True once for each environment that a factory makes for a task from the folder."""
        key = _key(env.task, env.snapshot)
        is_new = env.task not in self._environments and key not in self._checked
        self._checked.add(key)
        return is_new and bool(env.snapshot.arguments)

    def refute(self, env: TaskEnv) -> None:
        """It is of another world, so if it was only a guess, it is not used again."""
        self._refuted.add(_key(env.task, env.snapshot))

    def withdraw_environment(self, task: str) -> None:
        self._failed.add(task)

    def retry_environments(self) -> None:
        self._failed.clear()

    def rename(self, old: str, new: str | None) -> None:
        """None forgets the task's environment."""
        env = self._environments.pop(old, None)
        self._failed.discard(old)
        if env and new:
            self._environments[new] = env

    def forget_environments(self) -> None:
        self._environments.clear()
        self._failed.clear()

    def snapshot(
        self, task: Task, factory: CopiedFactory | None = None, guess: bool = False
    ) -> EnvSnapshot | None:
        """The environment that was given for the task, or else one made from its record.

        With `guess`, the factory is also called for a task that it cannot tell from others.
        """
        factory = factory or self._factory_copy
        found = self._environments.get(task.name) or stored_env(task, factory)
        if found or not (guess and factory):
            return found
        guessed = factory.env_of(task)
        return None if _key(task.name, guessed) in self._refuted else guessed

    def environments(
        self,
        tasks: Iterable[Task],
        spaces: Spaces,
        settings: Settings,
        factory: CopiedFactory | None = None,
        guess: bool = True,
    ) -> Environments:
        """The environments that have not failed. None of them is built until a job uses it."""
        found = {}
        for task in tasks:
            if env := self.environment(task, self.snapshot(task, factory, guess), spaces, settings):
                found[task.name] = env
        return found

    def environment(
        self, task: Task, snapshot: EnvSnapshot | None, spaces: Spaces, settings: Settings
    ) -> TaskEnv | None:
        if snapshot is None or task.name in self._failed:
            return None
        episode_steps = task.episode_steps if isinstance(task, TaskRecord) else None
        return TaskEnv(task.name, snapshot, spaces, settings.episode_seconds, episode_steps)
