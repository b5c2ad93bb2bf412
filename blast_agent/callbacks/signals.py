"""Signals that ask for a stop, held briefly so that training can reach a point where it can."""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

GRACE_SECONDS = 3.0


class StopSignals:
    """A signal that nobody acts on in time, or a second one, stops the process where it is.

    `before_exit` is called just before `SystemExit` is raised.
    """

    def __init__(self, numbers: Sequence[signal.Signals], before_exit: Callable[[], None]):
        self.received: int | None = None
        self._numbers = numbers
        self._before_exit = before_exit
        self._previous: dict[signal.Signals, Any] = {}
        self._timer: threading.Timer | None = None

    def catch(self) -> None:
        """Only the main thread can catch signals, so in any other this does nothing."""
        self.received = None
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in self._numbers}

    def _note(self, number: int, frame: Any) -> None:
        if self.received:
            self.exit()
        self.received = number
        self._timer = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), number))
        self._timer.daemon = True
        self._timer.start()

    def take_time(self) -> None:
        """The stop is being acted on, so it is no longer forced."""
        if self._timer:
            self._timer.cancel()

    def release(self) -> None:
        self.take_time()
        if threading.current_thread() is threading.main_thread():
            while self._previous:
                signal.signal(*self._previous.popitem())

    def exit(self) -> NoReturn:
        assert self.received is not None
        self.release()
        self._before_exit()
        raise SystemExit(128 + self.received)
