"""Small real environments, and a witness that records what they did."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from blast_agent.data.transitions import Transitions, each, rows_of

ROOT = Path(__file__).parent.parent
QUICK = {"cloning_updates": 400, "updates": 20, "episodes": 8, "restarts": 0}
TINY = {"cloning_updates": 5, "updates": 2, "episodes": 2, "restarts": 0}


class Slider(gym.Env):
    """Bring a point to 5. Its units are far from normalised and it can fall off either end."""

    def __init__(self, gain=1.0, discrete=False, keyed=False):
        self.gain, self.discrete, self.keyed = gain, discrete, keyed
        box = spaces.Box(-50, 50, (1 if keyed else 2,), np.float64)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict([(key, box) for key in keys]) if keyed else box
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1.0, 3.0, (1,))

    def _observe(self):
        noise = self.np_random.normal(20, 3)
        if not self.keyed:
            return np.array([self.x, noise])
        values = {"observation": noise, "achieved_goal": self.x, "desired_goal": 5.0}
        return {key: np.array([value]) for key, value in values.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(3.5, 6.5)
        return self._observe(), {}

    def step(self, action):
        push = action - 1 if self.discrete else (action[0] - 1) / 2
        self.x += 0.15 * (self.gain < 0)  # gives a reversed slider away, as gravity does a planet
        self.x += 0.4 * self.gain * float(push) + self.np_random.normal(0, 0.02)
        return self._observe(), 2.5 - abs(self.x - 5), bool(abs(self.x - 5) > 2.5), False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 2.5 - np.abs(achieved_goal - desired_goal)[..., 0]


def make_slider(params=None):
    return gym.wrappers.TimeLimit(Slider(**params or {}), 20)


class Witness(gym.Wrapper):
    """Records each transition, knowing nothing of the product."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **options):
        self.observation, info = self.env.reset(**options)
        return self.observation, info

    def step(self, action):
        following, reward, terminated, truncated, info = self.env.step(action)
        self.log.append((self.observation, np.array(action), reward, following, terminated))
        self.observation = following
        return following, reward, terminated, truncated, info


def _vector(*values):
    parts = [[v[k] for k in sorted(v)] if isinstance(v, dict) else [v] for v in values]
    return np.concatenate([np.ravel(array) for part in parts for array in part]).astype(float)


def assert_witnessed(rows: Transitions, log, newest_frame=lambda array: array):
    """Each row is one of the log's transitions, and no two are the same one."""
    truth = np.array([_vector(*step) for step in log])
    matches = set()
    for i in range(len(rows)):
        seen, following = (
            each(newest_frame, rows_of(column, i))
            for column in (rows.observations, rows.next_observations)
        )
        row = _vector(seen, rows.actions[i], rows.rewards[i], following, rows.terminals[i])
        errors = np.abs(truth - row).max(1)
        assert errors.min() < 1e-4, f"row {i} never happened: {row}"
        matches.add(errors.argmin())
    assert len(matches) == len(rows) > 0


def expert_data(gain=1.0, steps=2000, seed=0, **kind):
    """A noisy controller's steps on the slider, in D4RL's layout."""
    env, rng, log = make_slider({"gain": gain, **kind}), np.random.default_rng(seed), []
    seen, _ = env.reset(seed=seed)
    for _ in range(steps):
        push = np.clip((5 - env.unwrapped.x) / (0.4 * gain) + rng.normal(0, 0.3), -1, 1)
        push = rng.uniform(-1, 1) if rng.random() < 0.3 else push  # as a learner explores
        action = round(push) + 1 if kind.get("discrete") else np.float32([2 * push + 1])
        following, reward, terminated, truncated, _ = env.step(action)
        log.append((seen, action, reward, following, terminated, truncated))
        seen = env.reset()[0] if terminated or truncated else following
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    columns = (each(lambda *values: np.array(values), *c) for c in zip(*log, strict=True))
    return dict(zip(names, columns, strict=True))


def log_of(data):
    names = ("observations", "actions", "rewards", "next_observations", "terminals")
    return [[rows_of(data[name], i) for name in names] for i in range(len(data["rewards"]))]


def skip_without_its_extra(env_id):
    if extra := {"blast/MetaWorld-v0": "metaworld", "blast/HomeGrid-v0": "homegrid"}.get(env_id):
        pytest.importorskip(extra)


def python(*arguments, status=0, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli(*arguments, **options):
    return python("-m", "blast_agent", *arguments, **options)


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def logged(directory):
    """A TensorBoard run as {tag: steps}."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory), {"tensors": 0}).Reload()
    return {tag: [e.step for e in events.Tensors(tag)] for tag in events.Tags()["tensors"]}


@contextmanager
def running(arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=cwd, start_new_session=True, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(folder, condition, process):
    while process.poll() is None:
        if folder.exists():
            with folder.read() as catalog:
                if condition(catalog):
                    return
        time.sleep(0.02)
    pytest.fail(f"the process ended first: {process.stderr.read()}")
