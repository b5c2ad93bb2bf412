"""The contents of the `.zip` file that an SB3 model's `save` writes."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError
from blast_agent.sb3.known_classes import known_class
from blast_agent.sb3.pickles import Placeholder, read_data

# Old files hold arguments that SB3's policies no longer take.
_OBSOLETE_ARGUMENTS = ("device", "sde_net_arch")


class _UnknownCodeError(Exception):
    """A saved value holds a class or function that is not one of the known classes."""


def _with_known_classes(value: Any) -> Any:
    """`value` with the real class in place of each placeholder."""
    if isinstance(value, dict):
        return {key: _with_known_classes(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_with_known_classes(item) for item in value)
    if isinstance(value, Placeholder):
        raise _UnknownCodeError("a class or function of its author's")
    if not isinstance(value, type):
        return value
    found = known_class(value.__module__, value.__name__)
    if found is None:
        raise _UnknownCodeError(f"{value.__module__}.{value.__name__}")
    return found


def _playing_arguments(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that today's SB3 needs to build the policy, which is not trained further."""
    arguments = {
        name: value
        for name, value in policy_kwargs.items()
        if name not in _OBSOLETE_ARGUMENTS and not name.startswith("optimizer_")
    }
    layers = arguments.get("net_arch")
    if isinstance(layers, list) and layers and isinstance(layers[0], dict):
        arguments["net_arch"] = layers[0]  # before SB3 1.8, the dictionary was inside a list
    return arguments


def _with_todays_names(weights: dict[str, Array]) -> dict[str, Array]:
    """The weights of a policy that a version before 1.7 may have saved."""
    if weights.keys() <= {"action_net.weight", "action_net.bias"}:  # ARS's linear policy
        return {name.replace(".", ".0."): array for name, array in weights.items()}
    renamed = dict(weights)
    if "value_net.weight" in weights:  # an actor-critic's shared extractor now has three names
        for name, array in weights.items():
            if name.startswith("features_extractor."):
                renamed.setdefault(f"pi_{name}", array)
                renamed.setdefault(f"vf_{name}", array)
    return renamed


class SavedModel:
    """Only `policy(trust=True)` ever runs a pickle of the file."""

    def __init__(self, path: Path):
        self._path = path
        with zipfile.ZipFile(path) as archive:
            self._fields = dict(json.loads(archive.read("data")))

    def _pickle_of(self, name: str) -> bytes | None:
        saved = self._fields.get(name)
        if isinstance(saved, dict) and ":serialized:" in saved:
            return base64.b64decode(saved[":serialized:"])
        return None

    def attribute(self, name: str) -> Any:
        """One of the model's attributes, with placeholders for objects. None if it has none."""
        pickled = self._pickle_of(name)
        if pickled is None:
            return self._fields.get(name)
        try:
            return read_data(io.BytesIO(pickled))
        except Exception:  # it only makes sense with its own classes
            return Placeholder()

    def _trusted_attribute(self, name: str) -> Any:
        pickled = self._pickle_of(name)
        return self._fields.get(name) if pickled is None else pickle.loads(pickled)

    def policy(self, trust: bool) -> tuple[type, dict[str, Any]]:
        """The policy's class and arguments. Without `trust`, only known classes are allowed."""
        try:
            policy_class = _with_known_classes(self.attribute("policy_class"))
            saved_kwargs = self.attribute("policy_kwargs")
            if isinstance(saved_kwargs, dict):
                saved_kwargs = _playing_arguments(saved_kwargs)
            policy_kwargs = _with_known_classes(saved_kwargs)
        except _UnknownCodeError as error:
            if not trust:
                raise BlastError(
                    f"the agent {self._path} uses {error}, and loading that can run any code: "
                    "if you trust the file, pass --trust-pickle or trust_pickle=True"
                ) from None
            policy_class = self._trusted_attribute("policy_class")
            policy_kwargs = _playing_arguments(self._trusted_attribute("policy_kwargs"))
        if self.attribute("use_sde"):
            policy_kwargs["use_sde"] = True
        return policy_class, policy_kwargs

    def weights(self) -> dict[str, Array]:
        import torch

        with zipfile.ZipFile(self._path) as archive:
            file = io.BytesIO(archive.read("policy.pth"))
        try:  # `weights_only` allows tensors and plain values, and no code
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise BlastError(f"the weights in {self._path} are not plain tensors") from None
        return _with_todays_names(copied_weights(tensors))

    def observation_parts(self) -> dict[str | None, Any]:
        """The space of each key in the model's order, or of the one key None.

        It is a `Box`, or None for any other kind of space.
        """
        space = self.attribute("observation_space")
        parts = getattr(space, "spaces", {None: space})
        return {key: saved_box(part) for key, part in parts.items()}


def saved_box(space: Any) -> Any:
    """The `Box` that a placeholder stands for, or None if it stands for something else."""
    from gymnasium.spaces import Box

    low, high = getattr(space, "low", None), getattr(space, "high", None)
    if isinstance(low, np.ndarray) and isinstance(high, np.ndarray):
        return Box(low, high, dtype=low.dtype.type)
    return None


def saved_action_space(space: Any) -> Any:
    """The action space that a placeholder stands for, or None if that cannot be told."""
    from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

    if hasattr(space, "nvec"):
        return MultiDiscrete(space.nvec)
    if not hasattr(space, "n"):
        return saved_box(space)
    has_axes = getattr(space, "_shape", None)
    return MultiBinary(space.n) if has_axes else Discrete(int(space.n))


def copied_weights(tensors: dict[str, Any]) -> dict[str, Array]:
    """A state dictionary as arrays, under the names that it has without `torch.compile`."""
    return {
        name.replace("_orig_mod.", ""): tensor.cpu().numpy().copy()
        for name, tensor in tensors.items()
    }
