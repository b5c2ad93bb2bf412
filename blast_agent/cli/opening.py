"""A memory, as every command that works on one opens it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from blast_agent.cli.output import progress_bars
from blast_agent.user_code import load_function

if TYPE_CHECKING:
    from blast_agent.memory import Memory


@contextmanager
def opened(folder: Path, env_factory: str | None = None) -> Iterator["Memory"]:
    from blast_agent.memory import Memory
    from blast_agent.runtime.workers import silence_gym_notice

    silence_gym_notice()
    factory = load_function(env_factory) if env_factory else None
    with progress_bars() as listener, Memory(folder, factory) as memory:
        memory.on_progress(listener)
        yield memory
