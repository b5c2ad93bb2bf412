"""The order of jobs, stale work, and handles that share a folder. Jobs run inline."""

import os
import tracemalloc
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from support import (
    DEADLINE,
    TINY,
    another_process,
    at_steps,
    cli,
    cli_json,
    expert_data,
    make_slider,
    steered,
)

from blast_agent import BlastCallback, Memory
from blast_agent.core import loop
from blast_agent.core.commit import Basis
from blast_agent.core.workers import IN_PLACE
from blast_agent.errors import StaleError
from blast_agent.runtime.agenda import Job, ReadyEntry, State, next_job
from blast_agent.runtime.improvement import Improvement
from blast_agent.runtime.registry import scheduler_of
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.arrays import ArrayFiles
from blast_agent.store.folder import RunFolder

FINISHED, MID_VISIT = ReadyEntry(None, True, False), ReadyEntry(None, False, False)
EVERYTHING = {"inbox": [FINISHED], "improvement": Job.RETRAIN, "curve_waiting": True}
SMALL = {"eval_env": make_slider, "heuristics": "coverage", "prune": 0.9, "trials": 0, **TINY}


@pytest.mark.parametrize(
    ("state", "job"),
    [
        ({}, None),
        (EVERYTHING | {"unsaved": True}, Job.SAVE),
        (EVERYTHING | {"unwritten_failures": True}, Job.NOTE_FAILURES),
        (EVERYTHING, Job.CONSOLIDATE),
        (EVERYTHING | {"inbox": [ReadyEntry(None, True, True)]}, Job.RECOGNISE),
        (EVERYTHING | {"running": {Job.CONSOLIDATE}}, None),
        (EVERYTHING | {"running": {Job.CURVE}}, Job.CONSOLIDATE),
        (EVERYTHING | {"inbox": []}, Job.RETRAIN),
        (EVERYTHING | {"inbox": [], "running": {Job.RETRAIN}}, Job.CURVE),
        (EVERYTHING | {"inbox": [], "command_waiting": True}, Job.CURVE),
        (EVERYTHING | {"inbox": [MID_VISIT]}, Job.RETRAIN),
        (EVERYTHING | {"inbox": [MID_VISIT], "inbox_awaited": True}, Job.CONSOLIDATE),
        (EVERYTHING | {"inbox": [MID_VISIT, FINISHED]}, Job.CONSOLIDATE),
        ({"inbox": [MID_VISIT]}, Job.CONSOLIDATE),
    ],
)
def test_the_order_of_jobs(state, job):
    assert next_job(State(**state)) == job


def change_weights(folder):
    with RunFolder(folder).write() as catalog:
        catalog.set("weights", Weights(shares={"coverage": 1}, tilt=100))


def add_revision(folder):
    with RunFolder(folder).write() as catalog:
        task = catalog.tasks[0]
        catalog.put_task(task.updated(revision=task.revision + 1), catalog.kept(task))


@pytest.mark.parametrize("meanwhile", [change_weights, add_revision])
def test_a_candidate_that_went_stale_is_dropped(memory, meanwhile):
    scheduler = scheduler_of(memory.path)
    with scheduler.folder.read() as catalog:
        basis = Basis.of(catalog)
        settings = catalog.settings.updated(**TINY)
    _, search = scheduler.jobs().begin_search(settings, 1)
    evaluated = loop.retrain(search.job, None, None, IN_PLACE)
    meanwhile(memory.path)
    with pytest.raises(StaleError):
        scheduler.writer.promote(basis, search.job, evaluated, None)
    assert memory.status()["memory_policy"]["id"] == 1


def test_a_consolidation_under_an_outdated_lambda_is_done_again(tmp_path):
    folder, calls = tmp_path / "run", tmp_path / "calls"

    def late(rows, agent, rng):
        if not calls.exists():
            calls.touch()
            with RunFolder(folder).write() as catalog:
                catalog.set("weights", Weights(shares={"late": 1}, tilt=1e6))
        return np.arange(len(rows))

    blast = BlastCallback(folder, heuristics=late, keep=10, pool=10, retrain="never")
    steered().learn(100, blast)
    assert blast.memory.transitions().scores["late"].tolist() == list(range(90, 100))
    assert (blast.memory.tasks[0].revision, blast.memory.problems) == (1, [])


