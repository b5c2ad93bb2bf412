"""An agent as JSON and arrays, which can be read back without running anyone's code."""

from importlib import import_module
from typing import Any

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, flat_columns, nested_columns
from blast_agent.errors import BlastError, explained
from blast_agent.sb3.agents import AgentSnapshot, gym_spaces
from blast_agent.sb3.normalisation import Normalisation

# The only modules from which a run folder can have a class taken.
_MODULES = {
    *(f"stable_baselines3.{name}.policies" for name in ("common", "sac", "td3", "dqn")),
    *(f"sb3_contrib.{name}.policies" for name in ("tqc", "qrdqn", "crossq")),
    "stable_baselines3.common.torch_layers",
    "torch.nn.modules.activation",
}


def _plain(value: Any) -> Any:
    if isinstance(value, type) and value.__module__ in _MODULES:
        return {"class": [value.__module__, value.__name__]}
    if isinstance(value, dict):  # playing and scoring need no optimizer
        return {k: _plain(v) for k, v in value.items() if not k.startswith("optimizer_")}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise BlastError(f"an archive holds only SB3's own classes, and the policy uses {value!r}")


def _revived(value: Any) -> Any:
    if isinstance(value, dict) and "class" in value:
        module, name = value["class"]
        found = getattr(import_module(module), name, None) if module in _MODULES else None
        if not (isinstance(found, type) and found.__module__ in _MODULES):
            raise BlastError(f"the archive names {module}.{name}, which is not allowed")
        return found
    if isinstance(value, dict):
        return {key: _revived(item) for key, item in value.items()}
    return value


def stored(agent: AgentSnapshot) -> tuple[dict[str, Any], dict[str, Array]]:
    """A description and arrays. Raises `BlastError` if the policy has classes of the user's own."""
    moments = agent.normalisation.moments if agent.normalisation else {}
    description = {
        "policy": _plain(agent.policy_class),
        "kwargs": _plain(agent.policy_kwargs),
        "keys": list(getattr(agent.gym_spaces[0], "spaces", ())),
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
        return AgentSnapshot(
            _revived(description["policy"]),
            _revived(description["kwargs"]),
            columns["weights"],
            Normalisation(moments, description["clip"]) if moments else None,
            gym_spaces(spaces, description["keys"]),
        )
