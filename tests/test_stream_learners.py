"""Stream files that name any algorithm, its arguments, and wrappers."""

from copy import deepcopy

import pytest
import torch
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from support import cli, cli_json, ctrl_c_at

from blast_agent import EnvDescription, Memory
from blast_agent.sb3.algorithms import ALGORITHMS, TUNED
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import learned_state, learner_for, set_learned_state
from blast_agent.sb3.packnet import PackNet
from blast_agent.sb3.warm_start import actor_layers
from blast_agent.settings import Settings

STREAM = """
env = "{env}"
checkpoint_seconds = 1e-9
tasks = [{{ gravity = "earth", steps = 64 }}, {{ gravity = "moon", steps = 96 }}]
{top}
[memory]
retrain = "demand"
episodes = 2
cloning_updates = 5
updates = 2
[learner]
net_arch = [8]
{learner}
"""
WRAPPERS = """
import pathlib
import gymnasium as gym
pathlib.Path("ran").touch()

class Masked(gym.Wrapper):
    def action_masks(self):
        return [False, True]

    def step(self, action):
        assert action == 1
        return self.env.step(action)
"""
ON_POLICY = "arguments = { n_steps = 32 }"
OFF_POLICY = "learning_starts = 50\nbatch_size = 8"


@pytest.fixture
def run(tmp_path):
    def run(learner="", top="", env="Pendulum-v1", status=0):
        (tmp_path / "s.toml").write_text(STREAM.format(env=env, top=top, learner=learner))
        return cli("run", "s.toml", "--out", "run", "--resume", cwd=tmp_path, status=status)

    (tmp_path / "mine.py").write_text(WRAPPERS)
    return run


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in TUNED])
def test_every_algorithm_learns_a_stream_that_is_stopped_and_resumed(run, tmp_path, name):
    algorithm = ALGORITHMS[name]
    options = OFF_POLICY if algorithm.off_policy else ON_POLICY
    learner = f'algorithm = "{name}"\nstart = "carry"\nnormalize = true\n{options}'
    env = "Pendulum-v1" if algorithm.actions in ("continuous", "any") else "CartPole-v1"
    top = 'wrappers = "mine.py:Masked"' if name == "maskable-ppo" else ""
    with ctrl_c_at("2/2 moon", 20):
        run(learner, top, env, status=130)
    run(learner, top, env)
    status = cli_json("status", tmp_path / "run")
    assert ([task["rows_seen"] for task in status["tasks"]], status["problems"]) == ([64, 96], [])
    assert list(status["live_learner"]["returns"]) == ["earth", "moon"]


def test_an_on_policy_learner_starts_from_the_memory(run, tmp_path):
    run(f'algorithm = "A2C"\nstart = "memory"\nnormalize = true\n{ON_POLICY}')
    status = cli_json("status", tmp_path / "run")
    assert ([start["chosen"] for start in status["starts"]], status["problems"]) == (["memory"], [])


def test_arguments_are_written_as_in_rl_zoo():
    arguments = {
        "learning_rate": "lin_1e-3",
        "noise_type": "ornstein-uhlenbeck",
        "noise_std": 0.3,
        "train_freq": [1, "episode"],
        "policy_kwargs": {"activation_fn": "torch.nn.Tanh", "net_arch": [7]},
    }
    config = Learner.parse({"algorithm": "TD3", "normalize": True, "arguments": arguments})
    model, carried = (
        learner_for(EnvDescription(id="Pendulum-v1").make, config, Settings(), 999, 0) for _ in "12"
    )
    assert (model.lr_schedule(1), model.lr_schedule(0.25)) == pytest.approx((1e-3, 2.5e-4))
    assert isinstance(model.action_noise, OrnsteinUhlenbeckActionNoise)
    assert isinstance(model.actor.mu[1], torch.nn.Tanh)
    assert model.actor.mu[0].out_features == 7
    set_learned_state(carried, learned_state(model.learn(200)))
    assert carried.env.obs_rms.count > 200
    assert (carried.env.obs_rms.mean == model.env.obs_rms.mean).all()


@pytest.mark.parametrize(
    ("learner", "top", "message"),
    [
        ('algorithm = "ppo"\narguments = { n_step = 8 }', "", "did you mean 'n_steps'"),
        ('algorithm = "ppo"\narguments = { batch_size = 1 }', "", "cannot build the learner"),
        ('algorithm = "ppo"\nbuffer_size = 9', "", "on-policy"),
        ('algorithm = "ppo"\nstart = "carry"\newc = 1', "", "ewc needs"),
        ('algorithm = "ppo_lstm"\nstart = "auto"', "", "cannot teach recurrent-ppo"),
        ('algorithm = "ars"', "", "no transitions"),
        ('algorithm = "QRDQN"', "", "needs discrete actions"),
        ('arguments = { policy_kwargs = "dict(net_arch=[8])" }', "", "a table"),
        ("arguments = { seed = 1 }", "", "unknown argument"),
        ("", 'wrappers = ["gymnasium.wrappers.Clip"]', "cannot import"),
        ("", "wrappers = [{ gymnasium.wrappers.ClipReward = { min_reward = 0 } }]", "in quotes"),
        ("", 'wrappers = [{ "gymnasium.wrappers.ClipReward" = { least = 0 } }]', "cannot apply"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(run, tmp_path, learner, top, message):
    assert message in run(learner, top, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_gymnasiums_wrappers_are_remembered_by_the_folder(run, tmp_path):
    stacked = '{ "gymnasium.wrappers.FrameStackObservation" = { stack_size = 2 } }'
    run(top=f'wrappers = [{stacked}, "gymnasium.wrappers.FlattenObservation"]')
    assert Memory(tmp_path / "run").transitions().observations.shape[1:] == (6,)
    played = cli_json("retrain", tmp_path / "run")["memory_policy"]["returns"]
    assert list(played) == ["earth", "moon"]


@pytest.mark.parametrize("name", ["mine.py:Masked", "mine.Masked", "mine:Masked"])
def test_a_folder_that_is_only_opened_runs_no_wrapper_of_its_author(tmp_path, monkeypatch, name):
    (tmp_path / "mine.py").write_text(WRAPPERS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert EnvDescription(id="CartPole-v1", wrappers=[name]).stored_factory() is None
    assert EnvDescription(id="CartPole-v1", wrappers=["os.system"]).stored_factory() is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("algorithm", ["fast-crossq", "fast-sac", "dqn"])
def test_packnet_gives_each_task_an_equal_share_that_later_tasks_leave_alone(algorithm):
    make_env = EnvDescription(id="CartPole-v1" if algorithm == "dqn" else "Pendulum-v1").make
    config = Learner(algorithm=algorithm, net_arch=(6, 6), learning_starts=10, batch_size=8)
    packnet, carried, layers = PackNet(3), None, []
    for task in range(3):
        model = learner_for(make_env, config, Settings(precision="fp32"), 100, task)
        if carried:
            set_learned_state(model, carried)
        packnet.attach(model)
        packnet.prune(model.learn(60))
        packnet.freeze(model.learn(20, reset_num_timesteps=False))
        carried = learned_state(model)
        layers.append(deepcopy(actor_layers(model.policy)[1]))
    for tasks, layer in enumerate(layers, 1):
        used = layer.weight != 0
        assert 12 * (tasks - 1) < used.sum() <= 12 * tasks  # a dead unit's weights stay at zero
        assert (layer.weight[used] == layers[-1].weight[used]).all()
        assert (layer.bias == layers[-1].bias).all()
