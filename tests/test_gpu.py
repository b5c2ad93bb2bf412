"""The paths that only CUDA takes, for `make test-gpu`."""

import os

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from support import QUICK, TINY, cli, cli_json, ctrl_c_at, expert_data, make_slider, python
from test_fast_sac import flat
from test_images import SMALL, Filmed

from blast_agent import BlastCallback, FastSAC, Memory
from blast_agent.data.spaces import Spaces
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.store.folder import RunFolder
from blast_agent.stream.checkpoints import read_checkpoint

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
WITHOUT_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ent_coef": 0.3, "gradient_steps": 3, "target_update_interval": 2},
        {"n_steps": 3, "learning_rate": lambda left: 1e-3 * (left + 0.1)},
        {"policy_kwargs": {"optimizer_class": torch.optim.SGD}, "learning_rate": 1e-2},
    ],
    ids="-".join,
)
def test_replayed_updates_match_stock_sb3_through_changes_between_calls(options):
    models = []
    for algorithm in (SAC, FastSAC):
        model = algorithm(
            "MlpPolicy", make_slider(), buffer_size=500, seed=0, device="cuda", **options
        )
        start = flat(model)
        model.learn(108)
        model.gamma = 0.5
        model.learn(6, reset_num_timesteps=False)
        model.set_parameters(model.get_parameters())
        models.append(model.learn(6, reset_num_timesteps=False))
    stock, fast = models
    assert (flat(fast) - flat(stock)).norm() < 1e-2 * (flat(stock) - start).norm()
    assert dict(fast.logger.name_to_value) == pytest.approx(
        dict(stock.logger.name_to_value), rel=1e-2
    )


def test_saved_learners_move_between_devices_and_stock_sb3(tmp_path):
    model = FastSAC("MlpPolicy", make_slider(), buffer_size=500, seed=0, device="cuda").learn(110)
    for loader, device in [(SAC, "cpu"), (FastSAC, "cuda"), (SAC, "cuda"), (FastSAC, "cpu")]:
        model.save(tmp_path / "sac")
        before, model = flat(model).cpu(), loader.load(tmp_path / "sac", make_slider(), device)
        assert (flat(model).cpu() == before).all()
        assert (flat(model.learn(6, reset_num_timesteps=False)).cpu() != before).any()


@pytest.mark.workers
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_learner_on_the_gpu_is_bit_identical_with_the_callback(tmp_path, device):
    callback = BlastCallback(
        tmp_path, eval_env=make_slider, eval_every=50, trials=0, device=device, **TINY
    )
    weights = []
    for callbacks in (None, callback):
        model = FastSAC("MlpPolicy", make_slider(), buffer_size=500, seed=0, device="cuda")
        weights.append(flat(model.learn(150, callbacks).learn(50, callbacks)))
    assert (weights[0] == weights[1]).all()
    assert (callback.memory.policy().tasks, callback.memory.problems) == (("task",), [])


def test_scores_are_the_cpus_even_after_d3rlpy_is_imported(tmp_path):
    import blast_agent.offline  # noqa: F401

    agent = SAC("MlpPolicy", make_slider(), buffer_size=500, seed=0, device="cuda").learn(200)
    scores = []
    for device in ("cpu", "cuda"):
        memory = Memory(tmp_path / device)
        memory.add(expert_data(), name="a", agent=agent, prune=0, device=device)
        scores.append(memory.transitions().scores)
    for name in ("fatality", "quantization", "weight_pruning"):
        assert np.corrcoef(scores[0][name], scores[1][name])[0, 1] > 0.99, name


def test_an_agent_with_gsde_samples_at_once():
    model = PPO("MlpPolicy", make_slider(), use_sde=True, seed=0, device="cpu")
    agent = AgentSnapshot.of(model)(Spaces.of(model), "cuda")
    states = np.full((3, 2), 5.0)
    assert (agent.act(states, deterministic=False) != agent.act(states)).all()


