"""Blends of tasks: in worlds between the known ones, for old tasks, and in `adapt`."""

import shutil
from functools import partial

import numpy as np
import onnxruntime
import pytest
from support import (
    QUICK,
    TINY,
    another_process,
    cli,
    cli_json,
    expert_data,
    exploring,
    logged,
    make_slider,
)

from blast_agent import BlastCallback, BlastError, Memory, compare
from blast_agent.core.blends import BlendAgent
from blast_agent.core.calibration import CalibrationSearch, _Generation
from blast_agent.core.evaluation import play_episodes, returns_of
from blast_agent.core.retention import beats
from blast_agent.envs.step_log import StepLog
from blast_agent.tuning.blends import BlendTrials, prior_blends

WINDS = {"east": 0.16, "west": -0.16}
SETTINGS = QUICK | {"cloning_updates": 1000, "heuristics": "closeness"}


def windy(wind):
    return partial(make_slider, {"wind": wind})


def aiming(wind, miss):
    """An agent that leans into the wind, and so holds the slider at 5 + `miss`."""
    agent = exploring(windy(wind)(), gain=-0.7)
    agent.actor.mu[0].bias.data += 0.7 * miss - np.arctanh(wind / 0.4)
    return agent


def memory_of(folder, miss, **settings):
    """Each teacher leans too far by `miss`, so some of the other's actions help it."""
    memory = Memory(folder, make_slider)
    for name, wind in WINDS.items():
        agent, params = aiming(wind, -miss * np.sign(wind)), {"wind": wind}
        options = SETTINGS | settings
        memory.add(name=name, agent=agent, task_params=params, rollout_steps=1000, **options)
    memory.retrain()
    return memory


@pytest.fixture(scope="module")
def good_teachers(tmp_path_factory):
    with another_process():
        return memory_of(tmp_path_factory.mktemp("winds") / "run", miss=0).path


@pytest.fixture
def memory(good_teachers, tmp_path):
    return Memory(shutil.copytree(good_teachers, tmp_path / "run"), make_slider)


def earned(policy, wind):
    return returns_of(policy, windy(wind), 20, seed=0).mean


@pytest.mark.parametrize(("wind", "east"), [(0.16, 1), (0.08, 0.75), (0, 0.5), (-0.08, 0.25)])
def test_the_belief_finds_a_world_between_the_tasks(memory, wind, east):
    policy, env, state = memory.policy(), windy(wind)(), None
    seen = env.reset(seed=0)[0]
    for _ in range(15):
        action, state = policy.predict(seen, state)
        seen = env.step(action)[0]
    believed = policy.believed(state)
    assert (believed["east"], believed["west"]) == pytest.approx((east, 1 - east), abs=0.05)


def test_a_world_between_the_tasks_is_played_better_than_by_either(memory):
    policy = memory.policy()
    assert earned(policy, 0) > 44 > 4 + max(earned(policy.for_task(task), 0) for task in WINDS)


def test_an_export_blends_as_the_policy_does(memory, tmp_path):
    manifest = memory.export(tmp_path / "out", ["onnx"])
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    policy, env = memory.policy(), windy(0.08)()
    seen, state = env.reset(seed=0)[0], np.float32([manifest["initial_state"]])
    for _ in range(10):
        action, _ = policy.predict(seen)
        exported, state = session.run(None, {"observation": np.float32([seen]), "state": state})
        assert exported[0] == pytest.approx(action, abs=1e-3)
        seen = env.step(action)[0]


def test_neighbours_go_by_dynamics_and_not_by_order(memory):
    for name, wind in (("gale", 0.3), ("calm", 0.0)):
        options = {"agent": aiming(wind, 0), "task_params": {"wind": wind}, "rollout_steps": 1000}
        memory.add(name=name, **options, **SETTINGS)
    assert memory.policy().neighbours("west") == ["calm", "east", "gale"]


