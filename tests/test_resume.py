"""Streams and users' jobs that are stopped and started again."""

import os
import signal
import time

import numpy as np
import pytest
from support import ROOT, cli_json, logged, python, running, wait_for

from blast_agent import Memory
from blast_agent.store.folder import RunFolder
from blast_agent.stream.checkpoints import read_checkpoint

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


def test_a_stream_survives_ctrl_c_sigterm_and_kill(tmp_path):
    (tmp_path / "stream.toml").write_text(STREAM)
    arguments, folder = (
        ["run", "stream.toml", "--out", "run", "--resume"],
        RunFolder(tmp_path / "run"),
    )

    def position(catalog):
        return (saved.visit, saved.steps) if (saved := catalog.checkpoint) else (0, 0)

    last, first_steps = (0, 0), None
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with running(["-m", "blast_agent", *arguments], tmp_path) as process:
            wait_for(folder, lambda catalog, last=last: position(catalog) > last, process)
            time.sleep(0.2)  # so that episodes are logged after the checkpoint
            os.killpg(process.pid, stop)
            assert process.wait(120) == (-stop if stop == signal.SIGKILL else 128 + stop)
            assert stop == signal.SIGKILL or "--resume" in process.stderr.read()
        with folder.read() as catalog:
            assert position(catalog) > last
            last, saved = position(catalog), read_checkpoint(catalog, catalog.checkpoint)
        if first_steps is None:
            first_steps = saved["rings"]["observations"][:, 0]
        assert saved["counters"]["_n_updates"] == max(last[1] - 100, 0)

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
    import torch

    from blast_agent import EnvDescription
    from blast_agent.settings import Settings
    from blast_agent.stream.checkpoints import CheckpointingCallback
    from blast_agent.stream.definition import Learner
    from blast_agent.stream.learners import learned_state, learner_for

    def learner(env, seed, saved):
        config = Learner(net_arch=[8], learning_starts=20, buffer_size=50, n_envs=2)
        model = learner_for(EnvDescription(id=env).make, config, Settings(), 99, seed)
        callback = CheckpointingCallback(
            tmp_path / env, number=1, seconds=99, saved=saved, retrain="never"
        )
        callback.prepare(model)
        model.learn(0 if saved else 76, callback, reset_num_timesteps=False)
        callback.memory.wait()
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


def test_a_requeued_job_extends_its_task_without_duplicates(tmp_path):
    job, folder = [ROOT / "callbacks/requeued_job.py", 3000], RunFolder(tmp_path / "runs/requeued")
    with running(job, tmp_path) as process:
        wait_for(folder, lambda catalog: catalog.tasks, process)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(120) in (143, -signal.SIGTERM)
    assert 500 <= Memory(folder.path).tasks[0].rows_seen <= 3000
    python(*job, cwd=tmp_path)
    (task,) = Memory(folder.path).tasks
    assert (task.rows_seen, task.rows_kept) == (3000, 300)
    rows = Memory(folder.path).transitions()
    assert len(np.unique(np.hstack([rows.observations, rows.actions]), axis=0)) == 300


def test_a_few_kills_lose_nothing():
    assert (
        "0 losses in 4" in python(ROOT / "scripts/kill_test.py", "--points", 4, "--jobs", 1).stdout
    )
