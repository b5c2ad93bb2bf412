"""Running a comparison's jobs: threads read folders and file results, and workers compute."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from blast_agent.comparison.cache import Cache
from blast_agent.comparison.jobs import Blending, Cost, LocalPolicies, Played, learn, play_memory
from blast_agent.comparison.plan import Cell, Existing, Job, Learning, Scoring, Selection, Source
from blast_agent.comparison.rivals import Rivals
from blast_agent.core.commit import add_trials, commit, consolidate_to_files
from blast_agent.core.evaluation import Environments
from blast_agent.core.experience import Experience, Revision
from blast_agent.core.local_policy import Snapshot
from blast_agent.core.training import TaskRows, TrainingJob
from blast_agent.core.tuning import Search, next_round
from blast_agent.core.workers import Workers
from blast_agent.data.spaces import Spaces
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
    arrays = catalog.arrays.load(entry.agent, f"the agent of {entry.task!r}")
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
    def __init__(self, cache: Cache, workers: Workers, spaces: Spaces, environments: Environments):
        self._cache, self._workers = cache, workers
        self._spaces, self._environments = spaces, environments

    def run(self, job: Job) -> None:
        result: Cost
        if isinstance(job, Learning):
            result = self._learn(job)
        elif isinstance(job, Scoring):
            result = self._score(job)
        elif isinstance(job, Selection):
            result = self._tune(job)
        else:
            result = self._play(job)
        self._cache.put(job.key, result)

    def path(self, source: Source) -> Path:
        return source.path if isinstance(source, Existing) else self._cache.folder(source.key)

    def _learn(self, job: Learning) -> Cost:
        first = self.path(job.first) if job.first else None
        cost = self._workers.run(partial(learn, job.stream, self.path(job), first))
        before = self._cache.get(job.first.key, Cost).seconds if job.first else 0
        return cost.updated(seconds=cost.seconds + before)

    def _score(self, job: Scoring) -> Cost:
        source = RunFolder(self.path(job.source))
        with source.read() as catalog:
            entries, tasks = catalog.events(Archived), {t.name: t for t in task_order(catalog)}
            settings = job.settings.updated(seed=catalog.settings.seed)
        folder = RunFolder(self._cache.folder(job.key))
        folder.create()
        for name, record in tasks.items():
            task = Task(**record.model_dump(include=set(Task.model_fields)))
            earlier = None
            for entry in [entry for entry in entries if entry.task == name]:
                with source.read() as catalog:
                    rows, agent = catalog.archived_rows(entry), archived_agent(catalog, entry)
                experience = Experience(
                    task,
                    self._spaces,
                    settings,
                    job.functions,
                    rows,
                    snapshots=[Snapshot(entry.step, agent)] if agent else [],
                    env=self._environments.get(name),
                    earlier=earlier,
                )
                call = partial(consolidate_to_files, experience, Weights(), folder.arrays)
                saved = self._workers.run(call)
                with folder.write() as catalog:
                    catalog.put_task(saved.record, saved.kept)
                    earlier = Revision(saved.record, catalog.pool(saved.record), saved.kept)
        return Cost()

    def _tasks(self, selection: Selection) -> list[TaskRows]:
        """The pools, with only the scores that the method may use."""
        method, scoring, functions = selection.method, selection.scoring, selection.functions
        path = self._cache.folder(scoring.key) if scoring else self.path(selection.source)
        tasks = []
        with RunFolder(path).read() as catalog:
            for record in task_order(catalog):
                # In memory, because the source folder may be in use by another process.
                pool, count = catalog.pool(record).in_memory(), record.rows_kept
                if selection.keep or not method.takes_keep:
                    count = min(selection.settings.rows_to_keep(record.rows_seen), len(pool))
                scores = {n: s for n, s in pool.scores.items() if n in functions.heuristics}
                scores = scores or pool.scores  # a folder that has only a user's heuristics
                if method.equal_shares:
                    scores = {"equal": np.mean([ranks(score) for score in scores.values()], axis=0)}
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
        names = tasks[0].record.heuristics
        if len(names) == 1:
            weights = Weights(shares={names[0]: 1}, tilt=OPENING_PULL)
        settings = selection.settings.updated(seed=_TUNING_SEED)
        if not selection.trials:
            return Tuning(weights=weights, seconds=time.monotonic() - start)

        folder = RunFolder(self._cache.folder(selection.key))
        folder.create()
        records = [task.record.updated(pool=folder.arrays.save_rows(task.pool)) for task in tasks]

        def select(chosen: Weights) -> None:
            with folder.write() as catalog:
                for record, task in zip(records, tasks, strict=True):
                    catalog.put_task(record, task.selected(chosen))
                catalog.set("spaces", self._spaces)
                catalog.set("settings", settings)
                catalog.set("weights", chosen)

        select(weights)
        pruners = {selection.functions.pruner_name: selection.functions.pruner}
        with folder.read() as catalog:
            job = TrainingJob.read(catalog, settings, self._environments_of(tasks), pruners)
            search = Search.begin(catalog, job, settings.trial_count, in_all=True)
        while search.winner is None:
            done, search = len(search.trials), next_round(search, self._workers)
            commit(folder, partial(add_trials, trials=search.trials[done:]))
        select(search.winner)
        with folder.read() as catalog:
            steps = catalog.tuning_steps
        return Tuning(weights=search.winner, seconds=time.monotonic() - start, steps=steps)

    def _environments_of(self, tasks: list[TaskRows]) -> Environments:
        names = [task.record.name for task in tasks]
        return {name: self._environments[name] for name in names if name in self._environments}

    def _play(self, cell: Cell) -> Played:
        selection, seed = cell.selection, derive(cell.seed, "compare")
        method, recipe = selection.method, selection.settings.training
        if method.plays != "memory":
            with RunFolder(self.path(selection.source)).read() as catalog:
                last = {entry.task: entry for entry in catalog.events(Archived)}
                found = {t.name: archived_agent(catalog, last[t.name]) for t in task_order(catalog)}
            agents = {name: agent for name, agent in found.items() if agent}
            local = LocalPolicies(
                agents, self._environments, recipe.episodes, seed, cell.final_only
            )
            if method.rival:
                return self._workers.run(partial(self._rivals(cell, local).play, method.rival))
            play = local.play_own_tasks if method.plays == "actors" else local.play_tasks_so_far
            return self._workers.run(play)

        tasks = self._tasks(selection)
        if not selection.trials:  # a search has tested its very rows, and `tune` would keep them
            tasks = [replace(task, record=task.record.updated(seed=seed)) for task in tasks]
        first_stage = len(tasks) if cell.final_only else 1
        stages = []
        for count in range(first_stage, len(tasks) + 1):
            known = tasks[:count]
            if method.reservoir:
                known = _reservoir(known, sum(task.record.rows_kept for task in tasks), seed)
            environments = self._environments_of(known)
            stages.append(TrainingJob(self._spaces, known, environments, recipe, seed))
        weights = self._cache.get(selection.key, Tuning).weights
        blending = None
        if method.blends:
            blending = Blending(selection.settings, selection.functions, method.blends == "random")
        return self._workers.run(partial(play_memory, stages, weights, blending))

    def _rivals(self, cell: Cell, local: LocalPolicies) -> Rivals:
        selection, source = cell.selection, cell.selection.source
        with RunFolder(self.path(source)).read() as catalog:
            tasks = [
                TaskRows(task, catalog.pool(task).in_memory(), catalog.kept(task), None)
                for task in task_order(catalog)
            ]
            buffers, online_steps = {}, catalog.steps
            if selection.method.rival == "trained-on":
                last = {entry.task: entry for entry in catalog.events(Archived)}
                buffers = {task: catalog.archived_rows(entry) for task, entry in last.items()}
        environments, settings = self._environments_of(tasks), selection.settings
        job = TrainingJob(self._spaces, tasks, environments, settings.training, local.seed)
        learner = source.stream.learner if isinstance(source, Learning) else None
        return Rivals(job, local, settings, learner, buffers, online_steps)
