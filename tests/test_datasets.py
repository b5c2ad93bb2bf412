"""Datasets as people have them give the rows of the tidy dataset, or a message with the cause."""

import csv
import shutil
import warnings

import d3rlpy
import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow
import pytest
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from pyarrow import parquet
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from support import QUICK, TINY, cli_json, expert_data, make_slider, steered

from blast_agent import BlastCallback, BlastError, Memory
from blast_agent.data.columns import infer_spaces, to_transitions
from blast_agent.data.datasets import read_dataset
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import each, flat_columns, rows_of
from blast_agent.store.folder import RunFolder

SPACES = Spaces.of(make_slider())
LONGEST_MESSAGE = 400


def whole_episodes(seed=0, steps=400, **kind):
    """Episodes of 20 steps, but for the second, which falls after 7."""
    data = expert_data(steps=steps + 20, seed=seed, **kind)
    data["terminals"][26] = True
    return rows_of(data, np.r_[0:27, 40 : steps + 20])


DATA = whole_episodes()
ENDS = DATA["terminals"] | DATA["timeouts"]
STARTS = np.roll(ENDS, 1)
EPISODES = np.cumsum(STARTS) - 1
STEPS = np.arange(len(ENDS)) - np.flatnonzero(STARTS)[EPISODES]
LOGS = [whole_episodes(seed) for seed in range(4)]
SHUFFLE = np.random.default_rng(0).permutation(len(ENDS))


def load(source, spaces=SPACES, time_limit=None, **options):
    return to_transitions(read_dataset(source, **options).columns, spaces, time_limit)


def without(data, *names):
    return {name: column for name, column in data.items() if name not in names}


def assert_same_rows(rows, expected):
    for name, column in flat_columns(expected.columns()).items():
        np.testing.assert_allclose(flat_columns(rows.columns())[name], column, 0, 1e-5, True, name)


def assert_refused(source, cause, **options):
    with pytest.raises(BlastError, match=cause) as refusal:
        load(source, **options)
    assert len(str(refusal.value)) < LONGEST_MESSAGE


def episodes_of(data):
    return [rows_of(data, number == EPISODES) for number in range(EPISODES.max() + 1)]


CLEAN = load(DATA)


# Names


@pytest.mark.parametrize(
    "names",
    [
        "obs action reward next_obs terminated truncated",
        "observation acts rews new_obs terminations truncations",
        "State Action Reward Next-State Terminal TimeLimit.truncated",
    ],
)
def test_other_names_give_the_same_rows(names):
    assert_same_rows(load(dict(zip(names.split(), DATA.values(), strict=True))), CLEAN)


@pytest.mark.parametrize("time_limit", [None, 20])
@pytest.mark.parametrize("missing", [(), ("next_observations",)])
@pytest.mark.parametrize(
    "flags",
    [
        {"dones": ENDS, "timeouts": DATA["timeouts"]},
        {"episode_terminals": ENDS, "terminals": DATA["terminals"]},
        {"done": ENDS, "terminated": DATA["terminals"], "truncated": DATA["timeouts"]},
        {"dones": ENDS},
    ],
)
def test_dones_are_split_into_falls_and_time_limits(flags, missing, time_limit):
    data = without(DATA, *missing)
    rows = load(without(data, "terminals", "timeouts") | flags, time_limit=time_limit)
    assert_same_rows(rows, load(data))


@pytest.mark.parametrize(
    "labels",
    [
        {"episode_starts": STARTS},
        {"episode_id": EPISODES, "terminals": DATA["terminals"]},
        {"step": STEPS, "terminals": DATA["terminals"]},
    ],
)
def test_labels_end_episodes(labels):
    data = without(DATA, "next_observations")
    rows = load(without(data, "terminals", "timeouts") | labels)
    assert_same_rows(rows[:-19], load(data)[:-19])  # nothing says that the last one is whole


def test_a_simulators_state_beside_the_observations_is_extra():
    assert_same_rows(
        load(DATA | {"states": np.zeros((len(ENDS), 9)), "obs": DATA["observations"]}), CLEAN
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (DATA | {"next_obs": DATA["observations"]}, "'next_observations' and 'next_obs' both mean"),
        (DATA | {"truncated": ~DATA["timeouts"]}, "both mean timeouts"),
        (DATA | {"dones": DATA["timeouts"]}, "disagree at row 26"),
        (without(DATA, "terminals"), "no 'terminals'.*'dones'"),
        ({f"column{number}": ENDS for number in range(5000)}, "no 'observations'.*4,992 more"),
    ],
)
def test_unclear_columns_are_refused_briefly(data, cause):
    assert_refused(data, cause)


