"""A comparison as jobs, in the order in which they can run.

Each job has a `key`, a digest of everything that decides its result. Methods share the jobs whose
keys are equal, and a job whose key is in the cache does not run again.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from blast_agent.comparison.cache import digest
from blast_agent.comparison.methods import LEARNING_RIVALS, SETTINGS, Method, parse_method
from blast_agent.comparison.sources import function_digest
from blast_agent.errors import BlastError, unknown
from blast_agent.sb3.algorithms import NEED_MORE_THAN_OBSERVATIONS, TUNED
from blast_agent.schema import Count, PositiveCount, Schema, given
from blast_agent.selection.methods import Methods, resolve
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Archived, TaskRecord
from blast_agent.stream.definition import Stream, read_stream
from blast_agent.stream.schedule import common_spaces

MAX_CELLS = 10_000
# Of a folder's or a stream's settings, these apply to every method.
_INHERITED = {
    "prune",
    "keep",
    "pool",
    "probes",
    "window",
    "context",
    "anchor",
    "cloning_updates",
    "updates",
    "restarts",
    "episodes",
    "precision",
}
Seeds = Annotated[tuple[Count, ...], Field(min_length=1)]


class Request(Schema):
    """The arguments of `compare` that say which cells it has."""

    methods: Annotated[tuple[str, ...], Field(min_length=1)]
    seeds: Seeds
    online_seeds: Seeds | None = None
    keep: Annotated[tuple[PositiveCount, ...], Field(min_length=1)] | None = None
    final_only: bool = False


@dataclass(frozen=True)
class Existing:
    """A run folder, which is only ever read."""

    path: Path
    tasks: list[TaskRecord]
    archive: list[Archived]
    settings: Settings
    factory: str | None = None  # a digest of the `env_factory`

    @classmethod
    def at(cls, path: Path, factory: str | None = None) -> Existing:
        with RunFolder(path).read() as catalog:
            tasks = catalog.tasks
            archive = catalog.events(Archived)
            settings = catalog.settings
        if not tasks:
            raise BlastError(f"{path} holds no task yet")
        visit_count = sum(task.revision - task.blends_adopted for task in tasks)
        if len(archive) != visit_count:  # an archive that lacks some visits is of no use
            archive = []
        return cls(path, tasks, archive, settings, factory)

    @cached_property
    def key(self) -> str:
        return digest(self.tasks, self.archive, self.factory)

    @property
    def task_count(self) -> int:
        return len(self.tasks)


@dataclass(frozen=True)
class Learning:
    """One online run of the stream."""

    stream: Stream
    first: Learning | None = None  # the run of the first visit alone, which this one continues

    @classmethod
    def of(cls, stream: Stream, seed: int, changes: dict[str, Any]) -> Learning:
        """The run of `stream` on `seed`, with `changes` to its learner."""
        stream = stream.updated(seed=seed, learner=stream.learner.updated(**changes))
        # The measures need the true boundaries, and no memory policy of the run's own.
        memory = stream.memory.model_copy(update={"archive": True, "retrain": "demand"})
        stream = stream.model_copy(
            update={
                "tasks": tuple(stream.visits()),
                "order": None,
                "cycles": 1,
                "shuffle": False,
                "boundaries": "announced",
                "memory": memory,
            }
        )
        # `start` and `ewc` act only at boundaries. With them fixed, methods share the first visit.
        learner = stream.learner.updated(start="carry", ewc=0)
        first = stream.model_copy(update={"tasks": stream.tasks[:1], "learner": learner})
        return cls(stream, cls(first))

    @cached_property
    def key(self) -> str:
        unused = {"wait", "checkpoint_seconds"}
        return f"run-{digest(self.stream.model_dump(exclude=unused), self.first is None)}"

    @property
    def task_count(self) -> int:
        return len({task.name for task in self.stream.tasks})

    @property
    def own_steps(self) -> int:
        """Its environment steps, without those of the run that it continues."""
        visits = self.stream.tasks[1:] if self.first else self.stream.tasks
        return sum(visit.steps or 0 for visit in visits)


Source = Existing | Learning


@dataclass(frozen=True)
class Scoring:
    """An archive consolidated anew: pools for a number of rows, with every heuristic's scores."""

    source: Source
    settings: Settings
    functions: Methods
    source_digests: dict[str, str]  # of the user's own heuristics

    @cached_property
    def key(self) -> str:
        settings = self.settings
        sizes = settings.model_dump(include={"prune", "keep", "pool", "probes"})
        fitted_agent = settings.for_fitted_agent.model_dump(exclude={"pruner"})
        causes = (
            self.source.key,
            sizes,
            settings.rows_per_window,
            bool(settings.training.anchor),
            self.source_digests,
            fitted_agent,
        )
        return f"pools-{digest(*causes)}"


