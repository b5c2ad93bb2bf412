from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from support import cli_json, make_slider

from blast_agent import BlastCallback
from blast_agent.sb3 import learners
from blast_agent.sb3.learner_config import Learner
from blast_agent.settings import Settings
from blast_agent.stream.transfer import begin


def learner(make_env, seed=0, algorithm=None):
    config = Learner(
        algorithm=algorithm, start="auto", net_arch=[32, 32], learning_starts=100, batch_size=64
    )
    return learners.learner_for(make_env, config, Settings(), 9999, seed)


def score(model, make_env):
    return evaluate_policy(model, Monitor(make_env()), 10)[0]


@pytest.mark.parametrize("algorithm", ["fast-crossq", "fast-sac", "sac"])
def test_a_returning_task_starts_from_the_memory_and_stays_good(memory, algorithm):
    def make_env():
        return make_slider({"gain": -1.0})

    model = learner(make_env, algorithm=algorithm)
    model.critic_warm_up = model.actor_ramp = 100
    begin(
        model,
        Learner(start="auto"),
        learners.learned_state(learner(make_env, 1, algorithm)),
        memory,
        make_env,
        0,
    )
    (start,) = memory.status()["starts"]
    assert (start["chosen"], set(start["returns"])) == ("memory", {"memory", "carry", "reset"})
    inherited = model.actor.mu.weight.detach().clone()
    assert score(model, make_env) > 44
    model.learn(190)
    assert (model.actor.mu.weight == inherited).all()
    model.learn(500, reset_num_timesteps=False)
    assert (model.actor.mu.weight != inherited).any()
    assert score(model, make_env) > 44


def test_a_start_rehearses_only_steps_of_the_new_world(memory):
    import gymnasium as gym

    def make_env():
        return gym.wrappers.TransformReward(make_slider(), lambda reward: reward + 100)

    model = learner(make_env)
    begin(model, Learner(start="memory"), None, memory, make_env, 0)
    rehearsed = model.replay_buffer.rewards[: model.replay_buffer.pos, 0]
    assert len(rehearsed) == memory.status()["starts"][0]["steps"]
    assert rehearsed.min() > 90


def test_a_start_that_is_no_better_than_chance_does_not_stick(memory):
    import gymnasium as gym

    def make_env():  # the remembered skill now does harm
        return gym.wrappers.TransformReward(make_slider(), np.negative)

    model, untouched = learner(make_env), learner(make_env)
    begin(model, Learner(start="auto"), None, memory, make_env, 0)
    assert memory.status()["starts"][0]["chosen"] == "reset"
    assert (model.actor.mu.weight == untouched.actor.mu.weight).all()
    assert (model.inherited, model.replay_buffer.pos) == (0, 0)


@pytest.mark.parametrize(("env", "context"), [("Pendulum-v1", "task"), ("CartPole-v1", "belief")])
def test_a_stream_starts_its_second_task_from_the_memory(tmp_path, env, context):
    (tmp_path / "stream.toml").write_text(
        "[learner]\nnet_arch = [8]\nn_envs = 2\n[memory]\ncloning_updates = 9\nrestarts = 0"
    )
    flags = f"--env {env} --gravity 9,3 --steps 200 --start memory --context {context}"
    flags += " --trials 0 --updates 1 --episodes 2 --out run"
    status = cli_json("run", "stream.toml", *flags.split(), cwd=tmp_path)
    assert [(start["step"], start["chosen"]) for start in status["starts"]] == [(200, "memory")]


@pytest.mark.parametrize("discrete", [False, True])
def test_ewc_holds_a_policy_that_fine_tuning_loses(tmp_path, discrete):
    ahead, reverse = (partial(make_slider, {"gain": g, "discrete": discrete}) for g in (1, -1))
    config = Learner(
        net_arch=[32, 32], learning_starts=100, batch_size=64, gamma=0.8, start="carry"
    )
    first = learners.learner_for(ahead, config, Settings(), 9999, 0)
    callback = BlastCallback(tmp_path, retrain="never")
    first.learn(1200, callback)
    scores = []
    for strength in (0, 1e5):
        own = config.updated(ewc=strength)
        model = learners.learner_for(reverse, own, Settings(), 9999, 1)
        begin(model, own, deepcopy(learners.learned_state(first)), callback.memory, reverse, 0)
        scores.append(score(model.learn(1200), ahead))
    assert scores[0] < 0.5 * score(first, ahead) < 0.7 * scores[1]
