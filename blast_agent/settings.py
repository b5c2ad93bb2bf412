"""How a memory consolidates, retrains and tunes: one set of names for flags, files and the API."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, model_validator

from blast_agent.errors import BlastError
from blast_agent.schema import Count, Lowercase, PositiveCount, Schema, given, parse_count

Context = Annotated[Literal["none", "history", "belief", "task"], Lowercase]
Algorithm = Annotated[Literal["cql", "bc", "plain-cql", "iql", "td3+bc", "dt"], Lowercase]
Boundaries = Annotated[Literal["announced", "detect"], Lowercase]
Precision = Literal["auto", "bf16", "fp32"]
Episodes = Annotated[int, Field(ge=2, le=10_000)]

PAPER_HEURISTICS = ("fatality", "quantization", "weight_pruning", "coverage")
HEURISTIC_NAMES = (*PAPER_HEURISTICS, "closeness")

CLONING_UPDATES_PER_TASK = 2500
MAX_PROBES = 64
TRANSFORMER_WINDOW = 10
_LABELLED_STATES = 32_000  # for each task; probes make up what its kept rows lack of this
_PROBES_UNDER_BUDGET = 16  # which may later leave a task far fewer rows
_POOL_MULTIPLE, _AMPLE_POOL = 4, 20_000
_SCREENING_SHARE = 0.4


class Recipe(Schema):
    """Everything that decides how a policy is trained from rows and measured."""

    algo: Algorithm = "cql"
    context: Context = "belief"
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

    def cloning_for(self, tasks: int) -> int:
        own = self.cloning_updates
        return CLONING_UPDATES_PER_TASK * tasks if own is None else own

    def require_actions(self, discrete: bool) -> None:
        if discrete and self.algo in ("iql", "td3+bc"):
            raise BlastError(f"algo {self.algo} needs continuous actions")

    def screening(self, tasks: int) -> Self:
        """A cheap stand-in that ranks selections much as this recipe does."""
        cloning = math.ceil(self.cloning_for(tasks) * _SCREENING_SHARE)
        changes = {"algo": "bc", "cloning_updates": cloning}
        if not (self.anchor and cloning):
            changes = {"updates": math.ceil(self.updates * _SCREENING_SHARE)}
        return self.model_copy(update=changes | {"restarts": 0, "checkpoint_every": None})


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


# These learn from the logged actions alone, and get as many candidates as CQL's restarts give it.
_UNANCHORED = {"anchor": 0.0, "restarts": 0, "updates": 5000, "actor_learning_rate": 1e-3}
_ALGORITHMS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("plain-cql", "iql", "td3+bc"), _UNANCHORED),
    "dt": _UNANCHORED | {"updates": 3000, "batch_size": 64, "actor_hidden": (64, 64)},
}
_CHECKPOINTS = 5


class Budget(Schema):
    """A bound on all pools together, in rows; or in bytes, on them and the memory policy."""

    rows: PositiveCount | None = None
    bytes: Annotated[ByteSize, Field(ge=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return data
        text = str(data).strip()
        if re.fullmatch(r"(?i)\d+(\.\d+)? ?([kmgt]i?)?b", text):
            return {"bytes": text}
        try:
            return {"rows": parse_count(data)}
        except ValueError:
            raise ValueError(f"{data!r} is neither rows (100k) nor bytes (50MB)") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.rows is None) == (self.bytes is None):
            raise ValueError("give either rows or bytes")
        return self

    def __str__(self) -> str:
        return f"{self.rows:,} rows" if self.rows else f"{self.bytes:,} bytes"


class Settings(Schema):
    """What users choose. None means the recipe's own value."""

    seed: Count = 0

    prune: float = 0.9
    keep: PositiveCount | None = None
    pool: Annotated[float, Field(ge=1)] | None = None
    probes: Annotated[int, Field(ge=0, le=MAX_PROBES)] | None = None
    window: Annotated[int, Field(ge=1, le=1000)] | None = None
    archive: bool = False
    budget: Budget | None = None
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

    trials: Count = 24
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
        algorithm = _ALGORITHMS.get(self.algo or "cql", {})
        recipe = algorithm | RECIPES[self.recipe] | given(own)
        if algorithm:
            recipe |= {"anchor": 0.0, "restarts": 0}
            recipe.setdefault("checkpoint_every", math.ceil(recipe["updates"] / _CHECKPOINTS))
        if self.algo == "dt" and self.context != "task":  # its window is its context
            recipe["context"] = "none"
        return Recipe(**recipe)

    @property
    def for_fitted_agent(self) -> Recipe:
        """The CQL that replaces an agent or a Q-function that is not at hand."""
        return self.updated(algo="cql", context="none").training

    @property
    def rows_per_window(self) -> int:
        return self.window or (TRANSFORMER_WINDOW if self.algo == "dt" else 1)

    def rows_to_keep(self, rows_seen: int) -> int:
        return min(rows_seen, self.keep or max(1, round(rows_seen * (1 - self.prune))))

    def pool_size(self, rows_seen: int) -> int:
        kept = self.rows_to_keep(rows_seen)
        usual = max(_POOL_MULTIPLE * kept, min(_AMPLE_POOL, rows_seen // 2))
        return min(round(self.pool * kept) if self.pool else usual, rows_seen)

    def probes_for(self, rows_kept: int) -> int:
        if self.probes is not None:
            return self.probes
        count = max(_LABELLED_STATES // rows_kept, _PROBES_UNDER_BUDGET if self.budget else 0)
        return min(count, MAX_PROBES) if self.training.anchor else 0
