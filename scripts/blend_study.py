"""Measures what blends add, for docs/blends.md.

    python scripts/blend_study.py [SECTION ...] [--seeds 1 2 3] [--share 0.5] [--out runs/blends]

Each seed learns envs/hopper-blends.toml once, for `--share` of its steps, and is kept in `--out`.
Every return is of episodes that chose nothing.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.stats import spearmanr

from blast_agent import EnvDescription, Memory
from blast_agent.core.blends import BlendSearch
from blast_agent.core.evaluation import returns_of
from blast_agent.core.experience import Experience
from blast_agent.core.labelling import fit_agent
from blast_agent.core.tasks import plan_task
from blast_agent.runtime import blending
from blast_agent.runtime.registry import scheduler_of
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import DeterministicModel, learner_for
from blast_agent.settings import Settings
from blast_agent.stream.definition import Stream, read_stream
from blast_agent.stream.runner import run_stream
from blast_agent.tuning.blends import prior_blends

# Each unseen gravity, and the tasks on either side of it.
UNSEEN = {
    2.5: ("moon", "mars"),
    5: ("mars", "earth"),
    6.5: ("mars", "earth"),
    8: ("mars", "earth"),
    12.5: ("earth", "gravity-15"),
}
OUTSIDE = 20
TARGET = 2500
MOST_STEPS = 60_000
NEW_SEED = 1_000_000  # of the episodes that report


def hopper(gravity):
    return EnvDescription(id="Hopper-v5", gravity=gravity)


def earned(policy, gravity, episodes=10):
    return round(returns_of(policy, hopper(gravity).make, episodes, NEW_SEED).mean)


def learned(folder, seed, share):
    stream = read_stream(Path(__file__).parents[1] / "envs/hopper-blends.toml") | {"seed": seed}
    for task in stream["tasks"]:
        task["steps"] = round(share * task["steps"])
    memory = run_stream(Stream.parse(stream), folder, resume=True)
    memory.policy()
    return memory


def unseen(memory, seed):
    """The memory policy's return, and that over the mean of the two neighbours' references."""
    references, results = {task.name: task.reference for task in memory.tasks}, {}
    for gravity, neighbours in UNSEEN.items():
        value = earned(memory.policy(), gravity)
        results[gravity] = [value, round(value / fmean(references[n] for n in neighbours), 2)]
    return results


def adapt(memory, seed):
    """The steps that `adapt` takes for the target, and what its best policy then earns."""
    settings, jobs, results = Settings(seed=seed), scheduler_of(memory.path).jobs(), {}
    for gravity in (*UNSEEN, OUTSIDE):
        planned = plan_task("new", hopper(gravity), None, TARGET, None)
        done = blending.adapt(jobs, memory.policy(), planned, settings, MOST_STEPS)
        best = max(done.snapshots, key=lambda snapshot: snapshot.score)
        results[gravity] = [done.steps, earned(best.agent(memory.policy().spaces, "cpu"), gravity)]
    return results


def scratch(memory, seed):
    """The steps of learning alone until the target, which `adapt`'s own test confirms."""
    results = {}
    for gravity in (*UNSEEN, OUTSIDE):
        make_env, results[gravity] = hopper(gravity).make, None
        model = learner_for(make_env, Learner(), Settings(), MOST_STEPS, seed)
        while model.num_timesteps < MOST_STEPS and not results[gravity]:
            policy = DeterministicModel(model.learn(2500, reset_num_timesteps=False))
            checks = (returns_of(policy, make_env, n, model.num_timesteps + n) for n in (1, 2))
            if all(check.mean >= TARGET for check in checks):
                results[gravity] = model.num_timesteps
    return results


def search(memory, seed):
    """Random search gets 16 episodes, and GP-UCB half of their steps. Both pick by the process."""
    policy, results = memory.policy(), {}
    for gravity, (lighter, _) in UNSEEN.items():
        make_env = hopper(gravity).make
        guided = BlendSearch.around(policy, lighter, (), seed).advanced(policy, make_env)
        random = replace(guided, at_random=True)
        while random.episodes < 16:
            random = random.advanced(policy, make_env)
        while (further := guided.advanced(policy, make_env)).steps <= random.steps / 2:
            guided = further
        results[gravity] = {
            name: [one.steps, earned(policy.for_blend(one.shares(one.trials.leader)), gravity, 5)]
            for name, one in (("random", random), ("GP-UCB", guided))
        }
    return results


def critic(memory, seed):
    """Rank correlations with the returns of 16 blends: of CQL's values, and of mere closeness."""
    policy, results = memory.policy(), {}
    for task in memory.tasks:
        rows, settings = memory.transitions(task.name), Settings(updates=2000, seed=seed)
        experience = Experience(task, policy.spaces, settings, None, rows)
        agent = fit_agent(experience, rows, task.probe_spread)
        search, scores = BlendSearch.around(policy, task.name, (), seed), []
        for blend in prior_blends(16, len(search.tasks), np.random.default_rng(seed)):
            blended = policy.for_blend(search.shares(blend))
            actions = blended.act_on(rows)
            value = agent.q_values(rows.observations, actions[:, None]).mean()
            closeness = -np.linalg.norm(actions - rows.local_actions, axis=1).mean()
            scores.append([earned(blended, task.env.gravity, 2), value, closeness])
        results[task.name] = spearmanr(scores).statistic[0, 1:].round(2).tolist()
    return results


def tune(memory, seed):
    """Each task's reference, and its relative return before and after six minutes of `tune`."""

    def relative_returns(played):
        returns = played["memory_policy"]["returns"]
        return {task: round(one["relative"], 2) for task, one in returns.items()}

    with (
        tempfile.TemporaryDirectory() as folder,
        Memory(shutil.copytree(memory.path, Path(folder) / "run")) as copy,
    ):
        before, start = relative_returns(copy.evaluate()), time.monotonic()
        tuned = copy.tune(minutes=6)
        return {
            "seconds": round(time.monotonic() - start),
            "steps": tuned.steps,
            "references": [round(task.reference) for task in copy.tasks],
            "before": before,
            "after": relative_returns(copy.evaluate()),
            "blends": vars(tuned.blends),
        }


SECTIONS = {section.__name__: section for section in (unseen, adapt, scratch, search, critic, tune)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--share", type=float, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/blends"))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for seed in options.seeds:
        memory = learned(options.out / f"{seed}-{options.share:g}", seed, options.share)
        for name in options.sections or SECTIONS:
            print(f"seed {seed}, {name}: {json.dumps(SECTIONS[name](memory, seed))}")


if __name__ == "__main__":
    main()
