"""SB3's vector wrappers in any order: recorded exactly, and taken as the model has them."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecExtractDictObs,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)
from support import TINY, make_slider
from test_images import SMALL, Filmed

from blast_agent import BlastCallback, BlastError, Memory

EVERY_ROW = {"prune": 0.0, "retrain": "demand", "heuristics": "coverage", **TINY}


class Shifted(VecEnvWrapper):
    def reset(self):
        return self.venv.reset() - 5

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = infos[index]["terminal_observation"] - 5
        return observations - 5, rewards, dones, infos


class Bare(VecEnv):
    """It has no more than SB3 needs for training."""

    def __init__(self, inner):
        self.inner = inner
        super().__init__(inner.num_envs, inner.observation_space, inner.action_space)

    def reset(self):
        return self.inner.reset()

    def step_async(self, actions):
        self.inner.step_async(actions)

    def step_wait(self):
        return self.inner.step_wait()

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs

    def close(self):
        pass

    def set_attr(self, *args, **kwargs):
        raise NotImplementedError

    env_method = env_is_wrapped = set_attr


def stack(env):
    return VecFrameStack(env, 3)


def stack_first(env):
    return VecFrameStack(env, 3, channels_order="first")


def normalise(env):
    return VecNormalize(env, clip_obs=100)


def normalise_rewards(env):
    return VecNormalize(env, norm_obs=False)


def keyed():
    return make_slider({"keyed": True})


def grid():
    return gym.wrappers.ReshapeObservation(make_slider(), (2, 1))


ORDERS = {  # innermost first
    "normalise": (make_slider, [normalise]),
    "normalise, stack": (make_slider, [normalise, stack]),
    "keyed, normalise, stack": (keyed, [normalise, stack]),
    "grid, normalise, stack first": (grid, [normalise, stack_first]),
    "own wrapper": (make_slider, [Shifted, stack, normalise]),
    "own VecEnv": (make_slider, [Bare, normalise]),
    "image": (Filmed, []),
    "channels first, stack": (lambda: Filmed(first=True), [stack]),
    "transpose, stack": (Filmed, [VecTransposeImage, stack]),
    "transpose, normalise rewards": (Filmed, [VecTransposeImage, normalise_rewards]),
    "normalise rewards, stack": (Filmed, [normalise_rewards, stack]),
}


def wrapped(make_env, wrappers):
    env = DummyVecEnv([make_env] * 2)
    env.seed(0)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def learner(env):
    policy, options = "MlpPolicy", {"net_arch": [8]}
    if isinstance(env.observation_space, gym.spaces.Dict):
        policy = "MultiInputPolicy"
    elif len(env.observation_space.shape) == 3:
        policy, options = "CnnPolicy", SMALL
    return PPO(policy, env, n_steps=15, batch_size=30, n_epochs=1, policy_kwargs=options, seed=0)


def values(observation):
    parts = (
        dict(sorted(observation.items())).values()
        if isinstance(observation, dict)
        else [observation]
    )
    return np.concatenate([np.ravel(part) for part in parts]).astype(float)


@pytest.mark.parametrize("order", ORDERS)
def test_rows_are_those_of_the_same_wrappers_without_normalisation(tmp_path, order):
    make_env, wrappers = ORDERS[order]
    model, blast = learner(wrapped(make_env, wrappers)), BlastCallback(tmp_path, **EVERY_ROW)
    model.learn(60, blast)
    rows = blast.memory.transitions()
    assert (len(rows), blast.memory.problems) == (60, [])

    twin = wrapped(make_env, [wrapper for wrapper in wrappers if wrapper is not normalise])
    twin.reset()
    for step in range(30):
        row = rows[[step]]
        seen, _, dones, infos = twin.step(rows.actions[[step, 30 + step]])
        first = {k: v[0] for k, v in seen.items()} if isinstance(seen, dict) else seen[0]
        expected = infos[0]["terminal_observation"] if dones[0] else first
        assert values(row.next_observations) == pytest.approx(values(expected), abs=1e-3)


@pytest.mark.parametrize("order", ORDERS)
def test_the_models_own_environment_serves_eval_env_add_and_the_policy(tmp_path, order):
    make_env, wrappers = ORDERS[order]
    model = learner(wrapped(make_env, wrappers))
    env = model.get_env()
    model.learn(60, BlastCallback(tmp_path, "a", eval_env=env, **EVERY_ROW))
    with Memory(tmp_path) as memory:
        memory.add(name="b", agent=model, env=env, rollout_steps=40, **EVERY_ROW)
        assert all(task.reference is not None for task in memory.tasks)
        policy, problems = memory.policy(), memory.problems
    assert problems == []

    twin = wrapped(make_env, [wrapper for wrapper in wrappers if wrapper is not normalise])
    getattr(env.unwrapped, "inner", env).seed(0)
    if normalise in wrappers:
        model.get_vec_normalize_env().training = False
    seen, original, state, twin_state = env.reset(), twin.reset(), None, None
    for _ in range(4):
        policy.reset()
        actions, state = policy.predict(seen, state)
        policy.reset()
        twin_state = policy.predict(original, twin_state)[1]
        assert state[0] == pytest.approx(twin_state[0], abs=1e-3)
        seen, original = env.step(actions)[0], twin.step(actions)[0]


def test_the_agent_normalises_each_frame_as_its_wrappers_did(tmp_path):
    model = learner(wrapped(make_slider, [normalise, stack])).learn(30)
    model.get_vec_normalize_env().training = False
    blast = BlastCallback(tmp_path, **EVERY_ROW)
    model.learning_rate = 0
    model._setup_lr_schedule()
    model.learn(30, blast)
    seen = model.rollout_buffer.observations.reshape(30, 6)
    expected = model.predict(seen, deterministic=True)[0]
    assert blast.memory.transitions().local_actions == pytest.approx(expected, abs=1e-4)


def test_a_wrapper_that_reshapes_normalised_observations_is_refused_before_training(tmp_path):
    model = learner(VecExtractDictObs(wrapped(keyed, [normalise]), "observation"))
    with pytest.raises(BlastError, match="put VecNormalize around it"):
        model.learn(30, BlastCallback(tmp_path))
    assert model.num_timesteps == 0
