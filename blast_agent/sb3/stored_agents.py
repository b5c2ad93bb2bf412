"""An agent as JSON and arrays, which can be read back without running anyone's code."""

from typing import Any

import numpy as np

from blast_agent.data.normalisation import Normalisation
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, flat_columns, nested_columns
from blast_agent.errors import BlastError, explained
from blast_agent.sb3.agents import AgentSnapshot, gym_spaces, parts_of
from blast_agent.sb3.exploration import Exploration
from blast_agent.sb3.known_classes import is_known, known_class


def _plain(value: Any) -> Any:
    if isinstance(value, type) and is_known(value.__module__, value.__name__):
        return {"class": [value.__module__, value.__name__]}
    if isinstance(value, dict):  # playing and scoring need no optimizer
        return {k: _plain(v) for k, v in value.items() if not k.startswith("optimizer_")}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return _plain(value.item())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise BlastError(f"an archive holds only SB3's own classes, and the policy uses {value!r}")


def _revived(value: Any) -> Any:
    if isinstance(value, dict) and "class" in value:
        module, name = value["class"]
        found = known_class(module, name)
        if found is None:
            raise BlastError(f"the archive names {module}.{name}, which is not allowed")
        return found
    if isinstance(value, dict):
        return {key: _revived(item) for key, item in value.items()}
    return value


def _described_grids(observation_space: Any) -> list[dict[str, Any]]:
    """The parts with three axes. SB3 transposes and rescales only those that are images."""
    from gymnasium.spaces import Box
    from stable_baselines3.common.preprocessing import is_image_space

    return [
        {"key": key, "shape": list(space.shape), "image": is_image_space(space)}
        for key, space in parts_of(observation_space).items()
        if isinstance(space, Box) and len(space.shape) == 3
    ]


def _grid_space(grid: dict[str, Any]) -> Any:
    from gymnasium.spaces import Box

    shape = tuple(grid["shape"])
    return Box(0, 255, shape, np.uint8) if grid["image"] else Box(-np.inf, np.inf, shape)


def stored(agent: AgentSnapshot) -> tuple[dict[str, Any], dict[str, Array]]:
    """A description and arrays. Raises `BlastError` if the policy has classes of the user's own."""
    moments = agent.normalisation.moments if agent.normalisation else {}
    description = {
        "policy": _plain(agent.policy_class),
        "kwargs": _plain(agent.policy_kwargs),
        "keys": list(getattr(agent.gym_spaces[0], "spaces", ())),
        "grids": _described_grids(agent.gym_spaces[0]),
        "exploration": agent.exploration.model_dump(mode="json"),
        "normalised": list(moments),
        "clip": agent.normalisation and float(agent.normalisation.clip),
    }
    columns: dict[str, Any] = {"weights": agent.weights}
    for number, (mean, deviation) in enumerate(moments.values()):
        columns |= {f"mean{number}": mean, f"deviation{number}": deviation}
    return description, flat_columns(columns)


def restored(description: Any, arrays: dict[str, Array], spaces: Spaces) -> AgentSnapshot:
    with explained("cannot read a stored agent"):
        columns = nested_columns(arrays)
        moments = {
            key: (columns[f"mean{number}"], columns[f"deviation{number}"])
            for number, key in enumerate(description["normalised"])
        }
        # Older folders describe neither grids nor exploration.
        boxes = {grid["key"]: _grid_space(grid) for grid in description.get("grids", ())}
        return AgentSnapshot(
            _revived(description["policy"]),
            _revived(description["kwargs"]),
            columns["weights"],
            Normalisation(moments, description["clip"]) if moments else None,
            gym_spaces(spaces, description["keys"], boxes),
            Exploration.model_validate(description.get("exploration", {})),
        )
