"""A custom environment, used by the stream file windy.toml."""

import gymnasium
from gymnasium.envs.classic_control import PendulumEnv


class WindyPendulum(PendulumEnv):
    """A steady wind turns the pendulum one way."""

    def __init__(self, wind=0.0, **kwargs):
        super().__init__(**kwargs)
        self.wind = wind

    def step(self, action):
        self.state[1] += self.wind * self.dt
        return super().step(action)


gymnasium.register("WindyPendulum-v0", WindyPendulum, max_episode_steps=200)
