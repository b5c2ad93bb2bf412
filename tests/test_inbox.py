"""A finished task is on disk at once, and whatever then fails costs only its own part."""

import shutil
import sqlite3
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.torch_layers import FlattenExtractor
from support import (
    QUICK,
    TINY,
    Faulty,
    Witness,
    another_process,
    assert_witnessed,
    at_steps,
    cli,
    cli_json,
    files_limited_to,
    make_slider,
    steered,
)

from blast_agent import BlastCallback, BlastError, EnvDescription, FastSAC, Memory
from blast_agent.runtime.registry import scheduler_of

LAZY = {"retrain": "demand", "prune": 0, **TINY, "episodes": 8}


def test_a_task_is_on_disk_when_learn_or_boundary_returns(tmp_path):
    env, folder = Witness(make_slider()), tmp_path / "run"
    model, blast = steered(env), BlastCallback(folder, "a", eval_env=make_slider, **LAZY)

    def boundary():
        blast.boundary("b")
        shutil.copytree(folder, tmp_path / "at the boundary")

    model.learn(70, [blast, at_steps(model, {30: boundary})])
    shutil.copytree(folder, tmp_path / "at the end")
    assert [task.rows_seen for task in Memory(tmp_path / "at the boundary").tasks] == [30]
    copy = Memory(tmp_path / "at the end")
    rows = copy.transitions()
    assert [task.rows_seen for task in copy.tasks] == [30, 40]
    assert_witnessed(rows, env.log)
    expected = model.predict(rows.observations, deterministic=True)[0]
    assert rows.local_actions == pytest.approx(expected, abs=1e-5)
    assert [task.learned for task in copy.tasks] == [None, None]
    assert copy.policy().tasks == ("a", "b")


@pytest.mark.parametrize("described", [True, False])
def test_a_later_process_gets_the_result_that_the_first_would_have(tmp_path, described):
    def factory(params):
        return gym.make("Pendulum-v1", max_episode_steps=params["steps"])

    env = {"task_params": {"steps": 20}, "env_factory": factory}
    if described:
        env = {"eval_env": EnvDescription(id="Pendulum-v1", max_episode_steps=20)}
    with another_process():
        blast = BlastCallback(tmp_path / "run", eval_every=40, **env, **LAZY)
        FastSAC("MlpPolicy", "Pendulum-v1", buffer_size=200, seed=0).learn(130, blast)
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        (first,) = blast.memory.tasks
    assert first.local_returns
    assert Memory(tmp_path / "killed", None if described else factory).tasks == [first]


def test_a_policy_of_the_users_own_classes_leaves_its_actions(tmp_path):
    class Mine(FlattenExtractor):
        pass

    networks = {"net_arch": {"pi": [], "qf": [8]}, "features_extractor_class": Mine}
    model = steered(policy_kwargs=networks)
    model.learning_starts = 999  # so its logged actions are random ones
    with another_process():
        blast = BlastCallback(tmp_path / "run", **LAZY | QUICK)
        model.learn(400, blast)
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        own = blast.memory.transitions()
    later = Memory(tmp_path / "killed").transitions()
    expected = model.predict(own.observations, deterministic=True)[0]
    assert own.local_actions == pytest.approx(expected, abs=1e-5)
    assert abs(later.local_actions - expected).mean() < 0.1 < abs(later.actions - expected).mean()


MINE = """
import numpy as np
def reward(rows, agent, rng):
    return rows.rewards
def lowest(scores, keep, rng):
    return np.argsort(scores)[:keep]
"""