def test_gp_ucb_finds_a_blend_in_half_the_episodes_of_random_search():
    def regrets(seed):
        rng = np.random.default_rng(seed)
        (goal,) = prior_blends(1, 3, rng)

        def value(blend):
            return -np.square(blend - goal).sum()

        trials = BlendTrials(np.eye(3)[:1], np.array([value(np.eye(3)[0])]))
        for _ in range(11):
            blend = trials.propose(seed)
            trials = trials.extended(blend, [value(blend) + rng.normal(0, 0.003)])
        return -value(trials.leader), -max(map(value, prior_blends(24, 3, rng)))

    ours, random = np.mean([regrets(seed) for seed in range(8)], axis=0)
    assert ours < random


def test_tuning_beats_poor_teachers_and_the_gain_lasts(tmp_path):
    memory = memory_of(tmp_path / "run", miss=1.3, pruner="uniform")  # so λ has no effect
    before = memory.status()
    tuned = memory.tune()
    after = memory.status()

    assert tuned.blends.adopted.keys() == WINDS.keys()
    assert after["tuning_steps"] == tuned.steps > 0
    assert [t["reference"] for t in after["tasks"]] == [t["reference"] for t in before["tasks"]]
    assert before["memory_policy"]["relative_return"] < 1.1
    assert after["memory_policy"]["relative_return"] > 1.3
    assert (after["memory_policy"]["retention"], after["memory_policy"]["stale"]) == (1, False)
    assert "relative_return/east" in logged(memory.path / "tensorboard/memory_policy")
    assert "east now follows the blend" in cli("status", memory.path).stdout

    memory.add(name="east", budget=1000)
    memory.export(tmp_path / "out", ["hdf5"])
    restored = Memory(tmp_path / "restored", make_slider)
    restored.add(tmp_path / "out/buffer.hdf5", name="all")
    restored.retrain(**QUICK | {"cloning_updates": 1000})
    assert restored.status()["memory_policy"]["relative_return"] > 1.3


@pytest.mark.slow
def test_calibration_mends_an_error_that_every_teacher_shares(tmp_path):
    memory = Memory(tmp_path, make_slider)
    for name in ("one", "other"):
        options = SETTINGS | {"task_params": {"wind": 0}, "rollout_steps": 1000}
        memory.add(name=name, agent=aiming(0, 0.6), pruner="uniform", **options)
    memory.retrain()
    assert memory.tune(12).blends.adopted == {}

    tuned, status = memory.tune(minutes=30), memory.status()
    assert tuned.blends.adopted.keys() == {"one", "other"}
    assert status["memory_policy"]["relative_return"] > 1.3
    assert status["tuning_steps"] >= tuned.steps
    assert "one now follows the calibrated blend" in cli("status", memory.path).stdout


def test_a_calibration_that_gains_nothing_gives_up(memory):
    task, policy = memory.tasks[0], memory.policy()
    agent = BlendAgent(policy.for_task(task.name))(policy.spaces, "cpu")
    search = CalibrationSearch.begin(policy.spaces, seed=0)
    while not search.is_over:
        search = search.advanced(agent, windy(WINDS[task.name]), task, least_gain=0.5)
    assert (search.gave_up, search.generations) == (True, 3)


def test_each_episode_keeps_its_own_calibration_when_others_end_early(memory):
    policy, calibrations = memory.policy(), np.zeros((3, 2, 1))
    calibrations[0, 1] = 2  # an offset that pushes the slider off its end
    agent = BlendAgent(policy.for_task("east"))(policy.spaces, "cpu")
    generation = _Generation(agent, calibrations)
    fallen, *others = play_episodes(generation, windy(0.16), 3, seed=0, same_start=True)
    assert fallen.steps < 20 == others[0].steps
    assert others[0] == others[1]


def test_good_teachers_are_left_as_they_are(memory):
    before = memory.tasks
    tuned = memory.tune(12)
    assert (tuned.blends.adopted, memory.tasks) == ({}, before)
    assert tuned.blends.steps > 0


