"""Measures estimates, novelty and the ways back into SB3, for docs/benchmarks.md.

    python scripts/trust_study.py [SECTION ...] [--seeds 2 3] [--out runs/blends]

It shares its runs with blend_study.py. Seed 1 of each body chose the constants, so report others.
"""

import argparse
import pickle
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from blend_study import BODIES, NEW_SEED, Body, Run
from sb3_contrib import TQC
from scipy.optimize import minimize
from scipy.special import log_expit
from scipy.stats import mannwhitneyu
from stable_baselines3 import DQN, PPO, SAC, TD3

from blast_agent import FastCrossQ, Memory
from blast_agent.core.estimates import judged_rows, signs
from blast_agent.core.evaluation import play_tasks, returns_of
from blast_agent.core.promotion import assess
from blast_agent.core.retention import normalised
from blast_agent.core.training import train
from blast_agent.runtime.registry import scheduler_of
from blast_agent.sb3.learners import DeterministicModel
from blast_agent.selection.weights import Weights
from blast_agent.store.folder import RunFolder

BODIES = BODIES | {
    "pendulum": Body("pendulum", "Pendulum-v1", "gravity", (), (), None),
    "cartpole": Body("cartpole", "CartPole-v1", "gravity", (), (), None),
}
ESTIMATED_BODIES = ("hopper", "cheetah", "pendulum")
FITTING_SEED = 1
# Rows and cloning updates for each task, and the context. The first is as on defaults.
TRAININGS = [
    (None, 2500, "belief"),
    (None, 1000, "belief"),
    (None, 300, "belief"),
    (1000, 1500, "belief"),
    (300, 1500, "belief"),
    (100, 1000, "belief"),
    (30, 1000, "belief"),
    (None, 1500, "history"),
    (None, 1000, "none"),
]
# A body that cannot fall survives all of those.
HARSHER_TRAININGS = [
    (10, 500, "belief"),
    (4, 500, "belief"),
    (None, 50, "belief"),
    (None, 15, "belief"),
]
NEW_WORLDS = [{"gravity": 0.5}, {"gravity": 20}, {"gravity": 30}, {"mass": 2}, {"friction": 0.3}]
NOVELTY_STEPS = 50
FURTHER_STEPS = 20_000
CHECKS = 5
LEARNERS = {one.__name__: one for one in (FastCrossQ, PPO, SAC, TD3, TQC, DQN)}


def run_of(options, body, seed, share=1):
    folder = options.out / f"{body}-{seed}-{share:g}"
    folder.mkdir(parents=True, exist_ok=True)
    return Run(BODIES[body], seed, share, folder)


def job_of(run):
    with RunFolder(run.memory.path).read() as catalog:
        return scheduler_of(run.memory.path).jobs().training_job(catalog, catalog.settings)


def policies_of(run):
    """Candidates that range from good ones to near misses, each with its normalised returns."""
    file, job = run.folder / "policies.pkl", job_of(run)
    found = pickle.loads(file.read_bytes()) if file.exists() else []
    trainings = TRAININGS if run.body is BODIES["hopper"] else TRAININGS + HARSHER_TRAININGS
    for rows, updates, context in trainings[len(found) :]:
        tasks = [replace(task, record=task.record.updated(rows_kept=rows)) for task in job.tasks]
        recipe = job.recipe.updated(
            algo="bc", cloning_updates=updates * len(tasks), context=context
        )
        blind = replace(job, tasks=tasks, environments={}, recipe=recipe, seed=len(found))
        candidate = train(blind, Weights())
        returns = play_tasks(candidate.policy, job.environments, 10, NEW_SEED)
        found.append((candidate, normalised(returns, job.records)))
        file.write_bytes(pickle.dumps(found))
    return found


def fit(options):
    """The coefficients for core/estimates.py: logistic regression on normalised returns."""
    inputs, returns = [], []
    for body in ESTIMATED_BODIES:
        run = run_of(options, body, FITTING_SEED)
        tasks = {task.record.name: task for task in job_of(run).tasks}
        for candidate, scores in policies_of(run):
            for name, score in scores.items():
                kept = np.concatenate([tasks[name].kept, candidate.kept[name]])
                inputs.append(signs(candidate.policy, judged_rows(tasks[name], kept)[0]))
                returns.append(score)
    inputs, returns = np.array(inputs), np.array(returns)

    def loss(coefficients):
        logits = inputs @ coefficients
        return -(returns * log_expit(logits) + (1 - returns) * log_expit(-logits)).mean()

    print(f"{len(returns)} pairs:", minimize(loss, np.zeros(inputs.shape[1])).x.round(2))


