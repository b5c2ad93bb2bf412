"""Exits, signals, kills, notebooks and other processes on the same folder."""

import os
import signal
from ctypes.util import find_library

import psutil
import pytest
from support import (
    DEADLINE,
    ROOT,
    TINY,
    cli,
    cli_json,
    expert_data,
    next_line,
    python,
    running,
    wait_for,
    wait_until,
)

from blast_agent import Memory
from blast_agent.runtime.registry import scheduler_of
from blast_agent.store.folder import RunFolder

# No __main__ guard, an environment registered by the script itself, and endless retraining.
SCRIPT = """
import sys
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
# Its evaluation environment has a fault that nothing but the end of the process can end.
FAULTY = f"""
import select, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from support import TINY, Faulty, at_steps, steered
from blast_agent import BlastCallback

def block():
    # Python misses a signal that comes just before a read, for as long as that read lasts.
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        pass

def learn(name, steps, fault="hang", also={{}}, **options):
    model = steered()
    options |= {{"eval_env": lambda: Faulty(fault), "episode_seconds": 10**6, **TINY}}
    model.learn(steps, [BlastCallback("run", name, **options), at_steps(model, also)])
"""


def shell_status(process):
    status = process.wait(DEADLINE)
    return 128 - status if status < 0 else status


def test_exit_consolidates_and_does_not_wait_for_training(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert "Traceback" not in python("script.py", cwd=tmp_path).stderr
    status = cli_json("status", tmp_path / "run")
    assert status["tasks"][0]["rows_seen"] == 50
    assert status["tasks"][0]["local_returns"]
    assert (status["memory_policy"], status["pending"]) == (None, [])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stop_during_the_wait_at_exit_loses_no_task(tmp_path, stop):
    with running(["-c", FAULTY + "learn('first', 40); learn('second', 60)"], tmp_path) as process:
        wait_until(lambda: "Consolidating 'first', 'second' (" in process.errors(), process)
        assert cli_json("status", tmp_path / "run")["writer"] == str(process.pid)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, stop) if stop != signal.SIGKILL else process.kill()
        assert shell_status(process) == 128 + stop
    assert children and not any(map(outlives_the_deadline, children))
    memory = Memory(tmp_path / "run")
    assert [(task.name, task.rows_seen) for task in memory.tasks] == [("first", 40), ("second", 60)]
    assert memory.policy().tasks == ("first", "second")


def outlives_the_deadline(process):
    for _ in range(10 * DEADLINE):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            process.wait(0.1)
        except psutil.TimeoutExpired:
            continue
        except psutil.NoSuchProcess:
            return False
    return True


@pytest.mark.parametrize(
    ("stop", "then"), [(signal.SIGINT, "block"), (signal.SIGTERM, "block"), (signal.SIGTERM, "int")]
)
def test_a_stop_in_training_saves_the_steps_even_if_no_step_follows(tmp_path, stop, then):
    pause = f"{{30: lambda: (print('here', flush=True), block()), 31: {then}}}"
    script = FAULTY + f"learn('a', 10**9, also={pause}, handle_sigterm=True)"
    with running(["-c", script], tmp_path) as process:
        assert next_line(process) == "here"
        os.killpg(process.pid, stop)
        if then == "int":
            print(file=process.stdin, flush=True)
        assert shell_status(process) == 128 + stop
    assert Memory(tmp_path / "run").tasks[0].rows_seen == (31 if then == "int" else 30)


def test_a_workers_crash_at_exit_costs_only_the_measurement(tmp_path):
    errors = python("-c", FAULTY + "learn('a', 40, 'crash')", cwd=tmp_path).stderr
    status = cli_json("status", tmp_path / "run")
    assert [(task["rows_seen"], task["learned"]) for task in status["tasks"]] == [(40, None)]
    assert status["problems"][0] in errors and "Traceback" not in errors


@pytest.mark.slow
def test_a_notebook(tmp_path):
    cells = [
        SCRIPT.replace("10**9", "2"),
        "print(callback.memory.policy().tasks, callback.memory.problems, 'd3rlpy' in sys.modules)",
    ]
    driver = (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        f"for cell in {cells!r}: InteractiveShell.instance().run_cell(cell).raise_error()"
    )
    environment = os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")}
    assert "('a',) [] False" in python("-c", driver, cwd=tmp_path, env=environment).stdout


def test_wait_and_close_have_a_bound_and_close_ends_the_workers(tmp_path):
    tail = """
memory = callback.memory
print(memory.tasks[0].name, memory.wait(0.5), flush=True); input()
memory.close(timeout=0.5)
print(memory.wait(0), flush=True); input()
"""

    def workers():
        children = psutil.Process(process.pid).children()
        return [child for child in children if "resource_tracker" not in str(child.cmdline())]

    with running(["-c", SCRIPT + tail], tmp_path) as process:
        assert next_line(process) == "a False"
        assert workers()
        print(file=process.stdin, flush=True)
        assert next_line(process) == "True"
        assert not workers()
        assert Memory(tmp_path / "run").retrain(**TINY).promoted


def test_a_reader_waits_for_the_writers_task_and_takes_over_if_it_dies(tmp_path):
    folder = RunFolder(tmp_path / "run")
    read = "import blast_agent; print(blast_agent.Memory('run').policy().tasks)"
    with running(["-c", FAULTY + "learn('a', 40); input()"], tmp_path) as writer:
        wait_for(folder, lambda catalog: catalog.pending, writer)
        with running(["-c", read], tmp_path) as reader:
            wait_until(lambda: "Consolidating 'a' (" in reader.errors(), reader)
            writer.kill()
            assert next_line(reader) == "('a',)"


def test_a_second_writer_is_refused_by_name_while_readers_work(memory):
    memory.add(expert_data(steps=50), name="new", **TINY)
    with scheduler_of(memory.path).reserved():
        refusal = cli("retrain", memory.path, status=2).stderr
        assert f"process {os.getpid()} is already writing" in refusal
        assert f"Process {os.getpid()} is writing" in cli("status", memory.path).stdout
        factory = ROOT / "tests/support.py:make_slider"
        assert cli_json("eval", memory.path, "--env-factory", factory)["memory_policy"]["stale"]
        read = f"import blast_agent; print(blast_agent.Memory({str(memory.path)!r}).policy().tasks)"
        assert python("-c", read).stdout == "('ahead', 'reversed', 'new')\n"
    assert cli_json("retrain", memory.path)["memory_policy"]["id"] == 2


@pytest.mark.workers
def test_a_lost_worker_is_replaced(memory):
    worker = psutil.Process(scheduler_of(memory.path).jobs().workers.run(os.getpid))
    worker.kill()
    assert memory.evaluate()["memory_policy"]["retention"] > 0.7


@pytest.mark.skipif(not find_library("OSMesa"), reason="needs OSMesa")
def test_a_run_survives_mujocos_software_renderer(tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
    flags += ["--gravity=earth", "--steps=200", "--trials=0", "--out", tmp_path / "run"]
    python("-m", "blast_agent", "run", *flags, env=os.environ | {"MUJOCO_GL": "osmesa"})
    assert cli_json("status", tmp_path / "run")["memory_policy"]["id"] == 1
