import json
import shutil
import sqlite3

import gymnasium as gym
import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from support import (
    QUICK,
    TINY,
    Slider,
    assert_witnessed,
    expert_data,
    log_of,
    make_slider,
    python,
)

from blast_agent import BlastError, Memory
from blast_agent.core import retention
from blast_agent.core.evaluation import ENDLESS_EPISODE_STEPS, play_episodes
from blast_agent.data.transitions import each, rows_of
from blast_agent.policy.belief import belief_floor, updated_belief
from blast_agent.store.records import Returns


def files_in(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.stem != "writer"
    }


def test_kept_rows_are_true_transitions_in_the_right_number(memory):
    assert [(t.rows_seen, t.rows_kept, t.pool_rows) for t in memory.tasks] == [
        (2000, 400, 1600)
    ] * 2
    assert_witnessed(memory.transitions("reversed"), log_of(expert_data(-1.0)))
    assert len(memory.transitions()) == 800


def test_one_policy_serves_opposite_tasks_through_evaluate_policy(memory):
    for gain in (1.0, -1.0):
        env = make_vec_env(lambda gain=gain: make_slider({"gain": gain}), 3, seed=0)
        assert evaluate_policy(memory.policy(), env, 12)[0] > 44  # random play earns about 30


def test_context_decides_whether_opposite_tasks_can_be_told_apart(memory):
    blind = memory.retrain(context="none")
    assert not blind.promoted
    assert memory.policy().id == 1
    assert min(returns.mean for returns in blind.returns.values()) < 40
    told = memory.retrain(context="task", force=True)
    assert (told.promoted, memory.policy().id, memory.policy(1).context) == (True, 2, "belief")
    assert min(returns.mean for returns in told.returns.values()) > 45
    with pytest.raises(BlastError, match="needs its task"):
        memory.policy().predict(np.zeros(2))


def test_the_belief_finds_the_task_and_follows_a_change_in_mid_episode(memory):
    policy, env, state = memory.policy(), Slider(), None
    seen, _ = env.reset(seed=0)
    for env.gain, task in [(1.0, "ahead"), (-1.0, "reversed"), (1.0, "ahead")]:
        for _ in range(15):
            action, state = policy.predict(seen, state)
            seen = env.step(action)[0]
        assert policy.believed(state)[task] > 0.99
        assert abs(env.x - 5) < 1


@pytest.mark.parametrize(("episode_steps", "needed"), [(20, 4), (200, 8), (1000, 18)])
def test_a_change_of_mind_takes_longer_in_long_episodes(episode_steps, needed):
    belief, against = np.float32([[1, 0]]), np.log([[1 / 49, 1]])
    steps = 0
    while belief[0, 1] < 0.4:
        belief, steps = updated_belief(belief, against, belief_floor(episode_steps)), steps + 1
    assert steps == needed


def test_one_step_of_history_also_tells_opposite_tasks_apart(memory):
    assert min(r.mean for r in memory.retrain(context="history").returns.values()) > 43


def test_a_better_policy_is_promoted_and_a_stale_one_is_replaced(memory):
    assert memory.retrain(**TINY, force=True).regressions
    assert memory.retrain().promoted
    memory.add(expert_data(2.0), name="strong", task_params={"gain": 2.0}, **QUICK)
    assert memory.status()["memory_policy"]["stale"]
    policy = memory.policy()
    assert (policy.id, policy.tasks) == (4, ("ahead", "reversed", "strong"))


def test_the_rule_of_promotion_and_the_papers_measures(memory):
    assert retention.beats({"a": 0.9, "b": 0.78}, {"a": 0.7, "b": 0.8})
    assert not retention.beats({"a": 1.0, "b": 0.7}, {"a": 0.7, "b": 0.8})
    assert not retention.beats({"a": 1.0}, {"a": 1.0})
    scores = {"a": 0.1, "b": 0.4, "c": 1.0}
    assert retention.forgetting_loss(scores) == pytest.approx(0.5)
    assert retention.sequential_forgetting(scores, "c") == pytest.approx(-1.5)
    task = memory.tasks[0].model_copy(
        update={"local_returns": Returns.of([110]), "random_returns": Returns.of([9, 11])}
    )
    assert [task.normalise(raw) for raw in (-5, 35, 500)] == [0, 0.25, 1]
    assert task.model_copy(update={"own_reference": 60}).normalise(35) == 0.5
    unlearned = task.model_copy(update={"local_returns": Returns.of([5, 19])})
    assert (unlearned.learned, unlearned.normalise(12)) == (False, None)


def test_the_paper_recipe_reselects_the_rows(memory):
    before = memory.transitions()
    outcome = memory.retrain(recipe="paper", updates=3, episodes=2, force=True)
    assert outcome.policy.context == "none"
    assert {task.pruner for task in memory.tasks} == {"gradient"}
    assert len(memory.transitions()) == len(before)
    assert not np.array_equal(memory.transitions().observations, before.observations)


