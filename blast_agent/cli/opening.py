"""A memory, as every command that works on one opens it."""

from pathlib import Path
from typing import TYPE_CHECKING

from blast_agent.user_code import load_function

if TYPE_CHECKING:
    from blast_agent.memory import Memory


def opened(folder: Path, env_factory: str | None = None) -> Memory:
    from blast_agent.memory import Memory
    from blast_agent.runtime.worker import silence_gym_notice

    silence_gym_notice()
    return Memory(folder, load_function(env_factory) if env_factory else None)
