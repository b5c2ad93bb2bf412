"""Tuning on a real Ray cluster of two nodes, on loopback."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from support import DEADLINE, cli, make_slider, wait_until

from blast_agent import Memory

# The first episode on the second node hangs, until that node is lost.
FACTORY = """
import os, pathlib, runpy, time

make_slider = runpy.run_path({support!r})["make_slider"]

def make(params):
    if node := os.environ.get("NODE"):
        pathlib.Path({marks!r}, node).touch()
        time.sleep(600 * (node == "second"))
        for _ in range(6000):  # for the second node, or the head may do all the work
            if pathlib.Path({marks!r}, "second").exists():
                break
            time.sleep(0.1)
    return make_slider(params)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@pytest.fixture
def cluster():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # sockets need short paths
        # Without this file Ray asks cloud metadata servers where it is, even with statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        port = free_port()
        address = f"127.0.0.2:{port}"  # Ray would replace 127.0.0.1 with an outside address

        def start(name, ip, *flags):
            log = home / f"{name}.log"
            command = [Path(sys.executable).with_name("ray"), "start", "--block", *flags]
            command += [f"--node-ip-address={ip}", "--num-cpus=1", "--disable-usage-stats"]
            command += [f"--object-store-memory={80 * 2**20}"]
            node = subprocess.Popen(
                command,
                cwd=home,
                env=environment | {"NODE": name, "PYTHONUNBUFFERED": "1"},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(kill_tree, node)
            wait_until(lambda: "Ray runtime started" in log.read_text(), node, log.read_text)
            return node

        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={home}/ray"]
        start("head", "127.0.0.2", *head)
        yield address, start("second", "127.0.0.3", f"--address={address}"), environment


@pytest.mark.slow
def test_trials_run_on_both_nodes_and_survive_the_loss_of_one(cluster, memory, tmp_path):
    address, second, environment = cluster
    twin = Memory(shutil.copytree(memory.path, tmp_path / "twin"), make_slider)
    support = str(Path(__file__).with_name("support.py"))
    (tmp_path / "envs.py").write_text(FACTORY.format(support=support, marks=str(tmp_path)))
    arguments = ["tune", memory.path, "--trials", 4, "--ray", address, "--json"]
    arguments += ["--episode-seconds", DEADLINE]
    arguments += ["--env-factory", tmp_path / "envs.py:make"]
    command = [sys.executable, "-m", "blast_agent", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as tuning:
        try:
            wait_until((tmp_path / "second").exists, tuning, str)
            (tmp_path / "envs.py").unlink()  # nodes cannot count on the caller's files
            kill_tree(second)
            printed, _ = tuning.communicate(timeout=DEADLINE)
        finally:
            tuning.kill()
    trials = json.loads(printed)["trials"]
    assert (tmp_path / "head").exists()
    assert len(trials) == 4
    assert [t["loss"] for t in trials] == pytest.approx(
        [t.loss for t in twin.tune(4, workers=2).trials]
    )


def test_an_absent_cluster_is_one_message(memory):
    factory = f"{Path(__file__).with_name('support.py')}:make_slider"
    flags = ["--ray", f"127.0.0.1:{free_port()}", "--env-factory", factory]
    (line,) = cli("tune", memory.path, *flags, status=2).stderr.splitlines()
    assert "cannot join a Ray cluster" in line
