import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from support import TINY, Witness, assert_witnessed, make_slider

from blast_agent import BlastCallback, BlastError, Memory
from blast_agent.data.spaces import Spaces
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.stream.definition import Stream
from blast_agent.stream.runner import run_stream

SMALL = {"net_arch": [32], "features_extractor_kwargs": {"features_dim": 32}}


class Filmed(gym.ObservationWrapper):
    """The slider as a bright bar on faint noise."""

    def __init__(self, first=False, keyed=False, gain=1.0):
        super().__init__(make_slider({"discrete": True, "gain": gain}))
        self.first, self.keyed = first, keyed
        image = gym.spaces.Box(0, 255, (2, 36, 40) if first else (36, 40, 2), np.uint8)
        both = gym.spaces.Dict(view=image, dial=gym.spaces.Box(-50, 50, (1,)))
        self.observation_space = both if keyed else image

    def observation(self, observation):
        image = self.np_random.integers(20, size=(36, 40, 2), dtype=np.uint8)
        column = round((observation[0] - 5) * 5) + 18
        image[:, column : column + 3, 0] = 255
        image = image.transpose(2, 0, 1) if self.first else image
        return {"view": image, "dial": np.float32(observation[1:])} if self.keyed else image


@pytest.mark.parametrize("kind", [{}, {"first": True}, {"keyed": True}])
def test_images_are_stored_as_the_environment_gave_them(tmp_path, kind):
    env, policy = Witness(Filmed(**kind)), "MultiInputPolicy" if "keyed" in kind else "CnnPolicy"
    model = DQN(policy, env, buffer_size=60, learning_starts=100, seed=0)
    callback = BlastCallback(tmp_path, eval_env=lambda: Filmed(**kind), prune=0, trials=0, **TINY)
    model.learn(60, callback)
    rows = callback.memory.transitions()
    assert_witnessed(rows, env.log)
    assert (rows.observations["view"] if "keyed" in kind else rows.observations).dtype == np.uint8
    assert callback.memory.policy().predict(env.reset()[0])[0] in range(3)
    assert not callback.memory.problems


def test_stacked_frames_of_an_on_policy_learner(tmp_path):
    model = PPO("CnnPolicy", VecFrameStack(DummyVecEnv([Filmed]), 2), n_steps=64, n_epochs=1)
    callback = BlastCallback(tmp_path, eval_env=Filmed, prune=0, retrain="demand", **TINY)
    model.learn(64, callback)
    assert callback.memory.transitions().observations.shape == (64, 36, 40, 4)
    assert not callback.memory.problems


def test_a_policy_is_learned_from_images_and_exported(tmp_path):
    env = Witness(Filmed())
    model = DQN(
        "CnnPolicy", env, 2e-3, 1500, 200, gamma=0.5, train_freq=2, policy_kwargs=SMALL, seed=0
    )
    model.target_update_interval = 100
    options = {"keep": 200, "cloning_updates": 500, "updates": 10, "restarts": 0, "trials": 0}
    callback = BlastCallback(tmp_path / "run", eval_env=Filmed, **options)
    model.learn(1500, callback)
    memory = callback.memory
    policy, rows = memory.policy(), memory.transitions()
    assert memory.status()["memory_policy"]["retention"] > 0.85

    agent = AgentSnapshot.of(model)(Spaces.of(env), "cpu")
    assert agent.features(rows.observations).shape == (200, 32)
    memory.export(tmp_path / "out")
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    state = np.zeros((200, policy.state_size), np.float32)
    actions, following = session.run(None, {"observation": rows.observations, "state": state})
    own, (own_state,) = policy.predict(rows.observations)
    assert (actions == own).all()
    assert following == pytest.approx(own_state, abs=1e-4)

    model.save(tmp_path / "agent.zip")
    with Memory(tmp_path / "again") as again:
        again.add(model.replay_buffer, name="a", env=Filmed, agent=tmp_path / "agent.zip", **TINY)
    assert_witnessed(again.transitions()[:5], env.log)


def test_a_stream_of_images_starts_from_its_memory_but_cannot_detect(tmp_path, monkeypatch):
    monkeypatch.setattr("blast_agent.sb3.inheritance._DISTILLING_UPDATES", 20)
    gym.register("Filmed-v0", Filmed)
    tasks = [{"name": "a"}, {"name": "b", "kwargs": {"gain": -1}}]
    learner = {"start": "auto", "learning_starts": 50, "batch_size": 8, "net_arch": [8]}
    stream = {"env": "Filmed-v0", "steps": 60, "tasks": tasks, "learner": learner}
    stream |= {"memory": TINY | {"trials": 0}}
    with pytest.raises(BlastError, match="cannot be detected in images"):
        run_stream(Stream.parse(stream | {"boundaries": "detect"}), tmp_path / "a")
    assert not (tmp_path / "a").exists()
    stream["learner"]["start"] = "memory"
    memory = run_stream(Stream.parse(stream), tmp_path / "b")
    assert (memory.policy().tasks, memory.problems) == (("a", "b"), [])
