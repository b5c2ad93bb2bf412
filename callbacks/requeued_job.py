"""A job that a scheduler may stop with SIGTERM and start again, any number of times."""

import sys
from pathlib import Path

import gymnasium as gym

from blast_agent import BlastCallback, FastSAC

total = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
env, saved = gym.make("Pendulum-v1"), Path("runs/requeued-model")
if saved.with_suffix(".zip").exists():
    model = FastSAC.load(saved, env)
    model.load_replay_buffer(saved)
else:
    model = FastSAC("MlpPolicy", env, buffer_size=total, seed=0)

callback = BlastCallback(
    "runs/requeued",
    "earth",  # the same name extends the task
    eval_env="Pendulum-v1",
    checkpoint_every=500,  # the most that a kill without warning can cost the memory
    handle_sigterm=True,  # saves the rows, then raises SystemExit out of learn()
)
try:
    model.learn(total - model.num_timesteps, callback, reset_num_timesteps=False)
finally:
    model.save_replay_buffer(saved)
    model.save(saved)
