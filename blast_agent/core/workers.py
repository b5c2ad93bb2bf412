"""All that the core knows of where its work runs."""

from collections.abc import Callable, Sequence


class Workers:
    """Runs calls, `count` at a time, and returns their results in order.

    This class runs them in place. Its subclasses in `runtime` send them to other processes.
    """

    count = 1

    def run_all[T](self, calls: Sequence[Callable[[], T]]) -> list[T]:
        return [call() for call in calls]

    def run[T](self, call: Callable[[], T]) -> T:
        return self.run_all([call])[0]


IN_PLACE = Workers()
