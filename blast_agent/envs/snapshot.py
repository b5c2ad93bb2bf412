"""A user's environment, frozen as it is now so that workers can rebuild it later."""

import pickle
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Self

from gymnasium.wrappers import TimeLimit

from blast_agent.data.spaces import Spaces
from blast_agent.envs.copying import pickled
from blast_agent.envs.description import EnvDescription
from blast_agent.envs.frames import observing
from blast_agent.envs.isolation import files_left_alone, log_mujoco_warnings_once
from blast_agent.envs.physics import Physics
from blast_agent.envs.process_state import ProcessState
from blast_agent.envs.vectorised import (
    Env,
    as_plain_env,
    innermost,
    spaces_of,
    without_subprocesses,
    wrappers_of,
)
from blast_agent.errors import explained
from blast_agent.seeds import global_seed


def time_limit(env: Env) -> int | None:
    limits = [w._max_episode_steps for w in wrappers_of(env) if isinstance(w, TimeLimit)]
    return int(min(limits)) if limits else None


@dataclass(frozen=True)
class EnvSnapshot:
    """Calling it builds an independent environment, in this process or any other."""

    pickled: bytes
    process_state: ProcessState
    arguments: tuple[Any, ...] = ()  # for a pickled function
    keywords: dict[str, Any] = field(default_factory=dict)
    spaces: Spaces | None = None  # that its observations are fitted to; by default the source's

    @classmethod
    def of(cls, source: Any) -> Self:
        """Copy an environment, or a function that makes one, without calling it."""
        with explained("cannot copy the environment; pass a function that makes it"):
            if callable(source):
                return cls(pickled(source), ProcessState.now())
            return cls(pickled(innermost(source)), ProcessState.now(), spaces=spaces_of(source))

    def _made(self) -> Any:
        source = pickle.loads(self.pickled)
        if isinstance(getattr(source, "__self__", None), EnvDescription):
            return source()  # so that a worker need not import SB3 and torch
        if not callable(source):
            return source
        with without_subprocesses():
            return source(*deepcopy(self.arguments), **self.keywords)

    def _made_as_by_its_user(self) -> Any:
        self.process_state.restore()
        restored = self.process_state.restore_modules()
        made = self._made()
        # Making it may have imported more of the user's modules, as they are on disk.
        while (imported := self.process_state.restore_modules()) != restored:
            as_plain_env(made).close()
            made, restored = self._made(), imported
        return made

    def _build(self) -> tuple[Env, Spaces]:
        log_mujoco_warnings_once()
        with files_left_alone():
            made = self._made_as_by_its_user()
        env, source_spaces = as_plain_env(made), spaces_of(made)
        spaces = self.spaces or source_spaces
        env = observing(env, spaces)
        return env, Spaces.of(env, spaces.frame_stack)

    def __call__(self) -> Env:
        return self._build()[0]

    def inspect(self) -> tuple[Spaces, int | None]:
        """Build it here, once, to check it. Returns its spaces and its limit on steps."""
        with global_seed(0), explained("cannot make the evaluation environment"):
            env, spaces = self._build()
            with files_left_alone(), env:
                for wrapper in wrappers_of(env):
                    if isinstance(wrapper, Physics):
                        wrapper.require_effect()
        return spaces, time_limit(env)