def test_extending_merges_in_proportion_and_keeps_the_better_labels(tmp_path):
    memory = Memory(tmp_path, make_slider)
    first = memory.add(expert_data(), name="a", task_params={}, prune=0.9, **QUICK)
    poor = SAC("MlpPolicy", make_slider(), buffer_size=9, seed=0)
    options = {"rollout_steps": 1000, "prune": 0.9, "pruner": "uniform", **QUICK}
    second = memory.add(name="a", agent=poor, **options)
    assert (second.revision, second.rows_seen, second.rows_kept) == (2, 3000, 300)
    assert second.local_returns == first.local_returns
    rows = memory.transitions()
    later = rows[rows.episodes >= first.episodes_seen]
    assert len(later) / len(rows) == pytest.approx(1 / 3, abs=0.12)
    offset = 5 - later.observations[:, 0]
    assert (np.sign(later.local_actions[:, 0] - 1) == np.sign(offset))[
        abs(offset) > 0.3
    ].mean() > 0.9
    assert len(list((tmp_path / "arrays").iterdir())) == 1


def test_custom_heuristics_and_pruners_run_in_workers(tmp_path):
    def reward(rows, agent, rng):
        return rows.rewards

    def lowest(scores, keep, rng):
        return np.argsort(scores)[:keep]

    data, memory = expert_data(steps=200), Memory(tmp_path)
    memory.add(data, name="a", heuristics=[reward], pruner=lowest, keep=9, pool=99, **TINY)
    assert sorted(memory.transitions().rewards) == pytest.approx(sorted(data["rewards"])[:9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": expert_data(steps=9, keyed=True)}, "mismatched spaces"),
        ({"env": "Hopper-v5"}, "mismatched spaces"),
        ({"env": "Hoper-v5"}, "Did you mean: `Hopper`"),
        ({"name": "ahead", "task_params": {"gain": 3}}, "already"),
        ({"name": " "}, "task name"),
        ({"data": "absent.hdf5"}, "absent.hdf5"),
        ({"data": None}, "give data"),
        ({"agent": __file__}, "not a Stable-Baselines3 agent"),
        ({"heuristics": lambda rows, agent, rng: [1], **TINY}, "gave shape"),
    ],
)
def test_bad_input_changes_nothing(memory, options, message):
    before = files_in(memory.path)
    with pytest.raises(BlastError, match=message):
        memory.add(**{"data": expert_data(steps=50), "name": "new"} | options)
    assert files_in(memory.path) == before


def test_an_agent_file_brings_its_action_bounds(tmp_path):
    agent, data = SAC("MlpPolicy", make_slider(), buffer_size=9, seed=0), expert_data(steps=9)
    agent.save(tmp_path / "agent")
    memory = Memory(tmp_path / "run")
    memory.add(data, name="a", agent=tmp_path / "agent.zip", prune=0.0)
    expected = agent.predict(data["observations"], deterministic=True)[0]
    assert memory.transitions().local_actions == pytest.approx(expected, abs=1e-5)
    SAC(
        "MlpPolicy",
        gym.wrappers.RescaleAction(make_slider(), *np.float32([[-1], [4]])),
        buffer_size=9,
    ).save(tmp_path / "other")
    with pytest.raises(BlastError, match="mismatched spaces: the agent"):
        memory.add(data, name="b", agent=tmp_path / "other.zip")


def test_one_row_and_identical_rows_have_a_defined_result(tmp_path):
    memory, row = Memory(tmp_path), expert_data(steps=1)
    memory.add(row, name="../one", **TINY)
    memory.add(each(lambda column: column.repeat(30, 0), row), name="'; [red]same", **TINY)
    assert [task.rows_kept for task in memory.tasks] == [1, 30]
    assert np.isfinite(memory.policy().predict(np.zeros(2))[0]).all()


def test_never_means_never_unasked(tmp_path):
    memory = Memory(tmp_path)
    memory.add(expert_data(steps=50), name="a", retrain="never", **TINY)
    with pytest.raises(BlastError, match="never"):
        memory.policy()
    assert memory.retrain().policy.id == memory.policy().id == 1


def test_compact_keeps_the_global_buffer_and_ends_tuning(memory):
    before, size = memory.transitions(), memory.status()["bytes"]["pools"]
    memory.compact()
    np.testing.assert_equal(memory.transitions().columns(), before.columns())
    assert memory.status()["bytes"]["pools"] < size / 3
    assert memory.policy().id == 1
    with pytest.raises(BlastError, match="compacted"):
        memory.tune(1)


def test_damage_and_newer_formats_are_named(memory):
    file = memory.path / "arrays" / f"{memory.tasks[1].pool}.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(BlastError, match=f"{file.name}.*'reversed'.*damaged"):
        memory.transitions()
    with sqlite3.connect(memory.path / "catalog.sqlite") as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(BlastError, match="format 99"):
        memory.status()


