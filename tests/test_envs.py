import copy
import pickle
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from support import ROOT, make_slider, skip_without_its_extra

from blast_agent import BlastError, EnvDescription
from blast_agent.cli.streams import stream_from
from blast_agent.data.spaces import Spaces
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.stream.definition import Stream, read_stream

MOON = EnvDescription(id="Hopper-v5", gravity="moon", mass=2, friction=0.5)


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda env: env,
        copy.deepcopy,
        lambda env: pickle.loads(pickle.dumps(env)),
        lambda env: gym.make(env.spec),
        lambda env: EnvSnapshot.of(env)(),
    ],
)
def test_physics_is_in_the_simulator_and_survives_copies(duplicate):
    stock = gym.make("Hopper-v5").unwrapped.model
    env = duplicate(MOON.make())
    env.reset(seed=0)
    model = env.unwrapped.model
    assert model.opt.gravity.tolist() == [0, 0, -1.62]
    assert model.body_mass == pytest.approx(2 * stock.body_mass)
    assert model.body_subtreemass == pytest.approx(2 * stock.body_subtreemass)
    assert model.geom_friction == pytest.approx(0.5 * stock.geom_friction)


@pytest.mark.parametrize("vectorise", [DummyVecEnv, SubprocVecEnv])
def test_the_hopper_really_falls_at_the_moons_rate_in_vector_environments(vectorise):
    envs = vectorise([MOON.make] * 2)
    envs.seed(0)
    before = envs.reset()
    after = envs.step(np.zeros((2, 3)))[0]
    envs.close()
    assert (after - before)[:, 6] / 0.008 == pytest.approx([-1.62] * 2, abs=0.2)


def test_classic_control_scales_do_not_compound_when_copied():
    pole = copy.deepcopy(EnvDescription(id="CartPole-v1", gravity="mars", mass=3).make()).unwrapped
    assert (pole.gravity, pole.total_mass) == pytest.approx((3.71, 3.3))


def test_physics_that_an_environment_lacks_is_refused():
    with pytest.raises(BlastError, match="cannot change the friction of PendulumEnv"):
        EnvDescription(id="Pendulum-v1", friction=2).make()


@pytest.mark.parametrize("change", [{"gravity": "moon"}, {"friction": 0.5}])
@pytest.mark.parametrize("body", ["Swimmer", "Reacher", "InvertedPendulum", "Hopper", "Ant"])
def test_a_change_is_refused_exactly_when_the_body_cannot_feel_it(body, change):
    def end_position(description):
        with description.make() as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            for _ in range(100):
                env.step(env.action_space.sample())
            return env.unwrapped.data.qpos.copy()

    stock, changed = EnvDescription(id=f"{body}-v5"), EnvDescription(id=f"{body}-v5", **change)
    if np.allclose(end_position(stock), end_position(changed)):
        with pytest.raises(BlastError, match=f"has no effect on {body}"):
            EnvSnapshot.of(changed.make).inspect()
    else:
        assert EnvSnapshot.of(changed.make).inspect() == EnvSnapshot.of(stock.make).inspect()


def test_the_bodys_own_physics_may_be_spelled_out():
    swimmer = EnvDescription(id="Swimmer-v5", gravity="earth", friction=1, mass=2)
    assert EnvSnapshot.of(swimmer.make).inspect()[1] == 1000


def test_a_snapshot_keeps_hand_made_changes_and_binds_lambdas_early():
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -3
    assert EnvSnapshot.of(env)().unwrapped.model.opt.gravity[2] == -3
    snapshots = [EnvSnapshot.of(lambda: make_slider({"gain": gain})) for gain in (1, 2)]  # noqa: B023
    assert [snapshot().unwrapped.gain for snapshot in snapshots] == [1, 2]


def test_a_normalising_eval_env_is_unwrapped_or_refused():
    raw = make_slider().reset(seed=1)[0]
    for source in (
        lambda: VecNormalize(DummyVecEnv([make_slider])),
        VecNormalize(DummyVecEnv([make_slider])),
    ):
        assert (EnvSnapshot.of(source)().reset(seed=1)[0] == raw).all()
    for wrapper in (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward):
        with pytest.raises(BlastError, match=wrapper.__name__):
            EnvSnapshot.of(wrapper(make_slider()))


