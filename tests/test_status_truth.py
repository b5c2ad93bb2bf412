"""What counts as learned, what a task is measured against, and settings that must take effect."""

import gymnasium as gym
import numpy as np
import pytest
from support import (
    QUICK,
    TINY,
    Slider,
    cli_json,
    expert_data,
    exploring,
    make_slider,
    played,
    steered,
)

from blast_agent import BlastCallback, BlastError, Memory
from blast_agent.core import baselines
from blast_agent.core.baselines import logged_time_limit
from blast_agent.data.spaces import Spaces
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder
from blast_agent.tuning import search

FEW = {"heuristics": "coverage", **TINY}


class Lottery(gym.Wrapper):
    """Ending at the goal pays, but only in some episodes."""

    def step(self, action):
        seen, _, terminated, truncated, info = super().step(action)
        won = truncated and abs(seen[0] - 5) < 0.05 and self.np_random.random() < 0.17
        return seen, float(won), terminated, truncated, info


def task_env(make_env):
    return TaskEnv("a", EnvSnapshot.of(make_env), Spaces.of(make_env()), 60)


def test_a_few_successes_in_twenty_count_as_learned(tmp_path):
    memory, options = Memory(tmp_path), FEW | {"episodes": 20, "rollout_steps": 40}
    for seed in range(4):
        memory.add(name=str(seed), env=lambda: Lottery(make_slider()), agent=steered(), **options)
    assert all(task.learned and task.reference < 0.3 for task in memory.tasks)


@pytest.mark.parametrize("steps", [100, 4000])
def test_logs_of_random_actions_are_not_learned(steps):
    verdicts = []
    for seed in range(10):
        _, rows = played(lambda rng: make_slider(), steps, 100 * seed)
        verdicts.append(
            baselines.of_log(rows, task_env(make_slider), Settings(seed=seed)).by_chance
        )
    assert sum(verdicts) >= 9


def test_a_log_is_learned_if_some_of_it_is_and_not_by_luck(tmp_path):
    _, rows = played(lambda rng: make_slider(), 2000, 0)
    names = ("observations", "actions", "rewards", "next_observations", "terminals")
    random = {name: getattr(rows, name) for name in names} | {"timeouts": rows.steps == 19}
    expert = expert_data(steps=1000)
    mixed = {name: np.concatenate([random[name], expert[name]]) for name in random}
    memory = Memory(tmp_path)
    for name, data in {"random": random, "mixed": mixed}.items():
        memory.add(data, name=name, env=make_slider, **FEW | {"episodes": 20})
    assert [task.learned for task in memory.tasks] == [False, True]


def test_tasks_that_were_never_learned_do_not_drag_down_one_that_was(tmp_path):
    memory, options = Memory(tmp_path), QUICK | {"env": make_slider, "rollout_steps": 1000}
    for name, gain in [("good", -2.0), ("bad", 2.0), ("worse", 9.0)]:
        memory.add(name=name, agent=exploring(gain=gain), **options)
    assert [task.learned for task in memory.tasks] == [True, False, False]
    policy = memory.policy()
    assert memory.status()["memory_policy"]["retention"] > 0.95
    assert policy.for_task("bad").predict(np.array([4.2, 20.0]))[0] < 0


@pytest.mark.parametrize("limit", [None, 10, 200])
def test_episodes_are_played_for_as_long_as_the_logged_ones(tmp_path, limit):
    def make_env():
        return gym.wrappers.TimeLimit(Slider(), limit) if limit else Slider()

    memory = Memory(tmp_path)
    assert memory.add(expert_data(), name="a", env=make_env, **QUICK).learned
    returns = memory.retrain().returns["a"]
    assert returns.steps == 20 * returns.episodes
    assert returns.mean == pytest.approx(memory.tasks[0].reference, rel=0.1)


def test_a_log_whose_episodes_end_by_themselves_sets_no_limit():
    _, rows = played(lambda rng: gym.make("CartPole-v1"), 500, 0)
    assert logged_time_limit(rows) is None


def test_extending_with_the_same_agent_does_not_raise_the_reference(tmp_path):
    memory, references = Memory(tmp_path), []
    for seed in range(8):
        options = FEW | {"rollout_steps": 20, "seed": seed}
        task = memory.add(name="a", env=make_slider, agent=steered(gain=-0.3), **options)
        references.append((task.choosing_return, task.reference))
    chosen, reported = np.transpose(references)
    assert (np.diff(chosen) >= 0).all() and (chosen != reported).all()


