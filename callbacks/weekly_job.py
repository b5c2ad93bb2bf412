"""One process for each task: `python weekly_job.py 9.81`, next week `python weekly_job.py 3.71`.

Afterwards: blast-agent eval runs/weekly --env-factory weekly_job.py:make_env
"""

import sys

import gymnasium as gym
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from blast_agent import BlastCallback


class Rig(InvertedPendulumEnv):
    def __init__(self, gravity):
        super().__init__()
        self.model.opt.gravity[2] = -gravity


def make_env(task_params):
    return gym.wrappers.TimeLimit(Rig(task_params["gravity"]), 100)


if __name__ == "__main__":
    params = {"gravity": float(sys.argv[1])}
    env = VecNormalize(DummyVecEnv([lambda: make_env(params)] * 4))
    callback = BlastCallback(
        "runs/weekly", f"gravity {sys.argv[1]}", task_params=params, env_factory=make_env
    )
    PPO("MlpPolicy", env, n_steps=128, learning_rate=1e-3, seed=0).learn(8_000, callback=callback)
    callback.memory.policy()  # at exit the rows are saved, but retraining is not waited for
    callback.memory.close()
