"""Kills real commands at seeded points around their writes, and counts what is lost.

    python scripts/kill_test.py [--points 200] [--jobs 2]

A point is a line of the store's writing code, plus a delay of up to 3 ms so that kills also land
inside SQLite and the kernel's writes. One point in eight kills the workers instead. Afterwards the
folder must hold a state that the undisturbed command passes through, no older than the last
commit before the kill; it must accept a write; and no worker may be left.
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
WRITERS = {"write", "sweep", "set", "append", "put_task", "save", "write_durably"}


def state(path):
    """Everything that must not be lost. Reading it checks every checksum."""
    with store.RunFolder(path).read() as catalog:
        tasks = [
            [t.name, t.revision, t.pool, catalog.kept_rows(t).rewards.sum().item()]
            for t in catalog.tasks
        ]
        policies = [[p.file, len(catalog.load(p.file, "a policy"))] for p in catalog.policies]
        if catalog.checkpoint:
            catalog.load(catalog.checkpoint.file, "the checkpoint")
    return [tasks, policies]


def victim(line, delay, target, arguments):
    """Runs a command, noting the folder's state after each commit, and kills at the nth line."""
    from blast_agent.cli.app import main

    seen, write = 0, store.RunFolder.write

    def kill():
        time.sleep(delay)
        for process in psutil.Process().children() if target == "workers" else [psutil.Process()]:
            if "resource_tracker" not in " ".join(process.cmdline()):
                process.send_signal(signal.SIGKILL)

    def count(frame, event, _):
        nonlocal seen
        seen += 1
        if seen == line:
            threading.Thread(target=kill).start() if delay else kill()
        return count

    def trace(frame, event, _):
        code = frame.f_code
        return count if code.co_filename == store.__file__ and code.co_name in WRITERS else None

    @contextlib.contextmanager
    def noted(self):
        with write(self) as catalog:
            yield catalog
        with Path("commits").open("a") as file:
            file.write(json.dumps(state(self.path)) + "\n")

    store.RunFolder.write = noted
    sys.argv[1:] = arguments
    sys.settrace(trace), threading.settrace(trace)
    try:
        main()
    finally:
        Path("lines").write_text(str(seen))


def attempt(root, name, line=0, delay=0.0, target="self"):
    """Returns the scratch folder, the exit status, and the processes left behind."""
    scratch = Path(tempfile.mkdtemp(dir=root))
    shutil.copytree(root / "run", scratch / "run")
    point = json.dumps([line, delay, target, COMMANDS[name].split()])
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        [sys.executable, Path(__file__).resolve(), "--victim", point],
        cwd=scratch,
        start_new_session=True,
        **quiet,
    )
    process.wait(300)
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


def loss_at(root, surveys, seed):
    rng, name = random.Random(seed), list(COMMANDS)[seed % len(COMMANDS)]
    lines, states = surveys[name]
    target = "workers" if seed % 8 == 7 else "self"
    scratch, status, left = attempt(
        root, name, rng.randint(1, lines), rng.choice([0, rng.uniform(0, 0.003)]), target
    )
    try:
        found, committed = state(scratch / "run"), [states[0], *commits(scratch)][-1]
        if target == "self":
            assert found in states[states.index(committed) :], "a state that was never meant to be"
        else:  # the run goes on, and may save its rows in a plainer way
            assert found == committed and len(found[0]) >= len(states[0][0]), "a commit is gone"
        assert not left, f"processes {left} outlived their parent"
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
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(options.jobs) as pool:
        root = Path(directory)
        prepare(root)
        names = list(COMMANDS)[: options.points]
        surveys = dict(zip(names, pool.map(lambda name: survey(root, name), names), strict=True))
        results = list(pool.map(lambda seed: loss_at(root, surveys, seed), range(options.points)))
    losses = [loss for _, loss in results if loss]
    killed = sum(status == -signal.SIGKILL for status, _ in results)
    print(*losses, f"{len(losses)} losses in {options.points} ({killed} died by SIGKILL)", sep="\n")
    sys.exit(bool(losses))


if __name__ == "__main__":
    main()