def test_a_task_that_needs_the_users_functions_waits_for_them(memory, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    heuristic, pruner = f"{tmp_path}/mine.py:reward", f"{tmp_path}/mine.py:lowest"
    env = Witness(make_slider())
    with another_process():
        options = {"heuristics": heuristic, "pruner": pruner, "keep": 5, "pool": 99, **TINY}
        steered(env).learn(60, BlastCallback(memory.path, "mine", **options))
        steered().learn(60, BlastCallback(memory.path, "plain", **TINY))

    needs = "60 rows of task 'mine' are pending. They need your heuristic reward and pruner lowest"
    assert [task.name for task in memory.tasks] == ["ahead", "reversed", "plain"]
    for call in (memory.policy, memory.transitions, memory.consolidate):
        with pytest.raises(BlastError, match=needs):
            call()
    assert len(memory.transitions("plain")) == 60
    assert memory.retrain(**TINY).promoted
    assert memory.status()["memory_policy"]["stale"]
    assert needs in " ".join(cli("status", memory.path).stdout.split())
    assert needs in cli("consolidate", memory.path, "--pruner", pruner, status=2).stderr

    cli("consolidate", memory.path, "--heuristics", heuristic, "--pruner", pruner)
    rewards = sorted(step[2] for step in env.log)
    assert sorted(memory.transitions("mine").rewards) == pytest.approx(rewards[:5])


def test_a_heuristic_that_fails_is_not_replaced_by_the_defaults(tmp_path, caplog):
    def mine(rows, agent, rng):
        return 1 / 0

    blast = BlastCallback(tmp_path, "a", heuristics=[mine], **LAZY)
    assert steered().learn(60, blast).num_timesteps == 60
    with pytest.raises(BlastError, match=r"'a' are pending .*ZeroDivisionError.* heuristic mine"):
        blast.memory.policy()
    (problem,) = cli_json("status", tmp_path)["problems"]
    assert problem.startswith("task 'a': consolidation failed: heuristic mine failed")
    assert blast.memory.problems == [problem] and problem in caplog.text

    def mine(rows, agent, rng):
        return rows.rewards

    (task,) = blast.memory.consolidate(heuristics=[mine])
    assert (task.heuristics, task.rows_seen) == (("mine",), 60)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "raised RuntimeError: the rig is unplugged"),
        ("nan", "NaN"),
        pytest.param("hang", "took too long", marks=pytest.mark.workers),
        pytest.param(
            "crash", "ended its worker process (exit status 7)", marks=pytest.mark.workers
        ),
    ],
)
def test_a_faulty_environment_leaves_only_its_own_task_unmeasured(tmp_path, caplog, fault, message):
    model, options = steered(), LAZY | {"pruner": "uniform", "heuristics": "coverage", "workers": 1}
    limit = 0.5 if fault == "hang" else 600
    faulty = {"eval_env": lambda: Faulty(fault), "episode_seconds": limit}
    model.learn(60, BlastCallback(tmp_path, "faulty", **faulty, **options))
    Memory(tmp_path).wait()
    model.learn(60, BlastCallback(tmp_path, "sound", eval_env=make_slider, **options))
    memory = Memory(tmp_path)
    assert memory.policy().tasks == ("faulty", "sound")
    status = memory.status()
    assert [(task.learned, task.pruner) for task in memory.tasks] == [
        (None, "uniform"),
        (True, "uniform"),
    ]
    for policy in ("memory_policy", "live_learner"):
        assert list(status[policy]["returns"]) == ["sound"]
    (problem,) = memory.problems
    assert problem.startswith("task 'faulty'") and message in problem
    assert problem in caplog.text
    assert cli_json("status", tmp_path)["problems"] == [problem]


def test_an_environment_that_breaks_later_is_left_out_of_every_job(memory):
    def factory(params):
        if params["gain"] < 0:
            raise OSError("no licence")
        return make_slider(params)

    broken = Memory(memory.path, factory)
    assert list(broken.evaluate()["memory_policy"]["returns"]) == ["ahead"]
    assert list(broken.retrain(**TINY).returns) == ["ahead"]
    assert len(broken.tune(1, **TINY).trials) == 1
    (problem,) = broken.problems
    assert "'reversed'" in problem and "no licence" in problem
    assert list(memory.evaluate()["memory_policy"]["returns"]) == ["ahead", "reversed"]


def test_a_slow_episode_runs_out_of_time_and_add_refuses_it(memory):
    with pytest.raises(BlastError, match="task 'slow' took too long"):
        memory.add(name="slow", agent=steered(), env=make_slider, episode_seconds=1e-9)
    assert len(memory.tasks) == 2


class Named(gym.Wrapper):
    def __init__(self, names):
        super().__init__(make_slider())
        self.names = iter(names)

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"goal": next(self.names)}


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_boundary_key_may_hold_several_values(tmp_path, kind):
    env = Named([kind([1, 2])] * 20 + [kind([3, 4])] * 30)
    steered(env).learn(50, BlastCallback(tmp_path, boundary_key="goal", **LAZY))
    assert [(task.params, task.rows_seen) for task in Memory(tmp_path).tasks] == [
        ({"goal": [1, 2]}, 20),
        ({"goal": [3, 4]}, 30),
    ]


def test_a_factory_gets_the_boundary_keys_value_beside_the_task_params(tmp_path):
    def factory(params):
        return make_slider({"gain": params["gain"] * params["goal"]})

    options = {"boundary_key": "goal", "task_params": {"gain": 0.5}, "env_factory": factory}
    steered(Named([1] * 20 + [2] * 20)).learn(40, BlastCallback(tmp_path, **options, **LAZY))
    memory = Memory(tmp_path)
    assert [(task.params["goal"], task.learned) for task in memory.tasks] == [(1, True), (2, True)]
    assert memory.problems == []


