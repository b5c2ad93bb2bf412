"""How a memory consolidates, retrains and tunes: one set of names for flags, files and the API."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from blast_agent.errors import BlastError
from blast_agent.schema import Count, Lowercase, PositiveCount, Schema, given

Context = Annotated[Literal["none", "history", "task"], Lowercase]
Algorithm = Annotated[Literal["cql", "bc"], Lowercase]
Precision = Literal["auto", "bf16", "fp32"]
Episodes = Annotated[int, Field(ge=2, le=10_000)]

HEURISTIC_NAMES = ("fatality", "quantization", "weight_pruning", "coverage")


class Recipe(Schema):
    """Everything that decides how a policy is trained from rows and measured."""

    algo: Algorithm = "cql"
    context: Context = "history"
    anchor: float = 10.0
    cloning_updates: int | None = None
    updates: int = 300
    batch_size: int = 256
    action_samples: int = 2
    actor_learning_rate: float = 2e-5  # after cloning, larger steps only add noise
    actor_hidden: tuple[int, ...] = (256, 256, 256)  # it has several local policies to hold
    critic_hidden: tuple[int, ...] = (256, 256)
    checkpoint_every: int | None = None
    restarts: int = 4
    episodes: int = 20
    pruner: str = "tilted"
    precision: Precision = "auto"
    device: str = "cpu"


RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "context": "none",
        "anchor": 0.0,
        "updates": 40_000,
        "batch_size": 512,
        "actor_learning_rate": 1e-4,
        "action_samples": 10,
        "checkpoint_every": 2_000,
        "restarts": 0,
        "actor_hidden": (256, 256),
        "episodes": 100,
        "pruner": "gradient",
    },
}


class Settings(Schema):
    """What users choose. None means the recipe's own value."""

    seed: Count = 0

    prune: float = 0.9
    keep: PositiveCount | None = None
    pool: Annotated[float, Field(ge=1)] = 4.0
    pruner: str | None = None
    heuristics: Annotated[tuple[str, ...], Field(min_length=1)] = HEURISTIC_NAMES
    local_policy: Annotated[Literal["best", "last"], Lowercase] = "best"

    retrain: Annotated[Literal["boundary", "demand", "never"], Lowercase] = "boundary"
    recipe: Annotated[Literal["default", "paper"], Lowercase] = "default"
    algo: Algorithm | None = None
    context: Context | None = None
    anchor: Annotated[float, Field(ge=0)] | None = None
    cloning_updates: Count | None = None
    updates: PositiveCount | None = None
    restarts: Annotated[int, Field(ge=0, le=100)] | None = None
    precision: Precision = "auto"
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"

    trials: Count = 8
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    episodes: Episodes | None = None
    eval_every: PositiveCount = 10_000

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 <= self.prune < 1:
            raise ValueError(f"prune (ρ) must be at least 0 and below 1, not {self.prune:g}")
        if self.algo == "bc" and 0 in (self.cloning_updates, self.training.anchor):
            raise ValueError("algo bc only clones, so it needs an anchor and cloning updates")
        return self

    def updated(self, **changes: Any) -> Self:
        changes = given(changes)
        if "prune" in changes and "keep" in changes:
            raise BlastError("give prune or keep, not both")
        base = self.model_copy(update={"keep": None}) if "prune" in changes else self
        return Schema.updated(base, **changes)

    @property
    def training(self) -> Recipe:
        own = {key: value for key, value in self if key in Recipe.model_fields}
        return Recipe(**RECIPES[self.recipe] | given(own))

    def rows_to_keep(self, rows_seen: int) -> int:
        return min(rows_seen, self.keep or max(1, round(rows_seen * (1 - self.prune))))