@dataclass(frozen=True)
class Selection:
    """One method's rows and λ, for one source and number of rows."""

    method: Method
    source: Source
    reference: Source  # whose local policies' returns count as 1
    keep: int | None
    settings: Settings
    functions: Methods
    scoring: Scoring | None  # None when the folder's own pools serve

    @property
    def trials(self) -> int:
        """Of λ."""
        return self.settings.trial_count if self.method.tunes_weights else 0

    @cached_property
    def key(self) -> str:
        method = self.method
        causes = (
            method.plays,
            method.rival,
            method.blends,
            method.reservoir,
            method.equal_shares,
            method.sources,
            self.settings,
        )
        return f"tuning-{digest(self.source.key, self.keep, *causes)}"


@dataclass(frozen=True)
class Cell:
    """One line of the results: a selection, trained and played on one seed."""

    selection: Selection
    online_seed: int | None
    seed: int
    final_only: bool

    @cached_property
    def key(self) -> str:
        return f"cell-{digest(self.selection.key, self.seed, self.final_only)}"


def _check_folder(folder: Existing, method: Method, settings: Settings, keep: int | None) -> None:
    """Refuse a method that needs more than the folder holds."""
    if method.learner or method.rival in LEARNING_RIVALS:
        raise BlastError(f"method {method.label} learns online: give a stream file, not a folder")
    has_agents = bool(folder.archive) and all(entry.agent for entry in folder.archive)
    if method.plays != "memory" and not has_agents:
        needed = "a folder made with --archive, and each task's agent"
        raise BlastError(f"method {method.label} needs {needed}")
    if folder.archive:
        return

    # Without an archive there are only the pools, as they were scored.
    hint = "make the folder with --archive"
    own_heuristics = method.sources.keys() - {method.options.get("pruner")}
    if own_heuristics:
        raise BlastError(f"method {method.label} needs the agents to score rows with: {hint}")
    if "pool" in method.options or "probes" in method.options:
        raise BlastError(f"method {method.label} needs the whole buffers: {hint}")
    for task in folder.tasks:
        if keep or not method.takes_keep:
            rows = settings.rows_to_keep(task.rows_seen)
            if rows > task.pool_rows:
                held = f"the pool of {task.name!r} holds {task.pool_rows:,}"
                raise BlastError(f"method {method.label} needs {rows:,} rows, and {held}: {hint}")
        if settings.rows_per_window > task.window:
            raise BlastError(f"method {method.label} needs windows of rows: {hint} or --window")
        lacking = set(settings.heuristics) - set(task.heuristics)
        if lacking and "heuristics" in method.options:
            raise BlastError(f"task {task.name!r} has no scores of {min(lacking)}: {hint}")


def _check_learner(stream: Stream, method: Method) -> None:
    """Refuse a rival that cannot use the stream's learner, before anything is learned."""
    learner = stream.learner.completed(common_spaces(stream.tasks), stream.memory)
    if method.rival in LEARNING_RIVALS and (learner.algorithm not in TUNED or learner.normalize):
        needed = f"one of {', '.join(TUNED)}, without normalize"
        raise BlastError(f"method {method.label} needs the learner to be {needed}")
    if learner.algorithm in NEED_MORE_THAN_OBSERVATIONS:
        raise BlastError(f"method {method.label} takes no maskable or recurrent learner")


def _scoring(source: Source, method: Method, settings: Settings) -> Scoring | None:
    if method.plays != "memory" or (isinstance(source, Existing) and not source.archive):
        return None
    own_heuristics = [name for name in method.options.get("heuristics", ()) if ":" in name]
    # Every built-in heuristic is scored, so that methods can share the pools.
    _, functions = resolve({"heuristics": [*Settings().heuristics, *own_heuristics]})
    digests = {name: method.sources[name] for name in own_heuristics}
    return Scoring(source, settings, functions, digests)


