import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stable_baselines3 import SAC
from support import ROOT, TINY, cli, expert_data, make_slider

from blast_agent import BlastCallback, BlastError, Memory, compare
from blast_agent.core.commit import consolidate_to_files
from blast_agent.core.experience import Experience, Revision
from blast_agent.core.local_policy import Snapshot
from blast_agent.data.columns import to_transitions
from blast_agent.data.spaces import Spaces
from blast_agent.selection.agent import Agent
from blast_agent.selection.methods import resolve
from blast_agent.selection.probes import labelled_states
from blast_agent.selection.weights import Weights
from blast_agent.store.arrays import ArrayFiles
from blast_agent.store.folder import RunFolder
from blast_agent.store.migrations import FORMAT_VERSION
from blast_agent.store.records import Task

SPACES = Spaces.of(make_slider())
ROWS = to_transitions(expert_data(steps=200), SPACES)


@given(
    st.dictionaries(
        st.text("ab/ '", min_size=1),
        arrays.arrays(st.sampled_from(["f4", "i8", "u1", "?"]), arrays.array_shapes(min_side=0)),
        min_size=1,
    )
)
def test_arrays_come_back_as_they_went_in(columns):
    with tempfile.TemporaryDirectory() as directory:
        files = ArrayFiles(Path(directory))
        np.testing.assert_equal(files.load(files.save(columns), "them"), columns)


@given(st.lists(st.integers(0, 199)), st.integers(1, 2000))
def test_rows_that_are_read_lazily_are_those_that_were_saved(positions, bytes_per_read):
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr("blast_agent.store.arrays._BYTES_PER_READ", bytes_per_read)
        files, index = ArrayFiles(Path(directory)), np.array(positions, int)
        loaded = files.load_rows(files.save_rows(ROWS), "them")[index].in_memory()
    np.testing.assert_equal(loaded.columns(), ROWS[index].columns())


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=3),
    st.fixed_dictionaries({"prune": st.floats(0, 0.999)})
    | st.fixed_dictionaries({"keep": st.integers(1, 99)}),
    st.floats(1, 9),
    st.integers(0, 9),
)
def test_any_series_of_revisions_keeps_its_budget_of_distinct_rows(sizes, budget, pool, seed):
    """Through the store, with the same rows from the same seed."""
    options = {"pool": pool, "seed": seed, "heuristics": [lambda rows, *_: rows.rewards], **budget}

    def agent(spaces, device):
        return Agent(spaces, lambda seen, _: seen[:, :1] * 0, critic=object())

    def kept_rewards():
        earlier, start = None, 0
        with (
            tempfile.TemporaryDirectory() as directory,
            RunFolder(Path(directory)).write() as catalog,
        ):
            for size in sizes:
                rows, start = ROWS[start : start + size], start + size
                experience = Experience(
                    Task(name="a"), SPACES, *resolve(options), rows, [Snapshot(0, agent)]
                )
                saved = consolidate_to_files(
                    replace(experience, earlier=earlier), Weights(), catalog.arrays
                )
                catalog.put_task(saved.record, saved.kept)
                (task,) = catalog.tasks
                earlier = Revision(task, catalog.pool(task), catalog.kept(task))
            return catalog.kept_rows(task).rewards.tolist()

    kept, seen = kept_rewards(), sum(sizes)
    expected = budget.get("keep") or sum(max(1, round(n * (1 - budget["prune"]))) for n in sizes)
    assert len(set(kept)) == len(kept) == min(expected, seen)
    assert set(kept) <= set(ROWS.rewards[:seen].tolist())
    assert kept == kept_rewards()


def test_the_same_steps_twice_leave_no_duplicates(tmp_path):
    memory = Memory(tmp_path)
    for steps in (60, 100):
        memory.add(expert_data(steps=steps), name="a", env=make_slider, prune=0.0, **TINY)
    assert sorted(memory.transitions().rewards) == sorted(ROWS.rewards[:100])


def test_format_1_opens_whole(tmp_path):
    memory = Memory(shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "run"))
    status = memory.status()
    assert [(t.name, t.rows_seen, t.rows_kept) for t in memory.tasks] == [
        ("earth", 200, 20),
        ("moon", 200, 20),
    ]
    assert (status["format"], status["steps"], len(status["trials"])) == (1, 400, 1)
    assert memory.transitions().rewards.sum() == pytest.approx(-288.3453)
    assert memory.policy().predict(np.array([0.6, 0.8, -1.0]))[0] == pytest.approx(
        [-0.81527], abs=1e-4
    )
    assert list(memory.evaluate(episodes=2)["memory_policy"]["returns"]) == ["earth", "moon"]
    cli(
        "run", ROOT / "tests/fixtures/format1.toml", "--out", memory.path, "--resume", "--cycles", 2
    )
    assert [task.revision for task in memory.tasks] == [2, 2]
    assert memory.status()["format"] == FORMAT_VERSION


def test_format_2_opens_whole(tmp_path):
    memory = Memory(shutil.copytree(ROOT / "tests/fixtures/format2", tmp_path / "run"))
    status, rows, policy = memory.status(), memory.transitions("earth"), memory.policy()
    assert (status["format"], status["budget"], status["tuning_steps"]) == (2, {"rows": 100}, 3000)
    assert status["boundaries"] == [{"began": 4500, "noticed": 5000}]
    assert [start["chosen"] for start in status["starts"]] == ["memory"]
    states, actions = labelled_states(rows, policy.spaces, memory.tasks[0].probe_spread)
    assert (np.abs(states).sum(), actions.sum()) == pytest.approx((4442.9404, -284.3928))
    action, state = policy.predict(np.array([0.6, 0.8, -1.0]))
    assert (*action, *policy.believed(state)["moon"]) == pytest.approx((-0.6606, 0.6384), abs=1e-3)
    cli("run", ROOT / "tests/fixtures/format2.toml", "--out", memory.path, "--resume")
    assert memory.retrain(force=True).policy.id == 3


