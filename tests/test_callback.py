import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import (
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
)
from support import DEADLINE, TINY, Witness, assert_witnessed, logged, make_slider, steered

from blast_agent import BlastCallback, BlastError, Memory

ON_POLICY = (PPO, A2C, TRPO)
EVERY_ROW = {"prune": 0.0, "retrain": "demand", **TINY}


def witnessed(count=1, vectorise=None, **kind):
    return make_vec_env(lambda: Witness(make_slider(kind)), count, seed=0, vec_env_cls=vectorise)


def log_in(env):
    return [step for steps in env.get_attr("log") for step in steps]


def small(algorithm, env, **options):
    keyed = isinstance(env.observation_space, gym.spaces.Dict)
    if algorithm in ON_POLICY:
        options = {"n_steps": 20} | ({} if algorithm is A2C else {"batch_size": 20}) | options
    else:
        options = {"buffer_size": 999, "batch_size": 8, "learning_starts": 80} | options
    policy = "MultiInputPolicy" if keyed else "MlpPolicy"
    return algorithm(policy, env, policy_kwargs={"net_arch": [8]}, seed=0, **options)


NO_TIMEOUTS = {"handle_timeout_termination": False}
SETTINGS = {
    "plain": {},
    "dummy": {"count": 3},
    "subproc": {"count": 2, "vectorise": SubprocVecEnv},
    "normalise": {"count": 2, "wrap": VecNormalize},
    "stack": {"count": 2, "wrap": lambda env: VecFrameStack(env, 3)},
    "stack_normalise": {"wrap": lambda env: VecNormalize(VecFrameStack(env, 3))},
    "dict": {"keyed": True, "count": 2, "wrap": VecNormalize},
    "wrapped": {"count": 2, "model": {"buffer_size": 50}},
    "optimize_memory": {
        "model": {"optimize_memory_usage": True, "replay_buffer_kwargs": NO_TIMEOUTS}
    },
    "n_step": {"model": {"n_steps": 3}},
    "her": {"keyed": True, "model": {"replay_buffer_class": HerReplayBuffer}},
}
ALGORITHMS = [SAC, TD3, DDPG, DQN, TQC, CrossQ, QRDQN, PPO, A2C, TRPO]


@pytest.mark.parametrize("name", SETTINGS)
def test_every_algorithm_stores_only_true_transitions(tmp_path, name):
    """Algorithms with the same spaces are tasks of one folder, and so share its workers."""
    setting = SETTINGS[name]
    for algorithm in ALGORITHMS:
        if algorithm in ON_POLICY and "model" in setting:
            continue  # they have no replay buffer to set
        if algorithm is CrossQ and setting.get("keyed"):
            continue  # sb3-contrib gives it no policy for Dict observations
        kind = {"discrete": algorithm in (DQN, QRDQN, A2C), "keyed": setting.get("keyed", False)}
        raw = witnessed(setting.get("count", 1), setting.get("vectorise"), **kind)
        env = setting.get("wrap", lambda same: same)(raw)
        model = small(algorithm, env, **setting.get("model", {}))
        callback = BlastCallback(tmp_path / str(kind["discrete"]), algorithm.__name__, **EVERY_ROW)
        model.learn(120, callback)

        rows, log = callback.memory.transitions(algorithm.__name__), log_in(raw)
        raw.close()
        assert_witnessed(rows, log, lambda array: array[-2:])
        assert len(rows) == setting.get("model", {}).get("buffer_size", 120), algorithm
        assert (rows.steps == 19).any() or rows.terminals.any()
        normalise = getattr(model.get_vec_normalize_env(), "normalize_obs", lambda same: same)
        expected = model.predict(normalise(rows.observations), deterministic=True)[0]
        assert rows.local_actions == pytest.approx(expected, abs=1e-4)
        assert callback.memory.problems == []


def test_on_policy_rows_are_generated_by_the_trained_policy_in_eval_env(tmp_path):
    class Logged(Witness):
        def close(self):
            np.save(tmp_path / f"log{len(self.log)}.npy", np.array(self.log, object))

    env = VecNormalize(witnessed(2))
    callback = BlastCallback(
        tmp_path / "run", eval_env=lambda: Logged(make_slider()), rollout_steps=77, **EVERY_ROW
    )
    small(PPO, env).learn(120, callback)
    rows = callback.memory.transitions()
    assert len(rows) == 77
    assert_witnessed(rows, np.load(tmp_path / "log77.npy", allow_pickle=True))
    assert rows.scores["fatality"].std() > 0


