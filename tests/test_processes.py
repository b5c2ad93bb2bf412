"""Exits, kills, notebooks and other processes on the same folder."""

import os
import subprocess
import sys
import time

import psutil
from support import ROOT, TINY, cli, cli_json, expert_data, python

from blast_agent import Memory
from blast_agent.pipeline.owner import owner_of

# No __main__ guard, an environment registered by the script itself, and endless retraining.
SCRIPT = """
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv
from stable_baselines3 import SAC
from blast_agent import BlastCallback

class Mine(PendulumEnv):
    pass

gym.register("Mine-v0", Mine, max_episode_steps=10)
make_env = lambda: gym.make("Mine-v0")
callback = BlastCallback("run", "a", eval_env=make_env, updates=10**9, cloning_updates=1)
SAC("MlpPolicy", "Mine-v0", buffer_size=99).learn(50, callback)
"""


def test_exit_saves_the_rows_and_does_not_wait_for_training(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert "Traceback" not in python("script.py", cwd=tmp_path).stderr
    status = cli_json("status", tmp_path / "run")
    assert status["tasks"][0]["rows_seen"] == 50
    assert status["tasks"][0]["local_returns"]
    assert status["memory_policy"] is None


def test_a_notebook(tmp_path):
    cells = [
        SCRIPT.replace("10**9", "2"),
        "print(callback.memory.policy().tasks, callback.memory.problems)",
    ]
    driver = (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        f"for cell in {cells!r}: InteractiveShell.instance().run_cell(cell).raise_error()"
    )
    environment = os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")}
    assert "('a',) []" in python("-c", driver, cwd=tmp_path, env=environment).stdout


def test_no_worker_outlives_a_killed_parent_and_close_has_a_bound(tmp_path):
    tail = "print(callback.memory.wait(8), callback.memory.tasks[0].name, flush=True); input()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", SCRIPT + tail], cwd=tmp_path, **options) as parent:
        assert parent.stdout.readline() == b"False a\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(children) >= 2

    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(running, children)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(running, children))
    assert Memory(tmp_path / "run").retrain(**TINY).promoted


def test_a_second_writer_is_refused_by_name_while_readers_work(memory):
    memory.add(expert_data(steps=50), name="new", **TINY)
    with owner_of(memory.path).writing():
        assert (
            f"process {os.getpid()} is already writing"
            in cli("retrain", memory.path, status=2).stderr
        )
        factory = ROOT / "tests/support.py:make_slider"
        assert cli_json("eval", memory.path, "--env-factory", factory)["memory_policy"]["stale"]
        read = f"import blast_agent; print(blast_agent.Memory({str(memory.path)!r}).policy().tasks)"
        assert python("-c", read).stdout == "('ahead', 'reversed', 'new')\n"
    assert cli_json("retrain", memory.path)["memory_policy"]["id"] == 2


def test_a_lost_worker_is_replaced(memory):
    workers = owner_of(memory.path).trainers()
    psutil.Process(workers.run(os.getpid)).kill()
    time.sleep(1)
    assert memory.evaluate()["memory_policy"]["retention"] > 0.7
