"""One name is one world, and a task's environment is the world of its rows."""

import gymnasium as gym
import numpy as np
import pytest
from support import (
    TINY,
    at_steps,
    cli_json,
    expert_data,
    exploring,
    make_slider,
    played,
    steer,
    steered,
)

from blast_agent import BlastCallback, BlastError, EnvDescription, Memory
from blast_agent.data.columns import to_transitions
from blast_agent.data.episodes import joined
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.detection.worlds import worlds_differ
from blast_agent.runtime.registry import scheduler_of
from blast_agent.store.folder import RunFolder
from blast_agent.stream.definition import Stream

LAZY = {"retrain": "demand", "heuristics": "coverage", **TINY}


def pendulum(low, high):
    return lambda rng: gym.make("Pendulum-v1", g=rng.uniform(low, high))


def pumping(seen, random_action):
    return (1.5 * np.sign(seen[2:]) + 0.25 * random_action).astype(np.float32)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [((10, 10), (10, 10), False), ((5, 15), (5, 15), False), ((10, 10), (6, 6), True)],
)
def test_physics_count_but_neither_the_policy_nor_randomisation(first, second, differ, seed):
    spaces, early = played(pendulum(*first), 2000, seed)
    _, late = played(pendulum(*second), 2000, seed + 10, pumping)
    assert worlds_differ(spaces, early, late) == differ


@pytest.mark.parametrize(("gravity", "differ"), [("earth", False), ("moon", True)])
def test_a_hoppers_gravity_shows_in_its_rows(gravity, differ):
    earth, other = (EnvDescription(id="Hopper-v5", gravity=g).make() for g in ("earth", gravity))
    spaces, first = played(lambda rng: earth, 3000, 0)
    assert worlds_differ(spaces, first, played(lambda rng: other, 3000, 1)[1]) == differ


def test_two_worlds_under_one_name_stay_two_tasks_each_with_its_environment(tmp_path, caplog):
    model = exploring()
    for seed, gain in enumerate((1, -1, -1, 1)):
        steer(model, -2 * gain).set_env(make_slider({"gain": gain}))
        model.set_random_seed(seed)
        options = LAZY | {"cloning_updates": 1000, "episodes": 20, "eval_every": 200}
        callback = BlastCallback(
            tmp_path, eval_env=lambda g=gain: make_slider({"gain": g}), **options
        )
        model.learn(400, callback)
    memory = callback.memory
    assert [(t.name, t.rows_seen, t.learned) for t in memory.tasks] == [
        ("task", 800, True),
        ("task-1200", 800, True),
    ]
    (problem,) = memory.problems
    assert "its new rows are 'task-1200'" in problem and problem in caplog.text
    returns = memory.retrain().returns
    assert min(task.normalise(returns[task.name].mean) for task in memory.tasks) > 0.8


def test_a_world_that_is_changed_in_place_between_pieces_is_split_there(tmp_path):
    env = make_slider()
    model = exploring(env)
    for piece in range(12):
        env.unwrapped.gain = 1 if piece < 7 else 2
        model.learn(70, BlastCallback(tmp_path, **LAZY), reset_num_timesteps=False)
    assert [(t.rows_seen, t.revision) for t in Memory(tmp_path).tasks] == [(490, 7), (350, 5)]


@pytest.mark.parametrize("change", [{}, {"gravity": 7}, {"mass": 1.3}])
def test_two_short_visits_are_told_apart_by_their_environments(tmp_path, change):
    for physics in ({}, change):
        make_env = EnvDescription(id="HalfCheetah-v5", max_episode_steps=50, **physics).make
        model = steered(make_env(), gain=0.1 if physics is change else 0)
        model.learn(50, BlastCallback(tmp_path, eval_env=make_env(), **LAZY))
    assert len(Memory(tmp_path).tasks) == (2 if change else 1)


class Randomised(gym.Wrapper):
    def __init__(self, draw):
        super().__init__(make_slider())
        self.draw, self.own_generator = draw, np.random.default_rng(0)

    def reset(self, **options):
        started = super().reset(**options)
        generators = {"own": self.own_generator, "global": np.random, "seeded": self.np_random}
        self.unwrapped.gain = generators[self.draw].uniform(0.5, 1.5)
        return started


@pytest.mark.parametrize("draw", ["own", "global", "seeded"])
def test_randomised_physics_are_one_world_however_they_are_drawn(tmp_path, draw):
    env = Randomised(draw)
    model = exploring(env)
    for _ in range(4):
        model.learn(200, BlastCallback(tmp_path, eval_env=env, **LAZY), reset_num_timesteps=False)
        assert (len(Memory(tmp_path).tasks), Memory(tmp_path).problems) == (1, [])


