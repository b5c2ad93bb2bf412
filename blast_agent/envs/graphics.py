"""Keeping MuJoCo's software renderer from crashing PyTorch."""

import os
from contextlib import suppress
from importlib import import_module


def load_triton_before_osmesa() -> None:
    """Each brings its own LLVM, and importing Triton second ends in a segmentation fault.

    PyTorch's default Linux build imports Triton with the first optimizer, so call this before
    anything can have imported MuJoCo.
    """
    if os.environ.get("MUJOCO_GL", "").lower() == "osmesa":
        with suppress(ImportError):
            import_module("triton")
