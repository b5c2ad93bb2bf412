"""The method, from a task's boundary to the promotion of a policy.

    boundary ─▶ inbox ─▶ consolidate ─▶ global buffer ─▶ retrain ─▶ memory policy
                              ▲ λ ◀──────── search ◀──────────┘

The scheduler calls these two functions, and `commit.py` writes their results to the folder.
The search (`tuning.py`) tries values of λ, and calls `retrain` with the best.
"""

from functools import partial

from blast_agent.core import checks, consolidation, labelling, promotion, training
from blast_agent.core.experience import Consolidated, Experience, Revision
from blast_agent.core.promotion import Evaluated
from blast_agent.core.training import TrainingJob
from blast_agent.core.workers import Workers
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.selection.weights import Weights


def consolidate(experience: Experience, weights: Weights) -> Consolidated:
    """At a boundary: sample the local buffer, label and score the sample, and prune it by λ."""
    experience = checks.with_time_limit(experience)
    check = checks.check_env(experience)
    local_policy = consolidation.choose_local_policy(experience)
    agent = local_policy(experience.spaces, experience.settings.device) if local_policy else None
    rows = consolidation.local_buffer(experience, agent)
    if consolidation.adds_nothing(experience, rows):
        unchanged = consolidation.redescribed(experience)
        return Consolidated(unchanged, rows[:0], None, check.disagreement)
    checks.refuse_another_world(experience, rows, check)

    rng = consolidation.pool_rng(experience, rows)
    sampled = consolidation.sample_pool(experience, rows, rng)
    labelled = labelling.label(experience, sampled, rows, agent)
    pool = consolidation.score(experience, labelled, rng)
    kept = consolidation.prune(experience, sampled, pool, weights)

    record = consolidation.describe_task(experience, sampled, labelled, pool, check)
    return Consolidated(Revision(record, pool, kept), rows, local_policy, check.disagreement)


def retrain(
    job: TrainingJob, weights: Weights | None, incumbent: MemoryPolicy | None, workers: Workers
) -> Evaluated:
    """Train a policy on the global buffer, and decide whether it replaces the incumbent.

    New `weights` first select the rows again. Without an incumbent, the new policy wins.
    """
    candidate = workers.run(partial(training.train_for_use, job, weights))
    assessment = promotion.assess(job, candidate.policy, candidate.kept)
    verdict = promotion.compare(job, candidate, assessment.scores, incumbent, workers)
    returns = promotion.report(job, candidate.policy, workers)  # on episodes that chose nothing
    return Evaluated(candidate, verdict, returns, assessment)
