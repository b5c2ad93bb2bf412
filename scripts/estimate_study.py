"""Sets the estimate of retention against real returns, and measures novelty, for docs/trust.md.

    python scripts/estimate_study.py [SECTION ...] [--out runs/blends]

It shares its runs with blend_study.py. Seed 1 of each body fits the estimate; 2 and 3 test it.
"""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from blend_study import BODIES, NEW_SEED, Body, Run

from blast_agent.core.evaluation import play_tasks
from blast_agent.core.retention import normalised
from blast_agent.core.training import train
from blast_agent.runtime.registry import scheduler_of
from blast_agent.selection.weights import Weights
from blast_agent.store.folder import RunFolder

BODIES = BODIES | {"pendulum": Body("pendulum", "Pendulum-v1", "gravity", (), (), None)}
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


def run_of(out, body, seed):
    folder = out / f"{body}-{seed}-1"
    folder.mkdir(parents=True, exist_ok=True)
    return Run(BODIES[body], seed, 1, folder)


def job_of(run):
    with RunFolder(run.memory.path).read() as catalog:
        return scheduler_of(run.memory.path).jobs().training_job(catalog, catalog.settings)


def policies_of(run):
    """Candidates that range from good ones to near misses, each with its normalised returns."""
    file, job = run.folder / "policies.pkl", job_of(run)
    if not file.exists():
        found = []
        for number, (rows, updates, context) in enumerate(TRAININGS):
            tasks = [replace(t, record=t.record.updated(rows_kept=rows)) for t in job.tasks]
            updates *= len(tasks)
            recipe = job.recipe.updated(algo="bc", cloning_updates=updates, context=context)
            blind = replace(job, tasks=tasks, environments={}, recipe=recipe, seed=number)
            candidate = train(blind, Weights())
            returns = play_tasks(candidate.policy, job.environments, 10, NEW_SEED)
            found.append((candidate, normalised(returns, job.records)))
        file.write_bytes(pickle.dumps(found))
    return pickle.loads(file.read_bytes())


if __name__ == "__main__":
    for body, seed in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        print(
            body,
            seed,
            [
                np.round([*s.values()], 2).tolist()
                for _, s in policies_of(run_of(Path("/tmp/w/bl"), body, int(seed)))
            ],
        )
