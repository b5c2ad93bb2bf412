"""MultiDiscrete and MultiBinary actions."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import MultiBinary, MultiDiscrete
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from support import QUICK, TINY, make_slider

from blast_agent import BlastCallback, BlastError, Memory
from blast_agent.data.spaces import Spaces
from blast_agent.offline.batches import BatchWithLabels
from blast_agent.offline.cql import create_cql
from blast_agent.settings import Settings

KINDS = {"discrete": MultiDiscrete([2, 3]), "binary": MultiBinary(2)}
GAINS = {"ahead": 1.0, "reversed": -1.0}


def make_env(params):
    """A slider that the first entry pushes left and the second right."""

    def pushed(action):
        return np.array([1 + 2 * (min(action[1], 1) - action[0])])

    env = make_slider({"gain": params["gain"]})
    return Monitor(gym.wrappers.TransformAction(env, pushed, KINDS[params["kind"]]))


def expert(kind, gain):
    env = make_env({"kind": kind, "gain": gain})
    options = {"learning_rate": 0, "n_steps": 64, "policy_kwargs": {"net_arch": []}}
    model = PPO("MlpPolicy", env, seed=0, **options)
    slopes = gain * torch.tensor([3.0, -3] if kind == "binary" else [0.0, 3, 0, -3, 0])
    layer = model.policy.action_net
    layer.weight.data = torch.stack([slopes, torch.zeros_like(slopes)], 1)
    layer.bias.data = -5 * slopes
    if kind == "discrete":
        layer.bias.data[-1] = -9
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_from_a_callback_and_a_file_to_every_export(tmp_path, kind):
    ahead, reversed_ = ({"kind": kind, "gain": gain} for gain in GAINS.values())
    options = QUICK | {"rollout_steps": 600, "retrain": "demand"}
    blast = BlastCallback(tmp_path, "ahead", task_params=ahead, env_factory=make_env, **options)
    expert(kind, 1).learn(600, blast)
    expert(kind, -1).save(tmp_path / "agent.zip")
    memory = Memory(tmp_path, make_env)
    memory.add(name="reversed", agent=tmp_path / "agent.zip", task_params=reversed_, **options)
    policy = memory.policy()
    assert memory.problems == []
    for task in memory.tasks:
        assert evaluate_policy(policy.for_task(task.name), make_env(task.params))[0] > 43
        env, state = make_env(task.params), None
        observation, _ = env.reset(seed=0)
        policy.reset()
        for _ in range(5):
            action, state = policy.predict(observation, state)
            observation = env.step(action)[0]
        assert policy.believed(state)[task.name] > 0.9

    observations = memory.transitions("reversed").observations
    actions = policy.for_task("reversed").predict(observations)[0]
    assert all(action in KINDS[kind] for action in actions)
    manifest = memory.export(tmp_path / "out", ["onnx", "sb3", "hdf5"], task="reversed")
    assert manifest["sb3_algorithm"] == "PPO"
    stock = PPO.load(tmp_path / "out/model.zip", make_env(reversed_))
    assert (stock.predict(observations, deterministic=True)[0] == actions).mean() > 0.995
    state = np.float32([manifest["initial_state"]] * len(actions))
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    exported, _ = session.run(None, {"observation": observations, "state": state})
    assert (exported == actions).mean() > 0.995

    copy = Memory(tmp_path / "copy")
    copy.add(tmp_path / "out/buffer.hdf5", name="all")
    np.testing.assert_equal(copy.transitions().local_actions, memory.transitions().local_actions)

    model = PPO("MlpPolicy", make_env(reversed_), n_steps=64, seed=0)
    memory.initialise(model, task="reversed", updates=300)
    assert evaluate_policy(model.learn(64), model.get_env())[0] > 42


def test_one_entry_is_learned_as_d3rlpy_learns_a_discrete_action():
    single = Spaces.of(make_slider({"discrete": True}))
    losses = []
    for spaces in (single, single.acting_in(MultiDiscrete([3]))):
        torch.manual_seed(0)
        recipe = Settings(precision="fp32").training.sized_for(1, spaces.motors)
        learner = create_cql(2, spaces, recipe, torch.device("cpu"))
        states, actions, rewards = torch.randn(9, 2), torch.randint(3, (9, 1)), torch.randn(9, 1)
        batch = BatchWithLabels(
            observations=states,
            actions=actions,
            rewards=3 * rewards,
            next_observations=torch.randn(9, 2),
            terminals=(rewards > 0.5).float(),
            intervals=torch.ones(9, 1),
            next_actions=actions,
            returns_to_go=rewards,
            device="cpu",
            cloning_inputs=states,
            labels=torch.eye(3)[actions[:, 0]],
        )
        losses.append(learner.compute_loss(batch, learner.compute_target(batch)).loss.item())
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("wrong", [[2, 0], [0, 3], [-1, 0], [0.5, 1]])
def test_an_entry_outside_its_choices_is_refused(tmp_path, wrong):
    data = {"observations": np.zeros((3, 2)), "next_observations": np.zeros((3, 2))}
    data |= {"actions": [[1, 2], wrong, [0, 0]], "rewards": [0, 0, 0], "terminals": [0, 0, 1]}
    env = make_env({"kind": "discrete", "gain": 1})
    with pytest.raises(BlastError, match=r"at row 1.*\[2, 3\] choices"):
        Memory(tmp_path).add(data, name="a", env=env, **TINY)


@pytest.mark.parametrize(
    "space", [MultiDiscrete([2, 2], start=[1, 0]), MultiDiscrete([[2], [2]]), MultiBinary([2, 2])]
)
def test_other_shapes_are_refused(space):
    with pytest.raises(BlastError, match="at most one axis"):
        Spaces.of(make_slider()).acting_in(space)


def test_adapt_learns_with_ppo(tmp_path):
    memory, params = Memory(tmp_path, make_env), {"kind": "binary", "gain": 1.0}
    options = TINY | {"task_params": params, "rollout_steps": 200}
    memory.add(name="ahead", agent=expert("binary", 1), **options)
    new = {"task_params": params | {"gain": 0.5}, "reference": 99, "retrain": "never"}
    assert memory.adapt(name="slow", steps=500, **new, **TINY).learning_steps > 0
