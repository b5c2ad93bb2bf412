"""One worker process, and the messages that it exchanges with its parent.

loky starts it, so users' scripts need no `__main__` guard. loky's own pool is not used, because
it cannot end one job without ending the others, and makes Python wait for them all at exit.
"""

import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import psutil
from loky.backend.process import LokyProcess
from loky.backend.utils import kill_process_tree

from blast_agent.envs.graphics import load_triton_before_osmesa
from blast_agent.errors import BlastError, EnvError, WorkerLostError, describe
from blast_agent.progress import forward_progress, report_progress

ENVIRONMENT = {
    # One thread each: workers fill the cores between them, and results do not depend on how many.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "VECLIB_MAXIMUM_THREADS": "1",  # macOS
    # glibc otherwise hands every large tensor back to the kernel and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
_SECONDS_BETWEEN_REPORTS = 0.2


def silence_gym_notice() -> None:
    """d3rlpy depends on the old Gym, which prints a notice that our users can do nothing about."""
    from gym_notices.notices import notices

    notices.clear()


class _Parent:
    """The worker's end of the pipe."""

    def __init__(self, connection: Connection):
        self._connection = connection
        self._sending = threading.Lock()  # a job may have threads of its own
        self._next_report: dict[str, float] = {}

    def send(self, *message: Any) -> None:
        content = cloudpickle.dumps(message)
        with self._sending:
            self._connection.send_bytes(content)

    def progress(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total or now >= self._next_report.get(stage, 0):
            self._next_report[stage] = now + _SECONDS_BETWEEN_REPORTS
            self.send("progress", stage, done, total)

    def heartbeat(self, task: str | None, seconds: float) -> None:
        self.send("heartbeat", task, seconds)


def _end_with(parent_id: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def _run_one_job(connection: Connection, parent: _Parent) -> None:
    job = connection.recv_bytes()
    try:
        call = pickle.loads(job)
        del job
        parent.send("result", call())
    except BlastError as error:
        parent.send("error", error)
    except (Exception, SystemExit) as error:  # whose own class may not survive pickling
        failure = RuntimeError(describe(error))
        failure.add_note(traceback.format_exc())
        parent.send("error", failure)


def _serve(connection: Connection, parent_id: int, niceness: int) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, but the parent decides
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent_id,), daemon=True).start()
    if niceness:
        process = psutil.Process()
        process.nice(
            psutil.BELOW_NORMAL_PRIORITY_CLASS if psutil.WINDOWS else process.nice() + niceness
        )
    silence_gym_notice()
    load_triton_before_osmesa()
    from blast_agent.envs.guard import set_watchdog

    parent = _Parent(connection)
    forward_progress(parent.progress)
    set_watchdog(parent.heartbeat)
    try:
        while True:
            _run_one_job(connection, parent)
    except EOFError, ConnectionError:  # the parent has gone
        os._exit(1)


class Worker:
    """The parent's handle on a worker process, which runs one job at a time."""

    def __init__(self, niceness: int):
        self.connection, other_end = Pipe()
        arguments = (other_end, os.getpid(), niceness)
        self._process = LokyProcess(target=_serve, args=arguments, env=ENVIRONMENT)
        self._process.start()
        other_end.close()
        self.busy = False
        self.result: Any = None
        self._task: str | None = None  # whose environment it is using
        self._seconds_left = 0.0  # until that environment counts as hanging
        self._stages: set[str] = set()
        self._cpu_seconds = 0.0

    @property
    def alive(self) -> bool:
        return bool(self._process.is_alive())

    def new_cpu_seconds(self) -> float:
        """The processor time that it has used since this was last asked."""
        before = self._cpu_seconds
        with suppress(psutil.NoSuchProcess):
            times = psutil.Process(self._process.pid).cpu_times()
            self._cpu_seconds = times.user + times.system
        return self._cpu_seconds - before

    def start(self, call: Callable[[], Any]) -> None:
        job = cloudpickle.dumps(call)
        self.busy, self._task = True, None
        try:
            self.connection.send_bytes(job)
        except ConnectionError:
            raise self._lost() from None

    def receive(self) -> None:
        """Read one message. The job's end leaves its `result`, or raises its error."""
        try:
            kind, *content = pickle.loads(self.connection.recv_bytes())
        except EOFError, OSError:
            raise self._lost() from None
        if kind == "heartbeat":
            self._task, self._seconds_left = content
        elif kind == "progress":
            self._stages.add(content[0])
            report_progress(*content)
        else:
            self.busy = False
            self._end_stages()
            if kind == "error":
                raise content[0]
            self.result = content[0]

    def check(self, silent_seconds: float) -> None:
        """Raise if the worker has died, or its environment has now been silent for too long."""
        from blast_agent.envs.guard import out_of_time

        if not self.alive and not self.connection.poll():  # its children may hold the pipe open
            raise self._lost()
        self._seconds_left -= silent_seconds
        if self._task is not None and self._seconds_left < 0:
            raise out_of_time(self._task)

    def _lost(self) -> BlastError:
        self._process.join(1)
        status = f"exit status {self._process.exitcode}"
        if self._task is not None:
            return EnvError(self._task, f"ended its worker process ({status})")
        return WorkerLostError(f"a worker process was lost ({status})")

    def _end_stages(self) -> None:
        while self._stages:
            report_progress(self._stages.pop(), 0, 0)

    def kill(self) -> None:
        """End the process and its children now, whatever they are doing."""
        if self.alive:
            kill_process_tree(self._process)
        self._end_stages()
