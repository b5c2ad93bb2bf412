"""A registered environment and its physics, as data that a catalog can hold."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from blast_agent.envs import suites
from blast_agent.envs.named_wrappers import Wrappers, are_at_hand, wrapped
from blast_agent.errors import explained, unknown
from blast_agent.schema import PositiveCount, Schema, is_unset

if TYPE_CHECKING:
    import gymnasium

EnvFactory = Callable[[], "gymnasium.Env[Any, Any]"]

GRAVITIES = {
    "mercury": 3.70,
    "venus": 8.87,
    "earth": 9.81,
    "moon": 1.62,
    "mars": 3.71,
    "jupiter": 24.79,
    "saturn": 10.44,
    "titan": 1.35,
    "uranus": 8.69,
    "neptune": 11.15,
    "pluto": 0.62,
}


def _parse_gravity(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a name or a number")
    text = str(value).strip().lower()
    if text in GRAVITIES:
        return GRAVITIES[text]
    try:
        # Simulators write downward gravity as negative, and so do their users.
        return abs(float(text))
    except ValueError:
        raise ValueError(unknown("gravity", value, GRAVITIES)) from None


Gravity = Annotated[float, Field(le=1000), BeforeValidator(_parse_gravity)]
Scale = Annotated[float, Field(gt=0, le=1000)]


class EnvDescription(Schema):
    """A Gymnasium environment and changes to its physics, which a run folder can store.

    MuJoCo environments take gravity, mass and friction; Pendulum and CartPole take gravity and
    mass. Whatever is left as None stays as the environment has it.

    :param id: A Gymnasium id, or `module:Id` to import the module that registers it.
    :param gravity: In m/s², of either sign, or a name such as `"moon"` or `"mars"`.
    :param mass: A factor on every mass and inertia.
    :param friction: A factor on every coefficient of friction.
    :param max_episode_steps: The time limit of an episode.
    :param kwargs: Further arguments of `gymnasium.make`, as JSON values.
    :param wrappers: Put around it, innermost first. Each is `package.module.Name` or
        `file.py:Name`, or a dictionary from that name to its arguments.
    """

    id: str
    gravity: Gravity | None = None
    mass: Scale | None = None
    friction: Scale | None = None
    max_episode_steps: PositiveCount | None = None
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    wrappers: Wrappers = Field(default=(), exclude_if=is_unset)

    def __str__(self) -> str:
        physics = self.model_dump(exclude={"id", "kwargs", "wrappers"}, exclude_none=True)
        changes = [f"{key} {value}" for key, value in (physics | self.kwargs).items()]
        return ", ".join([self.id, *changes, *map(str, self.wrappers)])

    def make(self) -> gymnasium.Env[Any, Any]:
        """A new environment with these physics."""
        import gymnasium

        from blast_agent.envs.isolation import log_mujoco_warnings_once
        from blast_agent.envs.physics import Physics

        suites.register()
        log_mujoco_warnings_once()
        with explained(f"cannot make environment {self.id!r}"):
            env = gymnasium.make(
                self.id, self.max_episode_steps, disable_env_checker=True, **self.kwargs
            )
        if (self.gravity, self.mass, self.friction) != (None, None, None):
            env = Physics(env, gravity=self.gravity, mass=self.mass, friction=self.friction)
        return wrapped(env, self.wrappers)

    def stored_factory(self) -> EnvFactory | None:
        """A safe `make` for a description that was read from a folder, or None if there is none.

        Reading a folder must not import a module, as Gymnasium does for a `module:Name` id, so the
        id must be registered already. Nor may it read other files, so `kwargs` may hold no path.
        The same goes for its wrappers.
        """
        import gymnasium

        suites.register()
        name = self.id.rpartition(":")[2]
        # Without a version, Gymnasium takes the latest.
        unversioned = {known.rpartition("-v")[0] for known in gymnasium.registry}
        if name not in {*gymnasium.registry, *unversioned} or "/" in json.dumps(self.kwargs):
            return None
        if not are_at_hand(self.wrappers):
            return None
        return self.model_copy(update={"id": name}).make
