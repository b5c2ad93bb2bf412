"""The retraining and searches that a boundary asks for, as a series of short jobs."""

import time
from dataclasses import dataclass, replace

from blast_agent.core.blend_tuning import BlendTuning
from blast_agent.core.commit import Basis
from blast_agent.core.tuning import Search, nothing_to_gain, obstacle
from blast_agent.runtime import blending
from blast_agent.runtime.agenda import Job
from blast_agent.runtime.executors import default_workers
from blast_agent.runtime.jobs import Jobs
from blast_agent.settings import Settings

_BACKGROUND_SHARE = 0.5  # of the processor time of the learner's process
_NO_TIME = "background work has had half as much processor time as the learner"


@dataclass(frozen=True)
class Improvement:
    settings: Settings
    handle: object  # the `Memory` whose `close` cancels it
    next_job: Job = Job.RETRAIN
    blends: tuple[Basis, BlendTuning] | None = None  # between its rounds; it comes first
    search: tuple[Basis, Search] | None = None  # likewise
    round_seconds: float = 0.0  # of processor time, expected of the search's next round

    @property
    def workers(self) -> int:
        """By default the search leaves a core to the learner."""
        spare = 1 if self.next_job is Job.SEARCH else 0
        return self.settings.workers or max(default_workers() - spare, 1)

    def is_affordable(self, learner_seconds: float, background_seconds: float) -> bool:
        """Whether the next job may run. Only a search without a set number of trials may not."""
        if self.next_job is Job.RETRAIN or self.settings.trials is not None:
            return True
        return background_seconds + self.round_seconds < _BACKGROUND_SHARE * learner_seconds

    def advance(self, jobs: Jobs, deadline: float, affordable: bool) -> Improvement | None:
        """Run the next job, and return what is then left to do."""
        settings, start = self.settings, time.monotonic()
        if self.next_job is Job.RETRAIN:
            has_policy = jobs.retrain_if_stale(settings)
            if not (has_policy and settings.trial_count):
                return None
            # A trial is a shortened retraining.
            seconds = time.monotonic() - start
            blends = blending.begin(jobs, settings, settings.trial_count)
            return replace(self, next_job=Job.SEARCH, blends=blends, round_seconds=seconds)
        if self.blends and (left := self._advance_blends(jobs, *self.blends, deadline, affordable)):
            return left
        if self.search and jobs.still_applies(self.search[0], self.search[1].job, settings):
            basis, search = self.search
        else:
            basis, search = jobs.begin_search(settings, settings.trial_count, in_all=True)
        reason = nothing_to_gain(search)
        if not (reason or affordable or obstacle(search.job)):
            reason = _NO_TIME
        if reason:
            jobs.note_early_stop(basis, reason)
            return None
        search = jobs.search_round(basis, search, deadline - time.monotonic())
        if search.winner is None:
            seconds = (time.monotonic() - start) * self.workers
            return replace(self, blends=None, search=(basis, search), round_seconds=seconds)
        jobs.adopt(settings, search)
        return None

    def _advance_blends(
        self, jobs: Jobs, basis: Basis, tuning: BlendTuning, deadline: float, affordable: bool
    ) -> Improvement | None:
        """None leaves the turn to the search for λ."""
        in_time = time.monotonic() + tuning.adoption_seconds / self.workers < deadline
        applies = jobs.still_applies(basis, tuning.job, self.settings)
        if not (tuning.searches and affordable and in_time and applies):
            return None
        if tuning.promising:
            tuning = blending.next_round(jobs, tuning)
            # A round is only worth its time if its winner can then be adopted.
            return replace(self, blends=(basis, tuning), round_seconds=tuning.adoption_seconds)
        blending.adopt(jobs, self.settings, basis, tuning)
        return replace(self, blends=None)
