"""One round of the search over λ: trials in workers, then the best λ's bid for promotion."""

import time
from dataclasses import dataclass

from blast_agent.pipeline.candidates import Problem, trial
from blast_agent.pipeline.owner import Owner
from blast_agent.pipeline.retraining import read_problem, retrain, unmeasured
from blast_agent.reporting.summary import heuristic_names
from blast_agent.selection.pruners import uniform
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.records import TrialRecord, coverage_of
from blast_agent.tuning import search

_ROUNDS_TO_ADOPT = 2.5  # another round of trials, then retraining and comparing the winner


@dataclass(frozen=True)
class Tuned:
    trials: list[TrialRecord]  # the new ones
    weights: Weights  # in force afterwards
    adopted: bool
    reason: str


def obstacle(problem: Problem) -> str | None:
    """Why λ cannot be tuned, if it cannot."""
    free = [
        t for t in problem.tasks if t.pruner not in (None, uniform) and len(t.pool) > len(t.kept)
    ]
    if not free:
        return "no task has rows to choose among: each is compacted, unpruned or pruned uniformly"
    return unmeasured(problem.records, problem.environments)


def tune(owner: Owner, settings: Settings, parallel: int, in_all: bool = False) -> Tuned:
    """Runs `settings.trials` more trials, or with `in_all` until these rows have had that many.

    The owner's deadline, or new rows, end the round early.
    """
    boundaries = owner.boundaries
    with owner.folder.read() as catalog:
        problem, incumbent = read_problem(owner, catalog, settings), catalog.weights
        earlier = catalog.trials
    if reason := obstacle(problem):
        return Tuned([], incumbent, False, reason)
    names, workers = heuristic_names(problem.records), owner.trainers(settings.workers)
    conditions = {
        "covers": coverage_of(problem.records),
        "recipe": problem.recipe,
        "seed": problem.seed,
    }
    history = [t for t in earlier if all(getattr(t, k) == v for k, v in conditions.items())]
    new: list[TrialRecord] = []
    wanted = settings.trials - (len(history) if in_all else 0)
    round_seconds = 0.0

    while len(new) < wanted and owner.boundaries == boundaries:
        start = time.monotonic()
        if start + _ROUNDS_TO_ADOPT * round_seconds > owner.deadline:
            break
        owner.listener("tuning λ", len(new), wanted)
        count = min(parallel, wanted - len(new))
        proposals = workers.run(
            search.propose, names, history + new, incumbent, count, problem.seed
        )
        jobs = [workers.submit(trial, problem, weights) for weights in proposals]
        for weights, job in zip(proposals, jobs, strict=True):
            new.append(
                TrialRecord.parse(conditions | {"weights": weights, "loss": workers.result(job)})
            )
            with owner.folder.write() as catalog:
                catalog.append(new[-1])
            owner.dashboard.trial(len(earlier) + len(new), new[-1], names)
        round_seconds = time.monotonic() - start
    owner.listener("tuning λ", len(new), len(new))

    if owner.boundaries != boundaries or not new:
        return Tuned(new, incumbent, False, "the search was cut short")
    winner = workers.run(search.best, names, history + new, problem.seed)
    if search.spelled_out(winner, names) == search.spelled_out(incumbent, names):
        return Tuned(new, incumbent, False, "no trial is expected to beat the current λ")
    outcome = retrain(owner, settings, weights=winner)
    reason = f"its policy was {'' if outcome.promoted else 'not '}promoted, as {outcome.reason}"
    return Tuned(new, winner if outcome.promoted else incumbent, outcome.promoted, reason)
