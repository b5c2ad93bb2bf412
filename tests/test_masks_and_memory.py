"""MaskablePPO and RecurrentPPO, whose actions depend on more than an observation."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from support import QUICK, TINY, expert_data, make_slider

from blast_agent import BlastCallback, BlastError, Memory
from blast_agent.data.spaces import Spaces
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.rollouts import roll_out

OPTIONS = QUICK | {"rollout_steps": 1000, "retrain": "demand"}


class Shelves(gym.Env):
    """Take the best item in stock. The stock is not observed, and an empty shelf is an error."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(5)

    def __init__(self, sign=1):
        self.sign = sign

    def _restock(self):
        self.stock = self.np_random.permutation(5) < 2
        return np.float32([self.sign, self.np_random.uniform(-1, 1)])

    def action_masks(self):
        return self.stock

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._restock(), {}

    def step(self, action):
        assert self.stock[action], "that shelf is empty"
        best = np.flatnonzero(self.stock)[-1 if self.sign > 0 else 0]
        return self._restock(), float(action == best), False, False, {}


def make_shelves(params):
    return Monitor(gym.wrappers.TimeLimit(Shelves(**params), 10))


def shopper(sign):
    options = {"learning_rate": 0, "n_steps": 64, "policy_kwargs": {"net_arch": []}}
    model = MaskablePPO("MlpPolicy", make_shelves({"sign": sign}), seed=0, **options)
    model.policy.action_net.weight.data[:] = 0
    model.policy.action_net.bias.data = sign * torch.arange(5.0)
    return model


def test_masks_are_obeyed_from_the_callback_and_a_file_to_the_exports(tmp_path):
    folder, out = tmp_path / "run", tmp_path / "out"
    blast = BlastCallback(
        folder, "up", task_params={"sign": 1}, env_factory=make_shelves, **OPTIONS
    )
    shopper(1).learn(1000, blast)
    shopper(-1).save(tmp_path / "agent.zip")
    memory = Memory(folder, make_shelves)
    memory.add(name="down", agent=tmp_path / "agent.zip", task_params={"sign": -1}, **OPTIONS)
    policy = memory.policy()
    assert (memory.problems, memory.status()["memory_policy"]["retention"]) == ([], 1)
    assert [task.random_returns.mean for task in memory.tasks] == pytest.approx([5, 5], abs=1.5)
    for task in memory.tasks:
        assert evaluate_with_masks(policy, make_shelves(task.params))[0] == 10

    manifest = memory.export(out, ["onnx", "hdf5"])
    masks = np.array([[0, 1, 0, 1, 0], [1, 0, 1, 0, 0]], bool)
    inputs = [np.float32([[1, 0], [-1, 0]]), np.float32([manifest["initial_state"]] * 2), masks]
    names = [one["name"] for one in manifest["inputs"]]
    session = onnxruntime.InferenceSession(out / "policy.onnx")
    assert session.run(None, dict(zip(names, inputs, strict=True)))[0].tolist() == [3, 0]

    copy = Memory(tmp_path / "copy")
    copy.add(out / "buffer.hdf5", name="both", retrain="never")
    assert (copy.transitions().masks == memory.transitions().masks).all()
    with pytest.raises(BlastError, match="needs action masks"):
        memory.export(tmp_path / "sb3", ["sb3"], task="up")
    with pytest.raises(BlastError, match="maskable or recurrent"):
        memory.adapt(name="new", env=lambda: make_shelves({"sign": 1}))
    with pytest.raises(BlastError, match="action masks of shape"):
        policy.predict(np.zeros(2), action_masks=[True])


def test_masks_are_recorded_where_there_is_no_environment(tmp_path):
    blast = BlastCallback(tmp_path, "up", **OPTIONS)
    shopper(1).learn(640, blast)
    rows = blast.memory.transitions()
    assert (rows.masks.sum(1) == 2).all()
    assert rows.masks[np.arange(len(rows)), rows.actions].all()
    assert evaluate_with_masks(blast.memory.policy(), make_shelves({"sign": 1}))[0] == 10


