"""The one config: the same names and descriptions serve flags, stream files and the API."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, model_validator

from blast_agent.errors import BlastError
from blast_agent.recipe import (
    FITTED_AGENT,
    Algorithm,
    Context,
    Precision,
    Recipe,
    for_body,
    recipe_for,
)
from blast_agent.schema import Count, Lowercase, PositiveCount, Schema, given, parse_count

Boundaries = Annotated[Literal["announced", "detect"], Lowercase]

PAPER_HEURISTICS = ("fatality", "quantization", "weight_pruning", "coverage")
HEURISTIC_NAMES = (*PAPER_HEURISTICS, "closeness")
PRUNER_NAMES = ("tilted", "gradient", "top-k", "uniform")

DEFAULT_PRUNE = 0.9
LEAST_KEPT_ROWS = 2500  # unless `prune` or `keep` is given
MAX_PROBES = 64
DEFAULT_TRIALS = 24
TRANSFORMER_WINDOW = 10
# For each task of a small body and of a large one. Probes make up what its kept rows lack of this.
_LABELLED_STATES = (32_000, 160_000)
_PROBES_UNDER_BUDGET = 16  # a budget may later leave a task far fewer rows
_POOL_MULTIPLE = 4  # of the kept rows
_AMPLE_POOL = 20_000  # rows


class Budget(Schema):
    """A bound on all pools together, in rows; or in bytes, on them and the memory policy.

    With neither, it lifts the folder's budget.
    """

    rows: PositiveCount | None = None
    bytes: Annotated[ByteSize, Field(ge=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return data
        text = str(data).strip()
        if text.lower() == "none":
            return {}
        if re.fullmatch(r"(?i)\d+(\.\d+)? ?m", text):
            raise ValueError(f"{text} reads two ways: write 50MB for bytes, or 50e6 for rows")
        if re.fullmatch(r"(?i)\d+(\.\d+)? ?([kmgt]i?)?b", text):
            return {"bytes": text}
        try:
            return {"rows": parse_count(data)}
        except ValueError:
            raise ValueError(f"{data!r} is neither rows (100k) nor bytes (50MB)") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rows and self.bytes:
            raise ValueError("give either rows or bytes")
        return self

    @property
    def is_limit(self) -> bool:
        return bool(self.rows or self.bytes)

    def __str__(self) -> str:
        return f"{self.rows:,} rows" if self.rows else f"{self.bytes:,} bytes"


class ConsolidationSettings(Schema):
    """What happens at a task's boundary. These cannot be changed afterwards."""

    prune: float | None = Field(
        default=None,
        description="ρ, the share of the rows seen to drop (0.9, but 2,500 rows are always kept).",
    )
    keep: PositiveCount | None = Field(
        default=None, description="Rows to keep for each task, instead of prune."
    )
    pool: Annotated[float, Field(ge=1)] | None = Field(
        default=None,
        description="Rows left on disk for tuning, as a multiple of those kept (4 or more).",
    )
    probes: Annotated[int, Field(ge=0, le=MAX_PROBES)] | None = Field(
        default=None,
        description="Nearby states whose action each row also keeps (more for fewer rows).",
    )
    window: Annotated[int, Field(ge=1, le=1000)] | None = Field(
        default=None, description="Consecutive rows that are kept together (1, or 10 for dt)."
    )
    archive: bool = Field(
        default=False,
        description="Also keep each local buffer and its agent, outside any budget, for compare.",
    )
    budget: Budget | None = Field(
        default=None,
        description="A bound on the memory, in rows (100k) or bytes (50MB); none lifts it.",
    )
    heuristics: Annotated[tuple[str, ...], Field(min_length=1)] = Field(
        default=HEURISTIC_NAMES,
        description="The heuristics that score rows: names or FILE.py:FUNCTION.",
    )
    local_policy: Annotated[Literal["best", "last"], Lowercase] = Field(
        default="best", description="Remember the best policy measured during a task, or the last."
    )
    eval_every: PositiveCount = Field(
        default=10_000,
        description="Steps between measurements of the live learner; run makes 10 or more a visit.",
    )
    retrain: Annotated[Literal["boundary", "demand", "never"], Lowercase] = Field(
        default="boundary",
        description="When to train the memory policy: after each boundary, on demand, "
        "or never unless you call retrain.",
    )


