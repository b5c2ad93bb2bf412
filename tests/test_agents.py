"""Agents, live and saved: what is loaded, what is refused, and how their rollouts explore."""

import base64
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, QRDQN
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from support import TINY, Slider, expert_data, make_slider

from blast_agent import BlastCallback, BlastError, Memory
from blast_agent.data.spaces import Spaces
from blast_agent.sb3.agents import AgentFile, AgentSnapshot
from blast_agent.sb3.rollouts import roll_out
from blast_agent.sb3.stored_agents import restored, stored
from blast_agent.seeds import global_seed

SPACES = Spaces.of(make_slider())
SEEN = expert_data(steps=30)["observations"]


def small(algorithm, env, policy_kwargs=None, **options):
    if algorithm in (PPO, A2C):
        options = {"n_steps": 64} | options
    elif algorithm is not ARS:
        options = {"buffer_size": 200} | options
    policy_kwargs = {"net_arch": [8]} | (policy_kwargs or {})
    return algorithm("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=0, **options)


def in_every_form(model, tmp_path, spaces):
    """The agent from the live model, from its file, and as the inbox stores each of those."""
    model.save(tmp_path / "agent")
    snapshots = [AgentSnapshot.of(model), AgentFile.at(tmp_path / "agent").snapshot(spaces)]
    for description, arrays in [stored(snapshot) for snapshot in snapshots]:
        snapshots.append(restored(json.loads(json.dumps(description)), arrays, spaces))
    return [snapshot(spaces, "cpu") for snapshot in snapshots]


def assert_acts_as(model, agent, seen=SEEN):
    expected = model.predict(seen, deterministic=True)[0]
    assert agent.act(seen) == pytest.approx(expected, abs=1e-5)


def rewrite(file, **fields):
    """Put a pickle of each value in place of that field of a saved model."""
    with zipfile.ZipFile(file) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(contents["data"])
    for name, value in fields.items():
        data[name] = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in (contents | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)


# Loading


@pytest.mark.parametrize("algorithm", [A2C, ARS])
def test_standard_agents_load_without_trust(tmp_path, algorithm):
    model = small(algorithm, make_slider(), {"activation_fn": torch.nn.ELU})
    if algorithm is ARS:  # which starts from zeros
        torch.nn.init.normal_(model.policy.action_net[0].weight, std=0.1)
        torch.nn.init.normal_(model.policy.action_net[2].weight, std=0.1)
    for agent in in_every_form(model, tmp_path, SPACES):
        assert_acts_as(model, agent)


def test_arguments_of_old_versions_are_converted(tmp_path):
    model = small(PPO, make_slider())
    model.save(tmp_path / "old")
    old = {
        "net_arch": [{"pi": [8], "vf": [8]}],
        "device": torch.device("cpu"),
        "sde_net_arch": None,
    }
    rewrite(tmp_path / "old.zip", policy_kwargs=old)
    assert_acts_as(model, AgentFile.at(tmp_path / "old")(SPACES, "cpu"))


def test_weights_of_old_versions_are_renamed(tmp_path):
    model = ARS("LinearPolicy", make_slider())
    layer = model.policy.action_net[0]
    torch.nn.init.normal_(layer.weight, std=0.1)
    model.policy.action_net = layer  # it had no `Sequential` around it
    model.save(tmp_path / "old")
    assert_acts_as(model, AgentFile.at(tmp_path / "old")(SPACES, "cpu"))


@pytest.mark.parametrize(
    "field",
    [
        *("policy_class", "policy_kwargs", "observation_space", "action_space"),
        *("action_noise", "_last_obs", "lr_schedule"),
    ],
)
def test_no_pickle_of_a_file_runs_without_trust(tmp_path, field):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    model = small(TD3, make_slider())
    model.save(tmp_path / "agent")
    rewrite(tmp_path / "agent.zip", **{field: Marker()})
    file = AgentFile.at(tmp_path / "agent")
    assert file.acting_in(SPACES) == SPACES
    if field.startswith("policy"):
        with pytest.raises(BlastError, match="--trust-pickle"):
            file(SPACES, "cpu")
    else:
        assert_acts_as(model, file(SPACES, "cpu"))
    assert not (tmp_path / "ran").exists()


def test_a_class_of_the_users_own_needs_trust(tmp_path):
    class Halving(FlattenExtractor):
        def forward(self, observations):
            return observations / 2

    model = small(SAC, make_slider(), {"features_extractor_class": Halving})
    model.save(tmp_path / "agent")
    with pytest.raises(BlastError, match="trust_pickle=True"):
        AgentFile.at(tmp_path / "agent")(SPACES, "cpu")
    assert_acts_as(model, AgentFile.at(tmp_path / "agent", trust=True)(SPACES, "cpu"))


def test_a_compiled_policy(tmp_path):
    model = small(SAC, make_slider())
    model.policy = torch.compile(model.policy, backend="eager")
    for agent in in_every_form(model, tmp_path, SPACES):
        assert_acts_as(model, agent)
    callback = BlastCallback(tmp_path / "run", eval_env=make_slider, retrain="demand", **TINY)
    model.learn(40, callback)
    assert callback.memory.tasks[0].local_returns
    assert callback.memory.problems == []


def test_a_grid_of_small_bytes_is_no_image(tmp_path):
    space = gym.spaces.Box(0, 5, (5, 4, 3), np.uint8, seed=0)
    env = gym.wrappers.TransformObservation(make_slider(), lambda _: space.sample(), space)
    model, grids = small(PPO, env), np.array([space.sample() for _ in range(20)])
    for agent in in_every_form(model, tmp_path, Spaces.of(env)):
        assert_acts_as(model, agent, grids)


def test_action_bounds_are_read_exactly(tmp_path):
    env = Slider()
    env.action_space = gym.spaces.Box(-1 / 30, 1 / 30, (1,))
    small(PPO, env).save(tmp_path / "agent")
    assert AgentFile.at(tmp_path / "agent").acting_in(SPACES) == Spaces.of(env)


def test_ars_is_refused_by_the_callback_before_training(tmp_path):
    model = small(ARS, make_slider())
    with pytest.raises(BlastError, match=r"Memory\.add"):
        model.learn(40, BlastCallback(tmp_path))
    assert model.num_timesteps == 0


# Normalisation


def float32_slider():
    space = gym.spaces.Box(np.float32([2, 5]), np.float32([8, 50]))
    return gym.wrappers.TransformObservation(make_slider(), np.float32, space)


@pytest.fixture(scope="module")
def normalised():
    return small(PPO, VecNormalize(make_vec_env(make_slider, seed=0)), n_epochs=1).learn(64)


@pytest.mark.parametrize(
    "folder", ["Slider-v0_1", "Slider-v0_1_0b7e52c1-7a30-4c5e-9d1f-3f6c1d2e8a44", "renamed"]
)
def test_statistics_are_found_from_any_directory(tmp_path, monkeypatch, normalised, folder):
    inner = tmp_path / folder / "Slider-v0"
    inner.mkdir(parents=True)
    normalised.save(inner.parent / "Slider-v0.zip")
    normalised.env.save(inner / "vecnormalize.pkl")
    places = {tmp_path: f"{folder}/", inner.parent: "", inner: "../"}
    for directory, prefix in places.items():
        monkeypatch.chdir(directory)
        assert AgentFile.at(Path(f"{prefix}Slider-v0.zip")).statistics == inner / "vecnormalize.pkl"


def test_statistics_are_found_beside_a_checkpoint(tmp_path):
    model = small(SAC, VecNormalize(make_vec_env(make_slider)))
    model.learn(20, CheckpointCallback(10, str(tmp_path), save_vecnormalize=True))
    found = AgentFile.at(tmp_path / "rl_model_10_steps.zip").statistics
    assert found.name == "rl_model_vecnormalize_10_steps.pkl"


@pytest.mark.parametrize("make_env", [make_slider, float32_slider])
@pytest.mark.parametrize("algorithm", [A2C, SAC])
def test_missing_statistics_are_refused(tmp_path, algorithm, make_env):
    small(algorithm, make_env()).learn(25).save(tmp_path / "plain")
    assert AgentFile.at(tmp_path / "plain").statistics is None

    env = VecNormalize(make_vec_env(make_env))
    small(algorithm, env).learn(25).save(tmp_path / "agent")
    with pytest.raises(BlastError, match="statistics are missing"):
        Memory(tmp_path / "run").add(name="a", env=make_env, agent=tmp_path / "agent.zip")
    loaded = algorithm.load(tmp_path / "agent")
    with pytest.raises(BlastError, match="statistics are missing"):
        AgentSnapshot.with_statistics(loaded, None)
    env.save(tmp_path / "statistics.pkl")
    assert AgentSnapshot.with_statistics(loaded, tmp_path / "statistics.pkl").normalisation


@pytest.mark.parametrize("algorithm", [A2C, SAC])
def test_normalised_rewards_need_no_statistics(tmp_path, algorithm):
    env = VecNormalize(make_vec_env(make_slider), norm_obs=False)
    small(algorithm, env).learn(25).save(tmp_path / "agent")
    assert AgentFile.at(tmp_path / "agent").statistics is None


def test_rl_zoos_settings_show_that_statistics_are_missing(tmp_path):
    inner = tmp_path / "Slider-v0_1/Slider-v0"
    inner.mkdir(parents=True)
    small(SAC, make_slider()).save(inner.parent / "best_model")
    (inner / "config.yml").write_text("- - - normalize\n    - false\n")
    AgentFile.at(inner.parent / "best_model")
    (inner / "config.yml").write_text("- - - normalize\n    - dict(norm_reward=False)\n")
    with pytest.raises(BlastError, match="statistics are missing"):
        AgentFile.at(inner.parent / "best_model")


# Exploration


class Still(Slider):
    """Its observation never changes, so actions differ only by exploration."""

    def _observe(self):
        return np.array([0.1, 0.2])

    def step(self, action):
        return self._observe(), 0.0, False, False, {}


def still(discrete=False):
    return gym.wrappers.TimeLimit(Still(discrete=discrete), 50)


def explored(model, tmp_path, steps, discrete=False):
    """The actions of a rollout and the agent's best action. Each form of it must give the same."""
    rollouts = []
    for agent in in_every_form(model, tmp_path, Spaces.of(still(discrete))):
        with global_seed(0):
            rows = roll_out(agent, lambda: still(discrete), steps, 0)
        rollouts.append(rows.actions.ravel())
        np.testing.assert_array_equal(rollouts[0], rollouts[-1])
    return rollouts[0], agent.act(rows.in_memory().observations[:1]).item()


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_rollouts_take_random_actions_at_the_models_epsilon(tmp_path, algorithm):
    model = small(algorithm, still(True), exploration_final_eps=0.3).learn(20)
    actions, best = explored(model, tmp_path, 500, discrete=True)
    assert np.mean(actions != best) == pytest.approx(0.3 * 2 / 3, abs=0.05)


def test_rollouts_add_gaussian_noise_in_scaled_units(tmp_path):
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    model = small(TD3, make_vec_env(still, 2), action_noise=noise).learn(4)
    actions, best = explored(model, tmp_path, 300)
    assert (actions.mean(), actions.std()) == pytest.approx((best, 0.2), abs=0.03)  # range of 4


def test_ornstein_uhlenbeck_noise_wanders_and_restarts_with_each_episode(tmp_path):
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.2))
    actions, best = explored(small(TD3, still(), action_noise=noise), tmp_path, 400)
    offsets = (actions - best).reshape(8, 50)
    assert np.diff(offsets).std() == pytest.approx(2 * 0.2 * 0.1, rel=0.15)
    assert np.abs(offsets[:, 0]).mean() < 0.06 < np.abs(offsets[:, -1]).mean()


