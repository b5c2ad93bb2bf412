"""A stream file's `[learner.arguments]`, whose text stands for objects as in RL Zoo's configs."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

from blast_agent.errors import BlastError, explained, unknown
from blast_agent.user_code import load_named

_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
_SET_BY_THE_STREAM = {"env", "seed", "device", "tensorboard_log", "verbose", "_init_setup_model"}
_FALLING = "lin_"


def _revived(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _revived(name, item) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    if key.endswith(("_class", "_fn")):
        return load_named(value)
    if value.startswith(_FALLING):
        return LinearSchedule(float(value.removeprefix(_FALLING)), 0, 1)
    return value


def _action_noise(kind: str, deviation: float, shape: tuple[int, ...]) -> Any:
    if kind not in _NOISES:
        raise BlastError(unknown("noise_type", kind, _NOISES))
    return _NOISES[kind](np.zeros(shape), np.full(shape, deviation))


def constructor_arguments(
    algorithm: type, written: Mapping[str, Any], action_shape: tuple[int, ...]
) -> dict[str, Any]:
    """`written` as `algorithm` takes it. A name that it does not take is refused."""
    known = set(inspect.signature(algorithm).parameters) - _SET_BY_THE_STREAM
    if "kwargs" in known:  # our learners pass the rest on to SAC
        known = set(inspect.signature(_stock_class(algorithm)).parameters) - _SET_BY_THE_STREAM
    if "action_noise" in known:
        known |= {"noise_type", "noise_std"}
    for name in written:
        if name not in known:
            raise BlastError(f"learner: {unknown('argument', name, sorted(known))}")
    with explained("learner.arguments"):
        if isinstance(written.get("policy_kwargs"), str):
            raise BlastError("learner.arguments.policy_kwargs should be a table, not text")
        arguments: dict[str, Any] = _revived("", dict(written))
        if arguments.keys() & {"noise_type", "noise_std"}:
            kind, deviation = arguments.pop("noise_type", "normal"), arguments.pop("noise_std", 0.1)
            arguments["action_noise"] = _action_noise(kind, deviation, action_shape)
        if isinstance(arguments.get("train_freq"), list):
            arguments["train_freq"] = tuple(arguments["train_freq"])
    return arguments


def _stock_class(algorithm: type) -> type:
    return next(one for one in algorithm.__mro__ if one.__module__.startswith("stable_baselines3"))
