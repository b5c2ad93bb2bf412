"""`remove`, `rename`, `merge` and `rollback`."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from support import (
    QUICK,
    TINY,
    another_process,
    at_steps,
    cli,
    cli_json,
    expert_data,
    exploring,
    logged,
    make_slider,
    python,
)

from blast_agent import BlastCallback, BlastError, Memory


def dump(folder):
    with closing(sqlite3.connect(folder / "catalog.sqlite")) as connection:
        return "\n".join(connection.iterdump())


def tags(folder):
    return {tag for run in (folder / "tensorboard").iterdir() for tag in logged(run)}


def files(folder):
    return {file.name for file in (folder / "arrays").iterdir()}


@pytest.fixture
def recorded(tmp_path):
    """Two tasks with curves, an archive and trials, and a policy after each."""
    model = exploring()
    for name in ("first", "second"):
        options = {"archive": True, "trials": 2, "prune": 0.5, "eval_every": 100, **TINY}
        callback = BlastCallback(tmp_path / "run", name, eval_env=make_slider, **options)
        model.learn(300, callback, reset_num_timesteps=False)
        callback.memory.wait()
    return callback.memory


def test_remove_leaves_no_trace_of_a_task_but_in_exports(recorded, tmp_path):
    recorded.export(recorded.path / "export", ["hdf5"])
    before, last_id = files(recorded.path), recorded.policy().id
    assert "second" in dump(recorded.path) and "retention/second" in tags(recorded.path)
    assert last_id in recorded.remove("Second")
    assert "second" not in dump(recorded.path).replace("seconds", "") + str(tags(recorded.path))
    assert "retention/first" in tags(recorded.path)
    assert len(before - files(recorded.path)) >= 3  # its pool, its archive and its policy
    assert (recorded.path / "export/buffer.hdf5").exists()
    assert recorded.policy().tasks == ("first",)
    assert recorded.retrain(force=True).policy.id > last_id

    recorded.remove("first")
    assert (recorded.status()["policies"], files(recorded.path)) == ([], set())
    assert recorded.add(expert_data(discrete=True), name="first", **TINY).revision == 1


def test_the_policy_after_a_removal_owes_nothing_to_earlier_ones(tmp_path):
    memory = Memory(tmp_path, make_slider)
    for name in "abcde":
        memory.add(expert_data(steps=300, seed=ord(name)), name=name, task_params={}, **TINY)
        if name == "c":
            memory.retrain()
    memory.remove("e")
    after_removal, from_scratch = memory.policy(), memory.retrain(force=True).policy
    assert (after_removal.arrays["weight1"] == from_scratch.arrays["weight1"]).all()


def test_a_pending_task_can_be_removed_but_not_one_that_is_being_learned(tmp_path):
    def broken(rows, agent, rng):
        raise RuntimeError("no")

    memory, model = Memory(tmp_path), exploring()

    def remove_now():
        with pytest.raises(BlastError, match="is being learned"):
            memory.remove("a")

    model.learn(60, BlastCallback(tmp_path, "a", retrain="never", **TINY))
    callback = BlastCallback(tmp_path, "a", retrain="never", heuristics=[broken], **TINY)
    model.learn(60, [callback, at_steps(model, {30: remove_now})])
    assert memory.status()["pending"] and memory.problems
    with pytest.raises(BlastError, match="pending rows"):
        memory.rename("a", "b")
    memory.remove("a")
    assert (memory.status()["pending"], memory.problems, memory.tasks) == ([], [], [])


def test_rename_changes_the_name_everywhere_and_nothing_else(recorded):
    before, policy = recorded.status(), recorded.policy()
    recorded.rename("first", " moon/λ ")
    after = recorded.status()
    before.pop("bytes"), after.pop("bytes")
    assert json.loads(json.dumps(before).replace('"first"', '"moon/λ"')) == after
    assert "first" not in dump(recorded.path) + str(tags(recorded.path))
    assert {"retention/moon/λ", "scores/moon/λ/coverage"} <= tags(recorded.path)
    seen = np.array([4.0, 20.0])
    renamed = recorded.policy().for_task("moon/λ")
    assert renamed.predict(seen)[0] == policy.for_task("first").predict(seen)[0]
    assert set(recorded.evaluate()["memory_policy"]["returns"]) == {"moon/λ", "second"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["remove", "ahed"], "did you mean 'ahead'"),
        (["rename", "ahead", "Reversed"], "already a task 'reversed'"),
        (["rename", "ahead", " "], "printable characters"),
        (["rollback", "7"], "the ids are 1"),
        (["merge", "nowhere"], "is not a run folder"),
        (["merge", "run"], "with itself"),
    ],
)
def test_bad_input_changes_nothing(memory, tmp_path, arguments, message):
    before = dump(memory.path)
    assert message in cli(arguments[0], "run", *arguments[1:], status=2, cwd=tmp_path).stderr
    assert dump(memory.path) == before


def test_merge_joins_memories_and_names_every_clash(tmp_path):
    for folder, seed in (("here", 0), ("there", 1)):
        with another_process(), Memory(tmp_path / folder) as memory:
            for name, gain in ((folder, 1 - 2 * seed), ("a", 1), ("b", 1)):
                data = expert_data(gain, seed=seed)
                data["actions"] = data["actions"].clip(0.5 * seed - 1, 2.5 + 0.5 * seed)
                memory.add(data, name=name, task_params={"gain": gain}, archive=True, **QUICK)
    assert (
        "both memories have 'a', 'b'"
        in cli("merge", "here", "there", status=2, cwd=tmp_path).stderr
    )
    here, there = Memory(tmp_path / "here", make_slider), Memory(tmp_path / "there")
    for name in "ab":
        there.remove(name), here.remove(name)
    before, rows = dump(there.path), there.transitions()
    assert cli_json("merge", "here", "there", cwd=tmp_path)["merged"] == ["there"]
    assert (here.merge(there), dump(there.path)) == ([], before)
    shutil.rmtree(there.path)
    assert (here.transitions("there").local_actions == rows.local_actions).all()
    here.policy()
    assert here.status()["memory_policy"]["retention"] > 0.85


def test_merge_refuses_other_spaces_and_can_begin_a_memory(memory, tmp_path):
    other = Memory(tmp_path / "other")
    other.add(expert_data(discrete=True), name="discrete", **TINY)
    with pytest.raises(BlastError, match="mismatched spaces"):
        memory.merge(other)
    assert Memory(tmp_path / "new").merge(memory.path) == ["ahead", "reversed"]
    assert len(Memory(tmp_path / "new").transitions()) == len(memory.transitions())


def test_a_rollback_lasts_until_the_rows_change(memory):
    good = memory.policy()
    memory.add(expert_data(seed=1), name="ahead", **TINY)
    assert memory.retrain(**TINY).policy.id == 2
    status = cli_json("rollback", memory.path, 1)
    assert [(one["id"], one["promoted"]) for one in status["policies"]] == [(1, True), (2, False)]
    assert "and a rollback chose it" in cli("status", memory.path).stdout
    assert (memory.policy().arrays["weight0"] == good.arrays["weight0"]).all()
    assert memory.evaluate()["memory_policy"]["id"] == 1
    memory.add(expert_data(seed=2), name="ahead", **TINY)
    assert memory.policy().id == 3


# Dies as `kill -9` would, just before the SQL statement with the given number.
KILLED = """
import os, shutil, signal, sqlite3, sys
from blast_agent import Memory

