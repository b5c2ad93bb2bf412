"""Measures detection, transfer, context and growth, for docs/benchmarks.md.

    python scripts/lifelong_study.py SECTION ... --folder RUN

RUN is a finished run of envs/hopper-lifelong.toml. `changes` and `growth` make their own runs,
and `alarms` takes any run with an archive. detection_study.py measures the detector more widely.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from stable_baselines3 import SAC

from blast_agent import BlastCallback, EnvDescription, Memory
from blast_agent.core.evaluation import play_tasks, returns_of
from blast_agent.core.local_policy import CURVE_EPISODES
from blast_agent.core.retention import normalised
from blast_agent.core.training import TrainingJob, train
from blast_agent.data.spaces import Spaces
from blast_agent.detection.detector import Detector
from blast_agent.runtime.registry import scheduler_of
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import learner_for
from blast_agent.seeds import derive
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Archived
from blast_agent.stream.definition import Stream, StreamTask
from blast_agent.stream.runner import run_stream
from blast_agent.stream.schedule import Schedule

TRANSFER_STEPS = 25_000  # of each visit
UNSEEN_GRAVITIES = (2.5, 6.5, 12.5, 17.5)


def schedule_of(status):
    return Schedule([StreamTask.parse(visit) for visit in status["stream"]["visits"]])


def detection(folder):
    status = Memory(folder).status()
    found = list(status["boundaries"])
    for true in schedule_of(status).starts[1:-1]:
        match = next((b for b in found if true < b["noticed"] <= true + 5000), None)
        if match:
            found.remove(match)
            delay, error = match["noticed"] - true, match["began"] - true
            print(f"{true:,}: noticed after {delay}, placed {error:+}")
        else:
            print(f"{true:,}: missed")
    tasks = [(task["name"], task["revision"]) for task in status["tasks"]]
    print(f"other alarms in {status['steps']:,} steps: {found}\ntasks and visits: {tasks}")


def alarms(folder):
    """The detector on each visit's archived steps, in none of which anything changed."""
    with RunFolder(folder).read() as catalog:
        for entry in catalog.events(Archived):
            rows, detector, raised = (
                catalog.archived_rows(entry),
                Detector(catalog.spaces, 1, 0),
                [],
            )
            for start in range(0, len(rows), 100):
                if detector.rows_since_change(rows[start : start + 100].columns()):
                    raised.append(start + 100)
                    detector = Detector(catalog.spaces, 1, start)
            print(f"{entry.task}: false alarms in {len(rows):,} steps at {raised}")


def from_scratch(description, config, steps, seed):
    """A new learner's returns at each of `steps`."""
    model, returns = learner_for(description.make, config, Settings(), steps[-1], seed), []
    for step in steps:
        model.learn(step - model.num_timesteps, reset_num_timesteps=False)
        agent = AgentSnapshot.of(model)(Spaces.of(model), "cpu")
        returns.append(returns_of(agent, description.make, CURVE_EPISODES, seed).mean)
    return returns


def transfer(folder):
    """Continual World's forward transfer, against a learner from scratch on as many steps."""
    workers, status = scheduler_of(folder).jobs().workers, Memory(folder).status()
    with RunFolder(folder).read() as catalog:
        points = [point for point in catalog.measurements if point.source == "live_learner"]
        tasks = {task.name: task for task in catalog.tasks}
    schedule, config, seen = schedule_of(status), Learner.parse(status["stream"]["learner"]), set()
    for index, visit in enumerate(schedule.visits):
        start, end = schedule.starts[index : index + 2]
        own = [p for p in points if start < p.step <= end and p.current_task == visit.name]
        steps, returns = [p.step - start for p in own], [p.returns[visit.name].mean for p in own]
        print(visit.name, dict(zip(steps, map(round, returns), strict=True)))
        if index and visit.name not in seen:
            steps = [step for step in steps if step <= TRANSFER_STEPS]
            returns = returns[: len(steps)]
            fresh = workers.run(partial(from_scratch, visit.description, config, steps, index))
            ours, theirs = (
                np.mean([*map(tasks[visit.name].normalise, r)]) for r in (returns, fresh)
            )
            print(f"  from scratch {[*map(round, fresh)]}")
            print(
                f"  areas {ours:.2f}, {theirs:.2f}: transfer {(ours - theirs) / (1 - theirs):.2f}"
            )
        seen.add(visit.name)
    print(*status["starts"], sep="\n")


