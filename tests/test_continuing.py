import numpy as np
import pytest
import torch
from support import TINY, expert_data, make_slider

from blast_agent import Memory
from blast_agent.data.columns import to_transitions
from blast_agent.data.spaces import Spaces
from blast_agent.offline import training
from blast_agent.offline.belief_training import fit_belief
from blast_agent.offline.continuing import take_over
from blast_agent.offline.networks import mlp_arrays
from blast_agent.policy.belief import PREDICTOR
from blast_agent.policy.network import mlp_forward
from blast_agent.store.folder import RunFolder

GAINS = (1.0, -1.0, 2.0, -2.0, 0.5, -0.5)


def test_a_larger_network_with_other_statistics_takes_over_the_same_function():
    torch.manual_seed(0)
    old = mlp_arrays(
        torch.randn(3), torch.rand(3) + 0.5, [torch.nn.Linear(3, 8), torch.nn.Linear(8, 2)]
    )
    layers = [torch.nn.Linear(4, 16), torch.nn.Linear(16, 3)]
    mean, scale = torch.randn(4), torch.rand(4) + 0.5
    take_over(layers, mean, scale, old)
    inputs = torch.randn(20, 4).numpy()
    outputs = mlp_forward(mlp_arrays(mean, scale, layers), inputs)
    assert outputs[:, :2] == pytest.approx(mlp_forward(old, inputs[:, :3]), abs=1e-5)


def test_a_continued_predictor_starts_with_the_old_tasks_physics(monkeypatch):
    spaces, cpu = Spaces.of(make_slider()), torch.device("cpu")
    tasks = [to_transitions(expert_data(gain=gain, steps=200), spaces) for gain in GAINS[:3]]
    old = fit_belief(tasks[:2], spaces, 200, torch.float32, cpu)
    monkeypatch.setattr("blast_agent.offline.belief_training._PREDICTOR_LEARNING_RATE", 0)
    new = fit_belief(tasks, spaces, 300, torch.float32, cpu, old)
    inputs = np.random.default_rng(0).normal(
        old[f"{PREDICTOR}mean"], size=(9, len(old[f"{PREDICTOR}mean"]))
    )
    before, after = (mlp_forward(arrays, inputs, PREDICTOR) for arrays in (old, new))
    assert after[:, : before.shape[1]] == pytest.approx(before, abs=1e-3)


@pytest.mark.parametrize(
    ("context", "reference", "at_boundary"),
    [("belief", 40, [300]), ("history", 40, [300]), ("belief", 1000, [300, 150, 150, 900])],
)
def test_a_boundary_costs_two_tasks_training_unless_that_falls_short(
    tmp_path, monkeypatch, context, reference, at_boundary
):
    cloned, clone = [], training.ActorTraining._clone

    def counted(self, total, progress):
        if self._recipe.context == context:  # not a fitted agent, or the actor for `for_task`
            cloned.append(total)
        clone(self, total, progress)

    def add(gain):
        data, env = expert_data(gain=gain, steps=400), lambda: make_slider({"gain": gain})
        memory.add(data, name=str(gain), env=env, reference=reference, **settings)

    monkeypatch.setattr(training.ActorTraining, "_clone", counted)
    monkeypatch.setattr("blast_agent.recipe._CLONING_UPDATES_PER_TASK", (150, 150))
    memory, settings = Memory(tmp_path), {"updates": 2, "restarts": 0, "context": context}
    for gain in GAINS[:5]:
        add(gain)
    memory.retrain(**settings)
    add(GAINS[5])
    memory.policy()
    continued = memory.status()["memory_policy"]
    memory.retrain(force=True, **settings)
    afresh = memory.status()["memory_policy"]

    assert cloned == [750, *at_boundary, 900]
    assert continued["retention"] > afresh["retention"] - 0.05
    assert [policy["returns"]["1.0"]["episodes"] for policy in (continued, afresh)] == [14, 20]


def test_a_lost_policy_file_does_not_stop_the_next_boundary(tmp_path):
    memory = Memory(tmp_path)
    measured = TINY | {"env": make_slider, "reference": 100}
    for seed in range(3):
        memory.add(expert_data(seed=seed, steps=100), name=str(seed), **measured)
    memory.retrain(**TINY)
    with RunFolder(tmp_path).read() as catalog:
        file = catalog.promoted.file
    memory.add(expert_data(seed=3, steps=100), name="last", **measured)
    (tmp_path / "arrays" / f"{file}.safetensors").write_bytes(b"damaged")
    assert len(memory.policy().tasks) == 4