def test_retraining_is_seeded_retains_and_leaves_a_folder_that_needs_no_gpu(tmp_path):
    memory = Memory(tmp_path, make_slider)
    for name, gain in [("ahead", 1.0), ("reversed", -1.0)]:
        options = {"task_params": {"gain": gain}, "prune": 0.8, "device": "cuda", **QUICK}
        memory.add(expert_data(gain), name=name, **options)
    first, second = (memory.retrain(device="cuda", force=True).policy for _ in range(2))
    assert all((first.arrays[name] == second.arrays[name]).all() for name in first.arrays)
    assert memory.status()["memory_policy"]["retention"] > 0.85
    assert len(memory.tune(2, device="cuda").trials) == 2
    python("-m", "blast_agent", "retrain", tmp_path, "--force", env=WITHOUT_GPU)


@pytest.mark.parametrize(
    "options",
    [
        *({"algo": algo} for algo in ("plain-cql", "iql", "td3+bc", "dt")),
        {"context": "history"},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_every_offline_learner_trains(tmp_path, options):
    memory = Memory(tmp_path)
    for name, gain in [("ahead", 1.0), ("reversed", -1.0)]:
        memory.add(expert_data(gain, 300), name=name, **TINY)
    policy = memory.retrain(device="cuda", **options).policy
    assert -1 <= policy.predict(np.array([5.0, 20.0]))[0] <= 3


def test_images_and_discrete_actions(tmp_path):
    model = DQN("CnnPolicy", Filmed(), buffer_size=99, policy_kwargs=SMALL, seed=0, device="cuda")
    callback = BlastCallback(tmp_path, eval_env=Filmed, trials=0, device="cuda", **TINY)
    model.learn(120, callback)
    assert callback.memory.policy().predict(Filmed().reset()[0])[0] in range(3)
    assert not callback.memory.problems


@pytest.mark.parametrize("algorithm", [SAC, FastSAC, TD3, PPO])
def test_a_model_on_the_gpu_is_initialised(memory, algorithm):
    model = algorithm("MlpPolicy", make_slider(), seed=0, device="cuda")
    memory.initialise(model, task="ahead", updates=500)
    rows, teacher = memory.transitions("ahead"), memory.policy().for_task("ahead")
    actions, _ = model.predict(rows.observations, deterministic=True)
    assert np.corrcoef(actions[:, 0], teacher.act_on(rows)[:, 0])[0, 1] > 0.8


STREAM = """
env = "Pendulum-v1"
checkpoint_seconds = 1e-9
tasks = [{{ gravity = "earth", steps = 60 }}, {{ gravity = "moon", steps = 100 }}]
[learner]
net_arch = [8]
learning_starts = 20
{}
[memory]
retrain = "demand"
episodes = 2
cloning_updates = 5
updates = 2
"""


@pytest.mark.parametrize(
    ("learner", "resumed_on"),
    [
        ('algorithm = "fast-sac"\nstart = "carry"\newc = 1', "cuda"),
        ('algorithm = "fast-sac"\nstart = "carry"', "cpu"),
        ('algorithm = "sac"\nstart = "memory"', "cuda"),
        ("", "cuda"),
    ],
)
def test_a_stream_resumes_on_either_device(tmp_path, learner, resumed_on):
    (tmp_path / "stream.toml").write_text(STREAM.format(learner))
    arguments = ["run", tmp_path / "stream.toml", "--out", tmp_path / "run", "--resume"]
    with ctrl_c_at("2/2 moon", 40):
        cli(*arguments, "--device", "cuda", status=130)
    with RunFolder(tmp_path / "run").read() as catalog:
        assert ("cuda_generator" in read_checkpoint(catalog, catalog.checkpoint)) == bool(learner)
    status = cli_json(*arguments, "--device", resumed_on)
    assert ([task["rows_seen"] for task in status["tasks"]], status["problems"]) == ([60, 100], [])
