"""What a dynamics model's errors say about whether rows are of the task that it knows.

Gravity or a new reward shifts errors to one side. Gearing makes them follow the effect of the
action, and mass does so in every outcome at once. Any large change makes them large.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from blast_agent.data.transitions import Array

SHIFT, GAIN, SIZE, COMMON_GAIN = range(4)
_LEAST_SHARE = 0.03  # of the action's whole effect, for an outcome to count in the common gain
_RIDGE = 0.2
_SCEPTICISM = 0.03  # the share of rows that must be comparable for half of a contrast to count


@dataclass(frozen=True)
class Sign:
    """One way in which a change may show."""

    kind: int
    votes: int  # which of each row's three
    shares: dict[int, float]  # by outcome
    agreement: float  # the weighted mean vote: near 0 where the model is right

    def strength(self, thresholds: Array) -> float:
        """The size of the agreement, as a share of the threshold for this kind of sign."""
        return float(abs(self.agreement) / thresholds[self.kind])


def signs_in(tally: Array) -> list[Sign]:
    """`tally` is that of some evidence, or a sum of several."""
    agreements = tally[0] / (tally[1] + 1e-12)
    signs = [
        Sign(kind, kind, {outcome: 1.0}, agreement)
        for (kind, outcome), agreement in np.ndenumerate(agreements)
    ]
    effects = tally[1, GAIN] / (tally[1, GAIN].sum() + 1e-12)
    shares = {outcome: share for outcome, share in enumerate(effects) if share > _LEAST_SHARE}
    return [*signs, Sign(COMMON_GAIN, GAIN, shares, agreements[GAIN] @ effects)]


@dataclass(frozen=True)
class PredictionErrors:
    votes: Array  # (N, 3, outcomes), in [-1, 1]
    weights: Array  # those for the gain carry the direction of the action's effect
    features: Array  # (N, width): the model's own view of each state and action

    @classmethod
    def of(cls, error: Array, precision: Array, effect: Array, features: Array) -> Self:
        """`error` is in units of the error that the model expected, which is 1 / `precision`."""
        vote = np.tanh(error / 2)
        votes = np.stack([vote, vote, np.tanh(np.square(error / 4))], 1)
        weights = np.stack([precision, precision * effect, np.ones_like(error)], 1)
        return cls(votes, weights, features)

    def tally(self) -> Array:
        """(2, 3, outcomes): the sums of the weighted votes and of the weights."""
        return np.stack([(self.votes * self.weights).sum(0), abs(self.weights).sum(0)])


@dataclass(frozen=True)
class Verdict:
    level: float  # in votes
    leads: Array  # of each new row: positive where a change explains it better than none

    @property
    def since(self) -> int:
        """CUSUM's estimate: the change began where the leads since then add up highest."""
        return int(np.cumsum(self.leads[::-1]).argmax()) + 1


@dataclass(frozen=True)
class Contrast:
    """How the last `tested` new rows differ from known ones, beyond what their states explain.

    A model errs in its own way in each state, most of all in a new one, and a learner that settles
    into a posture repeats that error hundreds of times. So votes are regressed on the features
    together with being new, and only the coefficient of being new counts.
    """

    known: PredictionErrors
    new: PredictionErrors
    tested: int

    @cached_property
    def _features(self) -> Tensor:
        """Centred and scaled, and then a constant."""
        features = torch.from_numpy(np.concatenate([self.known.features, self.new.features]))
        features -= features.mean(0)
        features /= features.square().sum(1).mean().sqrt() + 1e-12
        return torch.nn.functional.pad(features, (0, 1), value=1)

    def verdict(self, sign: Sign) -> Verdict:
        parts = [(share, self._regress(sign.votes, i)) for i, share in sign.shares.items()]
        level = sum(share * part.level for share, part in parts)
        leads = sum((share * part.leads for share, part in parts), np.zeros(len(self.new.votes)))
        return Verdict(level, leads * np.sign(level))

    def _regress(self, which: int, outcome: int) -> Verdict:
        """Its `leads` are those of a positive level."""
        known, new, features = self.known, self.new, self._features
        votes, weights = (
            torch.from_numpy(np.concatenate([old[:, which, outcome], own[:, which, outcome]]))
            for old, own in ((known.votes, new.votes), (known.weights, new.weights))
        )
        first = len(known.votes)
        direction = weights.sign() * (torch.arange(len(votes)) >= first)
        fitted = torch.from_numpy(np.r_[:first, max(first, len(votes) - self.tested) : len(votes)])
        weights = weights.abs() / (weights[fitted].abs().mean() + 1e-12)
        rows = torch.column_stack([features, direction, votes])[fitted]
        rows *= weights[fitted, None].sqrt()
        gram = (rows.T @ rows).double()
        gram[:-2, :-2].diagonal().add_(_RIDGE)
        explained = torch.linalg.solve(gram[:-2, :-2], gram[:-2, -2:])
        comparable, covariance = (gram[-2, -2:] - gram[-2, :-2] @ explained).tolist()
        level = covariance / (comparable + _SCEPTICISM * len(fitted))
        residuals = votes - features @ (explained[:, 1] - level * explained[:, 0]).float()
        leads = weights * (residuals * direction - level / 2)
        return Verdict(level, leads[first:].numpy())
