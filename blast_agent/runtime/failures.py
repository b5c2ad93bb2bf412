"""Failures of background work: logged at once, and written to the folder when it allows."""

import logging

from blast_agent.errors import BlastError
from blast_agent.runtime.writer import Writer
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import Failure

log = logging.getLogger("blast_agent")


class FailureLog:
    def __init__(self) -> None:
        self.failures: list[Failure] = []  # of this process
        self.unwritten: list[Failure] = []
        self._said: set[str] = set()

    def add(self, failure: Failure, error: BaseException | None, for_folder: bool) -> None:
        """The same failure counts once. An unexpected `error` is logged with its traceback."""
        if failure in self.failures:
            return
        was_logged = str(failure) in map(str, self.failures)  # for another entry of the task
        self.failures.append(failure)
        if for_folder:
            self.unwritten.append(failure)
        unexpected = None if isinstance(error, BlastError) else error
        if not was_logged:
            log.error("blast-agent: %s", failure, exc_info=unexpected)

    def forget(self, task: str) -> None:
        self.failures = [failure for failure in self.failures if failure.task != task]
        self.unwritten = [failure for failure in self.unwritten if failure.task != task]

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("blast-agent: %s", message)

    def write(self, writer: Writer) -> None:
        failures = list(self.unwritten)

        def append_new_ones(catalog: Catalog) -> None:
            known = catalog.failures
            for failure in failures:
                if failure not in known:
                    catalog.append(failure)

        writer.commit(append_new_ones)
        del self.unwritten[: len(failures)]
