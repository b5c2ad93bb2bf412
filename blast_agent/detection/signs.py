"""The signs of a changed task in a dynamics model's prediction errors.

Each row casts three bounded votes on each outcome: for SHIFT, GAIN and SIZE. Bounding them keeps
a few wild errors from raising an alarm.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from blast_agent.data.transitions import Array

# The kinds of sign. They index the thresholds, and the first three also index the votes.
SHIFT = 0  # errors to one side, in one outcome: gravity, or a new reward
GAIN = 1  # errors that follow the action's effect, in one outcome: gearing
SIZE = 2  # large errors, in one outcome: any large change
COMMON_GAIN = 3  # GAIN in all outcomes together: mass

_MIN_EFFECT_SHARE = 0.03  # of the action's whole effect, for an outcome to count in COMMON_GAIN
_RIDGE = 0.2
_SHRINKAGE = 0.03  # a contrast is halved when only this share of the rows is comparable
_EPSILON = 1e-12


@dataclass(frozen=True)
class Sign:
    """One way in which a change may show."""

    kind: int
    vote_index: int  # which of the three votes it reads
    outcome_shares: dict[int, float]  # the weight of each outcome that it reads
    agreement: float  # the weighted mean vote: near 0 where the model is right

    def strength(self, thresholds: Array) -> float:
        """The size of the agreement, as a share of the threshold for this kind of sign."""
        return float(abs(self.agreement) / thresholds[self.kind])


def signs_in(tally: Array) -> list[Sign]:
    """Every sign, in a fixed order, from a `PredictionErrors.tally` or a sum of several."""
    vote_sums, weight_sums = tally
    agreements = vote_sums / (weight_sums + _EPSILON)
    signs = []
    for (kind, outcome), agreement in np.ndenumerate(agreements):
        signs.append(Sign(kind, kind, {outcome: 1.0}, agreement))

    effects = weight_sums[GAIN] / (weight_sums[GAIN].sum() + _EPSILON)
    shares = {outcome: share for outcome, share in enumerate(effects) if share > _MIN_EFFECT_SHARE}
    signs.append(Sign(COMMON_GAIN, GAIN, shares, agreements[GAIN] @ effects))
    return signs


@dataclass(frozen=True)
class PredictionErrors:
    """A model's errors on N rows, as weighted votes."""

    votes: Array  # (N, 3, outcomes), in [-1, 1]
    weights: Array  # (N, 3, outcomes); those for GAIN have the sign of the action's effect
    features: Array  # (N, hidden units): the model's last hidden layer

    @classmethod
    def of(cls, error: Array, precision: Array, effect: Array, features: Array) -> Self:
        """`error`, `precision` and the action's `effect` are each (N, outcomes).

        `error` is in units of the error that the model expected, which is 1 / `precision`.
        """
        signed_vote = np.tanh(error / 2)
        size_vote = np.tanh(np.square(error / 4))
        votes = np.stack([signed_vote, signed_vote, size_vote], axis=1)
        weights = np.stack([precision, precision * effect, np.ones_like(error)], axis=1)
        return cls(votes, weights, features)

    def tally(self) -> Array:
        """(2, 3, outcomes): the sums of the weighted votes and of the absolute weights."""
        return np.stack([(self.votes * self.weights).sum(0), abs(self.weights).sum(0)])


@dataclass(frozen=True)
class ContrastFit:
    """The result of a `Contrast` for one sign."""

    level: float  # the coefficient of being new, in units of votes
    change_scores: Array  # (new rows,): positive where a change explains the row better than none

    @property
    def rows_since_change(self) -> int:
        """CUSUM's estimate: the change began where the sum of the later scores is highest."""
        return int(np.cumsum(self.change_scores[::-1]).argmax()) + 1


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
        """(known + new rows, hidden units + 1): centred and scaled, then a column of ones."""
        features = torch.from_numpy(np.concatenate([self.known.features, self.new.features]))
        features -= features.mean(0)
        features /= features.square().sum(1).mean().sqrt() + _EPSILON
        return torch.nn.functional.pad(features, (0, 1), value=1)

    def fit(self, sign: Sign) -> ContrastFit:
        """The sum of a regression for each of the sign's outcomes, weighted by their shares."""
        level = 0.0
        change_scores = np.zeros(len(self.new.votes))
        for outcome, share in sign.outcome_shares.items():
            part = self._regress(sign.vote_index, outcome)
            level += share * part.level
            change_scores += share * part.change_scores
        return ContrastFit(level, change_scores * np.sign(level))

    def _regress(self, vote_index: int, outcome: int) -> ContrastFit:
        """Weighted ridge regression. Its scores are for a positive level: `fit` sets their sign."""

        def joined(known: Array, new: Array) -> Tensor:
            columns = [known[:, vote_index, outcome], new[:, vote_index, outcome]]
            return torch.from_numpy(np.concatenate(columns))

        votes = joined(self.known.votes, self.new.votes)
        signed_weights = joined(self.known.weights, self.new.weights)
        known_count = len(self.known.votes)
        row_count = len(votes)
        first_tested = max(known_count, row_count - self.tested)
        fitted = torch.cat([torch.arange(known_count), torch.arange(first_tested, row_count)])

        # The regressor for being new: 0 in known rows, and the weight's sign in new ones.
        newness = signed_weights.sign()
        newness[:known_count] = 0
        weights = signed_weights.abs() / (signed_weights[fitted].abs().mean() + _EPSILON)
        rows = torch.column_stack([self._features, newness, votes])[fitted]
        rows *= weights[fitted, None].sqrt()

        # Regress the last two columns, newness and votes, on the features. The level is the slope
        # between what is left of them (Frisch–Waugh–Lovell). Little of newness is left when the
        # new rows lie in other states than the known ones, and the level then shrinks to 0.
        gram = (rows.T @ rows).double()
        gram[:-2, :-2].diagonal().add_(_RIDGE)
        coefficients = torch.linalg.solve(gram[:-2, :-2], gram[:-2, -2:])
        variance, covariance = (gram[-2, -2:] - gram[-2, :-2] @ coefficients).tolist()
        level = covariance / (variance + _SHRINKAGE * len(fitted))

        feature_coefficients = coefficients[:, 1] - level * coefficients[:, 0]
        residuals = votes - self._features @ feature_coefficients.float()
        change_scores = weights * (residuals * newness - level / 2)
        return ContrastFit(level, change_scores[known_count:].numpy())
