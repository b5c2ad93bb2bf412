"""From the memory back into the user's own loop: `initialise`, SB3 exports and loggers."""

import csv

import numpy as np
import pytest
from sb3_contrib import TQC
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, configure
from stable_baselines3.common.vec_env import VecNormalize
from support import QUICK, TINY, cli, expert_data, exploring, make_slider, python

from blast_agent import BlastCallback, FastCrossQ, FastSAC, Memory
from blast_agent.sb3.warm_start import actor_layers


@pytest.mark.parametrize(
    ("algorithm", "normalised"),
    [
        *((one, False) for one in (SAC, TD3, TQC, PPO, DQN, FastCrossQ)),
        (FastSAC, True),
        (PPO, True),
    ],
)
def test_an_initialised_model_plays_well_and_goes_on_doing_so(
    memory, tmp_path, algorithm, normalised
):
    kind = {"discrete": algorithm is DQN}
    if algorithm is DQN:
        memory = Memory(tmp_path / "discrete")
        memory.add(expert_data(**kind), name="ahead", **QUICK)
    env = make_vec_env(lambda: make_slider(kind), seed=0)
    env = VecNormalize(env) if normalised else env
    options = {"n_steps": 64} if algorithm is PPO else {"buffer_size": 3000}
    model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [32, 32]}, seed=0, **options)
    assert evaluate_policy(model, env, return_episode_rewards=False)[0] < 42
    memory.initialise(model, task="ahead", updates=300)
    for _ in range(2):
        assert evaluate_policy(model, env)[0] > 44
        model.learn(128)
    assert evaluate_policy(model, env)[0] > 44
    model.save(tmp_path / "model")
    algorithm.load(tmp_path / "model", env).learn(5)


def test_the_critics_learn_values_while_the_actor_stays(memory):
    models = []
    for gamma in (0.5, 0.8):
        model = SAC(
            "MlpPolicy", make_slider(), gamma=gamma, policy_kwargs={"net_arch": [32]}, seed=0
        )
        memory.initialise(model, task="ahead", updates=600)
        rows = model.replay_buffer.sample(500)
        value = model.critic(rows.observations, rows.actions)[0].mean().item()
        assert value == pytest.approx(2.3 / (1 - gamma), rel=0.25)
        assert (model.tau, model.lr_schedule(1), model.learning_starts) == (0.005, 3e-4, 0)
        models.append(model)
    first, second = (actor_layers(model.policy)[0].weight for model in models)
    assert (first == second).all()


STOCK = """
import sys, gymnasium, numpy, stable_baselines3
sys.modules["blast_agent"] = None  # so that importing it fails
model = getattr(stable_baselines3, sys.argv[1]).load("out/model.zip")
numpy.save("actions.npy", model.predict(numpy.load("states.npy"), deterministic=True)[0])
"""


@pytest.mark.parametrize("discrete", [False, True])
def test_an_sb3_export_takes_the_memorys_actions_without_this_package(memory, tmp_path, discrete):
    if discrete:
        memory = Memory(tmp_path / "discrete")
        for name, gain in (("ahead", 1), ("reversed", -1)):
            memory.add(expert_data(gain, discrete=True), name=name, **QUICK)
    flags = ["export", memory.path, "--format", "sb3", "--out", tmp_path / "out"]
    assert "plays one task" in cli(*flags, status=2).stderr
    manifest = memory.export(tmp_path / "out", ["sb3"], task="reversed")
    rows = memory.transitions("reversed")
    np.save(tmp_path / "states.npy", rows.observations)
    python("-c", STOCK, manifest["sb3_algorithm"], cwd=tmp_path)
    wanted = memory.policy().for_task("reversed").act_on(rows)
    assert np.load(tmp_path / "actions.npy") == pytest.approx(wanted, abs=1e-3)
    if not discrete:  # its environment was at hand, so SB3 accepts that one's bounds
        SAC.load(tmp_path / "out/model.zip", make_slider({"gain": -1})).learn(5)


def test_a_policy_that_cannot_be_copied_is_distilled(tmp_path, monkeypatch):
    monkeypatch.setattr("blast_agent.sb3.stock_export._DISTILLING_UPDATES", 200)
    monkeypatch.setattr("blast_agent.sb3.stock_export._CRITIC_UPDATES", 10)
    memory, make_env = Memory(tmp_path / "run"), lambda: make_slider({"keyed": True})
    memory.add(expert_data(keyed=True), name="a", env=make_env, **QUICK)
    memory.export(tmp_path / "out", ["sb3"])
    model = SAC.load(tmp_path / "out/model.zip", make_env())
    assert evaluate_policy(model, model.env)[0] > 44


def test_retention_reaches_csv_and_mlflow_through_the_models_logger(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    client = MlflowClient((tmp_path / "mlruns").as_uri())
    run = client.create_run(client.create_experiment("memory")).info.run_id

    class ToMlflow(KVWriter):
        def write(self, key_values, key_excluded, step=0):
            for key, value in key_values.items():
                client.log_metric(run, key, value, step=step)

    model, logger = exploring(), configure(str(tmp_path / "logs"), ["csv", "stdout"])
    logger.output_formats.append(ToMlflow())
    model.set_logger(logger)
    long = "a long name, of which SB3's table would show only the start: "
    for name in ("a", f"{long}1", f"{long}2", "last"):
        callback = BlastCallback(tmp_path / "run", name, eval_env=make_slider, trials=0, **TINY)
        model.learn(200, callback, reset_num_timesteps=False)
        status = callback.memory.status()
        if name != "last":
            callback.memory.wait()
            retained = callback.memory.status()["memory_policy"]["returns"]["a"]["normalised"]
    assert status["problems"] == []
    with (tmp_path / "logs/progress.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert all(None not in line.values() for line in lines)
    assert [float(line["retention/a"]) for line in lines if line["retention/a"]][-1] == retained
    metrics = client.get_run(run).data.metrics
    assert metrics["retention/a"] == retained and metrics["live_retention/a"] > 0.8
