"""Online continual reinforcement learning with BLAST."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from blast_agent.callbacks.blast import BlastCallback
    from blast_agent.comparison.command import compare
    from blast_agent.envs.description import EnvDescription
    from blast_agent.errors import BlastError
    from blast_agent.memory import Memory
    from blast_agent.sb3.fast_crossq import FastCrossQ
    from blast_agent.sb3.fast_sac import FastSAC

__all__ = [
    "BlastCallback",
    "BlastError",
    "EnvDescription",
    "FastCrossQ",
    "FastSAC",
    "Memory",
    "compare",
]

# Imported on first use: most commands never need torch, which takes seconds to load.
_HOMES = {
    "BlastCallback": "callbacks.blast",
    "BlastError": "errors",
    "EnvDescription": "envs.description",
    "FastCrossQ": "sb3.fast_crossq",
    "FastSAC": "sb3.fast_sac",
    "Memory": "memory",
    "compare": "comparison.command",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