def _refuse_repeats(name: str, values: Sequence[Any]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise BlastError(f"{name}: {value} is given twice")


def _check_request(request: Request, methods: Sequence[Method]) -> None:
    lists: dict[str, Sequence[Any]] = {
        "methods": [method.label for method in methods],
        "seeds": request.seeds,
        "online_seeds": request.online_seeds or (),
        "keep": request.keep or (),
    }
    if math.prod(len(values) for values in lists.values() if values) > MAX_CELLS:
        raise BlastError(f"methods × seeds × sizes is limited to {MAX_CELLS:,}")
    for name, values in lists.items():
        _refuse_repeats(name, values)


def _read_origin(source: Path, request: Request, factory: Any) -> Stream | Existing:
    if source.is_file():
        return Stream.parse(read_stream(source))
    if request.online_seeds:
        raise BlastError("online seeds need a stream file: a folder has been learned already")
    if not source.exists():
        raise BlastError(f"{source} is neither a run folder nor a stream file")
    return Existing.at(source, function_digest(factory) if factory else None)


def _selection(
    origin: Stream | Existing,
    method: Method,
    online_seed: int | None,
    keep: int | None,
    shared: dict[str, Any],
) -> Selection:
    if keep:
        shared = shared | {"prune": None, "keep": keep}
    settings, functions = method.resolved(shared)
    source: Source
    reference: Source
    if isinstance(origin, Existing):
        _check_folder(origin, method, settings, keep)
        source = reference = origin
    else:
        assert online_seed is not None
        source = Learning.of(origin, online_seed, method.learner)
        reference = Learning.of(origin, online_seed, {})
        if method.rival:
            _check_learner(source.stream, method)
    scoring = _scoring(source, method, settings)
    return Selection(method, source, reference, keep, settings, functions, scoring)


def plan(
    source: Path, request: Request, options: dict[str, Any], env_factory: Any = None
) -> list[Cell]:
    """A cell for each method, online seed, size and seed.

    `source` is a stream file or a run folder. `options` are settings for every method.
    """
    for key in options:
        if key not in SETTINGS:
            raise BlastError(unknown("setting", key, SETTINGS))
    methods = [parse_method(text) for text in request.methods]
    _check_request(request, methods)

    origin = _read_origin(source, request, env_factory)
    online_seeds: Sequence[int | None]
    if isinstance(origin, Existing):
        inherited = origin.settings
        online_seeds = [None]
    else:
        inherited = origin.memory
        online_seeds = request.online_seeds or [origin.seed]
    shared = inherited.model_dump(include=_INHERITED, exclude_defaults=True) | given(options)
    shared.setdefault("episodes", Settings().training.episodes)  # the same under every recipe

    cells = []
    for method, online_seed in product(methods, online_seeds):
        sizes = request.keep if request.keep and method.takes_keep else [None]
        for keep in sizes:
            selection = _selection(origin, method, online_seed, keep, shared)
            for seed in request.seeds:
                cells.append(Cell(selection, online_seed, seed, request.final_only))
    return cells


Job = Learning | Scoring | Selection | Cell


def _distinct_jobs(jobs: Sequence[Job]) -> list[Job]:
    return list({job.key: job for job in jobs}.values())


def phases(cells: Sequence[Cell]) -> dict[str, list[Job]]:
    """The jobs by phase. Those of a phase can run side by side, and need only earlier phases."""
    selections = [cell.selection for cell in cells]
    runs = []
    for selection in selections:
        for source in (selection.reference, selection.source):
            if isinstance(source, Learning):
                runs.append(source)
    by_phase: dict[str, Sequence[Job]] = {
        "learning the first task": [run.first for run in runs if run.first],
        "learning the other tasks": runs,
        "scoring": [selection.scoring for selection in selections if selection.scoring],
        "tuning": [selection for selection in selections if selection.method.plays == "memory"],
        "training and playing": sorted(cells, key=lambda cell: cell.seed),
    }
    return {name: _distinct_jobs(jobs) for name, jobs in by_phase.items()}