def retrained(job):
    policy = train(job, None).policy
    returns, unseen = play_tasks(policy, job.environments, 20, job.seed), []
    if policy.context != "task":
        for gravity in UNSEEN_GRAVITIES:
            make_env = EnvDescription(id="Hopper-v5", gravity=gravity).make
            unseen.append(returns_of(policy, make_env, 10, derive(job.seed, "")).mean)
    return list(normalised(returns, job.records).values()), unseen


def context(folder):
    jobs = scheduler_of(folder).jobs()
    for name in ("belief", "history", "none", "task"):
        with RunFolder(folder).read() as catalog:
            settings = catalog.settings.updated(context=name, restarts=0)
            job = TrainingJob.read(catalog, settings, jobs.environments(settings), pruners={})
        calls = [partial(retrained, replace(job, seed=seed)) for seed in (11, 12)]
        scores, unseen = map(np.array, zip(*jobs.workers.run_all(calls), strict=True))
        print(f"{name}: by seed {scores.mean(1).round(2)}, by task {scores.mean(0).round(2)}")
        print(f"  raw returns at gravities {UNSEEN_GRAVITIES}: {unseen.mean(0).round()}")


def changes(_):
    """Smaller changes, other physics and drift, on the detector's defaults."""
    small = {
        "algorithm": "fast-sac",
        "net_arch": [64, 64],
        "batch_size": 128,
        "learning_rate": 2e-3,
        "gamma": 0.98,
    }
    pendulum = {"env": "Pendulum-v1", "steps": 10_000, "learner": small}
    swing = [{"gravity": gravity, "steps": 6000, "drift": 6000} for gravity in (6, 13)]
    streams = {
        "Pendulum": pendulum
        | {
            "tasks": [{"gravity": 10}, {"gravity": 7}, {"gravity": 7, "mass": 1.3}, {"gravity": 10}]
        },
        "Hopper": {
            "env": "Hopper-v5",
            "steps": 25_000,
            "tasks": [{"gravity": 10}, {"gravity": 7}, {"gravity": 7, "mass": 1.3, "steps": 2000}],
        },
        "Pendulum, drifting to and fro": pendulum | {"tasks": swing, "cycles": 3},
    }
    for name, stream in streams.items():
        print(name)
        stream |= {"boundaries": "detect", "memory": {"retrain": "never", "episodes": 5}}
        with tempfile.TemporaryDirectory() as scratch:
            detection(run_stream(Stream.parse(stream), Path(scratch)).path)


def growth(_):
    """50 tasks of 2,000 Hopper steps through the callback, under a budget of 5 MB."""
    process, options = psutil.Process(), {"budget": "5MB", "retrain": "demand", "restarts": 0}
    with tempfile.TemporaryDirectory() as scratch, Memory(scratch) as memory:
        for count in range(1, 51):
            env = EnvDescription(id="Hopper-v5", gravity=1 + count / 2.5)
            model = SAC("MlpPolicy", env.make(), buffer_size=2000, learning_starts=2000, seed=count)
            model.learn(2000, BlastCallback(scratch, str(count), eval_env=env, **options))
            memory.consolidate()
            saved = time.perf_counter()
            if count in (5, 10, 25, 50):
                memory.policy()
                size = sum(file.stat().st_size for file in Path(scratch, "arrays").iterdir())
                resident = [p.memory_info().rss // 10**6 for p in (process, *process.children())]
                print(
                    f"{count} tasks: retraining "
                    f"{time.perf_counter() - saved:.0f} s, {size / 1e6:.2f} MB; RSS {resident}"
                )


SECTIONS = {f.__name__: f for f in (detection, alarms, transfer, context, changes, growth)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--folder", type=Path, default=Path("runs/lifelong"))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.sections:
        print(f"\n== {name}")
        SECTIONS[name](options.folder)


if __name__ == "__main__":
    main()
