"""Keeps our copies of a user's environment away from that user's files."""

import builtins
import io
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LOG_SUFFIXES = {".csv", ".tsv", ".log", ".txt", ".jsonl"}
# An environment that generates its own body writes one of these, for its simulator to read.
_MODEL_SUFFIXES = {".xml", ".mjcf", ".urdf", ".sdf", ".obj", ".stl", ".png"}
_WARNING_OPENING = 40  # characters; the rest of a MuJoCo warning has its time and place

_usual_open = builtins.open
_isolated_threads: list[int] = []  # with one entry for each open block
_switching = threading.Lock()
_mujoco_warnings: set[str] = set()


def _is_users_file(file: Any, mode: str) -> bool:
    if not isinstance(file, str | os.PathLike) or not {"w", "a", "x"} & set(mode):
        return False
    path = Path(file)
    if "a" in mode or path.suffix.lower() in _LOG_SUFFIXES:
        return True
    return path.suffix.lower() not in _MODEL_SUFFIXES and path.is_file() and path.stat().st_size > 0


def _open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() in _isolated_threads and _is_users_file(file, mode):
        file, mode = os.devnull, mode.replace("x", "w")
    return _usual_open(file, mode, *args, **kwargs)


@contextmanager
def files_left_alone() -> Iterator[None]:
    """What this thread writes to a log, or over an existing file, is discarded meanwhile.

    One function often makes both the training environment and ours, with the same `monitor.csv`.
    """
    global _usual_open
    thread = threading.get_ident()
    with _switching:
        if not _isolated_threads:
            _usual_open, builtins.open, io.open = builtins.open, _open, _open
        _isolated_threads.append(thread)
    try:
        yield
    finally:
        with _switching:
            _isolated_threads.remove(thread)
            if not _isolated_threads:
                builtins.open = io.open = _usual_open


def _say_mujoco_warning(message: str) -> None:
    if message[:_WARNING_OPENING] not in _mujoco_warnings:
        _mujoco_warnings.add(message[:_WARNING_OPENING])
        logging.getLogger("blast_agent").warning("MuJoCo: %s", message)


def log_mujoco_warnings_once() -> None:
    """By itself, MuJoCo repeats them for each copy, and writes them to the working directory."""
    import mujoco

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_say_mujoco_warning)