@pytest.mark.parametrize("reset", [False, True])
def test_tasks_across_set_env_save_and_load(tmp_path, reset):
    envs = {name: witnessed(gain=gain) for name, gain in [("a", 1), ("b", 2), ("c", 3)]}
    model = small(SAC, envs["a"], tensorboard_log=str(tmp_path / "logs"))
    for name, env in envs.items():
        if name == "c":
            model.save(tmp_path / "model")
            model.save_replay_buffer(tmp_path / "buffer")
            model = SAC.load(tmp_path / "model", env)
            model.load_replay_buffer(tmp_path / "buffer")
        model.set_env(env)
        others = [
            EvalCallback(witnessed(), eval_freq=30, n_eval_episodes=1, verbose=0),
            CheckpointCallback(30, str(tmp_path / "checkpoints")),
        ]
        blast = BlastCallback(
            tmp_path / "run", name, eval_env=make_slider, eval_every=25, **EVERY_ROW
        )
        model.learn(50, CallbackList([*others, blast]), reset_num_timesteps=reset)
    memory = Memory(tmp_path / "run")
    for name, env in envs.items():
        assert_witnessed(memory.transitions(name), log_in(env))
    assert [(t.name, t.rows_seen) for t in memory.tasks] == [("a", 50), ("b", 50), ("c", 50)]
    assert memory.wait()
    assert logged(tmp_path / "logs/blast/live_learner")["return/a"] == list(range(25, 151, 25))


def test_early_stopping_then_more_learning_extends_the_task(tmp_path):
    env = witnessed()
    model, blast = small(TD3, env), BlastCallback(tmp_path, "a", **EVERY_ROW)
    model.learn(99, [ConvertCallback(lambda *_: model.num_timesteps < 33), blast])
    model.learn(40, blast, reset_num_timesteps=False)
    (task,) = blast.memory.tasks
    assert (task.revision, task.rows_seen) == (2, 73)
    assert_witnessed(blast.memory.transitions(), log_in(env))


class Announcer(gym.Wrapper):
    def __init__(self, env, change_at):
        super().__init__(env)
        self.left = change_at

    def step(self, action):
        self.left -= 1
        *outcome, info = super().step(action)
        return *outcome, info | {"gain": np.int64(1 if self.left >= 0 else 2)}


def test_boundaries_from_info_follow_each_environment(tmp_path):
    changes = iter([30, 45])
    env = make_vec_env(lambda: Announcer(Witness(make_slider()), next(changes)), 2)
    blast = BlastCallback(tmp_path, boundary_key="gain", env_factory=make_slider, **EVERY_ROW)
    small(SAC, env).learn(120, blast)
    first, second = env.get_attr("log")
    assert [(t.name, t.params, t.rows_seen) for t in blast.memory.tasks] == [
        ("1", {"gain": 1}, 75),
        ("2", {"gain": 2}, 45),
    ]
    assert_witnessed(blast.memory.transitions("1"), first[:30] + second[:45])
    assert_witnessed(blast.memory.transitions("2"), first[30:] + second[45:])
    assert all(task.local_returns for task in blast.memory.tasks)


@pytest.mark.parametrize("caller_comes_first", [False, True])
def test_boundaries_every_n_steps_and_by_call(tmp_path, caller_comes_first):
    model, blast = (
        small(SAC, witnessed()),
        BlastCallback(tmp_path, "t", boundary_every=40, **EVERY_ROW),
    )
    model.learn(100, blast)
    blast = BlastCallback(tmp_path, "before", **EVERY_ROW)
    switch = ConvertCallback(
        lambda *_: model.num_timesteps != 10 or blast.boundary("after") or True
    )
    model.learn(25, [switch, blast] if caller_comes_first else [blast, switch])
    seen = {task.name: task.rows_seen for task in blast.memory.tasks}
    assert seen == {"t-0": 40, "t-1": 40, "t-2": 20, "before": 10, "after": 15}


@pytest.mark.workers
@pytest.mark.parametrize("algorithm", [SAC, PPO])
def test_the_learner_is_bit_identical_with_the_callback(tmp_path, algorithm):
    def greedy_factory():
        np.random.random(), random.random(), torch.rand(1)
        return make_slider()

    def train(callback):
        model = small(algorithm, VecNormalize(witnessed(2)))
        for name in "ab":
            model.learn(120, callback(name), reset_num_timesteps=False)
        return model.policy.state_dict(), (np.random.random(), random.random(), torch.rand(1))

    alone = train(lambda _: None)
    watched = train(
        lambda name: BlastCallback(tmp_path, name, eval_env=greedy_factory, eval_every=50, **TINY)
    )
    assert Memory(tmp_path).policy().tasks == ("a", "b")
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)


