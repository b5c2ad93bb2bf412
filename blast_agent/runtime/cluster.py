"""Workers on a Ray cluster. Jobs carry all that they need, so nodes share no file system."""

import logging
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from blast_agent.errors import BlastError, explained
from blast_agent.runtime.workers import Executor, P, T, silence_gym_notice

_RETRIES = 3  # of a job whose worker or node was lost


def _call(job: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    silence_gym_notice()
    return job(*args, **kwargs)


class RayWorkers(Executor):
    def __init__(self) -> None:
        import ray

        self.count = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        self._call: Any = ray.remote(num_cpus=1, max_retries=_RETRIES)(_call)

    def submit(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "Future[T]":
        future: Future[T] = self._call.remote(job, args, kwargs).future()
        return future

    def result(self, future: "Future[T]") -> T:
        from ray.exceptions import RayError

        try:
            return future.result()
        except RayError as error:
            if isinstance(cause := getattr(error, "cause", None), BlastError):
                raise cause from None
            raise BlastError(
                f"a job failed on the cluster, whose nodes all need this blast-agent: {error}"
            ) from error


@contextmanager
def ray_workers(address: str) -> Iterator[RayWorkers]:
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
        yield RayWorkers()