def test_a_maskable_agent_is_not_asked_to_act_without_masks(tmp_path):
    model = shopper(1)
    agent = AgentSnapshot.of(model)(Spaces.of(model), "cpu")
    data = roll_out(agent, lambda: make_shelves({"sign": 1}), 100, 0).columns()
    masks = data.pop("action_masks")
    with pytest.raises(BlastError, match="needs action masks"):
        Memory(tmp_path).add(data, name="up", agent=model, **TINY)
    masks[7] = False
    with pytest.raises(BlastError, match="row 7 allow no action"):
        Memory(tmp_path).add(data | {"action_masks": masks}, name="up", agent=model, **TINY)


class Echo(gym.Env):
    """Name the sign of the last observation, which this one says nothing about."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def _draw(self):
        return self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = [0, self._draw()]
        return np.float32(self.shown[-1:]), {}

    def step(self, action):
        reward = float(2 * action - 1 == np.sign(self.shown[-2]))
        self.shown.append(self._draw())
        return np.float32(self.shown[-1:]), reward, False, False, {}


def make_echo(params=None):
    return Monitor(gym.wrappers.TimeLimit(Echo(), 11))


def echoer(skill=1):
    """Its LSTM's first cell copies the observation, and its second copies the first."""
    sizes = {"net_arch": [], "lstm_hidden_size": 2}
    model = RecurrentPPO("MlpLstmPolicy", make_echo(), 0, n_steps=128, policy_kwargs=sizes, seed=0)
    lstm, head = model.policy.lstm_actor, model.policy.action_net
    for parameter in [*lstm.parameters(), *head.parameters()]:
        parameter.data[:] = 0
    lstm.bias_ih_l0.data[:] = torch.tensor([9.0, 9, -9, -9, 0, 0, 9, 9])  # the gates
    lstm.weight_ih_l0.data[4, 0] = lstm.weight_hh_l0.data[5, 0] = 3
    head.weight.data[1, 1] = 2 * skill
    return model


def test_a_recurrent_agent_teaches_what_the_last_step_tells(tmp_path):
    blast = BlastCallback(tmp_path, "echo", eval_env=make_echo, **OPTIONS)
    echoer().learn(1000, blast)
    memory = blast.memory
    policy = memory.policy()
    assert (memory.problems, memory.tasks[0].reference) == ([], 10)
    assert memory.status()["memory_policy"]["retention"] == 1
    for player in (policy, policy.for_task("echo")):
        assert evaluate_policy(player, make_echo())[0] == 10
    with pytest.raises(BlastError, match="whole episodes"):
        memory.initialise(echoer())


@pytest.mark.parametrize("skills", [(-1, 1), (1, -1)])
def test_the_better_of_two_recurrent_agents_labels_every_row(tmp_path, skills):
    memory = Memory(tmp_path / "run", make_echo)
    for skill in skills:
        echoer(skill).save(tmp_path / "agent.zip")
        memory.add(name="echo", agent=tmp_path / "agent.zip", task_params={}, **OPTIONS)
    rows = memory.transitions()
    rows = rows[rows.steps > 0]
    assert len(rows) > 1500
    assert (2 * rows.local_actions - 1 == np.sign(rows.previous_observations[:, 0])).all()


def test_a_recurrent_task_joins_tasks_whose_policy_had_no_history(tmp_path):
    memory = Memory(tmp_path, make_slider)
    for number in range(3):
        memory.add(expert_data(steps=300, seed=number), name=f"{number}", task_params={}, **TINY)
    assert not memory.policy().sees_history
    model = RecurrentPPO("MlpLstmPolicy", make_slider(), policy_kwargs={"lstm_hidden_size": 4})
    memory.add(name="lstm", agent=model, task_params={}, rollout_steps=100, **TINY)
    assert memory.policy().sees_history
    assert memory.problems == []


def test_a_log_with_masks_needs_no_agent_and_knows_actions_that_it_never_took(tmp_path):
    model = shopper(-1)
    agent = AgentSnapshot.of(model)(Spaces.of(model), "cpu")
    rows = roll_out(agent, lambda: make_shelves({"sign": -1}), 300, 0)
    memory = Memory(tmp_path)
    memory.add(rows[rows.actions < 4], name="down", **TINY)
    assert memory.policy().predict(np.zeros(2), action_masks=np.arange(5) == 4)[0] == 4
