"""The measurements of bench.py. Each runs in a fresh process and prints one JSON value."""

import json
import os
import resource
import shutil
import sys
import tempfile
import threading
import time
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

from blast_agent.runtime.worker import ENVIRONMENT

# Peers get the same threads and allocator settings as the product's workers, unless "as shipped".
if "as shipped" in sys.argv[2]:
    ENVIRONMENT = {key: value for key, value in ENVIRONMENT.items() if "MALLOC" not in key}
if any(os.environ.get(key) != value for key, value in ENVIRONMENT.items()):
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ENVIRONMENT)

import gymnasium as gym
import h5py
import numpy as np
import psutil
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from blast_agent import BlastCallback, EnvDescription, FastSAC, Memory
from blast_agent.core.evaluation import returns_of
from blast_agent.core.experience import Experience
from blast_agent.core.local_policy import Snapshot
from blast_agent.core.loop import consolidate
from blast_agent.data.columns import to_transitions
from blast_agent.data.spaces import Spaces
from blast_agent.runtime.registry import stop_all
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import learned_state, learner_for, set_learned_state
from blast_agent.selection.methods import resolve
from blast_agent.selection.weights import Weights
from blast_agent.settings import Settings
from blast_agent.store.records import Task
from blast_agent.stream.definition import Stream, read_stream
from blast_agent.stream.runner import run_stream

EARTH = EnvDescription(id="Hopper-v5")
PAPER = {"recipe": "paper", "updates": 100}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def random_steps(description, count):
    env, log = description.make(), []
    env.action_space.seed(0)
    seen, _ = env.reset(seed=0)
    for _ in range(count):
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        log.append((seen, action, reward, following, terminated, truncated))
        seen = env.reset()[0] if terminated or truncated else following
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*log, strict=True)), strict=True))


def cql_update(variant):
    """Seconds for one update, sampling included."""
    import d3rlpy

    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining

    data = random_steps(EARTH, 20_000)
    if variant in ("stock", "as shipped"):
        del data["next_observations"]
        dataset = d3rlpy.dataset.MDPDataset(
            **data | {"observations": np.float32(data["observations"])}
        )
        algorithm = d3rlpy.algos.CQLConfig(batch_size=512, alpha_learning_rate=0.0).create()
        algorithm.build_with_dataset(dataset)
        algorithm.update(dataset.sample_transition_batch(512))
        return (
            seconds(
                lambda: [algorithm.update(dataset.sample_transition_batch(512)) for _ in range(100)]
            )
            / 100
        )
    spaces = Spaces.of(EARTH.make())
    recipe = Settings(recipe="paper", precision=variant, updates=101).training
    ticks = []
    training = ActorTraining({"earth": TrainingTask(to_transitions(data, spaces))}, spaces, recipe)
    list(training.candidates(lambda *_: ticks.append(time.perf_counter())))
    return (ticks[-1] - ticks[0]) / 100


def sac_rate(variant, device="cpu"):
    """Steps a second with SB3's default networks, batch and one update a step."""
    if variant == "sbx":
        import sbx

        model = sbx.SAC("MlpPolicy", EARTH.make(), seed=0)
    elif variant == "stock":
        model = SAC("MlpPolicy", EARTH.make(), seed=0, device=device)
    else:
        model = FastSAC("MlpPolicy", EARTH.make(), seed=0, precision=variant, device=device)
    model.learn(400)  # past the warm-up, and JAX's compilation
    return 2000 / seconds(lambda: model.learn(2000, reset_num_timesteps=False))


def has_cuda():
    return torch.cuda.is_available()


def retraining_seconds(devices):
    """Of the training alone, on random rows: no episode is played, and the device is warm."""
    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining

    def train(tasks, spaces, **settings):
        training = ActorTraining(tasks, spaces, Settings(**settings).training)
        list(training.candidates(lambda *_: None))

    results = {}
    for body, count, recipe in (("Hopper", 2, {}), ("HalfCheetah", 4, {}), ("Hopper", 2, PAPER)):
        description = EnvDescription(id=f"{body}-v5")
        spaces = Spaces.of(description.make())
        rows = to_transitions(random_steps(description, 10_000), spaces)
        tasks = dict.fromkeys(map(str, range(count)), TrainingTask(rows))
        timings = results[f"{count} tasks of {body} {recipe}"] = {}
        for device in devices:
            train(tasks, spaces, device=device, cloning_updates=10, updates=2)
            timings[device] = round(
                seconds(partial(train, tasks, spaces, device=device, **recipe)), 1
            )
    return results


def detection_seconds():
    """For a step, on the scale of `sac_rate`: random play with the callback, detecting or not."""

    def timed(boundaries):
        model = SAC("MlpPolicy", EARTH.make(), buffer_size=20_000, learning_starts=10**9, seed=0)
        with tempfile.TemporaryDirectory() as scratch, Memory(scratch) as memory:
            callback = BlastCallback(scratch, boundaries=boundaries, retrain="never")
            model.learn(1, callback)
            memory.wait()  # for the worker's start
            return seconds(lambda: model.learn(50_000, callback)) / 50_000

    return timed("detect") - timed("announced")