def test_a_budget_goes_by_episodes_that_do_not_report(memory):
    with RunFolder(memory.path).write() as catalog:
        policy = catalog.promoted
        returns = policy.returns | {"ahead": policy.returns["ahead"].updated(mean=-99)}
        catalog.put_policy(policy.updated(returns=returns))
    memory.add(name="ahead", budget=1000)
    assert [task.pool_rows for task in memory.tasks] == pytest.approx([500, 500], abs=60)


def test_an_environment_is_attached_to_a_task_later(tmp_path):
    memory = Memory(tmp_path)
    memory.add(expert_data(), name="a", **QUICK)
    memory.retrain()
    before = memory.transitions()
    assert memory.status()["memory_policy"]["retention"] is None
    with pytest.raises(BlastError, match="not the world of task 'a'"):
        memory.add(name="a", env=lambda: make_slider({"gain": -1}))
    assert memory.add(name="a", env=make_slider).learned
    status = memory.status()["memory_policy"]
    assert (status["retention"] > 0.8, status["stale"], status["estimates"]) == (True, False, {})
    np.testing.assert_equal(memory.transitions().columns(), before.columns())
    with pytest.raises(BlastError, match="give data"):
        memory.add(name="b", env=make_slider)


@pytest.mark.parametrize("command", ["eval", "retrain"])
def test_the_factory_serves_tasks_that_have_only_a_name(tmp_path, command):
    (tmp_path / "envs.py").write_text(
        "from support import make_slider\n"
        "def make(params, name):\n"
        "    return make_slider({'gain': 1 if name == 'ahead' else -1})\n"
    )
    for name, gain in [("ahead", 1), ("reversed", -1)]:
        model = exploring(make_slider({"gain": gain}), -2 * gain)
        model.learn(1000, BlastCallback(tmp_path / "run", name, retrain="demand", **QUICK))
    with Memory(tmp_path / "run") as memory:
        memory.policy()
    status = cli_json(command, "run", "--env-factory", "envs.py:make", cwd=tmp_path)
    assert status["memory_policy"]["retention"] > 0.8, status["memory_policy"]["returns"]
    assert status["problems"] == []
    assert list(status["memory_policy"]["returns"]) == ["ahead", "reversed"]


def test_a_factory_that_cannot_tell_tasks_apart_serves_only_those_that_it_fits(tmp_path):
    for name, gain in [("ahead", 1.0), ("reversed", -1.0)]:
        Memory(tmp_path).add(expert_data(gain), name=name, **FEW)
    memory = Memory(tmp_path, make_slider)
    for _ in range(2):
        assert list(memory.retrain().returns) == ["ahead"]
    assert "task 'reversed': its environment disagrees" in memory.problems[0]


@pytest.mark.parametrize("context", ["belief", "task", "history", "none"])
def test_for_task_pins_the_task_under_any_context(memory, context):
    memory.retrain(context=context, force=True)
    policy, left = Memory(memory.path).policy(), np.array([4.2, 20.0])
    assert policy.for_task("ahead").predict(left)[0] > 2
    assert policy.for_task("reversed").predict(left)[0] < 0


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "iql", "anchor": 5},
        {"algo": "td3+bc", "restarts": 2},
        {"anchor": 0, "restarts": 2},
        {"algo": "bc", "updates": 50},
        {"algo": "dt", "context": "belief"},
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(memory, options):
    with pytest.raises(BlastError, match="would have no effect"):
        memory.retrain(**options)
    with pytest.raises(BlastError, match="would have no effect"):
        BlastCallback(memory.path, **options)


@pytest.mark.parametrize("workers", [1, 8])
def test_eight_trials_leave_room_for_gp_ucb(memory, monkeypatch, workers):
    proposed, choose = [], search.Surrogate.most_promising
    monkeypatch.setattr(
        search.Surrogate, "most_promising", lambda *args: proposed.append(args[2]) or choose(*args)
    )
    assert len(memory.tune(8, workers=workers, **TINY).trials) == 8
    assert sum(proposed) == 3
