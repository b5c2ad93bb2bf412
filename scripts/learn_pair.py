"""Learns a task under two gravities, and saves each replay buffer with its final agent.

python scripts/learn_pair.py HalfCheetah-v5 data/cheetah --steps 70000 --gravity earth jupiter
"""

import argparse
from pathlib import Path

import h5py
import torch

from blast_agent import EnvDescription, FastSAC


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--gravity", nargs="+", default=["earth", "moon"])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in options.gravity:
        env = EnvDescription(id=options.env, gravity=name).make()
        model = FastSAC("MlpPolicy", env, 1e-3, options.steps, learning_starts=1000, seed=0)
        buffer = model.learn(options.steps).replay_buffer
        model.save(options.out / name)
        with h5py.File(options.out / f"{name}.hdf5", "w") as file:
            for column in ("observations", "next_observations", "rewards", "timeouts"):
                file[column] = getattr(buffer, column)[:, 0]
            file["actions"] = model.policy.unscale_action(buffer.actions[:, 0])
            file["terminals"] = (buffer.dones - buffer.timeouts)[:, 0]


if __name__ == "__main__":
    main()
