"""One long `learn()` on an environment that names its current task in `info`."""

import gymnasium as gym

from blast_agent import BlastCallback, FastSAC


class Seasons(gym.Wrapper):
    """Gravity changes at the first reset after 2,000 steps."""

    steps = 0

    def reset(self, **options):
        self.unwrapped.g = 9.81 if self.steps < 2_000 else 1.62
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        *outcome, info = super().step(action)
        return *outcome, info | {"gravity": self.unwrapped.g}


callback = BlastCallback(
    "runs/changing_world",
    boundary_key="gravity",
    env_factory=lambda params: gym.make("Pendulum-v1", g=params["gravity"]),
    retrain="demand",
)
FastSAC("MlpPolicy", Seasons(gym.make("Pendulum-v1")), seed=0).learn(4_000, callback=callback)
for task in callback.memory.tasks:
    print(f"{task.name}: kept {task.rows_kept} of {task.rows_seen} rows")
