import json
import pickle
import warnings
import zipfile
from itertools import product

import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from minari.data_collector import EpisodeBuffer
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from support import Witness, assert_witnessed, expert_data, log_of, make_slider

from blast_agent import BlastError
from blast_agent.data.columns import infer_spaces, to_transitions
from blast_agent.data.datasets import read_dataset
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions, flat_columns
from blast_agent.sb3.agents import AgentFile, AgentSnapshot
from blast_agent.sb3.statistics_files import read_statistics

SPACES = Spaces.of(make_slider())
DATA = expert_data(steps=110)


def load(source, spaces=SPACES, **options):
    return to_transitions(read_dataset(source, **options).columns, spaces, time_limit=20)


def without(*names):
    return {name: column for name, column in DATA.items() if name not in names}


def test_history_and_returns_stay_inside_episodes():
    numbers = np.float32([1, 2, 3, 4, 5, 6])
    rows = Transitions.from_steps(
        observations=numbers,
        actions=numbers * 10,
        rewards=numbers,
        next_observations=numbers + 1,
        terminals=numbers == 2,
        timeouts=numbers == 5,
    )
    assert rows.episodes.tolist() == [0, 0, 1, 1, 1, 2]
    assert rows.steps.tolist() == [0, 1, 0, 1, 2, 0]
    assert rows.previous_observations.tolist() == [1, 1, 3, 3, 4, 6]
    assert rows.previous_actions.tolist() == [0, 10, 0, 30, 40, 0]
    assert rows.returns_to_go.tolist() == [3, 2, 12, 9, 5, 6]
    np.testing.assert_equal(rows.episode_returns, [3, 3, 12, 12, 12, np.nan])


@pytest.mark.parametrize(
    ("missing", "count"),
    [
        ((), 110),
        (("timeouts",), 110),
        (("next_observations",), 104),
        (("next_observations", "timeouts"), 104),
    ],
)
@pytest.mark.parametrize("suffix", ["hdf5", "npz"])
def test_files_give_only_true_transitions(tmp_path, suffix, missing, count):
    path = tmp_path / f"data.{suffix}"
    if suffix == "npz":
        np.savez(path, **without(*missing), infos=np.array([{}]))
    else:
        with h5py.File(path, "w") as file:
            file.update(without(*missing) | {"infos/qpos": np.zeros(3), "metadata/name": "x"})
    rows = load(path)
    assert_witnessed(rows, log_of(DATA))
    assert (len(rows), rows.episodes.max()) == (count, 5)


def test_a_fall_without_its_next_observation_is_kept_and_marked():
    data = without("next_observations") | {
        "terminals": DATA["timeouts"],
        "timeouts": DATA["terminals"],
    }
    rows = load(data)
    assert rows.terminals.sum() == 5
    assert (rows.next_observed == ~rows.terminals).all()
    assert (rows.next_observations == rows.observations)[rows.terminals].all()


def test_columns_as_people_save_them():
    untidy = {name: column.astype(float).reshape(110, -1) for name, column in DATA.items()}
    untidy["actions"] = untidy["actions"][:, 0].tolist()
    np.testing.assert_equal(load(untidy | {"notes": "x"}).columns(), load(DATA).columns())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (without("rewards"), "no 'rewards'"),
        (DATA | {"actions": DATA["actions"][1:]}, "actions has shape"),
        (DATA | {"rewards": np.where(np.arange(110) == 7, np.nan, 1)}, "rewards is NaN .* row 7"),
        (DATA | {"rewards": np.full(110, 1e300)}, "rewards is NaN or infinite"),
        (DATA | {"observations": np.zeros((110, 3))}, "mismatched spaces"),
        (DATA | {"actions": DATA["actions"] * 9}, "outside"),
        (DATA | {"terminals": np.full(110, 2)}, "true or false"),
        (DATA | {"rewards": np.full(110, "1")}, "not numbers"),
        ({name: column[:0] for name, column in DATA.items()}, "no rows"),
        (DATA | {"observations": np.broadcast_to(0.0, (10**9, 3))}, "the limit is"),
    ],
)
def test_bad_data_is_refused_with_its_cause(data, message):
    with pytest.raises(BlastError, match=message):
        load(data)


