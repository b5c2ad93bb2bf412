"""The search for λ, one round at a time: cheap screening trials, then finals, then a winner."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Self

from blast_agent.core.baselines import CHOOSING_EPISODES
from blast_agent.core.evaluation import play_task, steps_in
from blast_agent.core.retention import normalised, relative, retention, surplus
from blast_agent.core.training import GOOD_ENOUGH_LOSS, Candidate, TrainingJob, train
from blast_agent.core.workers import Workers
from blast_agent.errors import DivergedError
from blast_agent.progress import report_progress
from blast_agent.recipe import Recipe
from blast_agent.seeds import derive
from blast_agent.selection.pruners import uniform
from blast_agent.selection.weights import Weights
from blast_agent.settings import LEAST_KEPT_ROWS
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import TrialRecord, coverage_of, heuristic_names, on_cpu
from blast_agent.tuning.search import TrialHistory, propose, ranked, winner

SCREENING_EPISODES = 5
_TIED_TRIALS = 4  # that end a search in the background
_TIE = 0.01  # between their losses
_FINALS_SHARE = 0.25  # of the trials; of the minutes they get half
_MOST_LEADERS = 3
_FINAL_COST = 5  # in screening trials, until a final has been timed
_ADOPTION_COST = 1.5  # in finals
_TRIALS_PER_LARGER_ROUND = 24  # rounds grow, so that fitting the GP stays a small part of the work


@dataclass(frozen=True)
class Blended:
    """The outcome of a search over blends."""

    adopted: dict[str, dict[str, float]]  # the shares of each improved task's blend
    reason: str
    steps: int = 0  # of the simulator


@dataclass(frozen=True)
class Tuned:
    """What `Memory.tune` returns."""

    trials: list[TrialRecord]  # the new ones
    weights: Weights  # in force afterwards
    adopted: bool
    reason: str
    steps: int = 0  # of the simulator, in both searches
    blends: Blended | None = None


def obstacle(job: TrainingJob) -> str | None:
    """Why λ cannot be tuned, if it cannot."""
    selective = [task for task in job.tasks if task.pruner not in (None, uniform)]
    if not any(len(task.pool) > len(task.kept) for task in selective):
        return (
            "no task has rows to choose among: each is compacted, pruned uniformly, or unpruned, "
            f"as one of up to {LEAST_KEPT_ROWS:,} rows is by default"
        )
    if not job.environments:
        return "there is no environment to play in (pass env_factory or --env-factory)"
    return None if job.measurable else "no playable task was learned"


def read_history(catalog: Catalog, recipe: Recipe) -> TrialHistory:
    """The folder's trials, split by whether they were of today's rows and this recipe."""
    tasks, trials = catalog.tasks, catalog.trials
    conditions = (coverage_of(tasks), on_cpu(recipe))
    return TrialHistory(
        heuristic_names(tasks),
        current=[trial for trial in trials if (trial.covers, trial.recipe) == conditions],
        earlier=[trial for trial in trials if (trial.covers, trial.recipe) != conditions],
    )


def share_out(trials: float) -> tuple[int, float, float]:
    """How many leaders reach the finals, and how many trials screening and finals get."""
    if trials == math.inf:
        return _MOST_LEADERS, trials, trials
    share = max(int(trials * _FINALS_SHARE), 0)
    leaders = min(max(math.isqrt(share), 1), _MOST_LEADERS)
    finals = share - share % (leaders + 1)  # whole rounds, each with the incumbent
    return leaders, trials - finals, finals


def _train_unless_it_diverges(job: TrainingJob, weights: Weights) -> Candidate | None:
    try:
        return train(job, weights)
    except DivergedError:
        return None


def run_trials(
    job: TrainingJob, entrants: Sequence[Weights], screening: bool, workers: Workers
) -> list[TrialRecord]:
    """Train a policy for each λ, and play it on each task. One that diverges has a loss of 1."""
    recipe = job.recipe.screening(len(job.tasks), job.spaces.motors) if screening else job.recipe
    training = partial(_train_unless_it_diverges, replace(job, recipe=recipe))
    candidates = workers.run_all([partial(training, weights) for weights in entrants])

    episodes = SCREENING_EPISODES if screening else CHOOSING_EPISODES
    games = [
        partial(play_task, candidate.policy, env, episodes, derive(job.seed, "trial"))
        for candidate in filter(None, candidates)
        for env in job.environments.values()
    ]
    results = iter(workers.run_all(games))

    trials = []
    for weights, candidate in zip(entrants, candidates, strict=True):
        returns = {name: next(results) for name in job.environments} if candidate else {}
        trial = TrialRecord(
            weights=weights,
            loss=1 - (retention(normalised(returns, job.records)) or 0),
            surplus=surplus(relative(returns, job.records)),
            covers=coverage_of(job.records),
            recipe=job.recipe,
            seed=job.seed,
            screening=screening,
            steps=candidate.steps + steps_in(returns) if candidate else 0,
        )
        trials.append(trial)
    return trials


@dataclass(frozen=True)
class Search:
    """A search between two of its rounds. It is over once it has a `winner`."""

    job: TrainingJob
    past: TrialHistory  # from before this search
    incumbent: Weights
    budget: float  # in trials
    trials: tuple[TrialRecord, ...] = ()
    leaders: tuple[Weights, ...] | None = None  # chosen when screening ends
    winner: Weights | None = None
    screening_seconds: float = 0.0  # so far
    final_seconds: float = 0.0  # that one final is expected to take

    @classmethod
    def begin(cls, catalog: Catalog, job: TrainingJob, budget: float, in_all: bool) -> Self:
        """With `in_all`, the trials that these rows have already had count toward `budget`."""
        past = read_history(catalog, job.recipe)
        if in_all:
            budget -= len(past.current)
        return cls(job, past, catalog.weights.spelled_out(past.names), budget)

    @property
    def history(self) -> TrialHistory:
        return replace(self.past, current=[*self.past.current, *self.trials])

    @property
    def finals(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if not trial.screening]


def nothing_to_gain(search: Search) -> str | None:
    """Why more trials on these rows are not worth their time, if the screening so far shows it."""
    screened = [trial for trial in search.history.current if trial.screening]
    if any(t.weights == search.incumbent and t.loss <= GOOD_ENOUGH_LOSS for t in screened):
        return f"the current λ already retains at least {1 - GOOD_ENOUGH_LOSS:g}"
    losses = [trial.unclipped_loss for trial in screened]
    if len(losses) >= _TIED_TRIALS and max(losses) - min(losses) <= _TIE:
        return f"all {len(losses)} trials tied"
    return None


def next_round(search: Search, workers: Workers, seconds_left: float = math.inf) -> Search:
    """The search after one more round, if the trials and the time allow one, or else its end."""
    leader_count, screening_budget, finals_budget = share_out(search.budget)
    spare_seconds = seconds_left - _ADOPTION_COST * search.final_seconds

    if search.leaders is None:
        trials_left = screening_budget - len(search.trials)
        if (
            trials_left > 0
            and spare_seconds > search.screening_seconds
            and not obstacle(search.job)
        ):
            return _screen(search, trials_left, workers)
        if not search.trials:
            return replace(search, winner=search.incumbent)
        ranking = workers.run(partial(ranked, search.history))
        leaders = [weights for weights in ranking if weights != search.incumbent]
        return replace(search, leaders=tuple(leaders[:leader_count]))

    entrants = [search.incumbent, *search.leaders]
    affordable = len(search.finals) + len(entrants) <= finals_budget
    seconds_needed = math.ceil(len(entrants) / workers.count) * search.final_seconds
    if search.leaders and affordable and spare_seconds >= seconds_needed:
        fresh_seed = derive(search.job.seed, "final", len(search.history.current))
        job = replace(search.job, seed=fresh_seed)
        return _after_trials(search, job, entrants, workers, screening=False)
    best = workers.run(partial(winner, search.history, _contenders(search), search.incumbent))
    return replace(search, winner=best)


def _screen(search: Search, trials_left: float, workers: Workers) -> Search:
    """All screening trials share one seed, so that they differ only by λ."""
    start = time.monotonic()
    waves = 1 + len(search.trials) // _TRIALS_PER_LARGER_ROUND
    # GP-UCB needs results to go by, so neither the opening nor a round takes over half the trials.
    half = (len(search.trials) + trials_left + 1) / 2
    count = int(min(workers.count * waves, trials_left, half))
    proposing = partial(propose, search.history, search.incumbent, count, search.job.seed, half)
    search = _after_trials(search, search.job, workers.run(proposing), workers, screening=True)
    return replace(search, screening_seconds=search.screening_seconds + time.monotonic() - start)


def _after_trials(
    search: Search, job: TrainingJob, entrants: Sequence[Weights], workers: Workers, screening: bool
) -> Search:
    done = len(search.trials)
    total = done + len(entrants) if search.budget == math.inf else int(search.budget)
    start = time.monotonic()
    report_progress("trials of λ", done, total)
    try:
        trials = run_trials(job, entrants, screening, workers)
    finally:
        report_progress("trials of λ", total, total)
    seconds_each = (time.monotonic() - start) / math.ceil(len(entrants) / workers.count)
    final_seconds = seconds_each * _FINAL_COST if screening else seconds_each
    return replace(search, trials=(*search.trials, *trials), final_seconds=final_seconds)


def _contenders(search: Search) -> list[Weights]:
    """The leaders that beat the incumbent in the finals, or all of them if there were none."""
    leaders = list(search.leaders or ())
    if not search.finals:
        return leaders

    def mean_loss(weights: Weights) -> float:
        return fmean(trial.unclipped_loss for trial in search.finals if trial.weights == weights)

    return [weights for weights in leaders if mean_loss(weights) < mean_loss(search.incumbent)]