def test_an_npz_may_hold_objects_and_scalars(tmp_path):
    extras = {"config": {"lr": 1}, "notes": [None, "x"], "seed": 3, "episodes": 20, "env": "Slider"}
    np.savez(tmp_path / "log.npz", **DATA, **extras)
    assert_same_rows(load(tmp_path / "log.npz"), CLEAN)
    np.savez(tmp_path / "bad.npz", **DATA | {"actions": np.array([None] * len(ENDS))})
    assert_refused(tmp_path / "bad.npz", "actions is not an array of numbers")


# Tables


def table_of(observations=("obs_0", "obs_1"), following=("next_obs_0", "next_obs_1")):
    return {
        "note": ["text"] * len(ENDS),
        **dict(zip(observations, DATA["observations"].T, strict=True)),
        **dict(reversed(list(zip(following, DATA["next_observations"].T, strict=True)))),
        "action": DATA["actions"][:, 0],
        "action_prob": np.ones(len(ENDS)),
        "reward": DATA["rewards"],
        "terminated": DATA["terminals"],
        "truncated": DATA["timeouts"],
    }


def write_csv(path, table, **dialect):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, **dialect)
        writer.writerows([table, *zip(*table.values(), strict=True), [""] * len(table), [" "]])
    return path


@pytest.mark.parametrize(
    "table",
    [
        table_of(),
        table_of(("obs[0]", "obs[1]"), ("obs_next[0]", "obs_next[1]")),
        table_of(("State x", "State noise"), ("Next state x", "Next state noise")),
        {name: list(column) for name, column in DATA.items()},  # an array in each cell
    ],
)
def test_tables_give_the_same_rows(tmp_path, table):
    parquet.write_table(pyarrow.table(table), tmp_path / "log.parquet")
    sources = [tmp_path / "log.parquet", write_csv(tmp_path / "log.csv", table)]
    sources.append(write_csv(tmp_path / "excel.csv", table, delimiter=";"))
    sources += [write_csv(tmp_path / "log.tsv", table, delimiter="\t"), pyarrow.table(table)]
    for source in sources:
        assert_same_rows(load(source), CLEAN)


def test_numbered_columns_are_in_numerical_order():
    table = {f"obs_{number}": [number] * 2 for number in sorted(range(12), key=str)}
    table |= {"action": [0, 1], "reward": [0, 0], "done": [0, 1]}
    columns = read_dataset(pyarrow.table(table)).columns
    assert columns["observations"][0].tolist() == list(range(12))
    assert infer_spaces(columns).action_count == 2


def test_keyed_observations_in_a_table(tmp_path):
    data, spaces = whole_episodes(keyed=True), Spaces.of(make_slider({"keyed": True}))
    table = {name: column.ravel() for name, column in flat_columns(data).items()}
    assert_same_rows(load(write_csv(tmp_path / "log.csv", table), spaces), load(data, spaces))


@pytest.mark.parametrize(
    ("table", "dialect", "cause"),
    [
        (table_of(), {"delimiter": "|"}, "commas, semicolons or tabs"),
        (table_of() | {"reward": ["1", "", *DATA["rewards"][2:]]}, {}, "'reward' is empty.*row 1"),
        (table_of() | {"reward": ["1,5", *DATA["rewards"][1:]]}, {}, "'reward'.*plain.*1,5"),
        ({name: [] for name in table_of()}, {}, "no rows"),
        (table_of(("obs_0", "obs_2")), {}, "lacks a numbered column"),
        (table_of() | {"Reward": DATA["rewards"]}, {}, "'Reward' twice"),
    ],
)
def test_bad_tables_are_refused_briefly(tmp_path, table, dialect, cause):
    assert_refused(write_csv(tmp_path / "log.csv", table, **dialect), cause)


