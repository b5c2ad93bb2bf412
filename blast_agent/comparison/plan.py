"""A comparison as jobs, in the order in which they can run. Methods share every job they can."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from blast_agent.comparison.cache import digest
from blast_agent.comparison.methods import SETTINGS, Method, parse_method
from blast_agent.errors import BlastError, unknown
from blast_agent.schema import Count, PositiveCount, Schema, given
from blast_agent.selection.methods import Methods, resolve
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Archived, TaskRecord
from blast_agent.stream.definition import Stream, read_stream

MAX_CELLS = 10_000
# Of a folder's or a stream's settings, these apply to every method.
_INHERITED = {"prune", "keep", "pool", "probes", "window", "context", "anchor", "cloning_updates"}
_INHERITED |= {"updates", "restarts", "episodes", "precision"}
Seeds = Annotated[tuple[Count, ...], Field(min_length=1)]


class Request(Schema):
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

    @classmethod
    def at(cls, path: Path) -> "Existing":
        with RunFolder(path).read() as catalog:
            tasks, archive, settings = catalog.tasks, catalog.events(Archived), catalog.settings
        if not tasks:
            raise BlastError(f"{path} holds no task yet")
        whole = len(archive) == sum(task.revision for task in tasks)
        return cls(path, tasks, archive if whole else [], settings)

    @cached_property
    def key(self) -> str:
        return digest(self.tasks, self.archive)

    @property
    def task_count(self) -> int:
        return len(self.tasks)


@dataclass(frozen=True)
class Learning:
    """One online run of the stream."""

    stream: Stream
    first: "Learning | None" = None  # the run of the first visit alone, which it goes on from

    @classmethod
    def of(cls, stream: Stream, seed: int, changes: dict[str, Any]) -> "Learning":
        stream = stream.updated(seed=seed, learner=stream.learner.updated(**changes))
        # The measures need the true boundaries, and no memory policy of the run's own.
        memory = stream.memory.model_copy(update={"archive": True, "retrain": "demand"})
        plain = {"order": None, "cycles": 1, "shuffle": False, "boundaries": "announced"}
        stream = stream.model_copy(
            update=plain | {"tasks": tuple(stream.visits()), "memory": memory}
        )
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
        return sum(task.steps or 0 for task in self.stream.tasks[bool(self.first) :])


Source = Existing | Learning


@dataclass(frozen=True)
class Scoring:
    """An archive consolidated anew: pools for a number of rows, with every heuristic's scores."""

    source: Source
    settings: Settings
    functions: Methods
    own_code: dict[str, str]

    @cached_property
    def key(self) -> str:
        settings = self.settings
        sizes = settings.model_dump(include={"prune", "keep", "pool", "probes"})
        stand_in = settings.for_fitted_agent.model_dump(exclude={"pruner"})
        causes = (sizes, settings.rows_per_window, bool(settings.training.anchor))
        return f"pools-{digest(self.source.key, *causes, self.own_code, stand_in)}"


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

    @cached_property
    def key(self) -> str:
        method = self.method
        how = (method.plays, method.reservoir, method.blended, method.sources, self.settings)
        return f"tuning-{digest(self.source.key, self.keep, *how)}"


@dataclass(frozen=True)
class Cell:
    """One line of the results."""

    selection: Selection
    online_seed: int | None
    seed: int
    final_only: bool

    @cached_property
    def key(self) -> str:
        return f"cell-{digest(self.selection.key, self.seed, self.final_only)}"


def _check_folder(folder: Existing, method: Method, settings: Settings, keep: int | None) -> None:
    if method.learner:
        raise BlastError(f"method {method.label} learns online: give a stream file, not a folder")
    if method.plays == "actors" and not (folder.archive and all(e.agent for e in folder.archive)):
        raise BlastError("method actors needs a folder made with --archive, and each task's agent")
    if folder.archive:
        return
    hint = "make the folder with --archive"
    if method.sources.keys() - {method.options.get("pruner")}:
        raise BlastError(f"method {method.label} needs the agents to score rows with: {hint}")
    if method.options.keys() & {"pool", "probes"}:
        raise BlastError(f"method {method.label} needs the whole buffers: {hint}")
    for task in folder.tasks:
        rows = settings.rows_to_keep(task.rows_seen) if keep or not method.takes_keep else 0
        if rows > task.pool_rows:
            held = f"the pool of {task.name!r} holds {task.pool_rows:,}"
            raise BlastError(f"method {method.label} needs {rows:,} rows, and {held}: {hint}")
        if settings.rows_per_window > task.window:
            raise BlastError(f"method {method.label} needs windows of rows: {hint} or --window")
        if "heuristics" in method.options and (
            lacking := {*settings.heuristics} - {*task.heuristics}
        ):
            raise BlastError(f"task {task.name!r} has no scores of {min(lacking)}: {hint}")