def test_a_boundary_during_tuning_starts_the_search_again_on_the_new_rows(tmp_path):
    options, scheduler = SMALL | {"trials": 3, "workers": 1}, scheduler_of(tmp_path)
    steered().learn(200, BlastCallback(tmp_path, "a", **options))
    while not cli_json("status", tmp_path)["trials"]:
        assert scheduler.run_next_job()
    steered().learn(200, BlastCallback(tmp_path, "b", **options))
    memory = Memory(tmp_path)
    assert memory.wait()
    status = memory.status()
    assert [trial["covers"] for trial in status["trials"]] == [{"a": 1}] + [{"a": 1, "b": 1}] * 3
    assert (status["memory_policy"]["tasks"], status["problems"]) == (["a", "b"], [])


@pytest.mark.parametrize(
    ("options", "trials", "reason"),
    [
        ({"cloning_updates": 1000, "episodes": 20, "reference": 46}, 1, "already retains"),
        ({"reference": 10**6}, 4, "all 4 trials tied"),
    ],
)
def test_the_background_search_stops_when_it_has_nothing_to_gain(tmp_path, options, trials, reason):
    blast = BlastCallback(tmp_path, **SMALL | {"trials": 24, "workers": 1} | options)
    steered().learn(1000, blast)
    assert blast.memory.wait()
    assert len(blast.memory.status()["trials"]) == trials
    assert reason in " ".join(cli("status", tmp_path).stdout.split())
    blast.memory.add(expert_data(steps=50), name="new", **TINY)
    assert blast.memory.status()["early_stop"] is None


def test_checkpoint_every_does_not_cost_the_last_boundary_its_policy(tmp_path):
    model, scheduler, seen = steered(), scheduler_of(tmp_path), []
    model.learn(100, BlastCallback(tmp_path, "a", **SMALL))

    def work():
        while scheduler.run_next_job():
            pass
        seen.append(cli_json("status", tmp_path))

    blast = BlastCallback(tmp_path, "b", checkpoint_every=20, **SMALL)
    model.learn(100, [blast, at_steps(model, {15: scheduler.run_next_job, 70: work})])
    assert [(task["name"], task["revision"]) for task in seen[0]["tasks"]] == [("a", 1), ("b", 3)]
    assert seen[0]["memory_policy"]["tasks"] == ["a"]
    assert blast.memory.wait()
    policy = blast.memory.status()["memory_policy"]
    assert (policy["id"], policy["stale"]) == (2, False)


@pytest.mark.parametrize("handle", ["another", "its own"])
def test_closing_a_handle_in_training_leaves_the_recording_alone(tmp_path, handle):
    model, blast = steered(), BlastCallback(tmp_path, **SMALL)

    def peek():
        with blast.memory if handle == "its own" else Memory(tmp_path) as memory:
            assert memory.status()["writer"]

    model.learn(90, [blast, at_steps(model, {30: peek})])
    assert [(task.revision, task.rows_seen) for task in blast.memory.tasks] == [(1, 90)]


def test_only_its_own_handle_cancels_a_callbacks_retraining(tmp_path):
    first, second = (BlastCallback(tmp_path, name, **SMALL) for name in "ab")
    steered().learn(50, first)
    Memory(tmp_path).close()
    assert first.memory.wait()
    steered().learn(50, second)
    second.memory.close()
    assert second.memory.wait()
    policy = second.memory.status()["memory_policy"]
    assert (policy["tasks"], policy["stale"]) == (["a"], True)


def test_each_handle_plays_in_its_own_factorys_environments(memory):
    upside_down = Memory(memory.path, lambda params: make_slider({"gain": -0.1 * params["gain"]}))
    assert upside_down.evaluate()["memory_policy"]["retention"] < 0.7
    assert memory.evaluate()["memory_policy"]["retention"] > 0.85


