"""HalfCheetah with the changes of Continual Subspace of Policies (Gaya et al., 2023), in MuJoCo."""

from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.utils import EzPickle

from blast_agent.errors import BlastError


class Cheetah(HalfCheetahEnv):
    """Gravity and friction are changed as for any other MuJoCo body.

    :param feet: A factor on the mass and the radius of both feet.
    :param torso: A factor on the mass and the radius of the torso.
    :param defective: Whether every second observation reads zero.
    :param inverted: Whether the actions are negated.
    """

    def __init__(
        self, feet: float = 1, torso: float = 1, defective: bool = False, inverted: bool = False
    ):
        if min(feet, torso) <= 0:
            raise BlastError("feet and torso are factors, which must be above 0")
        super().__init__()
        EzPickle.__init__(self, feet, torso, defective, inverted)
        self._defective, self._inverted = defective, inverted
        for name, factor in [("bfoot", feet), ("ffoot", feet), ("torso", torso)]:
            body, capsule = self.model.body(name), self.model.geom(name)
            body.mass *= factor
            body.inertia *= factor
            growth = (factor - 1) * capsule.size[0]
            capsule.size[0] += growth
            capsule.rbound += growth
        # MuJoCo's tree of bounding boxes still has the old radii.
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE
        mujoco.mj_setConst(self.model, mujoco.MjData(self.model))

    def _get_obs(self) -> Any:
        observation = super()._get_obs()  # type: ignore[no-untyped-call]
        if self._defective:
            observation[1::2] = 0
        return observation

    def step(self, action: Any) -> Any:
        action = -np.asarray(action) if self._inverted else action
        return super().step(action)  # type: ignore[no-untyped-call]