source, scratch, call = sys.argv[1:]
connect = sqlite3.connect
for number in range(1000):
    shutil.copytree(source, f"{scratch}/{number}")
    if not (child := os.fork()):
        statements = []

        def count(sql):
            if not sql.startswith(("SELECT", "PRAGMA")) and sql != "BEGIN":
                statements.append(sql)
                if len(statements) > number:
                    os.kill(os.getpid(), signal.SIGKILL)

        def traced(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.set_trace_callback(count)
            return connection

        sqlite3.connect = traced
        eval(call, {"memory": Memory(f"{scratch}/{number}")})
        os._exit(0)
    if not os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
        sys.exit(status)
"""


@pytest.mark.parametrize(
    "call", ["remove('ahead')", "rename('ahead', 'x')", "merge({other!r})", "rollback(1)"]
)
def test_each_is_atomic_under_kill(memory, tmp_path, call):
    memory.retrain(force=True, **TINY)
    Memory(tmp_path / "other").add(expert_data(steps=300), name="other", **TINY)
    scratch = tmp_path / "killed"
    scratch.mkdir()
    call = f"memory.{call}".format(other=str(tmp_path / "other"))
    python("-c", KILLED, memory.path, scratch, call)
    folders = sorted(scratch.iterdir(), key=lambda folder: int(folder.name))
    outcomes = [dump(folder) for folder in folders]
    assert len(folders) > 4
    assert set(outcomes) == {dump(memory.path), outcomes[-1]} and outcomes[0] != outcomes[-1]
    for folder in folders:
        killed = Memory(folder)
        assert len(killed.transitions()) == sum(task.rows_kept for task in killed.tasks)
        assert all(killed.policy(one["id"]).tasks for one in killed.status()["policies"])
