"""Kills real commands and users' loops at seeded points around their writes, and counts losses.

    python scripts/kill_test.py [--points 200] [--jobs 2]

A point is a line of the store's writing code, plus a delay of up to 3 ms so that kills also land
inside SQLite and the kernel's writes. One point in five is instead the moment at which a worker
begins to write a pool, and one in eight kills the workers and not their parent.

After a command, the folder must hold a state that the undisturbed command passes through, no older
than the last commit before the kill. After a loop, a new process must find every task whose
`learn()` or `boundary()` had returned, once, with all its rows and its own local policy's actions.
The folder must accept a write, and no worker may be left.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from blast_agent.store import folder as store

STREAM = """
env = "Pendulum-v1"
steps = 200
checkpoint_seconds = 1000
[learner]
net_arch = [8]
learning_starts = 180
[memory]
retrain = "demand"
cloning_updates = 2
updates = 1
episodes = 2
[[tasks]]
gravity = "earth"
"""
ADD = "add run --env Pendulum-v1 --agent ../agent.zip --rollout-steps 100 --episodes 2 --name"
COMMANDS = {
    "add": f"{ADD} new",
    "extend": f"{ADD} earth --gravity earth",
    "retrain": "retrain run --force --seed 1 --pruner uniform --workers 1",
    "compact": "compact run",
    "resume": "run ../longer.toml --out run --resume",
}
LOOPS = {
    "loop": {"retrain": "demand"},
    "loop with checkpoints": {"retrain": "boundary", "checkpoint_every": 40, "trials": 0},
}
LOOP_TASKS, LOOP_STEPS = ("first", "second", "third"), 100
WRITERS = {"write", "sweep", "set", "append", "put_task", "put", "save", "staged"}


def state(path):
    """Everything that must not be lost. Reading it checks every checksum."""
    with store.RunFolder(path).read() as catalog:
        tasks = [
            [t.name, t.revision, t.pool, catalog.kept_rows(t).rewards.sum().item()]
            for t in catalog.tasks
        ]
        policies = [[p.file, len(catalog.load_policy(p).arrays)] for p in catalog.policies]
        if catalog.checkpoint:
            catalog.load_checkpoint(catalog.checkpoint)
        for entry in catalog.pending:
            catalog.inbox.load(entry)
    return [tasks, policies]


def action_in(task):
    return 0.5 * (1 + LOOP_TASKS.index(task))


def users_loop(options):
    """Two tasks end by `learn()` and one by `boundary()`. Each has a policy of one action."""
    import gymnasium as gym
    import numpy as np
    from stable_baselines3 import TD3
    from stable_baselines3.common.callbacks import ConvertCallback

    from blast_agent import BlastCallback

    def make_env():
        return gym.make("Pendulum-v1", max_episode_steps=20)

    def begin(task):
        model.actor.mu[0].weight.data[:] = 0
        model.actor.mu[0].bias.data[:] = np.arctanh(action_in(task) / 2)

    def finished(task):
        with Path("returned").open("a") as file:
            file.write(f"{task}\n")

    def second_to_third(*_):
        if model.num_timesteps == LOOP_STEPS:
            callback.boundary("third", eval_env=make_env)
            finished("second")
            begin("third")
        return True

    networks = {"net_arch": {"pi": [], "qf": [8]}}
    model = TD3("MlpPolicy", make_env(), buffer_size=999, gradient_steps=0, policy_kwargs=networks)
    options = options | {"prune": 0, "cloning_updates": 2, "updates": 1, "episodes": 2}
    begin("first")
    model.learn(LOOP_STEPS, BlastCallback("run", "first", eval_env=make_env, **options))
    finished("first")
    begin("second")
    callback = BlastCallback("run", "second", eval_env=make_env, **options)
    model.learn(2 * LOOP_STEPS, [callback, ConvertCallback(second_to_third)])
    finished("third")
    callback.memory.close()


def victim(line, delay, target, name):
    """Runs a command or loop, noting the state after each commit, and kills at the nth line.

    At a `line` of None it kills when a worker begins to write.
    """
    from blast_agent.cli.app import run_command

    seen, write = 0, store.RunFolder.write

    def kill():
        time.sleep(delay)
        for process in psutil.Process().children() if target == "workers" else [psutil.Process()]:
            with contextlib.suppress(psutil.Error):
                if "resource_tracker" not in " ".join(process.cmdline()):
                    process.send_signal(signal.SIGKILL)

    def kill_at_first_write():
        while not any(Path("run/arrays").glob(".writing-*")):
            time.sleep(0.0005)
        kill()

    def count(frame, event, _):
        nonlocal seen
        seen += 1
        if seen == line and delay:
            threading.Thread(target=kill).start()
        elif seen == line:
            kill()
        return count

    def trace(frame, event, _):
        code = frame.f_code
        return count if code.co_name in WRITERS and "/store/" in code.co_filename else None

    @contextlib.contextmanager
    def noted(self):
        with write(self) as catalog:
            yield catalog
        with Path("commits").open("a") as file:
            file.write(json.dumps(state(self.path)) + "\n")

    store.RunFolder.write = noted
    if line is None:
        threading.Thread(target=kill_at_first_write, daemon=True).start()
    if name in LOOPS or name == "resume":
        import stable_baselines3  # noqa: F401 - tracing would slow its import
    sys.settrace(trace)
    threading.settrace(trace)
    try:
        if name in LOOPS:
            users_loop(LOOPS[name])
        else:
            run_command(COMMANDS[name].split())
    finally:
        Path("lines").write_text(str(seen))


def attempt(root, name, line=0, delay=0.0, target="self"):
    """Returns the scratch folder, the exit status, and the processes left behind."""
    scratch = Path(tempfile.mkdtemp(dir=root))
    shutil.copytree(root / "run", scratch / "run")
    point = json.dumps([line, delay, target, name])
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        [sys.executable, Path(__file__).resolve(), "--victim", point],
        cwd=scratch,
        start_new_session=True,
        **quiet,
    )
    process.wait(600)
    deadline = time.monotonic() + 20
    while (left := alive_in_session(process.pid)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return scratch, process.returncode, left


def alive_in_session(session):
    alive = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process.pid)
    return alive


def commits(scratch):
    text = (scratch / "commits").read_text() if (scratch / "commits").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def prepare(root):
    from stable_baselines3 import SAC

    SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [8]}, seed=0).save(
        root / "agent"
    )
    (root / "stream.toml").write_text(STREAM)
    (root / "longer.toml").write_text(STREAM + '[[tasks]]\ngravity = "moon"\n')
    for command in ("run stream.toml --out run", "retrain run"):
        arguments = [sys.executable, "-m", "blast_agent", *command.split()]
        subprocess.run(arguments, cwd=root, check=True, capture_output=True)


def survey(root, name):
    """The undisturbed command: how many lines it writes in, and the states it passes through."""
    scratch, status, _ = attempt(root, name)
    assert status == 0, f"{name} fails without being killed"
    return int((scratch / "lines").read_text()), [state(root / "run"), *commits(scratch)]


def check_command(scratch, states, target):
    found, committed = state(scratch / "run"), [states[0], *commits(scratch)][-1]
    if target == "self":
        assert found in states[states.index(committed) :], "a state that was never meant to be"
    else:  # the parent goes on, and may do without an environment that it blames
        assert found == committed and len(found[0]) >= len(states[0][0]), "a commit is gone"


def check_loop(scratch):
    from blast_agent import Memory

    marks = scratch / "returned"
    returned = marks.read_text().split("\n")[:-1] if marks.exists() else []
    with Memory(scratch / "run") as memory:
        tasks = {task.name: task for task in memory.consolidate() if task.name in LOOP_TASKS}
        assert tasks.keys() >= set(returned), "a finished task is gone"
        for name, task in tasks.items():
            rows = memory.transitions(name)
            assert task.rows_seen == len(rows) <= LOOP_STEPS, f"{name} has rows twice"
            assert name not in returned or len(rows) == LOOP_STEPS, f"{name} has lost rows"
            # A task that is extended may keep a fit to its earlier labels instead.
            exact = abs(rows.local_actions - action_in(name)) < 1e-4
            assert exact.all() or (task.revision > 1 and exact.any()), f"{name} lost its policy"


def loss_at(root, surveys, seed):
    rng, name = random.Random(seed), list(surveys)[seed % len(surveys)]
    lines, states = surveys[name]
    target = "workers" if seed % 8 == 7 else "self"
    line = None if seed % 5 == 4 else rng.randint(1, lines)
    delay = rng.choice([0, rng.uniform(0, 0.003)])
    scratch, status, left = attempt(root, name, line, delay, target)
    try:
        assert not left, f"processes {left} outlived their parent"
        if name in LOOPS:
            check_loop(scratch)
        else:
            check_command(scratch, states, target)
        found = state(scratch / "run")
        with store.RunFolder(scratch / "run").write():
            pass
        store.RunFolder(scratch / "run").sweep()
        assert state(scratch / "run") == found, "sweeping changed the folder"
    except Exception as error:
        return status, f"seed {seed}, {name}: {error}"
    shutil.rmtree(scratch)
    return status, None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--points", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--victim", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.victim:
        return victim(*json.loads(options.victim))
    from blast_agent.runtime import executors, registry, worker

    worker.silence_gym_notice()
    registry.make_executor = executors.InlineExecutor  # the checks need no workers of their own
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(options.jobs) as pool:
        root = Path(directory)
        prepare(root)
        names = [*LOOPS, *COMMANDS][: options.points]
        surveys = dict(zip(names, pool.map(lambda name: survey(root, name), names), strict=True))
        results = list(pool.map(lambda seed: loss_at(root, surveys, seed), range(options.points)))
    losses = [loss for _, loss in results if loss]
    killed = sum(status == -signal.SIGKILL for status, _ in results)
    print(*losses, f"{len(losses)} losses in {options.points} ({killed} died by SIGKILL)", sep="\n")
    sys.exit(bool(losses))


if __name__ == "__main__":
    main()
