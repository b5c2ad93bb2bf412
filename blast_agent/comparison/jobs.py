"""What a comparison's workers do."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from blast_agent.core.training import TrainingJob, play, train
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import flat_columns
from blast_agent.envs.description import EnvFactory
from blast_agent.errors import BlastError, DivergedError
from blast_agent.pipeline.boundaries import play_agent
from blast_agent.runtime.workers import report_progress
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.schema import Schema
from blast_agent.seeds import derive
from blast_agent.selection.weights import Weights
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
            learner = stream.learner.model_dump(mode="json")
            catalog.set("stream", catalog.get("stream") | {"learner": learner})
        copy.rename(folder)
    label = f"seed {stream.seed}, {'ewc' if stream.learner.ewc else stream.learner.start}"

    def listener(stage: str, done: int, total: int) -> None:
        report_progress(f"{label}: {stage} (%)", 100 * done // max(total, 1), 100)

    memory = run_stream(stream, folder, listener, resume=True)
    if memory.problems:
        raise BlastError(f"the run in {folder} failed: {memory.problems[0]}")
    status = memory.status()
    probes = sum(begun["steps"] for begun in status["starts"])
    return Cost(seconds=time.monotonic() - start, steps=status["steps"] + probes)


def play_memory(stages: Sequence[TrainingJob], weights: Weights) -> Played:
    """Train from scratch for each stage. A training that diverges earns random play's returns."""
    played, last = {}, Played(stages={})
    for problem in stages:
        start, name = time.monotonic(), problem.records[-1].name
        try:
            candidate = train(problem, weights, shown=False)
        except DivergedError:
            played[name] = {t.name: t.random_returns for t in problem.records if t.random_returns}
            last = Played(stages={}, seconds=time.monotonic() - start, diverged=True)
            continue
        kept = [task.pool[candidate.kept[task.record.name]] for task in problem.tasks]
        columns = [flat_columns(replace(rows, scores={}).columns()) for rows in kept]
        last = Played(
            stages={},
            seconds=time.monotonic() - start,
            steps=candidate.steps,
            row_bytes=sum(array.nbytes for rows in columns for array in rows.values()),
            policy_bytes=sum(array.nbytes for array in candidate.policy.arrays.values()),
        )
        seed, episodes = derive(problem.seed, "report"), problem.recipe.episodes
        played[name] = {
            task: play(candidate.policy, task, make_env, episodes, seed)
            for task, make_env in problem.environments.items()
        }
    return last.updated(stages=played)


def play_agents(
    agents: Mapping[str, AgentSnapshot],
    each_its_own: bool,
    final_only: bool,
    spaces: Spaces,
    environments: Mapping[str, EnvFactory],
    episodes: int,
    seed: int,
) -> Played:
    """Each task's local policy plays the tasks so far, or with `each_its_own` just that task."""
    names, seed = list(agents), derive(seed, "report")
    stages: dict[str, dict[str, Returns]] = {}
    own: dict[str, Returns] = {}
    for count, name in enumerate(names, 1):
        if each_its_own or not final_only or count == len(names):
            tasks = [name] if each_its_own else names[:count]
            playable = {task: environments[task] for task in tasks if task in environments}
            returns = play_agent(agents[name], spaces, playable, episodes, seed)
            stages[name] = own = own | returns if each_its_own else returns
    size = sum(
        weights.nbytes
        for name in (names if each_its_own else names[-1:])
        for key, weights in agents[name].weights.items()
        if key.startswith(_ACTOR_WEIGHTS)
    )
    return Played(stages={names[-1]: own} if final_only else stages, policy_bytes=size)
