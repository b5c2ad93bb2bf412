"""Measures what blends add, for docs/benchmarks.md.

    python scripts/blend_study.py [SECTION ...] [--body hopper] [--seeds 1 2 3] [--share 1]

Each seed learns the body's stream once, for `--share` of its steps. That run and each section's
result are kept in `--out`, so the same command goes on where it stopped. Every return is of
episodes that chose nothing.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.stats import spearmanr

from blast_agent import EnvDescription, Memory, compare
from blast_agent.core.blends import BlendSearch
from blast_agent.core.evaluation import returns_of
from blast_agent.core.experience import Experience
from blast_agent.core.labelling import fit_agent
from blast_agent.core.tasks import plan_task
from blast_agent.runtime import blending
from blast_agent.runtime.registry import scheduler_of
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import DeterministicModel, learner_for
from blast_agent.seeds import derive
from blast_agent.settings import Settings
from blast_agent.stream.definition import Stream, read_stream
from blast_agent.stream.runner import run_stream
from blast_agent.tuning.blends import prior_blends

STREAMS = Path(__file__).parents[1] / "envs"
MOST_STEPS = 30_000  # twice the target of `adapt`
NEW_SEED = 1_000_000  # of the episodes that report


@dataclass(frozen=True)
class Body:
    stream: str
    env: str
    varied: str
    unseen: tuple[float, ...]
    outside: tuple[float, ...]  # the range of the known tasks
    target: float | None  # None is 0.8 of the two neighbours' local policies


BODIES = {
    "hopper": Body("hopper-blends", "Hopper-v5", "gravity", (2.5, 5, 6.5, 8, 12.5), (20,), 2500),
    "cheetah": Body("half-cheetah-blends", "HalfCheetah-v5", "mass", (0.75, 1.25, 2), (), None),
}


@dataclass(frozen=True)
class Run:
    """One online seed of a body's stream."""

    body: Body
    seed: int
    share: float
    folder: Path
    minutes: float = 6  # of `tune`

    def compared(self, methods, seeds=(0,), **options):
        """The run is learned by the first comparison, and shared by the later ones."""

        def shortened(match):
            return f"steps = {round(self.share * int(match[1]))}"

        text = (STREAMS / f"{self.body.stream}.toml").read_text()
        file, out = self.folder / "stream.toml", self.folder / "comparison"
        file.write_text(re.sub(r"steps = ([\d_]+)", shortened, text))
        options |= {"seeds": seeds, "online_seeds": [self.seed], "final_only": True}
        return compare(file, out, methods, **options)

    def measures(self, methods, names, **options):
        results = self.compared(methods, **options)["methods"]
        return {r["method"]: [round(r["measures"][n]["mean"], 3) for n in names] for r in results}

    @cached_property
    def memory(self):
        (line,) = self.compared(["actors"])["seeds"]
        memory = Memory(self.folder / "comparison" / line["run_folder"])
        memory.policy()
        return memory

    def world(self, value):
        return EnvDescription(id=self.body.env, **{self.body.varied: value})

    def value_of(self, task):
        return getattr(task.env, self.body.varied) or 1

    def neighbours(self, value):
        tasks = sorted(self.memory.tasks, key=self.value_of)
        below = [task for task in tasks if self.value_of(task) < value]
        return tasks[len(below) - 1 : len(below) + 1]

    def reference(self, value):
        return fmean(task.reference for task in self.neighbours(value))

    def target(self, value):
        return self.body.target or 0.8 * self.reference(value)

    def earned(self, policy, value, episodes=10):
        return round(returns_of(policy, self.world(value).make, episodes, NEW_SEED).mean)


def unseen(run):
    """The memory policy's return over the mean of the two neighbours' references."""
    policy = run.memory.policy()
    return {v: round(run.earned(policy, v) / run.reference(v), 2) for v in run.body.unseen}


def adapt(run):
    """The steps that `adapt` takes for the target, and what its best policy then earns."""
    jobs, policy, results = scheduler_of(run.memory.path).jobs(), run.memory.policy(), {}
    for value in (*run.body.unseen, *run.body.outside):
        planned = plan_task("new", run.world(value), None, run.target(value), None)
        done = blending.adapt(jobs, policy, planned, Settings(seed=run.seed), MOST_STEPS)
        best = max(done.snapshots, key=lambda snapshot: snapshot.score)
        results[value] = [done.steps, run.earned(best.agent(policy.spaces, "cpu"), value)]
    return results


def scratch(run):
    """The steps of learning alone until the target, which `adapt`'s own test confirms."""
    results = {}
    for value in (*run.body.unseen, *run.body.outside):
        make_env, target, results[value] = run.world(value).make, run.target(value), None
        model = learner_for(make_env, Learner(), Settings(), MOST_STEPS, run.seed)
        while model.num_timesteps < MOST_STEPS and not results[value]:
            policy = DeterministicModel(model.learn(2500, reset_num_timesteps=False))
            checks = (returns_of(policy, make_env, n, model.num_timesteps + n) for n in (1, 2))
            if all(check.mean >= target for check in checks):
                results[value] = model.num_timesteps
    return results


