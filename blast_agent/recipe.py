"""The hyperparameters of offline training, which `Settings.training` derives from the settings."""

import math
from typing import Annotated, Any, Literal, Self

from blast_agent.schema import Lowercase, Schema

Context = Annotated[Literal["none", "history", "belief", "task"], Lowercase]
Algorithm = Annotated[Literal["cql", "bc", "plain-cql", "iql", "td3+bc", "dt"], Lowercase]
Precision = Literal["auto", "bf16", "fp32"]

# For a small body and for a large one. A fast gait is lost to small errors that a hop survives.
_CLONING_UPDATES_PER_TASK = (2500, 5000)
_FURTHER_CLONING_UPDATES = (0, 15_000)
_SMALL_BODY = 3  # Hopper's motors
_TASKS_OF_SMALL_ACTOR = 3
_SMALL_ACTOR = (128, 128, 128)
_LARGE_ACTOR = (256, 256, 256)
_SCREENING_SHARE = 0.4  # of the updates
_UNANCHORED_CANDIDATES = 5  # as many as CQL's first result and its restarts


def for_body(motors: int, small: int, large: int) -> int:
    """`small` up to Hopper's three continuous actions, and `large` from HalfCheetah's six."""
    share = min(max((motors - _SMALL_BODY) / 3, 0), 1)
    return round(small + share * (large - small))


class Recipe(Schema):
    """Everything that decides how a policy is trained and measured. Stored with each policy."""

    algo: Algorithm = "cql"
    context: Context = "belief"
    anchor: float = 10.0
    cloning_updates: int | None = None
    updates: int = 100
    batch_size: int = 256
    action_samples: int = 2
    actor_learning_rate: float = 2e-5  # after cloning, larger steps only add noise
    actor_hidden: tuple[int, ...] = ()  # empty leaves it to `sized_for`
    critic_hidden: tuple[int, ...] = (64, 64)  # they only refine a cloned actor
    candidate_every: int | None = None  # updates between the policies that are tried
    restarts: int = 4
    episodes: int = 20
    pruner: str = "tilted"
    precision: Precision = "auto"
    device: str = "cpu"

    def cloning_for(self, tasks: int, motors: int = 0) -> int:
        """The number of cloning updates for this many tasks."""
        if self.cloning_updates is None:
            further = for_body(motors, *_FURTHER_CLONING_UPDATES)
            return for_body(motors, *_CLONING_UPDATES_PER_TASK) * tasks + further
        return self.cloning_updates

    def sized_for(self, tasks: int, motors: int) -> Self:
        """With an actor that can hold the local policies of this many tasks."""
        if self.actor_hidden:
            return self
        is_small = tasks <= _TASKS_OF_SMALL_ACTOR and 1 <= motors <= _SMALL_BODY
        return self.model_copy(update={"actor_hidden": _SMALL_ACTOR if is_small else _LARGE_ACTOR})

    @property
    def told_task(self) -> Recipe:
        """Of the second actor that `for_task` uses where the first has no input for the task."""
        shared = self.model_dump(include={"precision", "device"})
        return Recipe(
            algo="bc", context="task", cloning_updates=self.cloning_updates or None, **shared
        )

    def screening(self, tasks: int, motors: int = 0) -> Self:
        """A cheaper recipe that ranks selections of rows much as this one does."""
        cloning = math.ceil(self.cloning_for(tasks, motors) * _SCREENING_SHARE)
        changes: dict[str, Any] = {"restarts": 0, "candidate_every": None}
        if self.anchor and cloning:
            changes |= {"algo": "bc", "cloning_updates": cloning}
        else:
            changes["updates"] = math.ceil(self.updates * _SCREENING_SHARE)
        return self.model_copy(update=changes)


PAPER = Recipe(
    context="none",
    anchor=0.0,
    updates=40_000,
    batch_size=512,
    actor_learning_rate=1e-4,
    action_samples=10,
    candidate_every=2_000,
    restarts=0,
    actor_hidden=(256, 256),
    critic_hidden=(256, 256),
    episodes=100,
    pruner="gradient",
)
_UNANCHORED = Recipe(
    updates=5000, actor_learning_rate=1e-3, actor_hidden=_LARGE_ACTOR, critic_hidden=(256, 256)
)
FITTED_AGENT = {"updates": 300, "actor_hidden": _LARGE_ACTOR, "critic_hidden": (256, 256)}
_TRANSFORMER = Recipe(updates=3000, actor_learning_rate=1e-3, batch_size=64, actor_hidden=(64, 64))


def recipe_for(name: str, choices: dict[str, Any]) -> Recipe:
    """The preset for recipe `name` and the chosen `algo`, with the user's other `choices`."""
    algo = choices.get("algo", "cql")
    if name != "paper" and algo == "cql" and choices.get("anchor") == 0:
        # Anchored CQL's few small updates only refine a cloned policy, and cannot train a new one.
        algo = "plain-cql"
        choices = choices | {"algo": algo}
    anchored = algo in ("cql", "bc")
    if name == "paper":
        preset = PAPER
    elif anchored:
        preset = Recipe()
    else:
        preset = _TRANSFORMER if algo == "dt" else _UNANCHORED
    recipe = preset.updated(**choices)
    if anchored:
        return recipe
    # The other learners have only the logged actions, so there is no cloning to anchor or restart.
    interval = recipe.candidate_every or math.ceil(recipe.updates / _UNANCHORED_CANDIDATES)
    recipe = recipe.updated(anchor=0.0, restarts=0, candidate_every=interval)
    if algo == "dt" and recipe.context != "task":  # its window is its context
        return recipe.updated(context="none")
    return recipe
