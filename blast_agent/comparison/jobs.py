"""What a comparison's workers do."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blast_agent.core.blend_tuning import BlendTuning, next_round, with_winning_blends
from blast_agent.core.evaluation import Environments, play_tasks
from blast_agent.core.promotion import assess, compare, report
from blast_agent.core.training import Candidate, TrainingJob, train
from blast_agent.core.workers import IN_PLACE
from blast_agent.data.transitions import flat_columns
from blast_agent.errors import BlastError, DivergedError
from blast_agent.runtime.registry import scheduler_of
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.schema import Schema
from blast_agent.seeds import derive
from blast_agent.selection.methods import Methods
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Returns
from blast_agent.stream.definition import Stream

_ACTOR_WEIGHTS = ("actor.", "q_net.", "quantile_net.", "mlp_extractor.policy_net.", "action_net.")


class Cost(Schema):
    seconds: float = 0
    steps: int = 0  # of the simulator


class Played(Cost):
    """The cost is that of the last policy, without the episodes that report on it."""

    stages: dict[str, dict[str, Returns]]  # after each task, the returns on it and those before
    row_bytes: int = 0
    policy_bytes: int = 0
    diverged: bool = False


def learn(stream: Stream, folder: Path, first: Path | None) -> Cost:
    """Run the stream, or what is left of it. `first` holds its first visit, already learned."""
    from blast_agent.stream.runner import run_stream

    start = time.monotonic()
    if first and not folder.exists():
        copy = shutil.copytree(first, folder.with_suffix(".partial"), dirs_exist_ok=True)
        (copy / "done.json").unlink()
        with RunFolder(copy).write() as catalog:
            plan = catalog.get("stream")
            plan["learner"] |= stream.learner.model_dump(include={"start", "ewc"})
            catalog.set("stream", plan)
        copy.rename(folder)
    learner_name = "ewc" if stream.learner.ewc else stream.learner.start
    memory = run_stream(stream, folder, resume=True, label=f"seed {stream.seed}, {learner_name}: ")
    if failures := scheduler_of(folder).log.failures:
        raise BlastError(f"the run in {folder} failed: {failures[0]}")
    status = memory.status()
    start_steps = sum(begun["steps"] for begun in status["starts"])
    return Cost(seconds=time.monotonic() - start, steps=status["steps"] + start_steps)


@dataclass(frozen=True)
class Blending:
    """The search over blends that `tune` makes, for a policy that is in no folder."""

    settings: Settings
    functions: Methods
    at_random: bool

    def improved(
        self, job: TrainingJob, candidate: Candidate, weights: Weights
    ) -> tuple[TrainingJob, Candidate]:
        tasks = [replace(task, kept=candidate.kept[task.record.name]) for task in job.tasks]
        job, methods = replace(job, tasks=tasks), dict.fromkeys(candidate.kept, self.functions)
        tuning = BlendTuning.begin(job, candidate.policy, methods, self.settings.trial_count)
        searches = {n: replace(s, at_random=self.at_random) for n, s in tuning.searches.items()}
        tuning = replace(tuning, searches=searches)
        while tuning.promising:
            tuning = next_round(tuning, IN_PLACE)
        taught, steps = with_winning_blends(tuning, self.settings, weights, IN_PLACE)
        steps += candidate.steps + tuning.steps
        if taught.records != job.records:
            rival = train(taught, None)
            estimates = assess(taught, rival.policy, rival.kept).scores
            verdict = compare(taught, rival, estimates, candidate.policy, IN_PLACE)
            steps += rival.steps + verdict.steps
            if verdict.won:
                job, candidate = taught, rival
        return job, replace(candidate, steps=steps)


def play_memory(
    stages: Sequence[TrainingJob], weights: Weights, blending: Blending | None = None
) -> Played:
    """Train from scratch for each stage. A training that diverges earns random play's returns."""
    played, last = {}, Played(stages={})
    for job in stages:
        start, name = time.monotonic(), job.records[-1].name
        try:
            candidate = train(job, weights)
            if blending:
                job, candidate = blending.improved(job, candidate, weights)
        except DivergedError:
            played[name] = {t.name: t.random_returns for t in job.records if t.random_returns}
            last = Played(stages={}, seconds=time.monotonic() - start, diverged=True)
            continue
        seconds, row_bytes = time.monotonic() - start, 0
        for task in job.tasks:
            rows = replace(task.pool[candidate.kept[task.record.name]], scores={}).in_memory()
            row_bytes += sum(array.nbytes for array in flat_columns(rows.columns()).values())
        last = Played(
            stages={},
            seconds=seconds,
            steps=candidate.steps,
            row_bytes=row_bytes,
            policy_bytes=sum(array.nbytes for array in candidate.policy.arrays.values()),
        )
        played[name] = report(job, candidate.policy, IN_PLACE)
    return last.updated(stages=played)


@dataclass(frozen=True)
class LocalPolicies:
    """Each task's local policy, in the order of the tasks, and where and how they are played."""

    agents: Mapping[str, AgentSnapshot]
    environments: Environments
    episodes: int
    seed: int
    final_only: bool

    def _play(self, agent: str, tasks: Sequence[str]) -> dict[str, Returns]:
        playable = {task: self.environments[task] for task in tasks if task in self.environments}
        return play_tasks(self.agents[agent], playable, self.episodes, derive(self.seed, "report"))

    def _actor_bytes(self, agent: str) -> int:
        weights = self.agents[agent].weights.items()
        return sum(array.nbytes for name, array in weights if name.startswith(_ACTOR_WEIGHTS))

    @property
    def bytes(self) -> int:
        return sum(map(self._actor_bytes, self.agents))

    def play_own_tasks(self) -> Played:
        """Every policy is kept, and plays only its own task."""
        stages, returns = {}, dict[str, Returns]()
        for name in self.agents:
            returns = returns | self._play(name, [name])
            stages[name] = returns
        if self.final_only:
            stages = {[*self.agents][-1]: returns}
        return Played(stages=stages, policy_bytes=self.bytes)

    def play_tasks_so_far(self) -> Played:
        """Only the latest policy is kept, and plays all the tasks so far."""
        names = [*self.agents]
        last_tasks = names[-1:] if self.final_only else names
        stages = {name: self._play(name, names[: names.index(name) + 1]) for name in last_tasks}
        return Played(stages=stages, policy_bytes=self._actor_bytes(names[-1]))
