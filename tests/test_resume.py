"""Streams and users' jobs that are stopped and started again."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    DEADLINE,
    ROOT,
    TINY,
    cli,
    cli_json,
    ctrl_c_at,
    logged,
    python,
    running,
    wait_for,
    wait_until,
)

from blast_agent import BlastCallback, EnvDescription, FastSAC, Memory
from blast_agent.callbacks.recording import StreamVisit
from blast_agent.runtime.registry import scheduler_of
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import learned_state, learner_for
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.stream.checkpoints import CheckpointCallback, read_checkpoint, restore

STREAM = """
env = "Pendulum-v1"
steps = 6000
checkpoint_seconds = 0.3
[learner]
net_arch = [32]
learning_starts = 100
start = "carry"
[memory]
retrain = "demand"
prune = 0
episodes = 2
eval_every = 5900
[[tasks]]
gravity = "earth"
[[tasks]]
gravity = "moon"
steps = 300
"""


@pytest.mark.slow
def test_a_stream_survives_ctrl_c_sigterm_and_kill(tmp_path):
    (tmp_path / "stream.toml").write_text(STREAM)
    arguments, folder = (
        ["run", "stream.toml", "--out", "run", "--resume"],
        RunFolder(tmp_path / "run"),
    )

    def position(catalog):
        return (saved.visit, saved.steps) if (saved := catalog.checkpoint) else (0, 0)

    def log_bytes():
        return sum(file.stat().st_size for file in folder.path.glob("tensorboard/learner/events*"))

    last, first_steps = (0, 0), None
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with running(["-m", "blast_agent", *arguments], tmp_path) as process:
            wait_for(folder, lambda catalog, last=last: position(catalog) > last, process)
            logs = log_bytes()  # episodes that are logged after a checkpoint must not repeat
            wait_until(lambda logs=logs: log_bytes() > logs, process)
            os.killpg(process.pid, stop)
            assert process.wait(DEADLINE) == (-stop if stop == signal.SIGKILL else 128 + stop)
            assert stop == signal.SIGKILL or "--resume" in process.errors()
        with folder.read() as catalog:
            assert position(catalog) > last
            last, saved = position(catalog), read_checkpoint(catalog, catalog.checkpoint)
        if first_steps is None:
            first_steps = saved["rings"]["observations"][:, 0]
        assert saved["counters"]["_n_updates"] == max(last[1] - 100, 0) // 2  # every second step

    status = cli_json(*arguments, cwd=tmp_path)
    assert [(t["name"], t["revision"], t["rows_seen"]) for t in status["tasks"]] == [
        ("earth", 1, 6000),
        ("moon", 1, 300),
    ]
    rows = Memory(folder.path).transitions()
    assert (rows.observations[: len(first_steps)] == first_steps).all()
    later = np.flatnonzero(rows.steps > 0)
    assert (rows.observations[later] == rows.next_observations[later - 1]).all()
    for run in ("learner", "live_learner"):
        for steps in logged(folder.path / "tensorboard" / run).values():
            assert steps == sorted(set(steps))


def test_a_resumed_learner_has_the_same_buffer_weights_and_generators(tmp_path):
    def learner(env, seed, saved):
        config = Learner(net_arch=[8], learning_starts=20, buffer_size=50, n_envs=2)
        model = learner_for(EnvDescription(id=env).make, config, Settings(), 99, seed)
        visit = restore(model, StreamVisit(1, 0), saved) if saved else StreamVisit(1, 0)
        blast = BlastCallback(tmp_path / env, stream=visit, retrain="never")
        checkpoints = CheckpointCallback(blast, scheduler_of(tmp_path / env), 1, seconds=99)
        model.learn(0 if saved else 76, [checkpoints, blast], reset_num_timesteps=False)
        return model, (torch.rand(1), np.random.random(), model.action_space.sample())

    for env in ("Pendulum-v1", "CartPole-v1"):
        first, first_draws = learner(env, 0, None)
        with RunFolder(tmp_path / env).read() as catalog:
            saved = read_checkpoint(catalog, catalog.checkpoint)
        second, second_draws = learner(env, 1, saved)
        assert second_draws == first_draws
        for name in (
            "pos",
            "full",
            "observations",
            "next_observations",
            "actions",
            "rewards",
            "dones",
            "timeouts",
        ):
            assert getattr(second.replay_buffer, name) == pytest.approx(
                getattr(first.replay_buffer, name), abs=1e-6
            )
        torch.testing.assert_close(
            *(learned_state(m)["parameters"] for m in (first, second)), rtol=0, atol=0
        )


@pytest.mark.slow
def test_a_requeued_job_extends_its_task_without_duplicates(tmp_path):
    job, folder = [ROOT / "callbacks/requeued_job.py", 3000], RunFolder(tmp_path / "runs/requeued")
    with running(job, tmp_path) as process:
        wait_for(folder, lambda catalog: catalog.tasks or catalog.pending, process)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(DEADLINE) == 143
    steps = FastSAC.load(tmp_path / "runs/requeued-model").num_timesteps
    with Memory(folder.path) as memory:
        assert 500 < memory.tasks[0].rows_seen == steps < 3000
    python(*job, cwd=tmp_path)
    (task,) = Memory(folder.path).tasks
    assert (task.rows_seen, task.rows_kept) == (3000, 2500)
    rows = Memory(folder.path).transitions()
    assert len(np.unique(np.hstack([rows.observations, rows.actions]), axis=0)) == 2500


@pytest.mark.slow
def test_a_few_kills_lose_nothing():
    printed = python(ROOT / "scripts/kill_test.py", "--points", 7, "--jobs", 1).stdout
    assert "0 losses in 7" in printed


SHORT = """
env = "Pendulum-v1"
max_episode_steps = 20
checkpoint_seconds = 1e-9
learner = { net_arch = [8], learning_starts = 40, batch_size = 8, train_freq = 20 }
memory = { retrain = "demand", prune = 0, episodes = 2, cloning_updates = 5, updates = 2 }
tasks = [{ gravity = "earth", steps = 60 }, { gravity = "moon", steps = 100 }]
"""


@pytest.fixture
def stopped(tmp_path):
    """The arguments of a run that was stopped by Ctrl-C, 40 steps into its second visit."""
    (tmp_path / "stream.toml").write_text(SHORT)
    arguments = ["run", tmp_path / "stream.toml", "--out", tmp_path / "run", "--resume"]
    with ctrl_c_at("2/2 moon", 30):
        assert "--resume" in cli(*arguments, status=130).stderr
    with RunFolder(tmp_path / "run").read() as catalog:
        assert (catalog.checkpoint.visit, catalog.checkpoint.steps) == (2, 40)
    return arguments


@pytest.mark.parametrize("name", ["moon", "other"])
def test_add_between_a_stop_and_resuming_changes_nothing_about_the_stream(stopped, tmp_path, name):
    twin = [*stopped[:3], shutil.copytree(tmp_path / "run", tmp_path / "twin"), "--resume"]
    agent = FastSAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [8]})
    with Memory(tmp_path / "run") as memory:
        moon = EnvDescription(id="Pendulum-v1", gravity="moon", max_episode_steps=20)
        memory.add(name=name, env=moon, agent=agent, rollout_steps=500, prune=0, **TINY)
    status, undisturbed = cli_json(*stopped), cli_json(*twin)
    seen = {task["name"]: task["rows_seen"] for task in status["tasks"]}
    assert seen == {"earth": 60, "moon": 100} | {name: 600 if name == "moon" else 500}
    assert status["steps"] == undisturbed["steps"] + 500 == 660
    learned = Memory(tmp_path / "twin").transitions("moon").observations
    assert np.isin(learned, Memory(tmp_path / "run").transitions("moon").observations).all()


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"?")])
def test_a_lost_checkpoint_restarts_its_visit(stopped, tmp_path, caplog, damage):
    with RunFolder(tmp_path / "run").read() as catalog:
        damage(catalog.arrays.path(catalog.checkpoint.file))
    status = cli_json(*stopped)
    assert [(t["name"], t["revision"], t["rows_seen"]) for t in status["tasks"]] == [
        ("earth", 1, 60),
        ("moon", 1, 100),
    ]
    assert "visit 2 starts from its beginning" in caplog.text
