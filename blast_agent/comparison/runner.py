"""Running a comparison's jobs: threads read folders and file results, and workers compute."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from blast_agent.comparison.cache import Cache
from blast_agent.comparison.jobs import Cost, Played, learn, play_agents, play_memory
from blast_agent.comparison.plan import Cell, Existing, Job, Learning, Scoring, Selection, Source
from blast_agent.core.consolidation import Experience, consolidate
from blast_agent.core.training import TaskRows, TrainingJob
from blast_agent.core.tuning import best_weights
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.pipeline.owner import owner_of
from blast_agent.runtime.workers import Executor
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.stored_agents import restored
from blast_agent.seeds import derive, generator
from blast_agent.selection.weights import Weights, ranks
from blast_agent.store.catalog import Catalog
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Archived, Task, TaskRecord
from blast_agent.tuning.search import OPENING_PULL

_TUNING_SEED = derive(0, "tuning")  # so no reported seed has had a part in choosing λ


class Tuning(Cost):
    weights: Weights


def archived_agent(catalog: Catalog, entry: Archived) -> AgentSnapshot | None:
    if entry.agent is None:
        return None
    arrays = catalog.load(entry.agent, f"the agent of {entry.task!r}")
    return restored(entry.description, arrays, catalog.spaces)


def task_order(catalog: Catalog) -> list[TaskRecord]:
    """By the end of each one's last visit, where the archive tells."""
    last = {entry.task: number for number, entry in enumerate(catalog.events(Archived))}
    tasks = catalog.tasks
    return sorted(tasks, key=lambda task: last[task.name]) if len(last) == len(tasks) else tasks


def _reservoir(tasks: list[TaskRows], capacity: int, seed: int) -> list[TaskRows]:
    """Reservoir sampling ends with a uniform sample of all rows so far, whatever their task."""
    seen = [task.record.rows_seen for task in tasks]
    rng = generator(seed, "reservoir")
    counts = rng.multivariate_hypergeometric(seen, min(capacity, sum(seen)))
    return [
        replace(t, record=t.record.updated(rows_kept=int(np.clip(count, 1, len(t.pool)))))
        for t, count in zip(tasks, counts, strict=True)
    ]


