"""Signals that ask for a stop, held until training reaches a point where it can."""

import signal
from collections.abc import Sequence
from typing import Any


class StopSignals:
    def __init__(self, numbers: Sequence[signal.Signals]):
        self.received: int | None = None
        self._numbers = numbers
        self._previous: dict[signal.Signals, Any] = {}

    def _note(self, number: int, _frame: Any) -> None:
        self.received = number

    def catch(self) -> None:
        self.received = None
        self._previous = {number: signal.signal(number, self._note) for number in self._numbers}

    def release(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
