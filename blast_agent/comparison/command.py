"""`compare`: from a request to tables and figures."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from blast_agent.comparison.cache import Cache
from blast_agent.comparison.estimate import phase_seconds
from blast_agent.comparison.plan import Cell, Existing, Job, Request, Selection, phases, plan
from blast_agent.comparison.results import collect
from blast_agent.comparison.runner import JobRunner
from blast_agent.core.evaluation import Environments
from blast_agent.core.tasks import CopiedFactory, TaskEnvFactory
from blast_agent.data.spaces import Spaces
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import BlastError
from blast_agent.progress import report_progress, waiting
from blast_agent.reporting.comparison import write_comparison
from blast_agent.reporting.summary import Summary
from blast_agent.runtime import registry
from blast_agent.runtime.executors import default_workers
from blast_agent.runtime.supplies import Supplies
from blast_agent.schema import given
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Task
from blast_agent.stream.schedule import common_spaces


def _spaces_and_environments(
    cells: Sequence[Cell], factory: TaskEnvFactory | None
) -> tuple[Spaces, Environments]:
    """What could only fail later is refused here."""
    source, settings, supplies = (
        cells[0].selection.reference,
        cells[0].selection.settings,
        Supplies(),
    )
    if isinstance(source, Existing):
        with RunFolder(source.path).read() as catalog:
            spaces = catalog.spaces
        copy = CopiedFactory.of(factory) if factory else None
        environments = supplies.environments(source.tasks, spaces, settings, copy)
        if not environments:
            raise BlastError("no task has an environment to play in: pass --env-factory")
        if not any(task.learned and task.name in environments for task in source.tasks):
            raise BlastError("no playable task was learned, so there is nothing to retain")
    else:
        spaces = common_spaces(source.stream.tasks)
        descriptions = {task.name: task.description for task in source.stream.tasks}
        for name, description in descriptions.items():
            supplies.add_environment(name, EnvSnapshot.of(description.make))
        environments = supplies.environments([Task(name=n) for n in descriptions], spaces, settings)
    for cell in cells:
        spaces.require_algo(cell.selection.settings.training.algo)
    return spaces, environments


def _estimate(planned: dict[str, list[Job]], cache: Cache, workers: int) -> Summary:
    rows = []
    for phase, all_jobs in planned.items():
        jobs = [job for job in all_jobs if not isinstance(job, Selection) or job.trials]
        left = [job for job in jobs if not cache.done(job.key)]
        if jobs:
            seconds = phase_seconds(left, workers)
            rows.append({"phase": phase, "jobs": len(jobs), "left": len(left), "seconds": seconds})
    return {"workers": workers, "phases": rows}


def _run_phase(runner: JobRunner, name: str, jobs: list[Job], count: int) -> None:
    threads = ThreadPoolExecutor(count)
    try:
        report_progress(name, 0, len(jobs))
        futures = [threads.submit(runner.run, job) for job in jobs]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            report_progress(name, done, len(jobs))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def compare(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    methods: Sequence[str] = ("blast", "uniform"),
    *,
    seeds: Sequence[int] = range(5),
    online_seeds: Sequence[int] | None = None,
    keep: Sequence[int | str] | None = None,
    final_only: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    env_factory: TaskEnvFactory | None = None,
    **settings: Any,
) -> Summary:
    """Run methods × sizes × seeds, write tables and figures, and return the results.

    :param source: A stream file to learn, or a run folder, which is only read.
    :param out: The folder for the results. Jobs that it already holds are not run again.
    :param methods: Names from docs/compare.md or `file.py:function`, each with any `@key=value`.
    :param seeds: Each trains and plays afresh, and draws its own rows unless they were tuned.
    :param online_seeds: Each learns the stream again; by default the file's own seed.
    :param keep: Rows for each task, with one comparison for each value.
    :param final_only: Skips the policies after earlier tasks, and with them forgetting.
    :param dry_run: Only counts the jobs and estimates their time.
    :param workers: Jobs to run at a time; by default the cores, at most 4.
    :param env_factory: Makes a task's environment from its `task_params`.
    :param settings: Those of docs/settings.md, for every method.
    """
    wanted = {"methods": methods, "seeds": seeds, "online_seeds": online_seeds, "keep": keep}
    request = Request.parse(given(wanted) | {"final_only": final_only})
    count = Settings().updated(workers=workers).workers or default_workers()
    source, out = Path(source).expanduser().resolve(), Path(out).expanduser().resolve()
    cells, cache = plan(source, request, settings, env_factory), Cache(out)
    spaces, environments = _spaces_and_environments(cells, env_factory)
    planned = phases(cells)
    if dry_run:
        return _estimate(planned, cache, count)

    executor = registry.make_executor()
    runner = JobRunner(cache, executor.workers(1), spaces, environments)
    with cache.locked(), waiting("Comparing"):
        try:
            for phase, jobs in planned.items():
                _run_phase(runner, phase, [job for job in jobs if not cache.done(job.key)], count)
        finally:
            executor.stop()
        paths = {}
        for cell in cells:
            for run in (cell.selection.source, cell.selection.reference):
                paths[run.key] = runner.path(run)
        results = collect(cells, cache, paths)
        write_comparison(results, out)
    return results
