"""One search over λ: cheap trials, finals with the real learner, and a bid for promotion."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from blast_agent.core.training import CHOOSING_EPISODES, TrainingJob, train
from blast_agent.errors import DivergedError
from blast_agent.pipeline.owner import Owner
from blast_agent.pipeline.retraining import measure, read_problem, retrain
from blast_agent.reporting.summary import heuristic_names
from blast_agent.runtime.workers import Executor
from blast_agent.seeds import derive
from blast_agent.selection.pruners import uniform
from blast_agent.selection.weights import Weights
from blast_agent.settings import Recipe, Settings
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import TrialRecord, coverage_of
from blast_agent.tuning import search

SCREENING_EPISODES = 5
_FINALS_SHARE = 0.25  # of the trials; of the minutes they get half
_MOST_LEADERS = 3
_FINAL_COST = 5  # in screening trials, until one has been timed
_ADOPTION_COST = 1.5  # in finals


@dataclass(frozen=True)
class Tuned:
    trials: list[TrialRecord]  # the new ones
    weights: Weights  # in force afterwards
    adopted: bool
    reason: str
    steps: int = 0  # of the simulator


def obstacle(problem: TrainingJob) -> str | None:
    """Why λ cannot be tuned, if it cannot."""
    free = [
        t for t in problem.tasks if t.pruner not in (None, uniform) and len(t.pool) > len(t.kept)
    ]
    if not free:
        return "no task has rows to choose among: each is compacted, unpruned or pruned uniformly"
    playable = [task for task in problem.records if task.name in problem.environments]
    if not playable:
        return "there is no environment to play in (pass env_factory or --env-factory)"
    return None if any(task.learned for task in playable) else "no playable task was learned"


def read_evidence(catalog: Catalog, recipe: Recipe) -> search.TrialHistory:
    tasks, trials = catalog.tasks, catalog.trials
    conditions = coverage_of(tasks), recipe
    return search.TrialHistory(
        heuristic_names(tasks),
        current=[t for t in trials if (t.covers, t.recipe) == conditions],
        earlier=[t for t in trials if (t.covers, t.recipe) != conditions],
    )


def trial(
    workers: Executor, problem: TrainingJob, weights: Weights, screening: bool
) -> TrialRecord:
    """Training is one job, and each task's episodes another."""
    recipe = problem.recipe.screening(len(problem.tasks)) if screening else problem.recipe
    loss, steps = 1.0, 0
    try:
        candidate = workers.run(train, replace(problem, recipe=recipe), weights, shown=False)
    except DivergedError:
        pass
    else:
        episodes = SCREENING_EPISODES if screening else CHOOSING_EPISODES
        seed = derive(problem.seed, "trial")
        returns = measure(workers, candidate.policy, problem.environments, episodes, seed)
        loss, steps = (
            problem.loss(returns),
            candidate.steps + sum(r.steps for r in returns.values()),
        )
    return TrialRecord(
        weights=weights,
        loss=loss,
        covers=coverage_of(problem.records),
        recipe=problem.recipe,
        seed=problem.seed,
        screening=screening,
        steps=steps,
    )