def test_blends_whose_policy_loses_promotion_change_no_row(tmp_path):
    memory = memory_of(tmp_path, miss=1.3, pruner="uniform")
    before = memory.tasks
    tuned = memory.tune(12, cloning_updates=1)
    assert "not promoted" in tuned.blends.reason
    assert (memory.tasks, memory.policy().id) == (before, 1)


@pytest.mark.parametrize(("trials", "improved"), [(12, True), (0, False)])
def test_old_tasks_improve_in_the_background_unless_trials_is_zero(tmp_path, trials, improved):
    for name, wind in WINDS.items():
        options = SETTINGS | {"eval_env": windy(wind), "trials": trials}
        callback = BlastCallback(tmp_path, name, **options)
        aiming(wind, -1.3 * np.sign(wind)).learn(1000, callback)
    assert callback.memory.wait()
    status = callback.memory.status()
    assert (status["memory_policy"]["relative_return"] > 1.3) == improved
    assert (status["tuning_steps"] > 0, status["problems"]) == (improved, [])


def test_promotion_sees_gains_and_losses_above_the_reference():
    assert beats({"a": 1.5}, {"a": 1.2})
    assert not beats({"a": 1.2, "b": 1.4}, {"a": 1.5, "b": 1.0})
    assert beats({"a": 1.92, "b": 1.2}, {"a": 2.0, "b": 1.0})


def test_a_world_between_the_tasks_needs_no_learning(memory):
    adapted = memory.adapt(windy(0), name="calm", **SETTINGS)
    assert adapted.learning_steps == 0
    assert adapted.blend["east"] == pytest.approx(0.5, abs=0.15)
    assert adapted.task.rows_seen == adapted.steps <= 200
    policy = memory.status()["memory_policy"]
    assert not policy["stale"]
    assert policy["returns"]["calm"]["mean"] > 43


def test_a_world_that_no_blend_can_play_is_learned(memory):
    reversed_slider = partial(make_slider, {"gain": -1.0})
    adapted = memory.adapt(reversed_slider, name="reversed", steps=20_000, **SETTINGS)
    assert adapted.blend_return < 25 < 38 < adapted.task.reference
    assert 0 < adapted.learning_steps < adapted.steps == adapted.task.rows_seen < 20_000


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ({"discrete": True}, {}),
        ({"keyed": True}, {"context": "history"}),
        ({}, {"context": "task"}),
    ],
)
def test_other_spaces_and_policies_adapt_too(tmp_path, kind, options):
    memory, options = Memory(tmp_path, make_slider), TINY | {"heuristics": "coverage"} | options
    for name, gain in (("ahead", 1.0), ("reversed", -1.0)):
        data = expert_data(gain, 300, **kind)
        memory.add(data, name=name, task_params={"gain": gain, **kind}, **options)
    params = {"gain": 0.5, **kind}
    adapted = memory.adapt(name="slow", task_params=params, steps=400, reference=99, **options)
    assert adapted.learning_steps > 0
    assert 400 <= adapted.steps == adapted.task.rows_seen <= 420
    assert memory.policy().tasks == ("ahead", "reversed", "slow")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": None}, "give the environment"),
        ({"env": "CartPole-v1"}, "mismatched spaces"),
        ({"steps": 0}, "steps"),
        ({"steps": "1e9"}, "steps"),
        ({"name": "east", "task_params": {"wind": 0}}, "rename one"),
        ({"budget": 200}, "could not retain 3 tasks"),
    ],
)
def test_a_bad_request_to_adapt_changes_nothing(memory, arguments, message):
    before = memory.tasks
    with pytest.raises(BlastError, match=message):
        memory.adapt(**{"env": windy(0), "name": "calm"} | arguments)
    assert memory.tasks == before


