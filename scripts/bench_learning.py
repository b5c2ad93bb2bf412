"""One run of bench.py's sections on learning: a learner's CPU seconds to a return.

Learners are imported on use, because RLtools refuses to start once torch has been imported.
"""

import json
import sys
import time
from functools import partial
from importlib import import_module

import numpy as np

from blast_agent import EnvDescription
from blast_agent.core.evaluation import returns_of
from blast_agent.sb3.learner_config import Learner
from blast_agent.settings import Settings

WORLDS = {
    "earth": (EnvDescription(id="Hopper-v5"), 2500),
    "moon": (EnvDescription(id="Hopper-v5", gravity=1.62), 1600),
    "walker": (EnvDescription(id="Walker2d-v5"), 2000),
    "cheetah": (EnvDescription(id="HalfCheetah-v5"), 4000),
}
STEPS_BETWEEN_CHECKS = 2500
UNTIMED_STEPS = 200  # in which JAX compiles
MOST_STEPS = 1_000_000


class Sb3:
    """A model with SB3's interface."""

    def __init__(self, model):
        self.model = model

    def learn(self, steps, deadline):
        """Returns the steps that it took."""
        start = self.model.num_timesteps

        def in_time(*_):
            return time.process_time() < deadline

        self.model.learn(steps, in_time, reset_num_timesteps=False)
        return self.model.num_timesteps - start

    def predict(self, observations, state):
        return np.asarray(self.model.predict(observations, deterministic=True)[0]), None


class RlTools:
    """RLtools' SAC on its defaults. Its actions lie in [-1, 1], as Hopper's do."""

    def __init__(self, world, seed):
        import rltools

        def make():
            env = world.make()
            env.reset(seed=seed)
            return env

        limits = {"STEP_LIMIT": MOST_STEPS, "EPISODE_STEP_LIMIT": 1000}
        self.state = rltools.SAC(make, enable_evaluation=False, **limits).State(seed)

    def learn(self, steps, deadline):
        for _ in range(steps):
            self.state.step()
        return steps

    def predict(self, observations, state):
        return np.array([self.state.action(row) for row in observations]), None


def ours(world, seed, algorithm=None):
    from blast_agent.sb3.learners import learner_for

    settings = Settings(precision="fp32")
    return Sb3(learner_for(world.make, Learner(algorithm=algorithm), settings, MOST_STEPS, seed))


def on_defaults(world, seed, library, algorithm, **options):
    model_class = getattr(import_module(library), algorithm)
    return Sb3(model_class("MlpPolicy", world.make(), seed=seed, **options))


LEARNERS = {
    "FastCrossQ": ours,
    "FastSAC": partial(ours, algorithm="fast-sac"),
    "stock SAC": partial(on_defaults, library="stable_baselines3", algorithm="SAC"),
    "SBX SAC": partial(on_defaults, library="sbx", algorithm="SAC"),
    "SBX CrossQ": partial(on_defaults, library="sbx", algorithm="CrossQ"),
    "SBX CrossQ at our sizes": partial(
        on_defaults,
        library="sbx",
        algorithm="CrossQ",
        batch_size=128,
        policy_kwargs={"net_arch": [64, 64]},
    ),
    "sb3-contrib CrossQ": partial(on_defaults, library="sb3_contrib", algorithm="CrossQ"),
    "RLtools SAC": RlTools,
}


def run(name, world_name, seed, seconds, steps=MOST_STEPS, stop=True):
    """Learn until the world's target is reached, or `seconds` or `steps` are spent.

    Only learning is timed. A check is 2 episodes, and one that passes is confirmed on 10 new ones.
    Without `stop` it goes on, and ends with 20 new episodes of the last policy.
    """
    world, target = WORLDS[world_name]
    learner = LEARNERS[name](world, seed)
    done = learner.learn(UNTIMED_STEPS, np.inf)
    result, spent, best = {"seconds": None}, 0.0, -np.inf
    while spent < seconds and done < steps:
        start, piece = time.process_time(), STEPS_BETWEEN_CHECKS - done % STEPS_BETWEEN_CHECKS
        done += learner.learn(piece, start + seconds - spent)
        spent += time.process_time() - start
        if result["seconds"]:
            continue
        earned = returns_of(learner, world.make, 2, seed=done).mean
        if earned >= target:
            earned = returns_of(learner, world.make, 10, seed=done + 100).mean
        best = max(best, earned)
        if earned >= target:
            result = {"seconds": round(spent, 1), "steps": done}
            if stop:
                break
    if not stop:
        result["last"] = round(returns_of(learner, world.make, 20, seed=0).mean)
    return result | {"best": round(best), "spent": round(spent), "steps/s": round(done / spent)}


if __name__ == "__main__":
    print(json.dumps(run(*json.loads(sys.argv[1]))))