def test_spaces_are_inferred_by_dtype_not_by_value():
    assert infer_spaces(expert_data(steps=50, discrete=True)).action_count == 3
    assert not infer_spaces(DATA | {"actions": DATA["actions"].round()}).discrete


def test_discrete_observations_are_one_hot():
    env = make_slider()
    env.observation_space = Dict(a=Discrete(3), b=MultiDiscrete([2, 2]), c=Box(0, 9, (1, 2)))
    seen = {"a": np.array([2]), "b": np.array([[1, 0]]), "c": np.array([[[7.0, 8.0]]])}
    assert Spaces.of(env).features(seen).tolist() == [[0, 0, 1, 0, 1, 1, 0, 7, 8]]


@pytest.mark.parametrize("final_observation", [True, False])
def test_minari_episodes_do_not_drift(tmp_path, monkeypatch, final_observation):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = []
    for start in range(0, 100, 20):
        part = {name: column[start : start + 20] for name, column in DATA.items()}
        seen = [*part["observations"], part["next_observations"][-1]][: 20 + final_observation]
        episodes.append(
            EpisodeBuffer(
                observations=np.array(seen),
                actions=part["actions"],
                rewards=part["rewards"].tolist(),
                terminations=part["terminals"].tolist(),
                truncations=part["timeouts"].tolist(),
            )
        )
    env = make_slider()
    with warnings.catch_warnings(action="ignore"):
        dataset = minari.create_dataset_from_buffers(
            "slider/x-v0",
            episodes,
            observation_space=env.observation_space,
            action_space=env.action_space,
        )
    for source in (dataset, "minari:slider/x-v0", tmp_path / "slider/x-v0"):
        rows = load(source)
        assert_witnessed(rows, log_of(DATA))
        assert len(rows) == (100 if final_observation else 95)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("size", [1000, 90])
def test_replay_buffers_live_and_saved(tmp_path, keyed, size):
    env = make_vec_env(lambda: Witness(make_slider({"keyed": keyed})), 3, seed=0)
    policy = "MultiInputPolicy" if keyed else "MlpPolicy"
    model = SAC(policy, env, buffer_size=size, learning_starts=999, seed=0).learn(240)
    log = [step for steps in env.get_attr("log") for step in steps]
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    with pytest.raises(BlastError, match="trust"):
        load(tmp_path / "buffer.pkl")
    for source in (model.replay_buffer, tmp_path / "buffer.pkl"):
        rows = load(source, Spaces.of(env), trust_pickle=True)
        assert_witnessed(rows, log)
        assert len(rows) == min(size, 240)
        later = np.flatnonzero(rows.steps > 0)
        np.testing.assert_equal(rows[later].previous_observations, rows[later - 1].observations)
        np.testing.assert_equal(rows[later].observations, rows[later - 1].next_observations)


@pytest.mark.parametrize("size", [1000, 150])
@pytest.mark.parametrize("optimised", [False, True])
def test_a_buffer_that_hides_time_limits_gives_true_rows(optimised, size):
    env = make_vec_env(lambda: Witness(make_slider()), 2, seed=0)
    options = {"replay_buffer_kwargs": {"handle_timeout_termination": False}, "seed": 0}
    options |= {"optimize_memory_usage": optimised, "buffer_size": size, "learning_starts": 999}
    rows = load(SAC("MlpPolicy", env, **options).learn(250).replay_buffer)
    log = [step for steps in env.get_attr("log") for step in steps]
    assert_witnessed(rows[rows.next_observed], log)
    assert len(rows) > 0.85 * min(size, 250)
    assert not rows.terminals[rows.steps == 19].any()


