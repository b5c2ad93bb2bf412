"""Random streams that are independent of each other and of the user's generators."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


def derive(seed: int, *purpose: object) -> int:
    """A 31-bit seed for one purpose, the same in every process."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1  # fits a signed 32-bit integer


def generator(seed: int, *purpose: object) -> np.random.Generator:
    """A NumPy generator seeded by `derive`."""
    return np.random.default_rng(derive(seed, *purpose))


@contextmanager
def global_seed(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and restore them on exit.

    torch has one more for each GPU, which is seeded if it is the `device`.
    """
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if device != "cpu" or "torch" in sys.modules:  # it is slow to import
            import torch

            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
            if device != "cpu":
                gpu = torch.get_device_module(device)
                restore.callback(gpu.set_rng_state, gpu.get_rng_state(device), device)
                gpu.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
