"""The online learners that a stream may name, and what each of them can take."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from blast_agent.errors import unknown


@dataclass(frozen=True)
class Algorithm:
    """`path` names its class, which is imported only when it is used."""

    path: str
    actions: Literal["continuous", "discrete", "not continuous", "any"]
    off_policy: bool


ALGORITHMS = {
    "fast-crossq": Algorithm("blast_agent.sb3.protected_actor.StreamCrossQ", "continuous", True),
    "fast-sac": Algorithm("blast_agent.sb3.protected_actor.StreamFastSAC", "continuous", True),
    "sac": Algorithm("stable_baselines3.SAC", "continuous", True),
    "dqn": Algorithm("stable_baselines3.DQN", "discrete", True),
    "td3": Algorithm("stable_baselines3.TD3", "continuous", True),
    "ddpg": Algorithm("stable_baselines3.DDPG", "continuous", True),
    "ppo": Algorithm("stable_baselines3.PPO", "any", False),
    "a2c": Algorithm("stable_baselines3.A2C", "any", False),
    "tqc": Algorithm("sb3_contrib.TQC", "continuous", True),
    "crossq": Algorithm("sb3_contrib.CrossQ", "continuous", True),
    "qr-dqn": Algorithm("sb3_contrib.QRDQN", "discrete", True),
    "trpo": Algorithm("sb3_contrib.TRPO", "any", False),
    "maskable-ppo": Algorithm("sb3_contrib.MaskablePPO", "not continuous", False),
    "recurrent-ppo": Algorithm("sb3_contrib.RecurrentPPO", "any", False),
}
# These get defaults of ours, EWC, and a start from the memory that is made for them.
TUNED = ("fast-crossq", "fast-sac", "sac", "dqn")
NEED_MORE_THAN_OBSERVATIONS = ("maskable-ppo", "recurrent-ppo")


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def algorithm_name(text: Any) -> str:
    """The key in `ALGORITHMS` of a name as SB3, RL Zoo or this package spells it."""
    names = {_letters(name): name for name in ALGORITHMS} | {"ppolstm": "recurrent-ppo"}
    if _letters(str(text)) == "ars":
        raise ValueError("ARS shows callbacks no transitions: train it first, and `add` its file")
    if _letters(str(text)) not in names:
        raise ValueError(unknown("algorithm", text, ALGORITHMS))
    return names[_letters(str(text))]