def test_an_exception_in_learn_loses_no_steps(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    model, blast = steered(), BlastCallback(tmp_path, **SMALL)
    with pytest.raises(KeyboardInterrupt):
        model.learn(99, [blast, at_steps(model, {30: interrupt})])
    assert Memory(tmp_path).tasks[0].rows_seen == 30


class Counted(gym.Wrapper):
    """Notes in a file that it was built, because jobs get copies of everything else."""

    def __init__(self, log, name):
        super().__init__(make_slider())
        with os.fdopen(os.open(log, os.O_WRONLY | os.O_APPEND), "a") as file:  # `open` discards it
            file.write(f"{name}\n")


def test_a_boundary_reads_and_plays_the_same_whatever_came_before(tmp_path, monkeypatch):
    folder, log, loads, load = tmp_path / "run", tmp_path / "built", [], ArrayFiles.load
    monkeypatch.setattr(ArrayFiles, "load", lambda *a, **k: loads.append(a) or load(*a, **k))
    costs, model = [], steered()
    for number in range(12):
        options = SMALL | {"eval_env": partial(Counted, log, number), "eval_every": 20}
        blast = BlastCallback(folder, str(number), retrain="never", **options)
        log.write_text("")
        loads.clear()
        model.learn(30, blast)
        assert len(blast.memory.tasks) == number + 1
        assert set(log.read_text().split()) == {str(number)}
        costs.append((len(log.read_text().split()), len(loads)))
    assert (np.max(costs[6:], 0) <= np.max(costs[:6], 0)).all()  # some need a second look

    status = blast.memory.status()
    with RunFolder(folder).read() as catalog:
        played = [len(point.returns) for point in catalog.measurements]
    assert max(played[:-1]) == 8
    assert len(status["live_learner"]["returns"]) == played[-1] == 12


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(256, size=(64, 64, 3), dtype=np.uint8)
        return frame, 0.0, False, self.np_random.random() < 0.02, {}


def test_a_boundary_with_images_needs_at_most_twice_the_buffer(tmp_path):
    rows, networks = 4000, {"net_arch": [], "features_extractor_kwargs": {"features_dim": 4}}
    model = DQN("CnnPolicy", Noise(), 0, rows, 10**9, policy_kwargs=networks, seed=0)
    Memory(tmp_path / "warm").add(expert_data(steps=9), name="imports", agent=steered())
    tracemalloc.start()  # NumPy reports its arrays to it
    try:
        model.learn(rows, BlastCallback(tmp_path, prune=0.9, retrain="never"))
        assert Memory(tmp_path).tasks[0].pool_rows == rows / 2
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    buffer = model.replay_buffer
    assert peak < 2 * (buffer.observations.nbytes + buffer.next_observations.nbytes)


def test_status_shows_what_is_pending_and_starts_nothing(tmp_path):
    with another_process():
        steered().learn(50, BlastCallback(tmp_path, "a", **SMALL))
    memory = Memory(tmp_path)
    for status in (cli_json("status", tmp_path), memory.status(), memory.status()):
        assert [(entry["name"], entry["rows"]) for entry in status["pending"]] == [("a", 50)]
        assert (status["tasks"], status["writer"]) == ([], None)
    assert [task.name for task in memory.tasks] == ["a"]
    assert memory.status()["pending"] == []
    assert not list((tmp_path / "inbox").iterdir())


@pytest.mark.workers
def test_a_default_search_stays_within_its_share_of_the_processor(tmp_path):
    options = {key: value for key, value in SMALL.items() if key != "trials"}
    blast = BlastCallback(tmp_path, **options | {"reference": 10**6})
    steered().learn(1000, blast)  # far quicker than a worker's start
    assert blast.memory.wait(DEADLINE)
    status = blast.memory.status()
    assert (status["memory_policy"]["id"], status["trials"]) == (1, [])
    assert "half as much processor time as the learner" in status["early_stop"]


def test_nothing_is_tuned_when_the_only_task_fails(tmp_path):
    def broken(rows, agent, rng):
        raise ValueError("no scores")

    blast = BlastCallback(tmp_path, **SMALL | {"trials": 2, "heuristics": [broken]})
    steered().learn(200, blast)
    assert blast.memory.wait(DEADLINE)
    (problem,) = blast.memory.problems
    assert "no scores" in str(problem)


def test_only_a_search_without_a_set_number_of_trials_waits_for_the_learner():
    search = Improvement(Settings(), None, Job.SEARCH, round_seconds=10)
    assert search.is_affordable(learner_seconds=100, background_seconds=39)
    assert not search.is_affordable(learner_seconds=100, background_seconds=41)
    assert replace(search, settings=Settings(trials=24)).is_affordable(100, 99)
    assert replace(search, next_job=Job.RETRAIN).is_affordable(100, 99)
