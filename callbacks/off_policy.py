"""SAC on Pendulum under two gravities. TD3, DDPG, TQC and CrossQ plug in the same way."""

import gymnasium as gym
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from blast_agent import BlastCallback, Memory

tasks = {
    "earth": lambda: gym.make("Pendulum-v1", g=9.81),
    "moon": lambda: gym.make("Pendulum-v1", g=1.62),
}
model = SAC(
    "MlpPolicy",
    tasks["earth"](),
    learning_rate=2e-3,
    gamma=0.98,
    batch_size=128,
    policy_kwargs={"net_arch": [64, 64]},
    seed=0,
)
for name, make_env in tasks.items():
    model.set_env(make_env())
    model.get_env().seed(0)
    model.replay_buffer.reset()
    callback = BlastCallback("runs/off_policy", task=name, eval_env=make_env, trials=0)
    model.learn(6_000, callback=callback, reset_num_timesteps=False)

policy = Memory("runs/off_policy").policy()
for name, make_env in tasks.items():
    for label, agent in [("memory policy", policy), ("live learner", model)]:
        print(f"{name}, {label}: {evaluate_policy(agent, Monitor(make_env()))[0]:.0f}")
