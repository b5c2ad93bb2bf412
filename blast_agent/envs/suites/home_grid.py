"""One of HomeGrid's chores, in a fixed house, seen through the robot's camera."""

from typing import Any

import gymnasium
import numpy as np
from homegrid import HomeGridBase

from blast_agent.errors import BlastError, unknown
from blast_agent.seeds import global_seed

_TILE_PIXELS = 12  # three tiles make the smallest image that SB3's convolutions take


def _chores(state: dict[str, Any]) -> dict[str, bool]:
    """Each chore that this house offers, and whether it is done."""
    chores = {}
    for thing in state["objects"]:
        name = thing["name"]
        chores[f"find the {name}"] = state["front_obj"] == name
        if thing["type"] == "Pickable":
            chores[f"get the {name}"] = state["agent"]["carrying"] == name
        else:
            chores[f"open the {name}"] = thing["state"] == "open"
    return chores


class HomeGrid(gymnasium.Env[Any, Any]):
    """The robot starts in a random place, and earns 1 for doing the chore.

    :param task: A chore: "find the X", "get the X" or "open the X", for an object X in the house.
    :param house: The seed that places the bins and the litter.
    """

    def __init__(self, task: str, house: int = 0):
        self._task = task
        self._house = house
        self._grid = HomeGridBase(p_teleport=0)
        side = self._grid.agent_view_size * _TILE_PIXELS
        self.observation_space = gymnasium.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(self._grid.action_space.n)
        chores = [chore for chore, done in _chores(self._reset_house()).items() if not done]
        if task not in chores:
            raise BlastError(unknown(f"chore in house {house}", task, chores))

    def _reset_house(self) -> Any:
        """Put everything back in its place, and return the symbolic state."""
        with global_seed(self._house):
            _, info = self._grid.reset(seed=self._house)
        return info["symbolic_state"]

    def _view(self) -> Any:
        return self._grid.get_frame(tile_size=_TILE_PIXELS, agent_pov=True)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._reset_house()
        grid = self._grid
        free = [cell for cell in grid.layout.valid_poss["agent_start"] if not grid.grid.get(*cell)]
        grid.agent_pos = free[self.np_random.integers(len(free))]
        grid.agent_dir = self.np_random.integers(4)
        return self._view(), {}

    def step(self, action: Any) -> Any:
        # HomeGrid draws new litter from the global generators.
        with global_seed(int(self.np_random.integers(2**31))):
            info = self._grid.step(int(action))[-1]
        done = _chores(info["symbolic_state"]).get(self._task, False)
        return self._view(), float(done), done, False, {"success": done}