def estimates(options):
    """How many of the lost tasks are flagged, and how many of the retained ones."""
    for body in ESTIMATED_BODIES:
        pairs = []
        for seed in options.seeds:
            run = run_of(options, body, seed)
            blind = replace(job_of(run), environments={})
            for candidate, scores in policies_of(run):
                found = assess(blind, candidate.policy, candidate.kept).estimates
                pairs += [(s, found[t].retention, found[t].is_low) for t, s in scores.items()]
        real, estimated, flagged = np.array(pairs).T
        lost, retained = flagged[real < 0.7], flagged[real > 0.95]
        print(
            f"{body}: {len(pairs)} pairs, mean error {np.abs(real - estimated).mean():.2f}; flags "
            f"{lost.sum():.0f} of {len(lost)} lost, {retained.sum():.0f} of {len(retained)} kept"
        )


def _highest_novelty(policy, world, seed):
    with world.make() as env:
        observation, _ = env.reset(seed=seed)
        policy.reset()
        state, highest = None, 0
        for _ in range(NOVELTY_STEPS):
            action, state = policy.predict(observation, state)
            highest = max(highest, policy.novelty(state)[0])
            observation, _, terminated, _, _ = env.step(action)
            if terminated:
                break
    return highest


def novelty(options):
    """The AUC of each new world against the known ones, and the share of episodes over one half."""
    episodes = range(NEW_SEED, NEW_SEED + 20)
    for seed in options.seeds:
        memory = run_of(options, "hopper", seed).memory
        policy, tasks = memory.policy(), memory.tasks
        known = np.array([_highest_novelty(policy, t.env, e) for t in tasks for e in episodes])
        print(f"seed {seed}, known worlds: {(known > 0.5).mean():.2f} over one half")
        for change in NEW_WORLDS:
            world = tasks[0].env.updated(**change)
            new = np.array([_highest_novelty(policy, world, episode) for episode in episodes])
            auc = mannwhitneyu(new, known).statistic / (len(new) * len(known))
            print(f"seed {seed}, {change}: AUC {auc:.2f}, {(new > 0.5).mean():.2f} over one half")


def export(options):
    """The return of each task's SB3 export, over the memory policy's."""
    for seed in options.seeds:
        memory, ratios = run_of(options, "hopper", seed).memory, {}
        for task in memory.tasks:
            with tempfile.TemporaryDirectory() as folder:
                memory.export(Path(folder) / "out", ["sb3"], task=task.name)
                model = DeterministicModel(SAC.load(Path(folder) / "out" / "model.zip"))
            players = (model, memory.policy())
            exported, own = (returns_of(p, task.env.make, 20, NEW_SEED).mean for p in players)
            ratios[task.name] = round(exported / own, 2)
        print(f"seed {seed}: {ratios}")


def _learning_curve(memory: Memory, algorithm, seed, initialised=True):
    """Relative returns on the memory's first task, from before the first step on."""
    task = memory.tasks[0]
    model, curve = algorithm("MlpPolicy", task.env.make(), seed=seed), []
    if initialised:
        memory.initialise(model, task=task.name, seed=seed)
    for check in range(CHECKS + 1):
        if check:
            model.learn(FURTHER_STEPS // CHECKS, reset_num_timesteps=False)
        earned = returns_of(DeterministicModel(model), task.env.make, 10, NEW_SEED).mean
        curve.append(round(task.relative(earned), 2))
    return curve


def initialise(options):
    """The relative return while a model with its default arguments trains on from the memory."""
    for name in options.learners:
        for body in ["cartpole"] if name == "DQN" else options.bodies:
            for seed in options.seeds:
                memory = run_of(options, body, seed).memory
                print(
                    f"{name}, {body}, seed {seed}:", _learning_curve(memory, LEARNERS[name], seed)
                )


def half_trained(options):
    """The same from a Hopper stream of a quarter of the steps, beside learning from scratch."""
    for name in set(options.learners) - {"DQN"}:
        for seed in options.seeds:
            memory = run_of(options, "hopper", seed, share=0.25).memory
            curves = [_learning_curve(memory, LEARNERS[name], seed, one) for one in (True, False)]
            print(f"{name}, seed {seed}: {curves[0]} from the memory, {curves[1]} from scratch")


SECTIONS = {
    section.__name__: section
    for section in (fit, estimates, novelty, export, initialise, half_trained)
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--bodies", nargs="+", choices=BODIES, default=["pendulum", "hopper"])
    parser.add_argument("--out", type=Path, default=Path("runs/blends"))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.sections or SECTIONS:
        print(f"{name}:")
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
