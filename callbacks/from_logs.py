"""Logs of three worlds that are gone: check the memory, drop a bad log, and train on in SB3."""

from pathlib import Path

import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from blast_agent import EnvDescription, Memory


def rig(gravity):
    return EnvDescription(id="InvertedPendulum-v5", gravity=gravity, max_episode_steps=200).make()


def write_log(file, gravity, gains, steps=5000):
    """What a site would send: the steps of a linear controller, which is sometimes jolted."""
    env, rng, log = rig(gravity), np.random.default_rng(0), []
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        jolt = rng.choice([-9, 0, 9], p=[0.005, 0.99, 0.005])
        action = np.float32([observation @ gains + rng.normal(0, 0.1) + jolt]).clip(-3, 3)
        following, reward, terminated, truncated, _ = env.step(action)
        log.append((observation, action, reward, following, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez(file, **dict(zip(names, zip(*log, strict=True), strict=True)))


folder = Path("runs/from_logs")
folder.mkdir(parents=True)
write_log(folder / "earth.npz", 9.81, gains=[0.5, 6, 0.7, 1])
write_log(folder / "mars.npz", 3.71, gains=[0.3, 4, 0.5, 0.8])
write_log(folder / "faulty.npz", 15, gains=[0, -1, 0, 0])

with Memory(folder / "memory") as memory:
    for name in ("earth", "mars", "faulty"):
        memory.add(folder / f"{name}.npz", name=name, cloning_updates=1000)
    memory.policy()
    status = memory.status()
    print(status["verdict"])
    for task in status["tasks"]:
        estimate = status["memory_policy"]["estimates"][task["name"]]["retention"]
        print(
            f"{task['name']}: its best episodes earn {task['reference']:.0f}; est. {estimate:.2f}"
        )

    memory.remove("faulty")  # the memory can retain it, but its controller was no good
    memory.export(folder / "export", ["sb3"], task="earth")

# From here on nothing needs blast-agent. A log does not say how observations are bounded.
env = Monitor(rig(9.81))
bounds = {"observation_space": env.observation_space}
model = SAC.load(folder / "export/model.zip", env, custom_objects=bounds, seed=0)
print(f"exported: {evaluate_policy(model, env)[0]:.0f}")
model.learn(500)
print(f"trained on: {evaluate_policy(model, env)[0]:.0f}")