@pytest.mark.parametrize(
    ("algorithm", "options", "period"),
    [
        (PPO, {"sde_sample_freq": 4}, 4),
        (A2C, {"n_steps": 5}, 5),
        (SAC, {"train_freq": 10}, 10),
        (SAC, {"train_freq": (1, "episode")}, 50),
    ],
)
def test_gsde_draws_new_noise_as_often_as_in_training(tmp_path, algorithm, options, period):
    model = small(algorithm, still(), use_sde=True, **options)
    for name, parameter in model.policy.named_parameters():
        if name.endswith("log_std"):
            parameter.data.fill_(-6)  # as if training had narrowed it
    actions, best = explored(model, tmp_path, 100)
    assert (np.flatnonzero(np.diff(actions)) + 1).tolist() == list(range(period, 100, period))
    assert np.abs(actions - best).max() < 0.03


@pytest.mark.parametrize("algorithm", [SAC, PPO])
def test_stochastic_policies_are_only_sampled(tmp_path, algorithm):
    model = small(algorithm, still())
    actions, _ = explored(model, tmp_path, 20)
    with global_seed(0):
        expected = [model.predict(np.array([0.1, 0.2]))[0].item() for _ in range(20)]
    assert actions == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("saved", [False, True])
def test_a_frame_stacked_agent_is_added_with_its_own_environment(tmp_path, saved):
    def make_env():
        return VecFrameStack(DummyVecEnv([make_slider]), 3)

    model = PPO("MlpPolicy", make_env(), seed=0)
    model.save(tmp_path / "agent")
    given = {"agent": tmp_path / "agent.zip", "env": make_env}
    if not saved:
        given = {"agent": model, "env": model.env}
    with Memory(tmp_path / "run") as memory:
        memory.add(name="a", rollout_steps=100, prune=0, **given, **TINY)
        rows = memory.transitions()
    assert rows.observations.shape == (100, 6)
    assert (rows.next_observations[:, :4] == rows.observations[:, 2:]).all()
    expected = model.predict(rows.observations, deterministic=True)[0]
    assert rows.local_actions == pytest.approx(expected, abs=1e-4)