def consolidation(folder, count):
    """Labelling, scoring and pruning on defaults, of a real run's rows resampled with noise."""
    rng = np.random.default_rng(0)
    rows = Memory(folder).transitions("earth")
    rows = rows[rng.integers(len(rows), size=count)]
    noise = rng.normal(0, 0.05, rows.observations.shape) * rows.observations.std(0)
    rows = replace(rows, observations=np.float32(rows.observations + noise), scores={})
    model = SAC("MlpPolicy", EARTH.make(), buffer_size=1)
    snapshots = [Snapshot(0, AgentSnapshot.of(model))]
    job = Experience(Task(name="earth"), Spaces.of(model), *resolve({}), rows, snapshots)
    elapsed = seconds(lambda: consolidate(job, Weights()))
    return {"seconds": elapsed, "MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def evaluation_rates(folder):
    """Steps a second over 20 episodes on Earth: evaluate_policy's and ours."""
    steps = [0]

    class Counted(gym.Wrapper):
        def step(self, action):
            steps[0] += 1
            return self.env.step(action)

    def rate(play):
        steps[0] = 0
        elapsed = seconds(play)
        return steps[0] / elapsed

    def evaluate(policy):
        evaluate_policy(policy, Monitor(Counted(gym.make("Hopper-v5"))), 20)

    def replay():
        env = Counted(EARTH.make())
        for _ in range(20):
            env.reset(seed=0)
            for action in actions:
                env.step(action)

    def rates(theirs, ours):
        return (
            rate(lambda: evaluate(theirs)),
            rate(lambda: returns_of(ours, lambda: Counted(EARTH.make()), 20, seed=0)),
        )

    memory, model = Memory(folder), SAC("MlpPolicy", EARTH.make(), buffer_size=1, seed=0)
    memory.initialise(model, task="earth")
    env, policy, state, actions = EARTH.make(), memory.policy(), None, []
    seen, _ = env.reset(seed=0)
    for _ in range(1000):
        action, state = policy.predict(seen, state)
        seen = env.step(action)[0]
        actions.append(action)
    return {
        "an SB3 actor": rates(model, AgentSnapshot.of(model)(Spaces.of(model), "cpu")),
        "the memory policy": rates(memory.policy(), memory.policy()),
        "the simulator alone": (rate(lambda: evaluate(memory.policy())), rate(replay)),
    }


def learning_seconds(folder, watched):
    """Two tasks; with the callback, the second is learned while workers retrain and tune."""
    with tempfile.TemporaryDirectory() as scratch:
        with Memory(shutil.copytree(folder, Path(scratch) / "run")) as memory:
            model, total = FastSAC("MlpPolicy", EARTH.make(), seed=0), 0.0
            for name, steps in [("first", 2_000), ("second", 12_000)]:

                def learn(name=name, steps=steps):
                    callback = BlastCallback(memory.path, name, eval_env=EARTH) if watched else None
                    model.learn(steps, callback, reset_num_timesteps=False)

                total += seconds(learn)
        return total


def pieces_seconds(piece):
    """12,000 steps in calls of `piece` steps, until the memory policy is there."""
    with tempfile.TemporaryDirectory() as scratch, Memory(scratch) as memory:
        model = FastSAC("MlpPolicy", EARTH.make(), seed=0)

        def learn():
            for _ in range(12_000 // piece):
                callback = BlastCallback(scratch, eval_env=EARTH.make, trials=0, restarts=0)
                model.learn(piece, callback, reset_num_timesteps=False)

        return seconds(learn), seconds(memory.policy)


def _explorer(env, rows):
    """A learner that only takes random steps."""
    return SAC("MlpPolicy", env, buffer_size=rows, learning_starts=10**9, seed=0)


def saving_seconds(rows):
    """How long `learn()` takes to return after its last step, with the rows and policy on disk."""
    times = []

    def note_the_time(*_):
        times.append(time.perf_counter())
        return True

    with tempfile.TemporaryDirectory() as scratch, Memory(scratch):
        callback = BlastCallback(scratch, eval_env=EARTH, retrain="never")
        _explorer(EARTH.make(), rows).learn(rows, [callback, ConvertCallback(note_the_time)])
        return time.perf_counter() - times[-1]


def boundary_seconds(tasks, budget):
    """For each task of 2,000 Hopper steps: from the end of `learn()` until it is consolidated."""
    durations = []
    with tempfile.TemporaryDirectory() as scratch, Memory(scratch) as memory:
        for number in range(tasks):
            env = EARTH.updated(gravity=5 + number / 5)
            options = {"eval_env": env, "retrain": "never", "budget": budget}
            callback = BlastCallback(scratch, str(number), **options)
            _explorer(env.make(), 2000).learn(2000, callback)
            durations.append(seconds(lambda: memory.tasks))
            memory.wait()  # for the curves, which are not part of it
    return durations


CHAIN = [EARTH.updated(gravity=round(15 * 0.89**number, 2)) for number in range(20)]


def learn_chain(folder):
    """Saves each task's rows and best agent. A learner inherits the last, as under `auto`."""
    carried = None
    for number, world in enumerate(CHAIN):
        steps, best = (15_000 if carried else 50_000), -np.inf
        model = learner_for(world.make, Learner(), Settings(), steps, seed=number)
        if carried:
            set_learned_state(model, carried)
            model.inherited = 0.8
        for _ in range(steps // 2500):
            model.learn(2500, reset_num_timesteps=False)
            if (earned := returns_of(model, world.make, 3, seed=0).mean) > best:
                best, carried = earned, deepcopy(learned_state(model))
                model.save(f"{folder}/{number}.zip")
        model.save_replay_buffer(f"{folder}/{number}.pkl")


def chain_seconds(folder, seed):
    """Each boundary's retraining on `learn_chain`'s tasks, and then the last one from scratch."""
    settings = {"precision": "fp32", "workers": 1, "seed": seed, "trust_pickle": True}
    with tempfile.TemporaryDirectory() as scratch, Memory(scratch) as memory:
        durations = []
        for number, world in enumerate(CHAIN):
            rows, agent = f"{folder}/{number}.pkl", f"{folder}/{number}.zip"
            memory.add(rows, name=str(number), env=world, agent=agent, **settings)
            durations.append(round(seconds(memory.policy), 1))
        continued = memory.evaluate()["memory_policy"]["retention"]
        from_scratch = round(seconds(lambda: memory.retrain(force=True)), 1)
        return durations, continued, from_scratch, memory.evaluate()["memory_policy"]["retention"]


def demo(seed):
    """The demo's stream, with the CPU seconds of its learner and of its background work."""
    stream = read_stream(Path(__file__).parents[1] / "envs/hopper-demo.toml")
    stream |= {"seed": seed, "memory": {"precision": "fp32"}}
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        status = run_stream(Stream.parse(stream), Path(scratch)).status()
        result = {"seconds": round(time.perf_counter() - start)}
        result["learner's CPU"] = round(time.process_time())
        stop_all()  # a process's times include those of its children once they have ended
        result["workers' CPU"] = round(os.times().children_user + os.times().children_system)
    for player in ("memory_policy", "live_learner"):
        returns = status[player]["returns"]
        result[player] = {name: round(played["mean"]) for name, played in returns.items()}
    return result


class Camera(gym.Env):
    """Random frames of 84 × 84 × 4 bytes, in episodes of 200 steps."""

    observation_space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.steps += 1
        frame = np.frombuffer(self.np_random.bytes(84 * 84 * 4), np.uint8).reshape(84, 84, 4)
        return frame, float(action), False, self.steps > 200, {}


def image_peak_bytes(rows, watched):
    """The most memory that a learner and its workers hold at once, up to the end of a boundary."""
    peak, me, done = 0, psutil.Process(), threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.02):
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [me, *me.children(True)]))

    threading.Thread(target=watch).start()
    with tempfile.TemporaryDirectory() as scratch, Memory(scratch):
        model = DQN("CnnPolicy", Camera(), buffer_size=rows, learning_starts=10**9, seed=0)
        options = {"eval_env": Camera, "retrain": "never", "eval_every": rows}
        model.learn(rows, BlastCallback(scratch, **options) if watched else None)
    done.set()
    return peak


def api_seconds(scratch, tasks, count):
    """Builds scratch/run through the API, and leaves a dataset and an agent for the commands."""
    scratch, rng = Path(scratch), np.random.default_rng(0)
    ant = EnvDescription(id="Ant-v5", max_episode_steps=50)
    data = {
        name: np.concatenate([column] * (count // 2500))
        for name, column in random_steps(ant, 2500).items()
    }
    del data["next_observations"]
    data["observations"] += rng.normal(0, 0.01, data["observations"].shape)
    with h5py.File(scratch / "data.hdf5", "w") as file:
        file.update(data)
    agent = SAC("MlpPolicy", ant.make(), buffer_size=1, seed=0)
    agent.save(scratch / "agent")
    with Memory(scratch / "run") as memory:

        def add(i):
            memory.add(data, name=str(i), env=ant.updated(gravity=5 + i / 2), agent=agent)

        adds = [seconds(lambda i=i: add(i)) for i in range(tasks)]
        return {
            "add, the first": adds[0],
            "add, the last": adds[-1],
            "transitions": seconds(memory.transitions),
            "status": seconds(memory.status),
        }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
