"""PPO with MultiBinary actions, which fire two thrusters. MultiDiscrete plugs in the same way."""

from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from blast_agent import BlastCallback, EnvDescription, Memory


def make_env(gravity):
    env = EnvDescription(id="InvertedPendulum-v5", gravity=gravity, max_episode_steps=200).make()
    return gym.wrappers.TransformAction(
        env, lambda fired: np.float32([fired[1] - fired[0]]), gym.spaces.MultiBinary(2)
    )


for name in ("earth", "moon"):
    task = partial(make_env, name)
    env = make_vec_env(task, n_envs=8)
    model = PPO("MlpPolicy", env, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
    callback = BlastCallback(
        "runs/action_vectors", name, eval_env=task, rollout_steps=5000, trials=0
    )
    model.learn(30_000, callback=callback)

memory = Memory("runs/action_vectors")
memory.policy()
print(f"retention: {memory.evaluate()['memory_policy']['retention']:.2f}")