@pytest.mark.parametrize(
    ("algorithm", "keyed"),
    [*product([SAC, TD3, TQC, DQN, QRDQN, PPO], [False, True]), (CrossQ, False)],
)
def test_agents_act_and_value_as_their_models_do(tmp_path, algorithm, keyed):
    kind = {"discrete": algorithm in (DQN, QRDQN), "keyed": keyed}
    env = VecNormalize(make_vec_env(lambda: make_slider(kind), seed=0))
    options = {"n_steps": 64} if algorithm is PPO else {"buffer_size": 200}
    policy = "MultiInputPolicy" if keyed else "MlpPolicy"
    model = algorithm(policy, env, policy_kwargs={"net_arch": [8]}, seed=0, **options).learn(110)
    zoo = tmp_path / "Slider-v0_1"  # RL Zoo's layout
    (zoo / "Slider-v0").mkdir(parents=True)
    model.save(zoo / "best_model")
    env.save(zoo / "Slider-v0" / "vecnormalize.pkl")
    data, spaces = expert_data(steps=30, **kind), Spaces.of(env)
    seen, actions = env.normalize_obs(data["observations"]), data["actions"]
    model.policy.set_training_mode(False)
    inputs = model.policy.obs_to_tensor(seen)[0]

    for source in (AgentSnapshot.of(model), AgentFile.at(zoo / "best_model")):
        agent = source(spaces, "cpu")
        assert agent.act(data["observations"]) == pytest.approx(
            model.predict(seen, deterministic=True)[0], abs=1e-5
        )
        if algorithm is PPO:
            assert agent.critic is None
            continue
        if kind["discrete"]:
            values = model.q_net(inputs) if algorithm is DQN else model.quantile_net(inputs).mean(1)
            values = values[np.arange(30), actions]
        else:
            values = model.critic(inputs, torch.tensor(model.policy.scale_action(actions)))
            values = (values[:, 0] if algorithm is TQC else values[0]).mean(1)
        ours = agent.q_values(data["observations"], actions[:, None])[:, 0]
        assert ours == pytest.approx(values.detach().numpy(), abs=1e-4)


def test_an_agent_file_with_spaces_that_no_longer_load(tmp_path):
    model = SAC("MlpPolicy", make_slider(), buffer_size=9, seed=0)
    model.save(tmp_path / "new")
    with (
        zipfile.ZipFile(tmp_path / "new.zip") as new,
        zipfile.ZipFile(tmp_path / "old.zip", "w") as old,
    ):
        data = json.loads(new.read("data"))
        for key in ("observation_space", "action_space", "lr_schedule"):
            data[key] = {":serialized:": "Y2dvbmUKQm94Ci4="}  # a pickle of the class gone.Box
        for name in new.namelist():
            old.writestr(name, json.dumps(data) if name == "data" else new.read(name))
    with pytest.raises(ModuleNotFoundError):
        SAC.load(tmp_path / "old")
    seen = DATA["observations"]
    agent = AgentFile.at(tmp_path / "old")(SPACES, "cpu")
    assert agent.act(seen) == pytest.approx(model.predict(seen, deterministic=True)[0], abs=1e-6)
    with pytest.raises(BlastError, match="mismatched spaces"):
        AgentFile.at(tmp_path / "old")(
            Spaces.of(make_slider({"discrete": False})).model_copy(
                update={"parts": (SPACES.parts[0].model_copy(update={"shape": (7,)}),)}
            ),
            "cpu",
        )


def test_a_statistics_file_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "stats.pkl").write_bytes(pickle.dumps(Planted()))
    with pytest.raises(BlastError, match="statistics"):
        read_statistics(tmp_path / "stats.pkl")
    assert not (tmp_path / "ran").exists()


def test_keyed_columns_keep_their_keys():
    data = expert_data(steps=30, keyed=True)
    rows = load(data, Spaces.of(make_slider({"keyed": True})))
    assert_witnessed(rows, log_of(data))
    assert "previous_observations/desired_goal" in flat_columns(rows.columns())
