"""The retraining and search that a boundary asks for, as a series of short jobs."""

import math
import time
from dataclasses import dataclass, replace

from blast_agent.core.commit import Basis
from blast_agent.core.tuning import Search, nothing_to_gain
from blast_agent.runtime.agenda import Job
from blast_agent.runtime.executors import default_workers
from blast_agent.runtime.jobs import Jobs
from blast_agent.settings import Settings


@dataclass(frozen=True)
class Improvement:
    settings: Settings
    handle: object  # the `Memory` whose `close` cancels it
    next_job: Job = Job.RETRAIN
    search: tuple[Basis, Search] | None = None  # between its rounds

    @property
    def workers(self) -> int:
        """By default the search leaves a core to the learner."""
        spare = 1 if self.next_job is Job.SEARCH else 0
        return self.settings.workers or max(default_workers() - spare, 1)

    def advance(self, jobs: Jobs, deadline: float = math.inf) -> "Improvement | None":
        """Run the next job, and return what is then left to do."""
        settings = self.settings
        if self.next_job is Job.RETRAIN:
            jobs.retrain_if_stale(settings)
            return replace(self, next_job=Job.SEARCH) if settings.trials else None
        if self.search and jobs.still_applies(*self.search, settings):
            basis, search = self.search
        else:
            basis, search = jobs.begin_search(settings, settings.trials, in_all=True)
        if reason := nothing_to_gain(search):
            jobs.note_early_stop(basis, reason)
            return None
        search = jobs.search_round(basis, search, deadline - time.monotonic())
        if search.winner is None:
            return replace(self, search=(basis, search))
        jobs.adopt(settings, search)
        return None
