"""Normalised returns, the paper's forgetting measures, and the rule of promotion."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from blast_agent.store.records import Returns, TaskRecord

PROMOTION_MARGIN = 0.05  # the most that a better policy may lose on any one task


def relative(returns: Mapping[str, Returns], tasks: Sequence[TaskRecord]) -> dict[str, float]:
    """The relative return of each task that was learned and measured, in their order."""
    scores = {t.name: t.relative(returns[t.name].mean) for t in tasks if t.name in returns}
    return {name: score for name, score in scores.items() if score is not None}


def normalised(returns: Mapping[str, Returns], tasks: Sequence[TaskRecord]) -> dict[str, float]:
    """The relative returns, clipped at 1."""
    return {name: min(score, 1.0) for name, score in relative(returns, tasks).items()}


def imitated(returns: Mapping[str, Returns], tasks: Sequence[TaskRecord]) -> dict[str, float]:
    """The share that a policy reaches of what each task's rows teach, clipped at 1."""
    scores = {t.name: t.imitated(returns[t.name].mean) for t in tasks if t.name in returns}
    return {name: score for name, score in scores.items() if score is not None}


def retention(scores: Mapping[str, float]) -> float | None:
    """The mean over tasks. Of normalised returns, it is 1 − χ_T."""
    return fmean(scores.values()) if scores else None


def forgetting_loss(scores: Mapping[str, float]) -> float | None:
    """χ_T."""
    return 1 - fmean(scores.values()) if scores else None


def surplus(scores: Mapping[str, float]) -> float:
    """What clipping at 1 takes off the mean of relative returns."""
    return fmean(max(score - 1, 0) for score in scores.values()) if scores else 0.0


def sequential_forgetting(scores: Mapping[str, float], current: str) -> float | None:
    """χ_j: the sum over the other tasks i of R_i − R_j. Below zero means forgetting."""
    if current not in scores:
        return None
    return sum(score - scores[current] for score in scores.values())


def regressions(candidate: Mapping[str, float], incumbent: Mapping[str, float]) -> list[str]:
    """The tasks on which the candidate loses more than the margin, which grows above 1."""
    lost = []
    for name, score in incumbent.items():
        if name in candidate and candidate[name] < score - PROMOTION_MARGIN * max(score, 1):
            lost.append(name)
    return lost


def beats(candidate: Mapping[str, float], incumbent: Mapping[str, float]) -> bool:
    better = sum(candidate.values()) > sum(incumbent.values())
    return better and not regressions(candidate, incumbent)