def test_a_step_that_cannot_be_recorded_is_a_problem(tmp_path):
    env = Named(["a"] * 20 + ["b" * 300] * 5)
    steered(env).learn(25, BlastCallback(tmp_path, boundary_key="goal", **LAZY))
    memory = Memory(tmp_path)
    assert [task.rows_seen for task in memory.tasks] == [20]
    assert any("a step was not recorded" in problem for problem in memory.status()["problems"])


def test_a_full_disk_ends_no_training_and_the_rows_wait_for_room(memory):
    before, model = memory.status(), steered()
    with files_limited_to(60_000):
        for name in ("late", "later"):
            model.learn(2000, BlastCallback(memory.path, name, **LAZY))
        with pytest.raises(BlastError, match="cannot write"):
            memory.transitions()
        with Memory(memory.path) as other:
            assert "task 'late': its rows are kept in memory" in other.status()["problems"][0]
        assert cli_json("status", memory.path)["tasks"] == before["tasks"]
    assert [(task.name, task.rows_seen) for task in memory.tasks[2:]] == [
        ("late", 2000),
        ("later", 2000),
    ]
    assert memory.status()["steps"] == 8000
    assert not list(memory.path.rglob(".writing-*"))


def test_a_full_disk_ends_no_stream(tmp_path, monkeypatch):
    def fill_and_clear(stage, done, total):
        if done == 10 and stage.startswith("1/2"):
            full.__enter__()
        if done == 150 and stage.startswith("2/2"):
            full.__exit__(None, None, None)

    full = files_limited_to(10_000)
    monkeypatch.setattr("blast_agent.stream.runner.report_progress", fill_and_clear)
    flags = "--env Pendulum-v1 --gravity 9,3 --steps 200 --retrain never --episodes 2"
    status = cli_json("run", "--out", tmp_path, *flags.split(), status=1)
    assert [task["rows_seen"] for task in status["tasks"]] == [200, 200]
    assert "a checkpoint was not written" in status["problems"][0]


def test_a_busy_lock_ends_no_training(memory):
    with another_process():
        other = scheduler_of(memory.path)
        with other.reserved(), another_process():
            model = steered()
            for name in "ab":
                model.learn(40, BlastCallback(memory.path, name, eval_env=make_slider, **LAZY))
            learners_memory = Memory(memory.path)
            assert not learners_memory.wait(0.1)
            # The lock's holder leaves the entries to the process that has their environment.
            assert not other.run_next_job()
            assert len(cli_json("status", memory.path)["pending"]) == 2
            other.writer.release()
            assert [task.learned for task in learners_memory.tasks[2:]] == [True, True]
            assert learners_memory.problems == []


def test_a_reader_that_never_finishes_does_not_keep_rows_from_the_disk(memory):
    with closing(sqlite3.connect(memory.path / "catalog.sqlite", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM tasks")
        steered().learn(40, BlastCallback(memory.path, "a", **LAZY))
        assert [entry["rows"] for entry in cli_json("status", memory.path)["pending"]] == [40]
    assert memory.tasks[-1].rows_seen == 40


@pytest.mark.parametrize("kept_bytes", [10, -1])
def test_a_damaged_entry_is_named_and_harms_no_other(tmp_path, kept_bytes):
    with another_process():
        steered().learn(40, BlastCallback(tmp_path, "a", **LAZY))
        (file,) = tmp_path.glob("inbox/*.safetensors")
        steered().learn(40, BlastCallback(tmp_path, "b", **LAZY))
    file.write_bytes(file.read_bytes()[:kept_bytes] + b"?")
    memory = Memory(tmp_path)
    assert [task.name for task in memory.tasks] == ["b"]
    assert any(file.name in problem and "damaged" in problem for problem in memory.problems)


@pytest.mark.parametrize("formats", [["hdf5"], ["torch"], ["onnx"], None])
def test_a_failed_export_or_report_leaves_no_file(memory, tmp_path, formats):
    def write():
        if formats:
            return memory.export(tmp_path / "new/out", formats)
        return memory.report(tmp_path / "new/page.html")

    with files_limited_to(20_000), pytest.raises(BlastError, match="cannot write"):
        write()
    assert not (tmp_path / "new").exists()
    write()
    assert any((tmp_path / "new").rglob("*.*"))