def test_format_3_opens_whole(tmp_path):
    memory = Memory(shutil.copytree(ROOT / "tests/fixtures/format3", tmp_path / "run"))
    assert memory.transitions().rewards.sum() == pytest.approx(-257.88663)
    seen = np.array([0.6, 0.8, -1.0])
    for policy, wanted in [(memory.policy(1), 0.3045), (memory.policy(2), -0.5398)]:
        action, state = policy.predict(seen * 1.01, policy.predict(seen)[1])
        assert action == pytest.approx([wanted], abs=1e-3)
    assert policy.believed(state)["moon"] == pytest.approx([0.9434], abs=1e-3)
    cli(
        "run", ROOT / "tests/fixtures/format3.toml", "--out", memory.path, "--resume", "--cycles", 2
    )
    results = compare(memory.path, tmp_path / "c", ["unpruned", "actors"], seeds=[0])
    assert list(results["seeds"][0]["matrix"]) == ["earth", "moon"]
    assert results["seeds"][0]["measures"]["row_bytes"] > memory.status()["bytes"]["pools"]


def test_a_read_only_folder_can_be_read_and_refuses_writes(trained_folder):
    with tempfile.TemporaryDirectory() as directory:
        memory = Memory(shutil.copytree(trained_folder, directory, dirs_exist_ok=True))
        before = memory.status()
        for path in [memory.path, *memory.path.rglob("*")]:
            path.chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # permissions do not bind root
        try:
            with pytest.raises(BlastError, match="cannot write"):
                memory.compact()
            assert memory.status() == before
            assert memory.policy().id == 1
        finally:
            os.seteuid(user)


def test_a_damaged_pool_does_not_cost_a_learner_its_new_rows(memory):
    (memory.path / "arrays" / f"{memory.tasks[0].pool}.safetensors").write_bytes(b"?")
    blast = BlastCallback(memory.path, "ahead", prune=0.0, retrain="never", budget=900)
    SAC("MlpPolicy", make_slider(), buffer_size=99).learn(40, blast)
    assert len(memory.transitions("ahead-4040")) == 40
    assert "damaged" in memory.problems[0]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pool", "../../elsewhere", "pattern"),
        ("name", "\x1b[2J", "printable"),
        ("rows_seen", "many", "integer"),
    ],
)
def test_a_doctored_catalog_is_refused(memory, key, value, message):
    with closing(sqlite3.connect(memory.path / "catalog.sqlite")) as connection, connection:
        connection.execute("UPDATE tasks SET record = json_set(record, ?, ?)", (f"$.{key}", value))
    with pytest.raises(BlastError, match=message):
        memory.transitions()


def test_code_that_a_folder_names_is_never_run(memory, tmp_path):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    reference = f"{tmp_path}/planted.py:f"
    with RunFolder(memory.path).write() as catalog:
        catalog.set("settings", catalog.settings.updated(pruner=reference, heuristics=[reference]))
        for task in catalog.tasks:
            changes = {"pruner": reference, "env": {"id": "planted:X-v0"}, "revision": 2}
            catalog.put_task(task.updated(**changes), catalog.kept(task))
    cli("export", memory.path, "--format", "torch,hdf5", cwd=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["arrays", "catalog.sqlite", "writer.pid"])
def test_links_out_of_the_folder_are_not_followed(memory, tmp_path, name):
    (memory.path / "writer.pid").write_text("1")
    (memory.path / name).rename(tmp_path / name)
    (memory.path / name).symlink_to(tmp_path / name)
    with pytest.raises(BlastError, match="is a link"):
        memory.compact()


def test_a_diverged_training_replaces_nothing(memory):
    with pytest.raises(BlastError, match="diverged"):
        memory.retrain(anchor=1e39, force=True, cloning_updates=1)
    assert memory.policy().id == 1


def test_steps_that_are_not_finite_are_left_out(tmp_path, caplog):
    import gymnasium as gym

    rewards = iter([1.0] * 5 + [float("nan")] + [1.0] * 14)
    env, blast = (
        gym.wrappers.TransformReward(make_slider(), lambda _: next(rewards)),
        BlastCallback(tmp_path, prune=0.0, retrain="never"),
    )
    SAC("MlpPolicy", env, buffer_size=99).learn(20, blast)
    assert blast.memory.transitions().rewards.tolist() == [1.0] * 19
    assert "left out 1 rows" in caplog.text


def test_a_folder_written_on_a_gpu_retrains_without_one(memory):
    with sqlite3.connect(memory.path / "catalog.sqlite") as sql:
        sql.execute("UPDATE policies SET record = json_set(record, '$.recipe.device', 'cuda:7')")
        sql.execute(
            "UPDATE meta SET value = json_set(value, '$.device', 'cuda:7') WHERE key = 'settings'"
        )
    assert memory.retrain(force=True).promoted
    with pytest.raises(BlastError, match="cuda:7 is not available"):
        memory.retrain(device="cuda:7")