def test_an_endless_episode_is_cut_off():
    class Still:
        def predict(self, observations, state):
            return 1 + np.clip(5 - observations[:, :1], -1, 1), None

    total = play_episodes(Still(), Slider, 1, seed=0)[0].total
    assert total == pytest.approx(2.5 * ENDLESS_EPISODE_STEPS, rel=0.05)


def test_side_by_side_episodes_equal_single_ones(memory):
    policy = memory.policy()
    falling = lambda: make_slider({"gain": 9.0})  # noqa: E731 - so that episodes differ in length
    together = [episode.total for episode in play_episodes(policy, falling, 25, seed=3)]
    alone = [play_episodes(policy, falling, 1, seed=3 + i)[0].total for i in range(25)]
    assert together == pytest.approx(alone, abs=0.05)


@pytest.mark.parametrize("kind", [{}, {"discrete": True, "keyed": True}], ids=str)
def test_exports_act_as_the_original_and_hold_true_rows(tmp_path, kind):
    data, out = expert_data(**kind), tmp_path / "out"
    memory = Memory(tmp_path / "run")
    memory.add(data, name="a", env=lambda: make_slider(kind), prune=0.9, **QUICK)
    manifest, policy = memory.export(out), memory.policy()
    assert memory.status()["memory_policy"]["retention"] > 0.85
    assert manifest == json.loads((out / "manifest.json").read_text())
    assert (manifest["policy_id"], manifest["tasks"]) == (1, ["a"])

    session = onnxruntime.InferenceSession(out / "policy.onnx")
    program = torch.export.load(out / "policy.pt2").module()
    names = [entry["name"] for entry in manifest["inputs"]]
    for batch in (1, 7):
        state, onnx_state = None, np.float32([manifest["initial_state"]] * batch)
        torch_state = torch.tensor(onnx_state)
        for step in range(5):
            seen = each(np.float32, rows_of(data["observations"], slice(step, step + batch)))
            arrays = [seen[key] for key in sorted(seen)] if kind else [seen]
            action, state = policy.predict(seen, state)
            onnx_action, onnx_state = session.run(
                None, dict(zip(names, [*arrays, onnx_state], strict=True))
            )
            torch_action, torch_state = program(*map(torch.tensor, arrays), torch_state)
            assert onnx_action == pytest.approx(action, abs=1e-4)
            assert torch_action.numpy() == pytest.approx(action, abs=1e-4)
    script = "import sys, torch; sys.modules['blast_agent'] = None; torch.export.load('policy.pt2')"
    python("-c", script, cwd=out)

    with h5py.File(out / "buffer.hdf5") as file:
        assert file["timeouts"][:].mean() > 0.5
    memory.add(out / "buffer.hdf5", name="again", prune=0.0, **TINY)
    assert_witnessed(memory.transitions("again"), log_of(data))
    np.testing.assert_equal(
        memory.transitions("again").previous_observations,
        memory.transitions("a").previous_observations,
    )
    with pytest.raises(BlastError, match="already exists"):
        memory.export(out)
    assert memory.export(tmp_path / "fresh", ["torch"])["tasks"] == ["a", "again"]
    assert memory.export(tmp_path / "old", ["torch"], policy=1)["tasks"] == ["a"]


def test_an_exported_belief_tells_tasks_apart_as_the_original_does(memory, tmp_path):
    manifest, policy = memory.export(tmp_path / "out", ["onnx"]), memory.policy()
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    env, own, state = make_slider({"gain": -1.0}), None, np.float32([manifest["initial_state"]])
    seen = env.reset(seed=0)[0]
    for _ in range(6):
        action, state = session.run(None, {"observation": np.float32([seen]), "state": state})
        own = policy.predict(seen, own)[1]
        assert state == pytest.approx(own[0], abs=1e-3)
        seen = env.step(action[0])[0]
    assert policy.believed((state,))["reversed"] > 0.9


def test_videos(tmp_path, monkeypatch):
    import imageio.v2 as imageio

    monkeypatch.setenv("MUJOCO_GL", "glfw")  # an inline job would choose one for all later tests
    agent = SAC("MlpPolicy", gym.make("Pendulum-v1"), buffer_size=9)
    memory = Memory(tmp_path / "run")
    env = lambda: gym.make("Pendulum-v1", max_episode_steps=12)  # noqa: E731
    memory.add(name="../up", agent=agent, env=env, rollout_steps=50, **TINY)
    memory.retrain()
    (file,) = memory.record_videos(tmp_path / "films")
    frames = imageio.mimread(file)
    assert (file.parent, len(frames)) == (tmp_path / "films", 12)
    assert (frames[0] != frames[-1]).any()


def test_a_moved_folder_opens(memory, tmp_path):
    rows = memory.transitions()
    moved = Memory(shutil.move(memory.path, tmp_path / "elsewhere"))
    np.testing.assert_equal(moved.transitions().columns(), rows.columns())
