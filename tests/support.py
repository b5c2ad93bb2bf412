"""Small real environments, and a witness that records what they did."""

import io
import json
import os
import re
import resource
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from blast_agent.cli.app import run_command
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions, each, rows_of
from blast_agent.runtime import registry

ROOT = Path(__file__).parent.parent
DEADLINE = 600  # seconds; generous, because other programs may be filling the cores
QUICK = {"cloning_updates": 400, "updates": 20, "episodes": 8, "restarts": 0}
TINY = {"cloning_updates": 5, "updates": 2, "episodes": 2, "restarts": 0}


class Slider(gym.Env):
    """Bring a point to 5. Its units are far from normalised and it can fall off either end."""

    def __init__(self, gain=1.0, discrete=False, keyed=False, wind=0.0):
        self.gain, self.discrete, self.keyed, self.wind = gain, discrete, keyed, wind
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
        self.x += 0.4 * self.gain * float(push) + self.wind + self.np_random.normal(0, 0.02)
        return self._observe(), 2.5 - abs(self.x - 5), bool(abs(self.x - 5) > 2.5), False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 2.5 - np.abs(achieved_goal - desired_goal)[..., 0]


def make_slider(params=None):
    return gym.wrappers.TimeLimit(Slider(**params or {}), 20)


class Faulty(gym.Wrapper):
    """A slider whose every step goes wrong in the given way."""

    def __init__(self, fault):
        super().__init__(make_slider())
        self.fault = fault

    def step(self, action):
        if self.fault == "raise":
            raise RuntimeError("the rig is unplugged")
        if self.fault == "crash":
            os._exit(7)
        if self.fault == "hang":
            threading.Event().wait(DEADLINE)
        observation, _, *rest = self.env.step(action)
        return observation, float("nan"), *rest


def steered(env=None, gain=-2.0, **options):
    """A TD3 that never learns, and pushes the slider by tanh(gain × its distance from 5)."""
    from stable_baselines3 import TD3

    options = {"policy_kwargs": {"net_arch": {"pi": [], "qf": [8]}}, "buffer_size": 9999} | options
    model = TD3("MlpPolicy", env or make_slider(), learning_starts=0, gradient_steps=0, **options)
    model.set_random_seed(0)
    return steer(model, gain)


def steer(model, gain):
    layer = model.actor.mu[0]
    layer.weight.data[:], layer.weight.data[:, 0], layer.bias.data[:] = 0, gain, -5 * gain
    return model


def exploring(env=None, gain=-2.0):
    from stable_baselines3.common.noise import NormalActionNoise

    return steered(env, gain, action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.4)))


def played(make_env, steps, seed, act=None):
    """Rows of random actions, or of `act`. Each episode has an environment of its own."""
    rng, log = np.random.default_rng(seed), []
    while len(log) < steps:
        env, done = make_env(rng), False
        env.action_space.seed(len(log) + seed)
        seen, _ = env.reset(seed=int(rng.integers(2**30)))
        while not done:
            action = env.action_space.sample()
            action = act(seen, action) if act else action
            following, reward, terminated, truncated, _ = env.step(action)
            log.append((seen, action, reward, following, terminated, truncated))
            seen, done = following, terminated or truncated
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    columns = dict(zip(names, map(np.array, zip(*log, strict=True)), strict=True))
    return Spaces.of(env), Transitions.from_steps(**columns)


def at_steps(model, changes):
    """A callback that calls `changes[step]()` at each of those steps."""
    from stable_baselines3.common.callbacks import ConvertCallback

    def change(*_):
        changes.get(model.num_timesteps, lambda: None)()
        return True

    return ConvertCallback(change)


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
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextmanager
def another_process():
    """Memories opened inside share only the disk with those outside, and end as if killed."""
    outer, registry._schedulers = registry._schedulers, {}
    try:
        yield
    finally:
        registry.stop_all()
        registry._schedulers = outer


def cli(*arguments, status=0, cwd="."):
    """Runs a command in this process, which saves the seconds that importing torch takes."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        another_process(),
        chdir(cwd),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ended,
    ):
        run_command([str(argument) for argument in arguments])
    assert ended.value.code == status, stdout.getvalue() + stderr.getvalue()
    # A busy machine can add lines of progress to any command.
    messages = [line for line in stderr.getvalue().splitlines(True) if not is_progress(line)]
    return SimpleNamespace(stdout=stdout.getvalue(), stderr="".join(messages))


@contextmanager
def ctrl_c_at(stage, step):
    """Interrupts a stream that runs in this process, when its progress reaches that step."""

    def interrupt(current_stage, done, total):
        if (current_stage, done) == (stage, step):
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("blast_agent.stream.runner.report_progress", interrupt)
        yield


def is_progress(line):
    return re.search(r" \(\d+ s\)(;|$)", line) is not None


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def logged(directory):
    """A TensorBoard run as {tag: steps}."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory), {"tensors": 0}).Reload()
    return {tag: [e.step for e in events.Tensors(tag)] for tag in events.Tags()["tensors"]}


@contextmanager
def running(arguments, cwd):
    """Python in a process group of its own. `process.errors()` is its standard error so far."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.NamedTemporaryFile() as stderr,
        subprocess.Popen(
            command, cwd=cwd, start_new_session=True, stderr=stderr, **pipes
        ) as process,
    ):
        process.errors = Path(stderr.name).read_text
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process, explanation=None):
    """For what another process does, and gives no signal of. Fails if that process ends first."""
    deadline = time.monotonic() + DEADLINE
    while not condition():
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.02)
            assert condition(), f"the process ended first: {(explanation or process.errors)()}"
        assert time.monotonic() < deadline, (explanation or process.errors)()


def wait_for(folder, condition, process):
    """Until `condition(catalog)` holds."""

    def holds():
        if not folder.exists():
            return False
        with folder.read() as catalog:
            return condition(catalog)

    wait_until(holds, process)


def next_line(process):
    assert select.select([process.stdout], [], [], DEADLINE)[0], process.errors()
    return process.stdout.readline().strip() or pytest.fail(process.errors())


@contextmanager
def files_limited_to(size):
    """Writes past `size` fail as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