class _Search:
    def __init__(
        self, owner: Owner, settings: Settings, workers: Executor, parallel: int, deadline: float
    ):
        self._owner, self._workers, self._parallel = owner, workers, parallel
        self._boundaries, self._deadline = owner.boundaries, deadline
        with owner.folder.read() as catalog:
            self.problem = read_problem(owner, catalog, settings)
            self.before = read_evidence(catalog, self.problem.recipe)
            self.incumbent = catalog.weights.spelled_out(self.before.names)
        self.new: list[TrialRecord] = []
        self._final_seconds = 0.0

    @property
    def evidence(self) -> search.TrialHistory:
        return replace(self.before, current=[*self.before.current, *self.new])

    @property
    def outdated(self) -> bool:
        return self._owner.boundaries != self._boundaries

    def _spare_seconds(self) -> float:
        deadline = min(self._deadline, self._owner.deadline)
        return deadline - time.monotonic() - _ADOPTION_COST * self._final_seconds

    def _run(self, field: list[Weights], seed: int, screening: bool) -> None:
        """Each trial is saved as it ends."""
        start, owner = time.monotonic(), self._owner
        one = partial(trial, self._workers, replace(self.problem, seed=seed), screening=screening)
        threads = ThreadPoolExecutor(self._parallel)
        try:
            for record in threads.map(one, field):
                self.new.append(record)
                with owner.folder.write() as catalog:
                    catalog.append(record)
                    catalog.spend(record.steps)
                number = len(self.before.earlier) + len(self.evidence.current)
                owner.dashboard.trial(number, record, self.before.names)
                if self.outdated:
                    return
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        each = (time.monotonic() - start) / math.ceil(len(field) / self._parallel)
        self._final_seconds = each * (_FINAL_COST if screening else 1)

    def screen(self, count: float) -> None:
        """On one common seed, until `count` trials or half the time are spent."""
        start = time.monotonic()
        while len(self.new) < count and not self.outdated:
            if self._spare_seconds() <= time.monotonic() - start:
                break
            # Batches grow with the evidence, so that fitting stays a small part of the work.
            size = int(min(self._parallel * (1 + len(self.new) // 24), count - len(self.new)))
            self._show("screening λ", len(self.new), count, size)
            proposals = self._workers.run(
                search.propose, self.evidence, self.incumbent, size, self.problem.seed
            )
            self._run(proposals, self.problem.seed, screening=True)
        self._owner.listener("screening λ", len(self.new), len(self.new))

    def finals(self, places: int, count: float) -> list[Weights]:
        """The leaders and the incumbent meet on fresh seeds. Returns those that beat it."""
        order = self._workers.run(search.ranked, self.evidence)
        leaders = [weights for weights in order if weights != self.incumbent][:places]
        field, first = [self.incumbent, *leaders], len(self.new)
        waves = math.ceil(len(field) / self._parallel)
        while leaders and len(self.new) - first + len(field) <= count and not self.outdated:
            if self._spare_seconds() < waves * self._final_seconds:
                break
            self._show("finals", len(self.new) - first, count, len(field))
            seed = derive(self.problem.seed, "final", len(self.evidence.current))
            self._run(field, seed, screening=False)
        self._owner.listener("finals", len(self.new) - first, len(self.new) - first)

        def loss(weights: Weights) -> float:
            return fmean(t.loss for t in self.new[first:] if t.weights == weights)

        if self.outdated or len(self.new) == first:  # there were no finals to lose
            return leaders
        return [weights for weights in leaders if loss(weights) < loss(self.incumbent)]

    def _show(self, stage: str, done: int, total: float, under_way: int) -> None:
        self._owner.listener(stage, done, int(total) if total < math.inf else done + under_way)


def share_out(trials: float) -> tuple[int, float, float]:
    """How many leaders reach the finals, and how many trials screening and finals get."""
    if trials == math.inf:
        return _MOST_LEADERS, trials, trials
    share = max(int(trials * _FINALS_SHARE), 0)
    leaders = min(max(math.isqrt(share), 1), _MOST_LEADERS)
    finals = share - share % (leaders + 1)
    return leaders, trials - finals, finals


def best_weights(
    owner: Owner,
    settings: Settings,
    workers: Executor,
    parallel: int,
    trials: float,
    deadline: float = math.inf,
    in_all: bool = False,
) -> Tuned:
    """The winner of `trials` more trials, or with `in_all` of that many on these rows in all.

    Either deadline, this one or the owner's, ends the search early, and so do new rows.
    """
    run = _Search(owner, settings, workers, parallel, deadline)
    incumbent = run.incumbent
    if reason := obstacle(run.problem):
        return Tuned([], incumbent, False, reason)
    trials -= len(run.before.current) * in_all
    leaders, screening, finals = share_out(trials)
    run.screen(screening)
    contenders = run.finals(leaders, finals) if run.new and not run.outdated else []
    steps = sum(record.steps for record in run.new)
    if run.outdated or not run.new:
        return Tuned(run.new, incumbent, False, "the search was cut short", steps)
    winner = workers.run(search.winner, run.evidence, contenders, incumbent)
    reason = "none is likely enough to beat the current λ" if winner == incumbent else ""
    return Tuned(run.new, winner, winner != incumbent, reason, steps)


def adopt(owner: Owner, settings: Settings, found: Tuned) -> Tuned:
    """A new λ from `best_weights` is adopted only if its policy wins promotion."""
    if not found.adopted:
        return found
    outcome = retrain(owner, settings, weights=found.weights)
    with owner.folder.write() as catalog:
        catalog.spend(outcome.steps)
        weights = catalog.weights.spelled_out(heuristic_names(catalog.tasks))
    reason = f"its policy was {'' if outcome.promoted else 'not '}promoted, as {outcome.reason}"
    return Tuned(found.trials, weights, outcome.promoted, reason, found.steps + outcome.steps)
