"""Changes of gravity, mass and friction that outlast copying, pickling and `gym.make(spec)`."""

import copy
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


def _feels_gravity(model: Any) -> bool:
    """Whether gravity moves any joint, in a pose that is not a balanced one."""
    import mujoco

    model = copy.copy(model)
    model.opt.gravity[:] = [0, 0, -1]
    at_rest = mujoco.MjData(model)
    at_rest.qpos += np.random.default_rng(0).uniform(-0.5, 0.5, model.nq)
    mujoco.mj_fwdPosition(model, at_rest)
    mujoco.mj_fwdVelocity(model, at_rest)
    return not np.allclose(at_rest.qfrc_bias, 0, atol=1e-12)


def _can_touch(model: Any) -> bool:
    """Whether MuJoCo looks for contact between any two shapes that can move apart."""
    compatible = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    bodies = model.body_weldid[model.geom_bodyid]
    return bool(model.npair or model.nflex or (compatible & (bodies[:, None] != bodies)).any())


_HAS_EFFECT = {"gravity": _feels_gravity, "friction": _can_touch}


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
        self._changed: set[str] = set()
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
                if not np.allclose(self._values[path], _read(env.unwrapped, path)):
                    self._changed.add(quantity)
        self._apply()

    def require_effect(self) -> None:
        """Refuse a change that this body cannot feel, as it would make two tasks of one world."""
        simulator: Any = self.env.unwrapped
        if _attributes(simulator) is not _MUJOCO:
            return
        for quantity, has_effect in _HAS_EFFECT.items():
            if quantity in self._changed and not has_effect(simulator.model):
                body = type(simulator).__name__
                raise BlastError(f"{quantity} has no effect on {body}: change its mass instead")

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
