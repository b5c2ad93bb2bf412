"""The arguments of the online learner that streams and `adapt` train."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue

from blast_agent.data.spaces import Spaces
from blast_agent.errors import BlastError
from blast_agent.sb3.algorithms import (
    ALGORITHMS,
    NEED_MORE_THAN_OBSERVATIONS,
    TUNED,
    algorithm_name,
)
from blast_agent.schema import Count, Lowercase, PositiveCount, Schema, given, is_unset
from blast_agent.settings import Settings

OFF_POLICY_KEYS = ("learning_starts", "buffer_size", "train_freq", "gradient_steps")
_SB3_DEFAULTS = {"learning_rate": 1e-3, "gamma": 0.99, "batch_size": 256, "net_arch": (256, 256)}
_CROSSQ_DEFAULTS = {
    "learning_rate": 2e-3,
    "gamma": 0.993,
    "batch_size": 128,
    "net_arch": (64, 64),
}

Fraction = Annotated[float, Field(gt=0, le=1)]
LayerWidth = Annotated[int, Field(ge=1, le=4096)]


class Learner(Schema):
    """The online learner's arguments. None leaves the value to its algorithm."""

    algorithm: Annotated[str, BeforeValidator(algorithm_name)] | None = Field(
        default=None,
        description="The online learner: fast-crossq (the default), fast-sac, "
        "or any algorithm of SB3 or sb3-contrib but ARS.",
    )
    start: Annotated[Literal["reset", "carry", "memory", "auto"], Lowercase] = Field(
        default="reset",
        description="How each task starts: reset or carry the networks, from memory, or auto.",
    )
    ewc: Annotated[float, Field(ge=0)] = Field(
        default=0, description="The strength of EWC, which needs start to be carry."
    )
    learning_rate: Fraction | None = Field(
        default=None, description="The learning rate of the learner's networks."
    )
    gamma: Fraction | None = Field(default=None, description="The discount factor.")
    batch_size: Annotated[int, Field(ge=1, le=65_536)] | None = Field(
        default=None, description="Transitions in each gradient step."
    )
    net_arch: Annotated[tuple[LayerWidth, ...], Field(max_length=8)] | None = Field(
        default=None, description="The width of each hidden layer."
    )
    learning_starts: Count = Field(
        default=1000, description="Steps of random actions before learning starts."
    )
    buffer_size: Annotated[PositiveCount, Field(le=10_000_000)] = Field(
        default=1_000_000, description="Transitions that the replay buffer holds."
    )
    train_freq: PositiveCount | None = Field(
        default=None, description="Steps between updates, as in SB3."
    )
    gradient_steps: PositiveCount = Field(
        default=1, description="Gradient steps in each update, as in SB3."
    )
    n_envs: Annotated[int, Field(ge=1, le=256)] = Field(
        default=1, description="Environments that run side by side."
    )
    normalize: bool = Field(
        default=False,
        exclude_if=is_unset,
        description="Train under VecNormalize, of observations and rewards.",
    )
    arguments: dict[str, JsonValue] = Field(
        default={},
        exclude_if=is_unset,
        description="Further arguments of the algorithm's class.",
    )

    def completed(self, spaces: Spaces, settings: Settings) -> Self:
        """With the algorithm that suits `spaces`, and its defaults, wherever none was chosen."""
        algorithm = self.algorithm or _default_algorithm(spaces, settings)
        _check_spaces(algorithm, spaces)
        self._check_choices(algorithm)
        defaults: dict[str, Any] = {}
        if algorithm in TUNED:
            defaults = _CROSSQ_DEFAULTS if algorithm == "fast-crossq" else _SB3_DEFAULTS
            train_freq = 2 if algorithm == "fast-crossq" and self.n_envs == 1 else 1
            defaults = defaults | {"train_freq": train_freq}
        return self.parse(defaults | {"algorithm": algorithm} | given(dict(self)))

    def _check_choices(self, algorithm: str) -> None:
        if self.ewc and algorithm not in TUNED:
            raise BlastError(f"learner.ewc needs one of {', '.join(TUNED)}")
        if self.start in ("memory", "auto") and algorithm in NEED_MORE_THAN_OBSERVATIONS:
            raise BlastError(f"learner.start {self.start!r} cannot teach {algorithm}")
        for name in OFF_POLICY_KEYS:
            is_chosen = getattr(self, name) != Learner.model_fields[name].default
            if is_chosen and not ALGORITHMS[algorithm].off_policy:
                raise BlastError(f"learner.{name} means nothing to {algorithm}, which is on-policy")


def _check_spaces(algorithm: str, spaces: Spaces) -> None:
    fits = {
        "continuous": not spaces.discrete,
        "discrete": spaces.discrete and not spaces.action_choices,
        "not continuous": spaces.discrete,
        "any": True,
    }
    needed = ALGORITHMS[algorithm].actions
    if not fits[needed]:
        kind = {"discrete": "discrete actions of one entry", "not continuous": "discrete actions"}
        raise BlastError(
            f"learner.algorithm {algorithm} needs {kind.get(needed, 'continuous actions')}"
        )
    if algorithm == "fast-crossq" and spaces.has_images:
        raise BlastError("learner.algorithm fast-crossq takes no images: use fast-sac")


def _default_algorithm(spaces: Spaces, settings: Settings) -> str:
    if spaces.discrete:
        return "ppo" if spaces.action_choices else "dqn"
    if settings.recipe == "paper":
        return "sac"
    return "fast-sac" if spaces.has_images else "fast-crossq"
