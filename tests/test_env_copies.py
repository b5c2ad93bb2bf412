"""A worker's environment is the one that its user would build, and leaves that user's files be."""

import importlib
import logging
import os
import uuid

import cloudpickle
import gymnasium as gym
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor
from support import ROOT, TINY, make_slider, python, steered

from blast_agent import BlastCallback, BlastError, EnvDescription
from blast_agent.core.workers import Workers
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.settings import Settings

LAZY = {"retrain": "demand", **TINY}


def learn_with(model, folder, eval_env):
    callback = BlastCallback(folder, eval_env=eval_env, **LAZY)
    model.learn(200, callback, reset_num_timesteps=False)
    with callback.memory as memory:
        assert memory.tasks[0].reference is not None
        assert memory.problems == []


@pytest.mark.parametrize("as_instance", [False, True])
@pytest.mark.parametrize("vectorised", [False, True])
def test_the_training_monitors_file_is_left_alone(tmp_path, vectorised, as_instance):
    path = tmp_path / "monitor.csv"

    def make_env():
        if vectorised:
            return VecMonitor(DummyVecEnv([make_slider]), str(path))
        return Monitor(make_slider(), str(path))

    model = steered(make_env()).learn(100)
    earlier = path.read_text()
    learn_with(model, tmp_path / "run", model.get_env() if as_instance else make_env)
    assert path.read_text().startswith(earlier)
    assert len(path.read_text().splitlines()) == 2 + 300 // 20


def test_logs_are_left_alone_whenever_they_are_written(tmp_path):
    class Chatty(gym.Wrapper):
        def __init__(self):
            super().__init__(make_slider())
            self.handler = logging.FileHandler(tmp_path / "env.log", "w")
            self.steps = 0

        def step(self, action):
            self.steps += 1
            self.handler.emit(logging.makeLogRecord({"msg": "step"}))
            (tmp_path / "progress.json").write_text(str(self.steps))
            with (tmp_path / "trace").open("a") as file:
                file.write(".")
            return super().step(action)

    learn_with(steered(Chatty()), tmp_path / "run", Chatty)
    assert (tmp_path / "env.log").read_text() == "step\n" * 200
    assert (tmp_path / "progress.json").read_text() == "200"
    assert (tmp_path / "trace").read_text() == "." * 200


def test_a_body_that_the_environment_generates_is_still_written(tmp_path):
    def make_env(gain):
        (tmp_path / "body.xml").write_text(str(gain))
        return make_slider({"gain": float((tmp_path / "body.xml").read_text())})

    make_env(1)
    assert EnvSnapshot.of(lambda: make_env(2))().unwrapped.gain == 2


def test_no_video_is_recorded(tmp_path):
    pytest.importorskip("moviepy")

    def make_env():
        env = gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=2)
        return gym.wrappers.RecordVideo(env, tmp_path, lambda episode: True)

    with EnvSnapshot.of(make_env)() as env:
        env.reset()
        env.step(env.action_space.sample())
    assert list(tmp_path.iterdir()) == []


def test_mujoco_warns_once_and_not_into_the_working_directory(tmp_path):
    script = """
import gymnasium
from blast_agent.envs.snapshot import EnvSnapshot
for _ in range(3):
    env = EnvSnapshot.of(lambda: gymnasium.make("Hopper-v5"))()
    env.reset()
    env.unwrapped.data.qvel[:] = float("inf")
    env.step(env.action_space.sample())
"""
    assert python("-c", script, cwd=tmp_path).stderr.count("unstable") == 1
    assert list(tmp_path.iterdir()) == []


RIG = """
import os
import uuid
import cloudpickle
from blast_agent.core.workers import Workers
from blast_agent.settings import Settings
from pathlib import Path
from support import make_slider

CONFIG, SCALE, copies = {"gain": 1.0}, 1.0, 0

class Defaults:
    scale = 1.0

def make():
    global copies
    copies += 1
    factors = os.environ.get("RIG_SCALE", 1), Path("scale").read_text()
    gain = CONFIG["gain"] * SCALE * Defaults.scale * float(factors[0]) * float(factors[1])
    return make_slider({"gain": gain})
"""


@pytest.mark.workers
def test_a_worker_has_the_settings_of_its_users_process(tmp_path, monkeypatch):
    from blast_agent.runtime.executors import ProcessExecutor

    executor = ProcessExecutor()
    workers = executor.workers(1)
    workers.run(os.getpid)  # it is already running when the user changes things
    (tmp_path / "users_rig.py").write_text(RIG)
    (tmp_path / "scale").write_text("2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIG_SCALE", "3")
    rig = importlib.import_module("users_rig")
    rig.CONFIG["gain"], rig.SCALE, rig.Defaults.scale = 5, 7, 11
    monkeypatch.setitem(
        gym.registry, "Rig-v0", gym.envs.registration.EnvSpec("Rig-v0", "users_rig:make")
    )
    by_id = EnvSnapshot.of(EnvDescription(id="Rig-v0").make)
    rig.SCALE = 1
    by_function = EnvSnapshot.of(rig.make)
    try:
        for snapshot, gain in [(by_id, 2310), (by_function, 330), (by_id, 2310)]:
            assert workers.run(lambda snapshot=snapshot: snapshot().unwrapped.gain) == gain
        assert workers.run(lambda: by_id() and importlib.import_module("users_rig").copies) == 2
    finally:
        executor.stop()


def test_a_cluster_is_not_sent_environment_variables(memory, monkeypatch):
    class Cluster(Workers):
        def run_all(self, calls):
            sent.extend(map(cloudpickle.dumps, calls))
            return super().run_all(calls)

    monkeypatch.setenv("SOME_TOKEN", secret := uuid.uuid4().hex)
    settings, sent = Settings().updated(**TINY), []
    assert len(memory._jobs(settings).search(settings, 1, cluster=Cluster()).trials) == 1
    assert sent and secret.encode() not in b"".join(sent)


def test_a_scripts_own_class_still_sees_the_scripts_variables():
    script = """
from support import Slider
from blast_agent.envs.snapshot import EnvSnapshot
GAIN = 1
class Rig(Slider):
    def current_gain(self):
        return GAIN
env, snapshot = Rig(), EnvSnapshot.of(Rig)
snapshot.inspect()
GAIN = 2
print(env.current_gain(), snapshot().current_gain())
"""
    assert python("-c", script, cwd=ROOT / "tests").stdout.split() == ["2", "1"]


def test_a_box2d_environment_is_copied_with_its_changes():
    env = gym.make("LunarLander-v3")
    env.reset(seed=0)
    env.unwrapped.gravity = -3.0
    copy = EnvSnapshot.of(env)()
    for one in (env, copy):
        one.reset(seed=1)
    assert (copy.step(2)[0] == env.step(2)[0]).all()


def test_subprocesses_are_not_started_again_and_cannot_be_copied():
    def make_env():
        return make_vec_env(make_slider, 2, vec_env_cls=SubprocVecEnv)

    assert EnvSnapshot.of(make_env)().unwrapped.gain == 1
    env = make_env()
    with pytest.raises(BlastError, match="pass the function that makes it"):
        EnvSnapshot.of(env)
    env.close()


def test_an_id_without_its_version_is_found_by_a_later_process():
    with pytest.warns(UserWarning, match="latest"):
        assert EnvDescription(id="Pendulum").stored_factory()().spec.id == "Pendulum-v1"
    assert EnvDescription(id="Pend").stored_factory() is None
