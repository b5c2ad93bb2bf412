"""Changes of gravity, mass and friction that outlast copying, pickling and `gym.make(spec)`."""

from operator import attrgetter
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv

from blast_agent.errors import BlastError

# For each simulator, the attributes that hold each quantity.
_MUJOCO = {
    "gravity": ["model.opt.gravity"],
    "mass": ["model.body_mass", "model.body_inertia"],
    "friction": ["model.geom_friction", "model.pair_friction"],
}
_PENDULUM = {"gravity": ["g"], "mass": ["m"]}
_CARTPOLE = {
    "gravity": ["gravity"],
    "mass": ["masscart", "masspole", "total_mass", "polemass_length"],
}


def _attributes(simulator: Any) -> dict[str, list[str]]:
    if hasattr(getattr(simulator, "model", None), "geom_friction"):
        return _MUJOCO
    if isinstance(simulator, PendulumEnv):
        return _PENDULUM
    if isinstance(simulator, CartPoleEnv):
        return _CARTPOLE
    return {}


def _read(simulator: Any, path: str) -> Any:
    return attrgetter(path)(simulator)


class Physics(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Sets gravity, in m/s², and scales the masses and the friction. None changes nothing."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        gravity: float | None = None,
        mass: float | None = None,
        friction: float | None = None,
    ):
        changes = {"gravity": gravity, "mass": mass, "friction": friction}
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, gravity=gravity, mass=mass, friction=friction
        )
        gymnasium.Wrapper.__init__(self, env)
        attributes = _attributes(env.unwrapped)
        # Absolute values, so that applying them again after a copy does not compound the scales.
        self._values: dict[str, Any] = {}
        for quantity, amount in changes.items():
            if amount is None:
                continue
            if quantity not in attributes:
                raise BlastError(
                    f"cannot change the {quantity} of {type(env.unwrapped).__name__}; "
                    "if its constructor takes it, set it in kwargs"
                )
            for path in attributes[quantity]:
                if quantity != "gravity":
                    self._values[path] = _read(env.unwrapped, path) * amount
                elif attributes is _MUJOCO:
                    self._values[path] = [0, 0, -amount]
                else:
                    self._values[path] = amount
        self._apply()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copied MuJoCo environment is rebuilt from its XML file, without our changes.
        self.__dict__.update(state)
        self._apply()

    def _apply(self) -> None:
        simulator: Any = self.env.unwrapped
        for path, value in self._values.items():
            if "." in path:  # one of MuJoCo's arrays, which are changed in place
                _read(simulator, path)[:] = value
            else:
                setattr(simulator, path, value)
        if "model.body_mass" in self._values:
            import mujoco

            # The constraint solver keeps constants derived from the masses.
            mujoco.mj_setConst(simulator.model, mujoco.MjData(simulator.model))
        for path, value in self._values.items():
            if not np.allclose(_read(simulator, path), value):
                raise BlastError(f"the simulator did not accept {path} = {value}")
