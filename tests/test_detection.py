"""Boundaries that nobody announces, tasks that return, and physics that drift."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from support import (
    TINY,
    Witness,
    another_process,
    assert_witnessed,
    at_steps,
    cli,
    cli_json,
    ctrl_c_at,
    expert_data,
    make_slider,
)

from blast_agent import BlastCallback, BlastError, Memory
from blast_agent.data.columns import to_transitions
from blast_agent.data.spaces import Spaces
from blast_agent.detection.detector import Detector
from blast_agent.detection.recognition import recognise
from blast_agent.detection.signs import SHIFT, Contrast, PredictionErrors, signs_in
from blast_agent.sb3.learners import learner_for
from blast_agent.store.folder import RunFolder
from blast_agent.stream import runner
from blast_agent.stream.definition import Stream
from blast_agent.stream.runner import run_stream
from blast_agent.stream.schedule import Schedule, World

DETECT = {"boundaries": "detect", "prune": 0.0, "retrain": "never", "probes": 0, **TINY}


def explorer(env):
    """It only explores, which keeps these tests quick."""
    options = {"buffer_size": 30_000, "learning_starts": 10**9, "policy_kwargs": {"net_arch": [8]}}
    return SAC("MlpPolicy", env, seed=0, **options)


def test_changes_split_the_buffer_and_a_returning_task_is_merged(tmp_path):
    env, now = make_vec_env(lambda: Witness(make_slider()), 2, seed=0), {"gain": 1.0}

    def become(gain):
        now["gain"] = gain
        for single in env.envs:
            single.unwrapped.gain = gain

    model = explorer(env)
    blast = BlastCallback(tmp_path, "t", eval_env=lambda: make_slider(now), **DETECT)
    changes = {5000: lambda: become(1.5), 10_000: lambda: become(1.0)}
    model.learn(15_000, [blast, at_steps(model, changes)])

    status = blast.memory.status()
    assert blast.memory.problems == []
    for found, true in zip(status["boundaries"], changes, strict=True):
        assert abs(found["began"] - true) < 100
        assert true < found["noticed"] <= true + 1000
    first, second = blast.memory.tasks
    assert (first.name, first.revision, second.revision) == ("t-0", 2, 1)
    assert second.name == f"t-{status['boundaries'][0]['began']}"
    assert first.rows_seen + second.rows_seen == status["steps"] == 15_000
    for task, gain in [(first, 1.0), (second, 1.5)]:
        rows = blast.memory.transitions(task.name)
        moved = (rows.next_observations - rows.observations)[:, 0]
        assert np.polyfit(rows.actions[:, 0], moved, 1)[0] == pytest.approx(0.2 * gain, rel=0.02)
    assert list(status["live_learner"]["returns"]) == [first.name, second.name]
    log = [step for steps in env.get_attr("log") for step in steps]
    assert_witnessed(blast.memory.transitions()[::50], log)


def test_a_visit_that_is_saved_in_pieces_is_recognised_whole_and_by_a_later_process(tmp_path):
    options = DETECT | {"heuristics": "coverage"}
    explorer(make_slider()).learn(4500, BlastCallback(tmp_path, "first", **options))
    Memory(tmp_path).close()
    with another_process():
        blast = BlastCallback(tmp_path, "again", checkpoint_every=1000, **options)
        model = explorer(make_slider())
        model.set_random_seed(1)
        model.learn(4500, [blast, at_steps(model, {2200: lambda: blast.memory.tasks})])
    pending = cli_json("status", tmp_path)["pending"]
    assert [entry["rows"] for entry in pending] == [1000] * 4 + [500]
    assert [(t.name, t.rows_seen) for t in Memory(tmp_path).tasks] == [("first-0", 9000)]


def test_a_new_reward_is_noticed_and_the_policy_from_before_it_is_kept(tmp_path):
    bonus = [0.0]
    model = explorer(gym.wrappers.TransformReward(make_slider(), lambda reward: reward + bonus[0]))
    states = np.float32([[4, 20], [6, 20]])

    def change():
        bonus[0] = 0.5

    def spoil():
        model.actor.mu.bias.data += 3

    blast = BlastCallback(tmp_path, **DETECT)
    before = explorer(make_slider())
    model.learn(6500, [blast, at_steps(model, {5000: change, 5050: spoil})])
    for task, policy in zip(blast.memory.tasks, (before, model), strict=True):
        rows = blast.memory.transitions(task.name)
        expected = policy.predict(rows.observations, deterministic=True)[0]
        assert rows.local_actions == pytest.approx(expected, abs=1e-4)
    assert (model.predict(states, deterministic=True)[0] > before.predict(states)[0]).all()


def test_detection_raises_no_alarm_in_learning_and_leaves_the_learner_alone(tmp_path):
    def train(callback):
        options = {"train_freq": 8, "batch_size": 32, "policy_kwargs": {"net_arch": [16]}}
        model = SAC("MlpPolicy", gym.make("Hopper-v5"), buffer_size=6000, seed=0, **options)
        model.learn(6000, callback)
        return model.policy.state_dict(), (np.random.random(), random.random(), torch.rand(1))

    blast = BlastCallback(tmp_path, **DETECT)
    torch.testing.assert_close(train(blast), train(None), rtol=0, atol=0)
    assert [task.rows_seen for task in blast.memory.tasks] == [6000]


@pytest.mark.parametrize("shift", [0, 0.8])
def test_errors_that_the_state_explains_are_no_change(shift):
    rng = np.random.default_rng(0)

    def errors_in(states, added=0):
        error = states[:, :1] + rng.normal(0, 0.3, (len(states), 1)) + added
        features = np.hstack([states, np.tanh(states)])
        return PredictionErrors.of(*map(np.float32, (error, error * 0 + 1, error * 0, features)))

    known = errors_in(rng.uniform(-2, 2, (800, 2)))
    new = errors_in(rng.uniform(0, 2, (1000, 2)), shift * (np.arange(1000) >= 200)[:, None])
    sign = next(sign for sign in signs_in(new.tally()) if sign.kind == SHIFT)
    fit = Contrast(known, new, 800).fit(sign)
    assert sign.agreement > 0.4
    if shift:
        assert fit.level > 0.2
        assert fit.rows_since_change == pytest.approx(800, abs=20)
    else:
        assert abs(fit.level) < 0.03


@pytest.mark.slow
def test_a_heavier_hopper_is_noticed_and_its_short_visit_is_not_merged(tmp_path):
    tasks = [{"gravity": 10, "steps": 12_000}, {"gravity": 10, "mass": 1.3, "steps": 1600}]
    learner = {"net_arch": [8], "learning_starts": 20_000}
    memory = {"retrain": "never", "episodes": 2, "probes": 0}
    stream = {"env": "Hopper-v5", "boundaries": "detect", "learner": learner, "memory": memory}
    status = run_stream(Stream.parse(stream | {"tasks": tasks}), tmp_path).status()
    (boundary,) = status["boundaries"]
    assert 12_000 < boundary["noticed"] <= 13_000
    assert boundary["began"] == pytest.approx(12_000, abs=150)
    assert [task["revision"] for task in status["tasks"]] == [1, 1]


@pytest.mark.parametrize(("first", "last", "name"), [(0.7, 1.7, "known"), (2.5, 3.5, None)])
def test_a_visit_that_drifts_through_a_known_task_extends_it(first, last, name):
    spaces = Spaces.of(make_slider())
    visit = Detector(spaces, 1, 0)
    for seed, gain in enumerate(np.linspace(first, last, 10), 1):
        visit.catch_up(to_transitions(expert_data(gain, 200, seed), spaces).columns())
    pools = [("known", to_transitions(expert_data(), spaces))]
    assert recognise(spaces, 0, visit.model_arrays(), pools) == name


def test_a_resumed_detector_has_learned_as_long_as_one_that_never_stopped():
    spaces = Spaces.of(make_slider())
    rows = to_transitions(expert_data(steps=1500), spaces)
    live, resumed = Detector(spaces, 1, 0), Detector(spaces, 1, 0)
    for start in range(0, 1500, 100):
        live.rows_since_change(rows[start : start + 100].columns())
    resumed.catch_up(rows[: live.model_arrays()["row_count"][0]].columns())
    assert resumed.model_arrays()["update_count"] == live.model_arrays()["update_count"] > 0


def test_detection_goes_with_no_other_kind_of_boundary(tmp_path):
    with pytest.raises(BlastError, match="neither"):
        BlastCallback(tmp_path, boundaries="detect", boundary_every=10)
    with pytest.raises(BlastError, match="not announced"):
        BlastCallback(tmp_path, boundaries="detect").boundary("next")


STREAM = """
env = "Pendulum-v1"
steps = 6000
boundaries = "detect"
order = ["earth", "moon", "earth"]
[learner]
net_arch = [8]
train_freq = 10
[memory]
retrain = "demand"
prune = 0
episodes = 2
[[tasks]]
gravity = "earth"
[[tasks]]
gravity = "moon"
"""


@pytest.mark.slow
def test_a_stream_with_hidden_boundaries_resumes_and_loses_no_step(tmp_path):
    (tmp_path / "stream.toml").write_text(STREAM)
    arguments = ["run", "stream.toml", "--out", "run", "--resume"]
    # Detection is statistical, so a stop that went by the clock would test other steps each time.
    with ctrl_c_at("steps", 8500):
        cli(*arguments, cwd=tmp_path, status=130)
    with RunFolder(tmp_path / "run").read() as catalog:
        assert catalog.checkpoint.visit == 2
    status = cli_json(*arguments, cwd=tmp_path)
    assert [(t["name"], t["revision"]) for t in status["tasks"]] == [("earth", 2), ("moon", 1)]
    assert [b["began"] for b in status["boundaries"]] == pytest.approx([6000, 12_000], abs=150)
    assert status["steps"] == sum(task["rows_seen"] for task in status["tasks"])
    assert 18_000 <= status["steps"] < 18_010  # SB3 finishes its last rollout
    rows = Memory(tmp_path / "run").transitions()
    later = np.flatnonzero(rows.steps > 0)
    assert (rows.observations[later] == rows.next_observations[later - 1]).all()
    assert cli_json(*arguments, cwd=tmp_path)["tasks"] == status["tasks"]


def schedule(*tasks):
    return Schedule(Stream.parse({"env": "Pendulum-v1", "steps": 100, "tasks": tasks}).visits())


def test_the_world_changes_at_its_step_and_drifts_between_episodes():
    plan = schedule({"gravity": 2}, {"gravity": 6}, {"gravity": 10, "mass": 3, "drift": 80})
    world, seen = World(plan, 0, 300, 1), {}
    world.reset(seed=0)
    for step in range(1, 301):
        if world.step(np.zeros(1))[3] or step in (240, 290):
            world.reset()
            seen[step] = (world.unwrapped.g, world.unwrapped.m)
    assert seen == {100: (6, 1), 200: (6, 1), 240: (8, 2), 290: (10, 3)}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"mass": 2, "drift": 50}, "a gravity"),
        ({"gravity": 3, "drift": 101}, "fewer steps"),
        ({"gravity": 3, "drift": 50, "env": "Hopper-v5"}, "only in physics"),
    ],
)
def test_a_drift_that_has_no_meaning_is_refused(second, message):
    with pytest.raises(BlastError, match=message):
        schedule({"gravity": 2}, second)


@pytest.mark.parametrize("boundaries", ["announced", "detect"])
def test_dqn_stops_exploring_early_in_the_first_of_many_tasks(tmp_path, monkeypatch, boundaries):
    learner = {"net_arch": [8], "learning_starts": 10_000}
    tasks = [{"gravity": gravity} for gravity in range(5, 11)]
    stream = {"env": "CartPole-v1", "steps": 400, "boundaries": boundaries, "learner": learner}
    stream = Stream.parse(stream | {"tasks": tasks, "memory": {"retrain": "never", **TINY}})
    models, stage = [], "steps" if boundaries == "detect" else "1/6 gravity-5"
    monkeypatch.setattr(
        runner, "learner_for", lambda *a: models.append(learner_for(*a)) or models[0]
    )
    with ctrl_c_at(stage, 100), pytest.raises(SystemExit):
        run_stream(stream, tmp_path)
    assert models[0].exploration_rate == pytest.approx(0.05)
