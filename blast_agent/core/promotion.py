"""Deciding whether a new policy replaces the promoted one."""

from dataclasses import dataclass, field

from blast_agent.core.evaluation import play_tasks, steps_in
from blast_agent.core.retention import PROMOTION_MARGIN, beats, regressions, relative
from blast_agent.core.training import Candidate, TrainingJob
from blast_agent.core.workers import Workers
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.seeds import derive
from blast_agent.store.records import Returns


@dataclass(frozen=True)
class Verdict:
    won: bool
    reason: str
    steps: int = 0  # of the simulator


@dataclass(frozen=True)
class Evaluated:
    candidate: Candidate
    verdict: Verdict
    returns: dict[str, Returns]
    stand_ins: dict[str, float]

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


def compare(
    job: TrainingJob, policy: MemoryPolicy, incumbent: MemoryPolicy | None, workers: Workers
) -> Verdict:
    """Both policies play the same new episodes. A task that cannot be played has a stand-in."""
    if incumbent is None:
        return Verdict(True, "it covers every task")
    seed, episodes = derive(job.seed, "promotion", incumbent.id), job.recipe.episodes
    new_returns = play_tasks(policy, job.environments, episodes, seed, workers)
    old_returns = play_tasks(incumbent, job.environments, episodes, seed, workers)
    steps = steps_in(new_returns) + steps_in(old_returns)
    stand_ins = job.stand_ins(policy)
    new = relative(new_returns, job.records) | stand_ins
    old = relative(old_returns, job.records) | job.stand_ins(incumbent)

    rival = f"policy {incumbent.id}"
    if not new:
        return Verdict(False, f"it cannot be compared with {rival}: no task was learned", steps)
    basis = "on the same episodes"
    if stand_ins:
        basis = f"with an offline stand-in for {', '.join(stand_ins)}"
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