def test_evaluation_stacks_frames_as_sb3_does():
    theirs = VecFrameStack(DummyVecEnv([make_slider]), 3)
    theirs.seed(4)
    ours = replace(EnvSnapshot.of(make_slider), spaces=Spaces.of(theirs, 3))()
    assert (ours.reset(seed=4)[0] == theirs.reset()[0]).all()
    for _ in range(3):
        assert (ours.step(np.ones(1))[0] == theirs.step(np.ones((1, 1)))[0][0]).all()


def stream(tmp_path, text=None, **flags):
    path = tmp_path / "stream.toml"
    path.write_bytes((text or "").encode())
    return stream_from(path if text else None, {"env": None}, flags, {}, {})


CLEAN = 'steps = 100000\n[[tasks]]\nname = "m"\ngravity = 1.62\n'


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("steps", "\ufeffsteps"),
        *(("100000", n) for n in ("100_000", "1e5", '"100k"', '"100 K"', '"0.1m"', '"100,000"')),
        *(("1.62", g) for g in ('"Moon"', '" moon "', "-1.62", '"1.62"')),
    ],
)
def test_files_as_people_write_them(tmp_path, old, new):
    assert stream(tmp_path, CLEAN.replace(old, new)) == stream(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gravity", "gravty", r"tasks.1: unknown key 'gravty': did you mean 'gravity'"),
        ("1.62", '"mon"', "did you mean 'moon'"),
        ("1.62", "nan", "gravity"),
        ("100000", "0.5", "steps"),
        ("100000", "true", "steps"),
        ("100000", '"100.000"', "steps"),
        ("100000", "1e30", "steps"),
        ("100000", "", "line 1"),
        ("steps", 'order = ["n"]\nsteps', "order: unknown task 'n'"),
        ("steps", "cycles = 99999\nsteps", "limited to"),
        ("[[tasks]]", "[memory]\nprune = 1\n[[tasks]]", "prune"),
        ("[[tasks]]", '[[tasks]]\nname = "m"\n[[tasks]]', "two different tasks"),
    ],
)
def test_faults_are_named(tmp_path, old, new, message):
    with pytest.raises(BlastError, match=message):
        stream(tmp_path, CLEAN.replace(old, new))


def test_flags_make_tasks_and_override_files(tmp_path):
    visits = stream(tmp_path, gravity="Earth, 3.71", steps="1k,2k", mass="2").visits()
    assert [(v.name, v.gravity, v.mass, v.steps) for v in visits] == [
        ("earth-mass-2", 9.81, 2, 1000),
        ("gravity-3.71-mass-2", 3.71, 2, 2000),
    ]
    assert [(v.name, v.steps) for v in stream(tmp_path, CLEAN, steps="5").visits()] == [("m", 5)]
    for steps in ("1,2,3", "100,000", "1,500"):
        with pytest.raises(BlastError, match="--steps"):
            stream(tmp_path, steps=steps)


def test_order_cycles_and_seeded_shuffles():
    def names(**options):
        tasks = [{"name": name} for name in "abcde"]
        return "".join(visit.name for visit in Stream(tasks=tasks, **options).visits())

    assert names(order=["b", "a", "b"], cycles=2) == "babbab"
    shuffled = names(shuffle=True, cycles=2, seed=1)
    assert shuffled == names(shuffle=True, cycles=2, seed=1) != names(shuffle=True, cycles=2)
    assert sorted(shuffled[:5]) == sorted(shuffled[5:]) == list("abcde")
    assert shuffled[:5] != shuffled[5:]


@pytest.mark.parametrize("path", sorted((ROOT / "envs").glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_streams_build(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "envs")
    for visit in Stream.parse(read_stream(path)).visits():
        skip_without_its_extra(visit.env)
        env = EnvSnapshot.of(visit.description.make)()
        assert env.reset(seed=0)[0] in env.observation_space


def test_a_stored_description_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert EnvDescription(id="planted:Unknown-v0").stored_factory() is None
    assert EnvDescription(id="planted:Pendulum-v1").stored_factory()().spec.id == "Pendulum-v1"