def _scoring(source: Source, method: Method, settings: Settings) -> Scoring | None:
    if method.plays != "memory" or (isinstance(source, Existing) and not source.archive):
        return None
    own = [name for name in method.options.get("heuristics", ()) if ":" in name]
    functions = resolve({"heuristics": [*Settings().heuristics, *own]})[1]
    return Scoring(source, settings, functions, {name: method.sources[name] for name in own})


def _distinct(name: str, values: Sequence[Any]) -> None:
    if len(set(values)) < len(values):
        twice = next(value for value in values if values.count(value) > 1)
        raise BlastError(f"{name}: {twice} is given twice")


def plan(source: Path, request: Request, options: dict[str, Any]) -> list[Cell]:
    """`options` are settings for every method."""
    for key in options.keys() - set(SETTINGS):
        raise BlastError(unknown("setting", key, SETTINGS))
    methods = [parse_method(text) for text in request.methods]
    counts = [len(v or [0]) for v in (methods, request.seeds, request.online_seeds, request.keep)]
    if math.prod(counts) > MAX_CELLS:
        raise BlastError(f"methods × seeds × sizes is limited to {MAX_CELLS:,}")
    _distinct("methods", [method.label for method in methods])
    for name in ("seeds", "online_seeds", "keep"):
        _distinct(name, getattr(request, name) or ())
    origin: Stream | Existing
    if source.is_file():
        origin = Stream.parse(read_stream(source))
        inherited, online_seeds = origin.memory, request.online_seeds or (origin.seed,)
    elif request.online_seeds:
        raise BlastError("online seeds need a stream file: a folder has been learned already")
    elif not source.exists():
        raise BlastError(f"{source} is neither a run folder nor a stream file")
    else:
        origin = Existing.at(source)
        inherited, online_seeds = origin.settings, (0,)
    shared = inherited.model_dump(include=_INHERITED, exclude_defaults=True) | given(options)
    shared.setdefault("episodes", Settings().training.episodes)

    cells = []
    for method, online_seed in product(methods, online_seeds):
        for keep in request.keep if request.keep and method.takes_keep else (None,):
            sized = shared | {"prune": None, "keep": keep} if keep else shared
            settings, functions = method.resolved(sized)
            rows: Source
            reference: Source
            if isinstance(origin, Existing):
                _check_folder(origin, method, settings, keep)
                rows = reference = origin
            else:
                rows, reference = (
                    Learning.of(origin, online_seed, c) for c in (method.learner, {})
                )
            scoring = _scoring(rows, method, settings)
            selection = Selection(method, rows, reference, keep, settings, functions, scoring)
            shown = None if isinstance(origin, Existing) else online_seed
            cells += [Cell(selection, shown, seed, request.final_only) for seed in request.seeds]
    return cells


Job = Learning | Scoring | Selection | Cell


def phases(cells: Sequence[Cell]) -> dict[str, list[Job]]:
    """Each phase's jobs can run side by side, and need only those of earlier phases."""
    selections = [cell.selection for cell in cells]
    sources = (source for s in selections for source in (s.reference, s.source))
    runs = [source for source in sources if isinstance(source, Learning)]
    found: dict[str, Sequence[Job]] = {
        "learning the first task": [run.first for run in runs if run.first],
        "learning the other tasks": runs,
        "scoring": [selection.scoring for selection in selections if selection.scoring],
        "tuning": [selection for selection in selections if selection.method.plays == "memory"],
        "training and playing": sorted(cells, key=lambda cell: cell.seed),
    }
    return {name: list({job.key: job for job in jobs}.values()) for name, jobs in found.items()}