class JobRunner:
    def __init__(
        self, cache: Cache, workers: Executor, spaces: Spaces, environments: dict[str, EnvSnapshot]
    ):
        self._cache, self._workers = cache, workers
        self._spaces, self._environments = spaces, environments

    def run(self, job: Job) -> None:
        result: Cost
        if isinstance(job, Learning):
            result = self._learn(job)
        elif isinstance(job, Scoring):
            result = self._score(job)
        else:
            result = self._tune(job) if isinstance(job, Selection) else self._play(job)
        self._cache.put(job.key, result)

    def path(self, source: Source) -> Path:
        return source.path if isinstance(source, Existing) else self._cache.folder(source.key)

    def _learn(self, job: Learning) -> Cost:
        cost = self._workers.run(
            learn, job.stream, self.path(job), self.path(job.first) if job.first else None
        )
        before = self._cache.get(job.first.key, Cost).seconds if job.first else 0
        return cost.updated(seconds=cost.seconds + before)

    def _score(self, job: Scoring) -> Cost:
        source = RunFolder(self.path(job.source))
        with source.read() as catalog:
            entries, tasks = catalog.events(Archived), {t.name: t for t in task_order(catalog)}
            settings = job.settings.updated(seed=catalog.settings.seed)
        folder = RunFolder(self._cache.folder(job.key))
        folder.path.mkdir(exist_ok=True)
        for name, record in tasks.items():
            task = Task(**record.model_dump(include=set(Task.model_fields)))
            earlier: tuple[TaskRecord, Transitions] | None = None
            for entry in (entry for entry in entries if entry.task == name):
                with source.read() as catalog:
                    rows, agent = catalog.archived_rows(entry), archived_agent(catalog, entry)
                make_env = self._environments.get(name)
                experience = Experience(
                    task, self._spaces, settings, job.functions, rows, agent, make_env
                )
                done = self._workers.run(consolidate, experience, Weights(), earlier)
                with folder.write() as catalog:
                    earlier = (
                        TaskRecord(**done.record, pool=catalog.save_pool(done.pool)),
                        done.pool,
                    )
                    catalog.put_task(earlier[0], done.kept)
        folder.sweep()
        return Cost()

    def _tasks(self, selection: Selection) -> list[TaskRows]:
        """The pools, with only the scores that the method may use."""
        method, scoring, functions = selection.method, selection.scoring, selection.functions
        path = self._cache.folder(scoring.key) if scoring else self.path(selection.source)
        tasks = []
        with RunFolder(path).read() as catalog:
            for record in task_order(catalog):
                pool, count = catalog.pool(record), record.rows_kept
                if selection.keep or not method.takes_keep:
                    count = min(selection.settings.rows_to_keep(record.rows_seen), len(pool))
                scores = {n: s for n, s in pool.scores.items() if n in functions.heuristics}
                scores = scores or pool.scores  # a folder that has only a user's heuristics
                if method.blended:
                    scores = {"equal": np.mean([*map(ranks, scores.values())], 0)}
                record = record.updated(
                    rows_kept=count,
                    heuristics=tuple(scores),
                    pruner=functions.pruner_name,
                    frozen=False,
                )
                pool = replace(pool, scores=scores)
                tasks.append(TaskRows(record, pool, np.arange(count), functions.pruner))
        return tasks

    def _tune(self, selection: Selection) -> Tuning:
        """In a run folder of its own, which `report` and `posterior` can open."""
        start, tasks, weights = time.monotonic(), self._tasks(selection), Weights()
        if len(names := tasks[0].record.heuristics) == 1:
            weights = Weights(shares={names[0]: 1}, tilt=OPENING_PULL)
        owner = owner_of(self._cache.folder(selection.key))
        owner.environments.update(self._environments)
        owner.pruners[selection.functions.pruner_name] = selection.functions.pruner
        settings = selection.settings.updated(seed=_TUNING_SEED)

        def select() -> None:
            with owner.folder.write() as catalog:
                for task in tasks:
                    record = task.record.updated(pool=catalog.save_pool(task.pool))
                    catalog.put_task(record, task.selected(weights))
                for key, value in {"spaces": self._spaces, "settings": settings}.items():
                    catalog.set(key, value)
                catalog.set("weights", weights)

        steps = 0
        if settings.trials:
            with owner.writing():
                select()
                weights = best_weights(
                    owner, settings, self._workers, 1, settings.trials, in_all=True
                ).weights
                select()
            with owner.folder.read() as catalog:
                steps = catalog.tuning_steps
        return Tuning(weights=weights, seconds=time.monotonic() - start, steps=steps)

    def _play(self, cell: Cell) -> Played:
        selection, seed = cell.selection, derive(cell.seed, "compare")
        method, recipe = selection.method, selection.settings.training
        if method.plays != "memory":
            with RunFolder(self.path(selection.source)).read() as catalog:
                last = {entry.task: entry for entry in catalog.events(Archived)}
                found = {t.name: archived_agent(catalog, last[t.name]) for t in task_order(catalog)}
            agents = {name: agent for name, agent in found.items() if agent}
            how = (method.plays == "actors", cell.final_only, self._spaces, self._environments)
            return self._workers.run(play_agents, agents, *how, recipe.episodes, seed)
        tasks = [replace(t, record=t.record.updated(seed=seed)) for t in self._tasks(selection)]
        stages = []
        for count in [len(tasks)] if cell.final_only else range(1, len(tasks) + 1):
            known = tasks[:count]
            if method.reservoir:
                known = _reservoir(known, sum(task.record.rows_kept for task in tasks), seed)
            names = [task.record.name for task in known]
            environments = {n: self._environments[n] for n in names if n in self._environments}
            stages.append(TrainingJob(self._spaces, known, environments, recipe, seed))
        weights = self._cache.get(selection.key, Tuning).weights
        return self._workers.run(play_memory, stages, weights)
