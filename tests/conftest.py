import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests already fill the cores with processes

import shutil
import signal

import pytest
from hypothesis import settings
from support import QUICK, another_process, expert_data, make_slider

from blast_agent import Memory
from blast_agent.runtime import registry
from blast_agent.runtime.executors import InlineExecutor, ProcessExecutor
from blast_agent.runtime.worker import silence_gym_notice

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
silence_gym_notice()
# A shell's background jobs ignore Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
registry.make_executor = InlineExecutor


@pytest.fixture(autouse=True)
def _executor(request, monkeypatch):
    """Jobs run inline, when something waits for them, unless a test is marked `workers`."""
    if request.node.get_closest_marker("workers"):
        monkeypatch.setattr(registry, "make_executor", ProcessExecutor)
    yield
    registry.stop_all()


@pytest.fixture(scope="session")
def trained_folder(tmp_path_factory):
    """Two tasks that call for opposite actions, and a policy for both. Not to be changed."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    with another_process(), Memory(folder, make_slider) as memory:
        for name, gain in [("ahead", 1.0), ("reversed", -1.0)]:
            memory.add(expert_data(gain), name=name, task_params={"gain": gain}, prune=0.8, **QUICK)
        memory.retrain()
    return folder


@pytest.fixture
def memory(trained_folder, tmp_path):
    return Memory(shutil.copytree(trained_folder, tmp_path / "run"), make_slider)
