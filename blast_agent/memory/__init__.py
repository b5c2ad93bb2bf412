"""Memory: the public face of a run folder."""

import math
from typing import Self

from blast_agent.memory.housekeeping import Housekeeping
from blast_agent.memory.learning import Learning
from blast_agent.memory.sharing import Sharing


class Memory(Learning, Housekeeping, Sharing):
    """The tasks, global buffer and memory policy in a run folder.

    A method that needs the tasks first consolidates those that are pending. Handles on the same
    folder are independent: closing one leaves the others, and any `learn()`, as they are.

    :param folder: The run folder. It is made by the first task that is added.
    :param env_factory: Makes the environment of any task that has none at hand, from its
        `task_params` or `{}`. It is also given the task's `name`, if it has such a parameter.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        signalled = isinstance(error, SystemExit) and error.code in (130, 143)
        if signalled or isinstance(error, KeyboardInterrupt):
            self._scheduler.interrupt()  # finished tasks are on disk, so nothing is waited for
        else:
            self.close()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for background work, and return whether it has all ended.

        :param timeout: The most seconds to wait.
        """
        return self._scheduler.wait(math.inf if timeout is None else timeout)

    def close(self, timeout: float = 0) -> None:
        """Finish consolidating, and end the workers unless another handle needs them.

        :param timeout: Seconds for the retraining and tuning that this handle's callback began.
        """
        self._scheduler.close(self, timeout)
