"""PPO with VecNormalize on several environments. A2C and TRPO plug in the same way."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from blast_agent import BlastCallback, EnvDescription, Memory

for name, gravity in [("earth", 9.81), ("jupiter", 24.79)]:
    task = EnvDescription(id="InvertedPendulum-v5", gravity=gravity, max_episode_steps=200)
    env = VecNormalize(make_vec_env(task.make, n_envs=8))
    model = PPO("MlpPolicy", env, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
    # The trained policy generates the local buffer, in a copy of eval_env.
    callback = BlastCallback("runs/on_policy", name, eval_env=task, rollout_steps=10_000, trials=0)
    model.learn(30_000, callback=callback)

memory = Memory("runs/on_policy")
memory.policy()  # takes raw observations: there are no statistics to carry around
print(f"retention: {memory.evaluate()['memory_policy']['retention']:.2f}")
