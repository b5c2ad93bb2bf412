"""The arguments of the online learner that streams and `adapt` train."""

from typing import Annotated, Literal, Self

from pydantic import Field

from blast_agent.data.spaces import Spaces
from blast_agent.errors import BlastError
from blast_agent.schema import Count, Lowercase, PositiveCount, Schema, given
from blast_agent.settings import Settings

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

    algorithm: Annotated[Literal["fast-crossq", "fast-sac", "sac", "dqn"], Lowercase] | None = (
        Field(
            default=None,
            description="The online learner: fast-crossq (the default), fast-sac, sac, or dqn.",
        )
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

    def completed(self, spaces: Spaces, settings: Settings) -> Self:
        """With the algorithm that suits `spaces`, and its defaults, wherever none was chosen."""
        if spaces.action_choices:
            raise BlastError(
                "no learner of streams or of adapt takes MultiDiscrete or MultiBinary actions: "
                "use BlastCallback with PPO"
            )
        algorithm = self.algorithm or _default_algorithm(spaces, settings)
        if (algorithm == "dqn") != spaces.discrete:
            needed = "continuous" if spaces.discrete else "discrete"
            raise BlastError(f"learner.algorithm {algorithm} needs {needed} actions")
        if algorithm == "fast-crossq" and spaces.has_images:
            raise BlastError("learner.algorithm fast-crossq takes no images: use fast-sac")
        defaults = _CROSSQ_DEFAULTS if algorithm == "fast-crossq" else _SB3_DEFAULTS
        train_freq = 2 if algorithm == "fast-crossq" and self.n_envs == 1 else 1
        defaults = defaults | {"algorithm": algorithm, "train_freq": train_freq}
        return self.parse(defaults | given(dict(self)))


def _default_algorithm(spaces: Spaces, settings: Settings) -> str:
    if spaces.discrete:
        return "dqn"
    if settings.recipe == "paper":
        return "sac"
    return "fast-sac" if spaces.has_images else "fast-crossq"
