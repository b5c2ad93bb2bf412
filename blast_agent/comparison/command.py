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
from blast_agent.data.spaces import Spaces
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import BlastError
from blast_agent.pipeline.environments import Environments, TaskEnvFactory
from blast_agent.pipeline.owner import default_workers
from blast_agent.reporting.comparison import write_comparison
from blast_agent.reporting.summary import Summary
from blast_agent.runtime.workers import Listener, Workers
from blast_agent.schema import given
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.stream.schedule import common_spaces


def _world(
    cells: Sequence[Cell], factory: TaskEnvFactory | None
) -> tuple[Spaces, dict[str, EnvSnapshot]]:
    """The tasks' spaces and environments. What could only fail later is refused here."""
    source, environments = cells[0].selection.reference, Environments()
    if isinstance(source, Existing):
        with RunFolder(source.path).read() as catalog:
            spaces = catalog.spaces
        environments.factory = factory
        environments.rebuild(source.tasks, spaces)
        if not environments:
            raise BlastError("no task has an environment to play in: pass --env-factory")
        if not any(task.learned and task.name in environments for task in source.tasks):
            raise BlastError("no playable task was learned, so there is nothing to retain")
    else:
        spaces = common_spaces(source.stream.tasks)
        descriptions = {task.name: task.description for task in source.stream.tasks}
        environments.update({name: EnvSnapshot.of(d.make) for name, d in descriptions.items()})
    for cell in cells:
        cell.selection.settings.training.require_actions(spaces.discrete)
    return spaces, environments


def _run_phase(
    bench: JobRunner, name: str, jobs: list[Job], count: int, listener: Listener
) -> None:
    threads = ThreadPoolExecutor(count)
    try:
        listener(name, 0, len(jobs))
        for done, job in enumerate(as_completed(threads.submit(bench.run, j) for j in jobs), 1):
            job.result()
            listener(name, done, len(jobs))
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
    on_progress: Listener = lambda *_: None,
    **settings: Any,
) -> Summary:
    """Run `methods` × `seeds` on a stream file or a run folder, and write the results to `out`.

    Jobs that `out` already holds are not run again. `settings` apply to every method. With
    `dry_run` nothing runs or is written, and the result counts the jobs and estimates their time.
    """
    wanted = {"methods": methods, "seeds": seeds, "online_seeds": online_seeds, "keep": keep}
    request = Request.parse(given(wanted) | {"final_only": final_only})
    count = Settings().updated(workers=workers).workers or default_workers()
    source, out = (Path(path).expanduser().resolve() for path in (source, out))
    cells, cache = plan(source, request, settings), Cache(out)
    spaces, environments = _world(cells, env_factory)
    planned = phases(cells)

    def left(phase: str) -> list[Job]:
        return [job for job in planned[phase] if not cache.done(job.key)]

    if dry_run:
        rows = []
        for phase, jobs in planned.items():
            real = {
                job.key for job in jobs if not isinstance(job, Selection) or job.settings.trials
            }
            to_run = [job for job in left(phase) if job.key in real]
            seconds = phase_seconds(to_run, count)
            rows.append(
                {"phase": phase, "jobs": len(real), "left": len(to_run), "seconds": seconds}
            )
        return {"workers": count, "phases": [row for row in rows if row["jobs"]]}

    pool = Workers(count, 0, on_progress, lambda: None)
    bench = JobRunner(cache, pool, spaces, environments)
    with cache.locked():
        try:
            for phase in planned:
                if jobs := left(phase):
                    _run_phase(bench, phase, jobs, count, on_progress)
        finally:
            pool.close()
        sources = (s for cell in cells for s in (cell.selection.source, cell.selection.reference))
        results = collect(cells, cache, {s.key: bench.path(s) for s in sources})
        write_comparison(results, out)
    return results