def _searched(policy, make_env, task, seed):
    """GP-UCB and random search within half the steps of 16 random episodes, and those 16."""
    guided = BlendSearch.around(policy, task, (), seed).advanced(policy, make_env)
    random = [replace(guided, at_random=True)]
    while len(random) < 16:
        random.append(random[-1].advanced(policy, make_env))
    half = random[-1].steps / 2
    while (further := guided.advanced(policy, make_env)).steps <= half:
        guided = further
    return guided, [one for one in random if one.steps <= half][-1], random[-1]


def search(run):
    """What the best blends of `_searched` earn, over four searches. All pick by the process."""
    policy, results = run.memory.policy(), {}
    for value in run.body.unseen:
        make_env, task, earned = run.world(value).make, run.neighbours(value)[0].name, []
        for repeat in range(4):
            searches = _searched(policy, make_env, task, derive(run.seed, value, repeat))
            leaders = [policy.for_blend(one.shares(one.trials.leader)) for one in searches]
            earned.append([run.earned(leader, value, 3) for leader in leaders])
        results[value] = np.mean(earned, axis=0).round().tolist()
    return results


def critic(run):
    """Rank correlations with the returns of 16 blends: of CQL's values, and of mere closeness."""
    policy, results = run.memory.policy(), {}
    for task in run.memory.tasks:
        rows, settings = run.memory.transitions(task.name), Settings(updates=2000, seed=run.seed)
        experience = Experience(task, policy.spaces, settings, None, rows)
        agent = fit_agent(experience, rows, task.probe_spread)
        search, scores = BlendSearch.around(policy, task.name, (), run.seed), []
        for blend in prior_blends(16, len(search.tasks), np.random.default_rng(run.seed)):
            blended = policy.for_blend(search.shares(blend))
            actions = blended.act_on(rows)
            value = agent.q_values(rows.observations, actions[:, None]).mean()
            closeness = -np.linalg.norm(actions - rows.local_actions, axis=1).mean()
            scores.append([run.earned(blended, run.value_of(task), 2), value, closeness])
        results[task.name] = spearmanr(scores).statistic[0, 1:].round(2).tolist()
    return results


def tune(run):
    """Each task's reference, and its relative return before and after `tune`."""

    def relative_returns(played):
        returns = played["memory_policy"]["returns"]
        return {task: round(one["relative"], 2) for task, one in returns.items()}

    with (
        tempfile.TemporaryDirectory() as folder,
        Memory(shutil.copytree(run.memory.path, Path(folder) / "run")) as copy,
    ):
        before, start = relative_returns(copy.evaluate()), time.monotonic()
        tuned = copy.tune(minutes=run.minutes)
        return {
            "seconds": round(time.monotonic() - start),
            "steps": tuned.steps,
            "references": [round(task.reference) for task in copy.tasks],
            "before": before,
            "after": relative_returns(copy.evaluate()),
            "blends": vars(tuned.blends),
        }


def rivals(run):
    """The relative return, simulator steps and bytes of each method."""
    methods = ["untuned", "blends", "random-blends", "actors", "recognised-actors"]
    methods += ["blended-actors", "trained-on", "joint"]
    return run.measures(methods, ("relative_return", "simulator_steps", "bytes"))


def cql(run):
    """The relative return with no CQL, with the default's, and with far more say for the critic."""
    bolder = "untuned@updates=3000@anchor=1@restarts=0"
    methods = ["bc@restarts=0", "untuned@restarts=0", bolder, f"{bolder}@prune=0"]
    return run.measures(methods, ("relative_return",))


def rows(run):
    """Retention from 100 rows a task, with tuned λ, untuned λ and uniform sampling."""
    return run.measures(["blast", "untuned", "uniform"], ("performance",), seeds=(0, 1), keep=[100])


def lifelong(run):
    """The five-gravity stream. Its steps include those that chose each start."""
    stream = Stream.parse(read_stream(STREAMS / "hopper-lifelong.toml") | {"seed": run.seed})
    status = run_stream(stream, run.folder / "lifelong", resume=True).status()
    played = status["memory_policy"]
    return {
        "steps": status["steps"] + sum(start["steps"] for start in status["starts"]),
        "retention": round(played["retention"], 3),
        "returns": {task: round(one["mean"]) for task, one in played["returns"].items()},
    }


SECTIONS = {
    section.__name__: section
    for section in (tune, unseen, adapt, scratch, search, critic, rivals, cql, rows, lifelong)
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--body", choices=BODIES, default="hopper")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--share", type=float, default=1)
    parser.add_argument("--minutes", type=float, default=Run.minutes, help="of the tune section")
    parser.add_argument("--out", type=Path, default=Path("runs/blends"))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    runs = []
    for seed in options.seeds:
        folder = options.out / f"{options.body}-{seed}-{options.share:g}"
        folder.mkdir(parents=True, exist_ok=True)
        runs.append(Run(BODIES[options.body], seed, options.share, folder, options.minutes))
    for name in options.sections or SECTIONS:
        for run in runs:
            file = run.folder / f"{name}.result"
            if not file.exists():
                file.write_text(json.dumps(SECTIONS[name](run)))
            print(f"seed {run.seed}, {name}: {file.read_text()}")


if __name__ == "__main__":
    main()