def test_a_csv_is_added_from_the_command_line(tmp_path):
    log = write_csv(tmp_path / "log.csv", table_of())
    flags = ["--name", "a", "--cloning-updates", 5, "--updates", 2, "--restarts", 0]
    (task,) = cli_json("add", tmp_path / "run", log, *flags)["tasks"]
    assert task["rows_seen"] == len(CLEAN)


# Episode by episode


@pytest.mark.parametrize("prefix", ["episode_", "data/demo_"])
def test_a_group_for_each_episode(tmp_path, prefix):
    arrays = {}
    for number, episode in enumerate(episodes_of(without(DATA, "timeouts"))):
        arrays |= {f"{prefix}{number}/{name}": column for name, column in episode.items()}
    np.savez(tmp_path / "log.npz", **arrays)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(arrays | {"metadata/version": 1})
    for name in ("log.npz", "log.hdf5"):
        assert_same_rows(load(tmp_path / name), CLEAN)
    assert_refused(without(arrays, f"{prefix}11/rewards"), "_11 has no 'rewards'")


def test_a_list_of_episodes_with_their_last_observations():
    episodes = episodes_of(DATA)
    for episode in episodes:
        last = episode.pop("next_observations")[-1:]
        episode["observations"] = np.vstack([episode["observations"], last])
    assert_same_rows(load(episodes), CLEAN)


def test_d3rlpys_dataset_and_its_file(tmp_path):
    data = without(DATA, "next_observations")
    dataset = d3rlpy.dataset.MDPDataset(**data)
    with (tmp_path / "log.h5").open("w+b") as file:
        dataset.dump(file)
    for source in (dataset, tmp_path / "log.h5"):
        assert_same_rows(load(source), load(data))


def test_minaris_file_in_its_folder_and_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        EpisodeBuffer(
            observations=np.vstack([episode["observations"], episode["next_observations"][-1:]]),
            actions=episode["actions"],
            rewards=episode["rewards"].tolist(),
            terminations=episode["terminals"].tolist(),
            truncations=episode["timeouts"].tolist(),
        )
        for episode in episodes_of(DATA)
    ]
    env = make_slider()
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "x-v0", buffers, observation_space=env.observation_space, action_space=env.action_space
        )
    file = tmp_path / "x-v0/data/main_data.hdf5"
    assert read_dataset(file).spaces == SPACES
    for source in (file, file.parent, shutil.copy(file, tmp_path)):
        assert_same_rows(load(source), CLEAN)


# Order


def side_by_side(logs, axis=1):
    return each(lambda *columns: np.stack(columns, axis), *logs)


def interleaved(logs):
    return each(lambda array: array.reshape(-1, *array.shape[2:]), side_by_side(logs))


def in_turn(logs):
    return load(each(lambda *columns: np.concatenate(columns), *logs))


def read_twice(data, deviation):
    noise = np.random.default_rng(0).normal(0, deviation, data["observations"].shape)
    return data | {"next_observations": data["next_observations"] + noise}