def test_add_refuses_another_world_and_changes_nothing(memory):
    before = memory.status()
    with pytest.raises(BlastError, match="another world than task 'ahead'"):
        memory.add(expert_data(-1.0, seed=5), name="ahead", **TINY)
    assert memory.status() == before


def test_names_that_differ_in_case_or_spaces_are_one_task(tmp_path):
    memory = Memory(tmp_path)
    for seed, name in enumerate([" Low gravity", "low  gravity "]):
        task = memory.add(expert_data(steps=100, seed=seed), name=name, **TINY)
    steered().learn(100, BlastCallback(tmp_path, "LOW GRAVITY", **LAZY))
    assert (task.name, [t.rows_seen for t in memory.tasks]) == ("Low gravity", [300])
    assert len(memory.transitions("low gravity")) == 300
    assert memory.policy().for_task("lowgravity").task == "Low gravity"
    with pytest.raises(BlastError, match="two different tasks"):
        Stream.parse({"tasks": [{"name": "a"}, {"name": "A", "gravity": 3}]})


def test_a_folder_that_has_both_spellings_keeps_both(memory):
    with RunFolder(memory.path).write() as catalog:
        task = catalog.task("ahead")
        catalog.put_task(task.updated(name="Ahead"), catalog.kept(task))
    memory.add(expert_data(steps=100, seed=5), name="Ahead", **TINY)
    assert {t.name: t.rows_seen for t in memory.tasks} == {
        "ahead": 2000,
        "reversed": 2000,
        "Ahead": 2100,
    }


WRAPPERS = {
    "none": lambda env: env,
    "reward": lambda env: gym.wrappers.TransformReward(env, lambda reward: 10 * reward),
    "action": lambda env: gym.wrappers.TransformAction(env, lambda a: 2 - a, env.action_space),
    "offset": lambda env: gym.wrappers.TransformObservation(
        env, lambda o: o - 25, env.observation_space
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_eval_env_that_lacks_the_learners_wrapper_is_named(tmp_path, wrapper):
    model = exploring(WRAPPERS[wrapper](make_slider()), gain=0)
    model.learn(400, BlastCallback(tmp_path, "a", eval_env=make_slider, **LAZY))
    assert Memory(tmp_path).tasks
    problems = cli_json("status", tmp_path)["problems"]
    assert len(problems) == (wrapper != "none")
    assert all("task 'a': its environment disagrees with its rows" in one for one in problems)


def test_a_dataset_or_a_factory_of_another_world_is_named(memory):
    memory.add(expert_data(), name="new", env=lambda: make_slider({"gain": 3}), **TINY)
    Memory(memory.path, lambda params: make_slider()).evaluate()
    assert [problem.split(":")[0] for problem in memory.problems] == [
        "task 'new'",
        "task 'reversed'",
    ]


def test_an_episode_stays_one_across_pieces():
    data, spaces = expert_data(steps=100), Spaces.of(make_slider())
    pieces = []
    for start, end in [(0, 30), (30, 35), (35, 60), (60, 100)]:
        piece = {name: column[start:end] for name, column in data.items()}
        starts_midway = np.arange(end - start) == (0 if start % 20 else -1)
        pieces.append(Transitions.from_steps(**piece, fragment_starts=starts_midway))
    rows = joined(pieces)
    assert (rows.steps == to_transitions(data, spaces).steps).all()
    assert np.unique(rows.episodes, return_counts=True)[1].tolist() == [20] * 5


def test_short_pieces_wait_for_each_other_and_are_consolidated_together(tmp_path):
    model, scheduler, jobs = exploring(), scheduler_of(tmp_path), []
    options = {"eval_env": make_slider, "eval_every": 200, "trials": 0, **TINY}

    def work():
        while scheduler.run_next_job():
            jobs.append(model.num_timesteps)

    for piece in range(10):
        callbacks = [BlastCallback(tmp_path, **options), at_steps(model, {50 * piece + 5: work})]
        model.learn(50, callbacks, reset_num_timesteps=False)
    assert jobs == [205, 405]  # the points of the curve that one long visit would have had
    memory = Memory(tmp_path)
    assert memory.wait()
    status = memory.status()
    assert (status["tasks"][0]["rows_seen"], status["memory_policy"]["id"]) == (500, 1)
    assert status["live_learner"]["step"] == 500
