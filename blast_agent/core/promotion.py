"""Deciding whether a new policy replaces the promoted one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from blast_agent.core.confusions import Pairs, confusions
from blast_agent.core.estimates import estimate
from blast_agent.core.evaluation import play_tasks, steps_in
from blast_agent.core.retention import PROMOTION_MARGIN, beats, regressions, relative
from blast_agent.core.training import Candidate, TrainingJob
from blast_agent.core.workers import Workers
from blast_agent.data.transitions import Array
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.seeds import derive
from blast_agent.store.records import Estimate, Returns


@dataclass(frozen=True)
class Verdict:
    won: bool
    reason: str
    steps: int = 0  # of the simulator


@dataclass(frozen=True)
class Assessment:
    """What rows alone say of a policy."""

    estimates: dict[str, Estimate]  # for the tasks that lack an environment or a reference
    confusions: Pairs

    @property
    def scores(self) -> dict[str, float]:
        return {name: one.retention for name, one in self.estimates.items()}


@dataclass(frozen=True)
class Evaluated:
    candidate: Candidate
    verdict: Verdict
    returns: dict[str, Returns]
    assessment: Assessment

    @property
    def steps(self) -> int:
        return self.candidate.steps + self.verdict.steps + steps_in(self.returns)


@dataclass(frozen=True)
class Retrained:
    """What `Memory.retrain` returns."""

    policy: MemoryPolicy  # its `id` is None unless it was promoted
    returns: dict[str, Returns]
    promoted: bool
    reason: str
    regressions: list[str] = field(default_factory=list)  # tasks where the last policy did better
    steps: int = 0  # of the simulator


def assess(job: TrainingJob, policy: MemoryPolicy, *also_kept: Mapping[str, Array]) -> Assessment:
    """Held-out rows are those that neither the job nor `also_kept` has selected."""
    tasks = {task.record.name: task for task in job.tasks if task.record.name in policy.tasks}
    pairs, estimates = confusions(policy, {name: task.pool for name, task in tasks.items()}), {}
    for name, task in tasks.items():
        if name not in job.environments or task.record.learned is None:
            kept = np.concatenate([task.kept, *(selection[name] for selection in also_kept)])
            others = [other for pair in pairs if name in pair for other in pair if other != name]
            estimates[name] = estimate(policy, task, kept, others)
    return Assessment(estimates, pairs)


def compare(
    job: TrainingJob,
    candidate: Candidate,
    estimates: Mapping[str, float],
    incumbent: MemoryPolicy | None,
    workers: Workers,
) -> Verdict:
    """Both policies play the same new episodes. `estimates` are the candidate's, for the rest."""
    if incumbent is None:
        return Verdict(True, "it covers every task")
    policy = candidate.policy
    seed, episodes = derive(job.seed, "promotion", incumbent.id), job.recipe.episodes
    new_returns = play_tasks(policy, job.environments, episodes, seed, workers)
    old_returns = play_tasks(incumbent, job.environments, episodes, seed, workers)
    steps = steps_in(new_returns) + steps_in(old_returns)
    new, old = relative(new_returns, job.records), relative(old_returns, job.records)
    if estimates:
        new |= estimates
        old |= assess(job, incumbent, candidate.kept).scores

    rival = f"policy {incumbent.id}"
    if not new:
        return Verdict(False, f"it cannot be compared with {rival}: no task was learned", steps)
    basis = "on the same episodes"
    if estimates:
        basis = f"by an estimate from rows for {', '.join(estimates)}"
    if lost := ", ".join(regressions(new, old)):
        reason = f"it loses over {PROMOTION_MARGIN} to {rival} on {lost}, {basis}"
        return Verdict(False, reason, steps)
    if beats(new, old):
        return Verdict(True, f"it beats {rival} {basis}", steps)
    return Verdict(False, f"it is no better than {rival} {basis}", steps)


def report(job: TrainingJob, policy: MemoryPolicy, workers: Workers) -> dict[str, Returns]:
    """The returns that are shown for a policy."""
    seed = derive(job.seed, "report")
    return play_tasks(policy, job.environments, job.episodes(job.recipe.episodes), seed, workers)