def test_the_command_adapts_to_other_physics(tmp_path):
    (tmp_path / "stream.toml").write_text("[memory]\ncloning_updates = 9\nrestarts = 0")
    flags = ["--updates", "1", "--episodes", "2", "--heuristics", "coverage", "--trials", "0"]
    stream = "stream.toml --env Pendulum-v1 --gravity 9,3 --steps 200 --out run"
    cli("run", *stream.split(), *flags, cwd=tmp_path)
    world = "run --name six --env Pendulum-v1 --gravity 6 --steps 1k --cloning-updates 9"
    status = cli_json("adapt", *world.split(), *flags, cwd=tmp_path)
    assert status["tasks"][-1]["env"]["gravity"] == 6
    assert status["tasks"][-1]["rows_seen"] == status["adapted"]["steps"]
    assert status["memory_policy"]["tasks"][-1] == "six"


def test_a_log_keeps_apart_the_episodes_that_ran_side_by_side(memory):
    log = StepLog(windy(0))
    played = returns_of(memory.policy(), log, 3, seed=0)
    columns = log.columns()
    ends = columns["timeouts"] | columns["terminals"]
    assert (len(log), ends.sum()) == (played.steps, 3)
    assert columns["rewards"].sum() == pytest.approx(3 * played.mean)
    follows = columns["next_observations"][:-1] == columns["observations"][1:]
    assert (follows.all(1) != ends[:-1]).all()


@pytest.mark.slow
def test_compare_sets_blends_beside_kept_actors(tmp_path):
    folder = memory_of(tmp_path / "run", miss=1.3, archive=True).path
    methods = ["actors", "recognised-actors", "blended-actors", "blends", "random-blends"]
    options = {"seeds": [0], "final_only": True, "env_factory": make_slider, "trials": 16}
    lines = compare(folder, tmp_path / "c", methods, **options)["seeds"]
    actors, recognised, blended, blends, random = (line["measures"] for line in lines)
    assert recognised["relative_return"] == pytest.approx(actors["relative_return"], abs=0.1)
    assert recognised["bytes"] > actors["bytes"] == blended["bytes"]
    assert min(m["relative_return"] for m in (blended, blends, random)) > 1.25
    assert blends["relative_return"] != random["relative_return"]
    assert 0 < blends["simulator_steps"] <= blended["simulator_steps"]
    with pytest.raises(BlastError, match="give a stream file"):
        compare(folder, tmp_path / "c", ["joint"], **options)


@pytest.mark.parametrize(
    ("learner", "method", "cause"),
    [
        ('algorithm = "ppo"', "joint", "needs the learner to be one of"),
        ("normalize = true", "packnet", "without normalize"),
        ('algorithm = "recurrent-ppo"', "blended-actors", "no maskable or recurrent"),
    ],
)
def test_a_rival_refuses_a_learner_before_the_stream_is_learned(tmp_path, learner, method, cause):
    stream = f'env = "Pendulum-v1"\nsteps = 100\ntasks = [{{gravity = 2}}]\n[learner]\n{learner}'
    (tmp_path / "s.toml").write_text(stream)
    with pytest.raises(BlastError, match=cause):
        compare(tmp_path / "s.toml", tmp_path / "c", [method])
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
def test_rivals_that_learn_get_the_steps_of_blends_and_gain_from_them(tmp_path):
    (tmp_path / "s.toml").write_text(
        'env = "Pendulum-v1"\nsteps = 1100\ntasks = [{gravity = 2, reference = -100}, '
        "{gravity = 3, reference = -100}]\n[memory]\nepisodes = 2\neval_every = 1000\n"
    )
    methods, options = ["packnet", "actors", "trained-on", "joint"], {"seeds": [0], "trials": 1}
    lines = compare(tmp_path / "s.toml", tmp_path / "c", methods, **options)["seeds"]
    packnet, actors, *rivals = (line["measures"] for line in lines)
    assert actors["bytes"] / 4 < packnet["bytes"] < actors["bytes"] * 0.6
    for rival in rivals:
        assert rival["simulator_steps"] == pytest.approx(2 * (1 + 40 + 4) * 200, rel=0.01)
        assert rival["relative_return"] > actors["relative_return"] + 0.3