class Settings(ConsolidationSettings):
    """Everything that users choose. None leaves the value to the recipe."""

    pruner: str | None = Field(
        default=None,
        description="tilted (the default), gradient, top-k, uniform or FILE.py:FUNCTION.",
    )
    recipe: Annotated[Literal["default", "paper"], Lowercase] = Field(
        default="default",
        description="default, or paper for the paper's heuristics, pruner and training.",
    )
    algo: Algorithm | None = Field(
        default=None,
        description="The offline learner: cql (the default), bc, plain-cql, iql, td3+bc, dt.",
    )
    context: Context | None = Field(
        default=None,
        description="What the policy knows of its task: belief (the default), history, task, none.",
    )
    anchor: Annotated[float, Field(ge=0)] | None = Field(
        default=None, description="The weight of cloning in CQL's loss (10); 0 is plain CQL."
    )
    cloning_updates: Count | None = Field(
        default=None,
        description="Updates of cloning before CQL (2,500 a task; more on large bodies).",
    )
    updates: PositiveCount | None = Field(
        default=None, description="Updates of the offline learner (100 for cql)."
    )
    restarts: Annotated[int, Field(ge=0, le=100)] | None = Field(
        default=None, description="The most warm restarts for a policy that falls short (4)."
    )
    trials: Count | None = Field(
        default=None,
        description="Trials in a search for λ, and episodes of blends for each task "
        "(24, or fewer in the background); 0 turns both off.",
    )
    episodes: Annotated[int, Field(ge=2, le=10_000)] | None = Field(
        default=None, description="Episodes for each reported return, reference and promotion (20)."
    )
    episode_seconds: Annotated[float, Field(gt=0)] = Field(
        default=60, description="Seconds that an environment may take for one episode."
    )
    seed: Count = Field(default=0, description="Seeds everything random.")
    workers: Annotated[int, Field(ge=1, le=256)] | None = Field(
        default=None,
        description="Worker processes for training and playing (the cores, at most 4).",
    )
    precision: Precision = Field(
        default="auto",
        description="Of hidden layers: bf16, fp32, or auto for bf16 where a CPU has it.",
    )
    device: Annotated[str, Field(pattern=r"^(cpu|mps|cuda(:\d+)?)$")] = Field(
        default="cpu", description="cpu, cuda, cuda:N or mps. A folder never remembers it."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prune is not None and not 0 <= self.prune < 1:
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

    def chosen(self, **changes: Any) -> Self:
        """`updated`, with a user's `changes`. One that would have no effect is refused."""
        settings = self.updated(**changes)
        if idle := settings.idle(given(changes).keys()):
            name = next(iter(idle))
            raise BlastError(f"{name} would have no effect: {idle[name]}")
        return settings

    def idle(self, names: Collection[str]) -> dict[str, str]:
        """Those of the settings `names` that the offline learner cannot follow, each with why."""
        algo, reasons = self.training.algo, {}
        for name in ("anchor", "restarts"):
            if getattr(self, name) and algo not in ("cql", "bc"):
                reasons[name] = f"algo {algo} clones nothing"
        if algo == "bc" and "cloning_updates" not in names:
            reasons["updates"] = "algo bc only clones, for cloning_updates"
        if algo == "dt" and self.context == "belief":
            reasons["context"] = "algo dt goes by its window, or by context task"
        return {name: reason for name, reason in reasons.items() if name in names}

    @property
    def training(self) -> Recipe:
        choices = {name: value for name, value in self if name in Recipe.model_fields}
        return recipe_for(self.recipe, given(choices))

    @property
    def trial_count(self) -> int:
        return DEFAULT_TRIALS if self.trials is None else self.trials

    @property
    def for_fitted_agent(self) -> Recipe:
        """The CQL that is fitted to a task's rows when its agent or Q-function is missing."""
        recipe = self.updated(algo="cql", context="none").training
        if self.recipe == "paper" or not recipe.anchor:
            return recipe
        # Its critics stand in for the agent's, so they get more than a memory policy's do.
        return recipe.updated(**FITTED_AGENT | given({"updates": self.updates}))

    @property
    def user_functions(self) -> list[str]:
        """The heuristics and the pruner that are not built in, as "heuristic NAME"."""
        names = [f"heuristic {name}" for name in self.heuristics if name not in HEURISTIC_NAMES]
        if self.pruner and self.pruner not in PRUNER_NAMES:
            names.append(f"pruner {self.pruner}")
        return names

    @property
    def rows_per_window(self) -> int:
        return self.window or (TRANSFORMER_WINDOW if self.algo == "dt" else 1)

    @property
    def _least_kept_rows(self) -> int:
        return LEAST_KEPT_ROWS if self.prune is None and self.recipe != "paper" else 1

    def _unpruned(self, rows_seen: int) -> int:
        return round(rows_seen * (1 - (DEFAULT_PRUNE if self.prune is None else self.prune)))

    def rows_to_keep(self, rows_seen: int) -> int:
        return min(rows_seen, self.keep or max(self._unpruned(rows_seen), self._least_kept_rows))

    def rows_to_add(self, new_rows: int, rows_seen: int, rows_kept: int) -> int:
        """For a task that is extended. Rounding each piece alone would add up the errors."""
        share = self._unpruned(rows_seen + new_rows) - self._unpruned(rows_seen)
        return max(share, self._least_kept_rows - rows_kept)

    def pool_size(self, rows_seen: int) -> int:
        kept = self.rows_to_keep(rows_seen)
        usual = max(_POOL_MULTIPLE * kept, min(_AMPLE_POOL, rows_seen // 2))
        return min(round(self.pool * kept) if self.pool else usual, rows_seen)

    def probes_for(self, rows_kept: int, motors: int = 0) -> int:
        if self.probes is not None:
            return self.probes
        if not self.training.anchor:  # only cloning uses them
            return 0
        least = _PROBES_UNDER_BUDGET if self.budget and self.budget.is_limit else 0
        states = for_body(motors, *_LABELLED_STATES)
        return min(max(states // rows_kept, least), MAX_PROBES)