def test_without_eval_env_it_trains_and_says_so_once(tmp_path, caplog):
    model = small(DQN, witnessed(discrete=True))
    for name in "ab":
        model.learn(50, BlastCallback(tmp_path, name, **TINY))
    memory = Memory(tmp_path)
    assert memory.policy().predict(np.array([5.0, 20.0]))[0] in (0, 1, 2)
    assert memory.wait(60)
    assert caplog.text.count("retention is not measured") == 1
    assert (memory.problems, memory.status()["trials"]) == ([], [])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: small(SAC, gym.wrappers.NormalizeObservation(make_slider())), {}, "own units"),
        (lambda: small(SAC, witnessed()), {"eval_env": "Pendulum-v1"}, "mismatched spaces"),
    ],
)
def test_what_is_unsupported_is_refused_before_the_first_step(tmp_path, model, options, message):
    model = model()
    with pytest.raises(BlastError, match=message):
        model.learn(100, BlastCallback(tmp_path / "run", **options))
    assert model.num_timesteps == 0
    assert not (tmp_path / "run").exists()


def test_other_spaces_are_refused_while_the_first_task_is_still_being_saved(tmp_path):
    small(SAC, witnessed()).learn(20, BlastCallback(tmp_path, "a", **EVERY_ROW))
    with pytest.raises(BlastError, match="mismatched spaces"):
        small(DQN, witnessed(discrete=True)).learn(20, BlastCallback(tmp_path, "b"))


def test_a_diverged_learner_is_named_and_its_rows_are_kept(tmp_path):
    model, blast = small(TD3, witnessed()), BlastCallback(tmp_path, **EVERY_ROW)

    def diverge(*_):
        if model.num_timesteps == 60:
            next(model.actor.parameters()).data.fill_(float("nan"))
        return True

    model.learn(60, [ConvertCallback(diverge), blast])
    assert np.isfinite(blast.memory.transitions().local_actions).all()
    assert "diverged" in blast.memory.problems[0]


class SaysOnlyDone(DummyVecEnv):
    def step_wait(self):
        observations, rewards, dones, infos = super().step_wait()
        return observations, rewards, dones, [{} for _ in infos]


def test_terminal_rows_are_kept_without_their_final_observation(tmp_path):
    model = steered(SaysOnlyDone([make_slider] * 2))
    callback = BlastCallback(tmp_path, **EVERY_ROW)
    model.learn(200, callback)
    with callback.memory as memory:
        rows = memory.transitions()
    assert len(rows) == 200
    assert rows.terminals.sum() == model.replay_buffer.dones.sum() == 10
    assert (rows.next_observed == ~rows.terminals).all()
    ends = rows[rows.terminals]
    assert (ends.next_observations == ends.observations).all()


def test_a_time_limit_with_a_clipped_final_observation_loses_only_that_row(tmp_path):
    env = VecNormalize(witnessed(), clip_obs=1e-6)
    callback = BlastCallback(tmp_path, **EVERY_ROW)
    steered(env, gain=0).learn(100, callback)
    with callback.memory as memory:
        rows = memory.transitions()
    assert len(rows) == 95 and rows.next_observed.all()
    assert_witnessed(rows, log_in(env))


class TakingTurns(gym.Wrapper):
    """Each episode is of the other task."""

    def reset(self, **options):
        self.unwrapped.wind = 0.01 - self.unwrapped.wind
        return self.env.reset(**options)

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"wind": self.unwrapped.wind}


@pytest.mark.workers
def test_tasks_that_change_with_every_episode_are_consolidated_in_few_jobs(tmp_path):
    options = TINY | {"env_factory": make_slider, "trials": 0}
    callback = BlastCallback(tmp_path, boundary_key="wind", **options)
    steered(TakingTurns(make_slider())).learn(800, callback)
    memory = callback.memory
    assert memory.wait(DEADLINE)
    assert ([task.rows_seen for task in memory.tasks], memory.problems) == ([400, 400], [])
    assert max(len(task.digests) for task in memory.tasks) <= 2
    assert memory.status()["steps"] == 800
    assert len(logged(tmp_path / "tensorboard/live_learner")["return/0.01"]) <= 4
