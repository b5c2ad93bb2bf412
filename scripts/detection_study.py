"""How often the detector notices a change of 30%, and how often recognition merges wrongly.

    python scripts/detection_study.py [--seeds 20 21] [--records FOLDER]

SAC learns in each world. At a few ages its policy is played on in changed physics, and the
detector is replayed over the learning and then over those steps. Records are kept for another run.
"""

import argparse
import pickle
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import torch

from blast_agent import EnvDescription
from blast_agent.data.columns import to_transitions
from blast_agent.data.spaces import Spaces
from blast_agent.detection.detector import Detector
from blast_agent.detection.recognition import recognise
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import learner_for
from blast_agent.settings import Settings

SAC = Learner(algorithm="fast-sac")
SMALL = SAC.updated(net_arch=(64, 64), batch_size=128, learning_rate=2e-3, gamma=0.98)
WORLDS = [  # with the learner, and its ages
    (EnvDescription(id="Hopper-v5", gravity=9.81), SAC, (15_000, 30_000)),
    (EnvDescription(id="Hopper-v5", gravity=3.71), SAC, (15_000, 30_000)),
    (EnvDescription(id="Pendulum-v1", gravity=10), SMALL, (6000, 12_000)),
]
CHANGES = {"none": (1, 1), "gravity −30%": (0.7, 1), "gravity +30%": (1.3, 1)}
CHANGES |= {"mass −30%": (1, 0.7), "mass +30%": (1, 1.3)}
COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
BLOCK, TARGET, VISIT = 100, 1000, 2000  # steps


def played(model, description, seed):
    env, log = description.make(), []
    seen, _ = env.reset(seed=seed)
    for _ in range(VISIT):
        action = model.predict(seen)[0]
        following, reward, terminated, truncated, _ = env.step(action)
        log.append((seen, action, reward, following, terminated, truncated))
        seen = env.reset()[0] if terminated or truncated else following
    return dict(zip(COLUMNS, map(np.array, zip(*log, strict=True)), strict=True))


def record(world, learner, ages, seed):
    model, branches = learner_for(world.make, learner, Settings(), ages[-1], seed), {}
    for age in ages:
        model.learn(age - model.num_timesteps, reset_num_timesteps=False)
        for name, (gravity, mass) in CHANGES.items():
            changed = world.updated(gravity=world.gravity * gravity, mass=mass)
            branches[age, name] = played(model, changed, seed + age)
    buffer = model.replay_buffer
    learning = {name: getattr(buffer, name)[: ages[-1], 0] for name in COLUMNS[:4]}
    learning["actions"] = model.policy.unscale_action(learning["actions"])
    timeouts = buffer.timeouts[: ages[-1], 0] > 0
    terminals = (buffer.dones[: ages[-1], 0] > 0) & ~timeouts
    return learning | {"terminals": terminals, "timeouts": timeouts}, branches


def alarms(detector, rows):
    """The step of each alarm, and the step at which it places the change."""
    for end in range(BLOCK, len(rows) + 1, BLOCK):
        if since := detector.rows_since_change(rows[end - BLOCK : end].columns()):
            yield end, end - since


def study(job):
    (world, learner, ages), seed, folder = job
    torch.set_num_threads(1)
    path, spaces = folder / f"{world}, seed {seed}.pickle", Spaces.of(world.make())
    if not path.exists():
        path.write_bytes(pickle.dumps(record(world, learner, ages, seed)))
    learning, branches = pickle.loads(path.read_bytes())
    learning, trials = to_transitions(learning, spaces, None), []
    for (age, name), columns in branches.items():
        rows, detector = to_transitions(columns, spaces, None), Detector(spaces, 1, seed)
        false_alarms = len([*alarms(detector, learning[:age])])
        noticed = next(alarms(detector, rows[:TARGET]), None)
        visitor = Detector(spaces, 1, seed)
        list(alarms(visitor, rows))
        pools = [("known", learning[:age])]
        merged = recognise(spaces, seed, visitor.model_arrays(), pools) is not None
        trials.append((f"{world.id}, {name}", false_alarms, noticed, merged))
    return trials


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21])
    parser.add_argument("--records", type=Path, default=Path("runs/detection"))
    options = parser.parse_args()
    options.records.mkdir(parents=True, exist_ok=True)
    results = defaultdict(list)
    with ProcessPoolExecutor() as pool:
        for trials in pool.map(study, product(WORLDS, options.seeds, [options.records])):
            for name, *trial in trials:
                results[name].append(trial)
    for name, trials in results.items():
        false_alarms, noticed, merged = zip(*trials, strict=True)
        print(
            f"{name}: {sum(false_alarms)} false alarms before it; noticed, with the step placed, "
            f"{[*filter(None, noticed)]} of {len(trials)}; {sum(merged)} merged"
        )


if __name__ == "__main__":
    main()
