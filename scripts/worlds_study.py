"""How often two visits to one world are split, and how often two worlds are told apart.

    python scripts/worlds_study.py [--seeds 1 2] [--records FOLDER]

A learner trains in each world. A stretch of its steps is then set against a later stretch of the
same world, and against one of another. Records are kept for another run.
"""

import argparse
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium
import numpy as np
import torch

from blast_agent import EnvDescription
from blast_agent.data.episodes import sample
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.detection.worlds import worlds_differ
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import learner_for
from blast_agent.settings import Settings

STEPS = 24_000
LENGTHS = (1000, 2000, 5000, 10_000)
PAIRS_PER_LENGTH = 10
SAC = Learner(algorithm="fast-sac")
SMALL = SAC.updated(net_arch=(64, 64), batch_size=128, learning_rate=2e-3, gamma=0.98)
MEDIUM = SAC.updated(net_arch=(128, 128), batch_size=128, learning_rate=1e-3)


class Randomised(gymnasium.Wrapper):
    """Each episode has its own gravity and mass, within 30% of the usual ones."""

    def __init__(self, world):
        super().__init__(world.make())
        self.world = world

    def reset(self, **options):
        generator = self.env.unwrapped.np_random
        gravity, mass = generator.uniform(0.7, 1.3, 2)
        self.env = self.world.updated(gravity=self.world.gravity * gravity, mass=mass).make()
        self.env.unwrapped.np_random = generator
        return self.env.reset(**options)


def body(env_id, learner, gravity, **others):
    usual = EnvDescription(id=env_id, gravity=gravity)
    worlds = {"usual": usual.make, "randomised": partial(Randomised, usual)}
    return learner, worlds | {name: usual.updated(**change).make for name, change in others.items()}


BODIES = {
    "Pendulum": body("Pendulum-v1", SMALL, 10, moon={"gravity": 1.62}, heavy={"mass": 1.3}),
    "CartPole": body("CartPole-v1", SMALL, 9.8, moon={"gravity": 1.62}, heavy={"mass": 1.3}),
    "Hopper": body("Hopper-v5", MEDIUM, 9.81, moon={"gravity": 1.62}, heavy={"mass": 1.3}),
    "HalfCheetah": body("HalfCheetah-v5", MEDIUM, 9.81, moon={"gravity": 1.62}),
}


def record(records, name, world, seed):
    file = records / f"{name}-{world}-{seed}.pickle"
    if file.exists():
        return pickle.loads(file.read_bytes())
    torch.set_num_threads(1)
    learner, worlds = BODIES[name]
    model = learner_for(worlds[world], learner, Settings(), STEPS, seed).learn(STEPS)
    buffer, spaces = model.replay_buffer, Spaces.of(model)
    columns = ("observations", "actions", "rewards", "next_observations", "dones", "timeouts")
    steps = {column: getattr(buffer, column)[:STEPS, 0] for column in columns}
    actions = steps["actions"]
    steps["actions"] = actions[:, 0] if spaces.discrete else spaces.decode_actions(actions)
    steps["timeouts"] = steps["timeouts"] > 0
    steps["terminals"] = (steps.pop("dones") > 0) & ~steps["timeouts"]
    file.write_bytes(pickle.dumps((spaces, steps)))
    return spaces, steps


def stretch(steps, start, length):
    return Transitions.from_steps(**{n: c[start : start + length] for n, c in steps.items()})


def splits(spaces, first, second, rng):
    """For each length, how many pairs of a pool and a later visit count as two worlds."""
    counts = []
    for length in LENGTHS:
        counts.append(0)
        for _ in range(PAIRS_PER_LENGTH):
            early, late = np.sort(rng.integers(STEPS - 2 * length, size=2))
            pool = sample(stretch(first, early, length), Settings().pool_size(length), rng)
            counts[-1] += worlds_differ(spaces, pool, stretch(second, late + length, length))
    return np.array(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--records", type=Path, default=Path("runs/worlds-study"))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    arguments.records.mkdir(parents=True, exist_ok=True)
    runs = [
        (name, world, seed)
        for seed, name in product(arguments.seeds, BODIES)
        for world in BODIES[name][1]
    ]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        results = pool.map(partial(record, arguments.records), *zip(*runs, strict=True))
        recorded = dict(zip(runs, results, strict=True))

    print(f"Splits in {PAIRS_PER_LENGTH * len(arguments.seeds)} pairs of {LENGTHS} steps")
    for name, (_, worlds) in BODIES.items():
        pairs = [(world, world) for world in worlds]
        pairs += [("usual", world) for world in worlds if world not in ("usual", "randomised")]
        for first, second in pairs:
            total = 0
            for seed in arguments.seeds:
                spaces, steps = recorded[name, first, seed]
                later = recorded[name, second, seed][1]
                total += splits(spaces, steps, later, np.random.default_rng(seed))
            print(f"{name:12} {first:10} then {second:10} {total}")


if __name__ == "__main__":
    main()
