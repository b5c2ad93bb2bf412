"""A registered environment and its physics, as data that a catalog can hold."""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from blast_agent.envs import suites
from blast_agent.errors import explained, unknown
from blast_agent.schema import PositiveCount, Schema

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


def _gravity(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a name or a number")
    text = str(value).strip().lower()
    try:
        # Simulators write downward gravity as negative, and so do their users.
        return GRAVITIES.get(text) or abs(float(text))
    except ValueError:
        raise ValueError(unknown("gravity", value, GRAVITIES)) from None


Gravity = Annotated[float, Field(le=1000), BeforeValidator(_gravity)]
Scale = Annotated[float, Field(gt=0, le=1000)]


class EnvDescription(Schema):
    """`gravity` is in m/s² or a name; `mass` and `friction` scale the environment's own."""

    id: str
    gravity: Gravity | None = None
    mass: Scale | None = None
    friction: Scale | None = None
    max_episode_steps: PositiveCount | None = None
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)

    def __str__(self) -> str:
        changes = self.model_dump(exclude={"id", "kwargs"}, exclude_none=True) | self.kwargs
        return ", ".join([self.id, *(f"{key} {value}" for key, value in changes.items())])

    def make(self) -> "gymnasium.Env[Any, Any]":
        import gymnasium

        from blast_agent.envs.physics import Physics

        suites.register()
        with explained(f"cannot make environment {self.id!r}"):
            env = gymnasium.make(
                self.id, self.max_episode_steps, disable_env_checker=True, **self.kwargs
            )
        if (self.gravity, self.mass, self.friction) == (None, None, None):
            return env
        return Physics(env, gravity=self.gravity, mass=self.mass, friction=self.friction)

    def stored_factory(self) -> EnvFactory | None:
        """For a description read from a folder: None unless the id is already registered.

        A folder must not have a module imported, as Gymnasium does for a `module:Name` id, nor a
        file outside it read, as a path in `kwargs` would.
        """
        import gymnasium

        suites.register()
        name = self.id.rpartition(":")[2]
        if name not in gymnasium.registry or "/" in json.dumps(self.kwargs):
            return None
        return partial(EnvDescription.make, self.model_copy(update={"id": name}))