@pytest.mark.parametrize("missing", [(), ("next_observations",)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("env_count", [1, 4])
def test_arrays_with_an_axis_of_environments(env_count, axis, missing):
    logs = [without(log, *missing) for log in LOGS[:env_count]]
    columns = read_dataset(side_by_side(logs, axis)).columns
    assert infer_spaces(columns).parts == SPACES.parts
    assert_same_rows(load(columns), in_turn(logs))


@pytest.mark.parametrize("missing", [(), ("timeouts",)])
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_interleaved_rows_are_told_apart(noise, missing):
    logs = [read_twice(log, noise) for log in LOGS]
    rows, clean = load(without(interleaved(logs), *missing)), in_turn(logs)
    np.testing.assert_equal(rows.observations, clean.observations)
    np.testing.assert_equal(rows.steps, clean.steps)


def test_interleaved_rows_without_next_observations_need_their_environment():
    logs = [without(log, "next_observations") for log in LOGS]
    assert_refused(interleaved(logs), "4 environments, interleaved")
    envs = np.tile(["a", "b", "c", "d"], len(ENDS))
    assert_same_rows(load(interleaved(logs) | {"env": envs}), in_turn(logs))


@pytest.mark.parametrize(
    "data",
    [DATA, read_twice(DATA, 1e-3), without(DATA, "timeouts"), without(DATA, "next_observations")],
)
def test_shuffled_rows_are_sorted_by_their_labels_or_refused(data):
    assert_refused(rows_of(data, SHUFFLE), "shuffled", time_limit=20)
    labelled = data | {"episode": EPISODES, "step": STEPS}
    assert_same_rows(load(rows_of(labelled, SHUFFLE)), load(labelled))
    np.testing.assert_equal(load(labelled).steps, load(data).steps)


def test_rows_of_two_logs_mixed_irregularly_are_refused():
    turns = np.argsort(
        np.argsort(np.random.default_rng(0).permutation([0, 1] * len(ENDS)), stable=True)
    )
    joined = each(lambda *columns: np.concatenate(columns), *LOGS[:2])
    assert_refused(rows_of(joined, turns), "shuffled or interleaved")


def test_joined_logs_may_repeat_their_episode_numbers():
    logs = [log | {"episode": EPISODES, "step": STEPS} for log in LOGS]
    assert_same_rows(in_turn(logs), in_turn(LOGS))


@pytest.mark.parametrize("missing", [(), ("timeouts",)])
@pytest.mark.parametrize("deviation", [1e-6, 1e-2])
def test_noisy_sensors_do_not_end_episodes(deviation, missing):
    rows = load(without(read_twice(DATA, deviation), *missing))
    np.testing.assert_equal(rows.episodes, CLEAN.episodes)
    np.testing.assert_equal(rows.episode_returns[:-20], CLEAN.episode_returns[:-20])


def test_a_sensor_that_flickers_now_and_then_does_not_end_episodes():
    flicker = 1e-3 * (np.arange(len(ENDS)) % 9 == 0)[:, None]
    rows = load(DATA | {"next_observations": DATA["next_observations"] + flicker})
    np.testing.assert_equal(rows.episode_returns, CLEAN.episode_returns)


@pytest.mark.parametrize(("mode", "rows_each"), [("NextStep", 20), ("SameStep", 19)])
def test_a_vector_environments_resets_are_not_transitions(mode, rows_each):
    makers = [lambda: gym.make("MountainCarContinuous-v0", max_episode_steps=20)] * 4
    envs, log = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode(mode)), []
    seen, _ = envs.reset(seed=0)
    for _ in range(210):
        actions = np.ones((4, 1), np.float32)
        following, rewards, terminated, truncated, _ = envs.step(actions)
        log.append((seen, actions, rewards, following, terminated, truncated))
        seen = following
    columns = dict(zip(DATA, map(np.array, zip(*log, strict=True)), strict=True))
    rows = load(columns, Spaces.of(makers[0]()))
    assert np.bincount(rows.episodes)[:9].tolist() == [rows_each] * 9
    position, speed = rows.next_observations.T
    assert position == pytest.approx(rows.observations[:, 0] + speed, abs=1e-6)


def test_an_episode_that_lacks_a_row_has_no_return():
    rows = load(rows_of(DATA, np.arange(len(ENDS)) != 10))
    assert np.isnan(rows.episode_returns[:19]).all()
    np.testing.assert_equal(rows.episode_returns[19:], CLEAN.episode_returns[20:])


# Actions


def test_the_range_of_actions_is_that_of_the_data():
    actions = np.stack([np.linspace(20, 24, len(ENDS)), np.full(len(ENDS), 7.0)], 1)
    spaces = infer_spaces(DATA | {"actions": actions})
    assert spaces.action_low == pytest.approx((20, 7), abs=1e-3)
    assert spaces.action_high == pytest.approx((24, 7), abs=1e-3)
    assert spaces.decode_actions(spaces.encode_actions(actions)) == pytest.approx(actions)
    real = spaces.updated(action_low=(0, 7), action_high=(24, 8), actions_inferred=False)
    spaces.require(real, "the environment")


def test_negative_integers_are_not_taken_for_discrete_actions(tmp_path):
    data = DATA | {"actions": np.arange(len(ENDS)) % 5 - 2}
    with pytest.raises(BlastError, match="integers from -2 to 2"):
        Memory(tmp_path).add(data, name="a", **TINY)
    env = gym.wrappers.RescaleAction(make_slider(), np.float32(-2), np.float32(2))
    Memory(tmp_path).add(data, name="a", env=env, prune=0, **TINY)
    assert Memory(tmp_path).transitions().actions.ravel().tolist() == data["actions"].tolist()


def stored_spaces(memory):
    with RunFolder(memory.path).read() as catalog:
        return catalog.spaces


def probe_actions(memory, task):
    probes = memory.transitions(task).probe_actions
    return stored_spaces(memory).decode_actions(probes.reshape(-1, probes.shape[2]) / 127)


@pytest.fixture
def narrow(tmp_path):
    """A memory of a log whose actions stayed within 0 to 1.5 of the slider's -1 to 3."""
    memory = Memory(tmp_path / "narrow")
    memory.add(
        DATA | {"actions": DATA["actions"].clip(0, 1.5)},
        name="log",
        **TINY | {"cloning_updates": 100},
    )
    return memory


WIDENINGS = {
    "data": lambda memory: memory.add(DATA, name="b", **TINY),
    "env": lambda memory: memory.add(DATA, name="b", env=make_slider, **TINY),
    "agent": lambda memory: memory.add(DATA, name="b", agent=steered(), **TINY),
    "callback": lambda memory: steered().learn(
        40, BlastCallback(memory.path, "b", retrain="demand", **TINY)
    ),
    "initialise": lambda memory: memory.initialise(steered(), updates=1),
}


@pytest.mark.parametrize("by", WIDENINGS)
def test_wider_actions_leave_policies_and_probes_as_they_were(narrow, by):
    seen, policy = DATA["observations"], narrow.policy()
    probes = probe_actions(narrow, "log")
    WIDENINGS[by](narrow)
    assert narrow.tasks[0].revision == 1
    spaces = stored_spaces(narrow)
    assert (spaces.action_low, spaces.action_high) == ((-1,), (3,))
    assert spaces.actions_inferred == (by == "data")
    np.testing.assert_equal(narrow.policy(policy.id).predict(seen)[0], policy.predict(seen)[0])
    assert probes.size and probe_actions(narrow, "log") == pytest.approx(probes, abs=0.01)
    assert narrow.retrain(force=True).policy.spaces == spaces


def test_extending_a_task_with_wider_actions_keeps_its_probes(narrow):
    def by_observation():
        rows = narrow.transitions("log")
        actions = probe_actions(narrow, "log").reshape(len(rows), -1)
        return dict(zip(map(bytes, rows.observations), actions[:, 0], strict=True))

    before = by_observation()
    short_episodes = np.arange(len(LOGS[1]["rewards"])) % 10 == 9  # so the earlier labels stay
    narrow.add(LOGS[1] | {"timeouts": short_episodes}, name="log", **TINY)
    after = by_observation()
    shared = before.keys() & after.keys()
    assert shared and max(abs(before[key] - after[key]) for key in shared) < 0.01


def test_a_model_with_wider_actions_is_taught_in_its_own_range(narrow):
    model = SAC(
        "MlpPolicy", make_slider(), buffer_size=999, policy_kwargs={"net_arch": [32]}, seed=0
    )
    narrow.initialise(model, updates=300)
    rows = narrow.transitions()
    taught = model.predict(rows.observations, deterministic=True)[0]
    assert abs(taught.mean() - narrow.policy().act_on(rows).mean()) < 0.1
    assert taught.max() < 2


def test_bounds_that_exclude_the_data_are_refused_and_real_ones_never_widen(narrow):
    before = stored_spaces(narrow)
    env = gym.wrappers.RescaleAction(make_slider(), np.float32(0), np.float32(1))
    with pytest.raises(BlastError, match="or a wider range of actions"):
        narrow.add(DATA | {"actions": DATA["actions"].clip(0, 1)}, name="b", env=env, **TINY)
    with pytest.raises(BlastError, match="gave shape"):
        narrow.add(DATA, name="b", heuristics=lambda rows, agent, rng: [1], **TINY)
    assert stored_spaces(narrow) == before
    narrow.add(DATA, name="b", env=make_slider, **TINY)
    with pytest.raises(BlastError, match="outside"):
        narrow.add(DATA | {"actions": DATA["actions"] * 2}, name="c", **TINY)


def test_a_discrete_action_that_the_first_log_never_took(tmp_path):
    data, memory = whole_episodes(discrete=True), Memory(tmp_path)
    memory.add(data | {"actions": data["actions"].clip(0, 1)}, name="a", **TINY)
    probes, actions = probe_actions(memory, "a"), memory.policy().predict(data["observations"])[0]
    memory.add(data, name="b", **TINY)
    np.testing.assert_equal(probe_actions(memory, "a"), probes)
    np.testing.assert_equal(memory.policy(1).predict(data["observations"])[0], actions)
    assert memory.policy().spaces.action_count == 3


@pytest.mark.parametrize(
    ("bounds", "stored", "scaled_actions", "expected"),
    [
        ((-2, 2), (-2, 2), None, (-2, 2)),
        ((-0.4, 0.4), (-0.4, 0.4), None, (-0.4, 0.4)),
        ((0, 1), (0, 1), None, (0, 1)),
        ((-2, 2), (-1, 1), None, (-2, 2)),
        ((20, 24), (0, 0.5), None, (22, 23)),
        ((-2, 2), (-0.5, 0.5), None, "may or may not be scaled"),
        ((-2, 2), (-0.5, 0.5), True, (-1, 1)),
        ((-2, 2), (-1, 1), False, (-1, 1)),
        ((-2, 2), (-3, 3), None, r"\[-3.\], are outside"),
        ((-2, 2), (-2, 2), True, "from -2 to 2, which are not within"),
    ],
)
def test_replay_buffers_filled_by_hand(bounds, stored, scaled_actions, expected):
    buffer = ReplayBuffer(999, make_slider().observation_space, Box(*bounds, (1,)))
    for row, action in enumerate(np.linspace(*stored, 40)):
        step = rows_of(DATA, [row])
        seen, following = step["observations"], step["next_observations"]
        buffer.add(seen, following, np.array([action]), step["rewards"], ENDS[[row]], [{}])
    options = {"spaces": Spaces.of(buffer), "scaled_actions": scaled_actions}
    if isinstance(expected, str):
        assert_refused(buffer, expected, **options)
    else:
        assert load(buffer, **options).actions[[0, -1], 0] == pytest.approx(expected)


# Exports


@pytest.fixture
def exported(memory, tmp_path):
    memory.export(tmp_path / "out", ["hdf5"])
    return tmp_path / "out/buffer.hdf5"


def test_an_export_gives_its_tasks_back(memory, exported, tmp_path):
    copy = Memory(tmp_path / "copy", make_slider)
    copy.add(exported, name="all", **QUICK)
    for original, task in zip(memory.tasks, copy.tasks, strict=True):
        for field in ("name", "params", "rows_seen", "rows_kept", "reference", "learned"):
            assert getattr(task, field) == getattr(original, field)
        assert_same_rows(copy.transitions(task.name), memory.transitions(task.name))
    assert copy.policy().spaces == SPACES
    assert min(r["normalised"] for r in copy.status()["memory_policy"]["returns"].values()) > 0.8


def test_an_export_is_pruned_again_only_on_request(exported, tmp_path):
    copy = Memory(tmp_path / "copy")
    copy.add(exported, name="all", keep=30, **TINY)
    assert [(t.name, t.rows_kept) for t in copy.tasks] == [("ahead", 30), ("reversed", 30)]


def test_an_export_without_records_keeps_its_tasks_and_rows(memory, exported, tmp_path):
    with h5py.File(exported, "a") as file:  # as 0.3.0 wrote it
        del file.attrs["records"], file.attrs["spaces"], file["probe_actions"]
    copy = Memory(tmp_path / "copy")
    copy.add(exported, name="all", **TINY)
    assert [task.name for task in copy.tasks] == ["ahead", "reversed"]
    np.testing.assert_equal(copy.transitions().actions, memory.transitions().actions)


def test_a_fault_in_any_task_of_an_export_adds_none(exported, tmp_path):
    copy = Memory(tmp_path / "copy")
    with pytest.raises(BlastError, match="holds the tasks 'ahead', 'reversed'"):
        copy.add(exported, name="all", env=make_slider, **TINY)
    with h5py.File(exported, "a") as file:
        file["actions"][-1] = 99
    with pytest.raises(BlastError, match="outside"):
        copy.add(exported, name="all", **TINY)
    assert not RunFolder(copy.path).exists() or not copy.tasks


def test_transitions_can_be_added_as_they_are():
    assert_same_rows(load(CLEAN[::3]), CLEAN[::3])
