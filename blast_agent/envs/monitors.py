"""Keeps our copies of a user's environment away from the files of its SB3 monitors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

_patching = threading.RLock()  # patches that overlapped could be undone in the wrong order


@contextmanager
def without_monitor_files() -> Iterator[None]:
    """A `Monitor` or `VecMonitor` that this thread makes meanwhile has no file.

    Each truncates its file as it is made, and that file is the training environment's too.
    """
    from stable_baselines3.common import monitor

    this_thread = threading.current_thread()
    with _patching:
        usual_writer = monitor.ResultsWriter

        def writer(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is this_thread:
                return None
            return usual_writer(*args, **kwargs)

        with patch.object(monitor, "ResultsWriter", writer):
            yield
