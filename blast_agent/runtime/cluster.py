"""Workers on a Ray cluster. Jobs carry all that they need, so nodes share no file system."""

import faulthandler
import logging
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from blast_agent.core.workers import Workers
from blast_agent.envs.guard import set_watchdog
from blast_agent.errors import BlastError, explained
from blast_agent.runtime.worker import silence_gym_notice

_JOBS_PER_GPU = 4  # one small network leaves a GPU mostly idle
_RETRIES = 3  # of a job whose worker or node was lost


def _exit_unless_heard_from(task: str | None, seconds: float) -> None:
    """A node has no parent of ours to notice an environment that hangs."""
    if task is None:
        faulthandler.cancel_dump_traceback_later()
    else:
        faulthandler.dump_traceback_later(seconds, exit=True)


def _run_on_node[T](call: Callable[[], T]) -> T:
    silence_gym_notice()
    set_watchdog(_exit_unless_heard_from)
    return call()


class RayWorkers(Workers):
    def __init__(self, count: int | None, device: str):
        import ray

        resources, gpus = ray.cluster_resources(), 0.0
        places = max(int(resources.get("CPU", 0)), 1)
        if device != "cpu":
            if not resources.get("GPU"):
                raise BlastError(f"the Ray cluster has no GPU for device {device}")
            places, gpus = min(places, _JOBS_PER_GPU * int(resources["GPU"])), 1 / _JOBS_PER_GPU
        self.count = count or places
        remote = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_RETRIES)
        self._remote: Any = remote(_run_on_node)

    def run_all[T](self, calls: Sequence[Callable[[], T]]) -> list[T]:
        import ray
        from ray.exceptions import RayError

        try:
            return list(ray.get([self._remote.remote(call) for call in calls]))
        except RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, BlastError):
                raise cause from None
            raise BlastError(
                f"a job failed on the cluster, whose nodes all need this blast-agent: {error}"
            ) from error


@contextmanager
def ray_workers(address: str, count: int | None, device: str = "cpu") -> Iterator[RayWorkers]:
    """A connection that the caller already has is used, and left open."""
    if not find_spec("ray"):
        raise BlastError("a Ray cluster needs `pip install 'blast-agent[ray]'`")
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            with explained(f"cannot join a Ray cluster at {address!r}"):
                if address != "auto":  # Ray itself would go on trying for minutes
                    url = urlsplit(address if "//" in address else f"//{address}")
                    if not (url.hostname and url.port):
                        raise ValueError("expected HOST:PORT, ray://HOST:PORT or auto")
                    socket.create_connection((url.hostname, url.port), timeout=10).close()
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            stack.callback(ray.shutdown)
        yield RayWorkers(count, device)
