"""d3rlpy changes torch's global settings when imported, so these checks run in a worker."""

import copy
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from support import TINY, expert_data, make_slider, python

from blast_agent import BlastError, Memory
from blast_agent.data.columns import to_transitions
from blast_agent.data.spaces import Spaces
from blast_agent.policy.belief import WORLDS
from blast_agent.policy.network import history_after
from blast_agent.settings import Settings

SPACES = Spaces.of(make_slider())
ROWS = to_transitions(expert_data(steps=300), SPACES)


def critic_gradient_error(precision):
    import torch
    from d3rlpy.algos.qlearning.torch.cql_impl import CQLImpl

    from blast_agent.offline.batches import TrainingRows, TrainingTask
    from blast_agent.offline.cql import create_cql

    cpu, gradients = torch.device("cpu"), []
    batch = TrainingRows([TrainingTask(ROWS)], SPACES, "none", cpu).batch(100)
    for update, used in [(CQLImpl.update_critic, "fp32"), (None, precision)]:
        torch.manual_seed(0)
        learner = create_cql(2, SPACES, Settings(recipe="paper", precision=used).training, cpu)
        (update or type(learner).update_critic)(learner, copy.copy(batch))
        gradients.append(torch.cat([p.grad.ravel() for p in learner.q_function.parameters()]))
    return float((gradients[0] - gradients[1]).norm() / gradients[0].norm())


def test_the_critics_gradient_is_d3rlpys_own():
    assert critic_gradient_error("fp32") < 1e-4
    assert critic_gradient_error("bf16") < 0.05


def cloning_batch_of_marked_rows():
    import torch

    from blast_agent.offline.batches import TrainingRows, TrainingTask

    def marked(label):
        probes = np.full((len(ROWS), 3, 1), 127 * label, np.int8)
        return replace(ROWS, local_actions=ROWS.actions * 0 + 1 + 2 * label, probe_actions=probes)

    tasks = [
        TrainingTask(marked(-1), (0.1, 0.1), np.arange(300) < 7),
        TrainingTask(marked(1), (0.1, 0.1)),
    ]
    rows = TrainingRows(tasks, SPACES, "task", torch.device("cpu"))
    inputs, labels = rows.cloning_batch(2000)
    return (inputs * rows.scale + rows.mean).numpy(), labels.numpy()


def test_a_probe_is_cloned_in_its_own_rows_context():
    inputs, labels = cloning_batch_of_marked_rows()
    assert inputs[:, 3] - inputs[:, 2] == pytest.approx(labels[:, 0])
    assert len(np.unique(inputs[labels[:, 0] < 0], axis=0)) == 7 * 4


def plain_cql_actions(discrete):
    import torch

    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining

    spaces = Spaces.of(make_slider({"discrete": discrete}))
    rows = to_transitions(expert_data(discrete=discrete), spaces)
    changes = {"updates": 600, "candidate_every": 250, "batch_size": 64}
    changes |= {"actor_hidden": (32, 32), "critic_hidden": (32, 32)}
    changes |= {"action_samples": 2, "actor_learning_rate": 1e-3}
    recipe = Settings(recipe="paper").training.model_copy(update=changes)
    torch.manual_seed(0)
    policies = list(
        ActorTraining({"a": TrainingTask(rows)}, spaces, recipe).candidates(lambda *_: None)
    )
    return len(policies), policies[-1].predict(np.array([[4.0, 20.0], [6.0, 20.0]]))[0].ravel()


def test_plain_cql_learns_without_an_anchor():
    for discrete in (False, True):
        candidates, (below_goal, above_goal) = plain_cql_actions(discrete)
        assert candidates == 3
        assert below_goal > 1.2 > 0.8 > above_goal  # 1 is no push


@pytest.mark.parametrize("algo", ["plain-cql", "iql", "td3+bc", "dt"])
def test_each_learner_retains_a_task_from_its_logged_actions(tmp_path, algo):
    with Memory(tmp_path / "run") as memory:
        memory.add(expert_data(), name="a", env=make_slider, prune=0.5, window=10, **TINY)
        outcome = memory.retrain(algo=algo, updates=500, episodes=20)
        assert memory.status()["memory_policy"]["retention"] > 0.7
        seen = ROWS.observations[:9]
        stored, (state,) = Memory(memory.path).policy().predict(seen)
        assert stored == pytest.approx(outcome.policy.predict(seen)[0])
        if algo == "dt":
            memory.export(tmp_path / "out", ["onnx"])
            session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
            exported = session.run(None, {"observation": seen, "state": state})[0]
            assert exported == pytest.approx(outcome.policy.predict(seen, (state,))[0], abs=1e-4)


def transformer_error():
    """Over an episode longer than its window, against d3rlpy's network on the same steps."""
    import torch

    from blast_agent.offline.transformer_training import Transformer
    from blast_agent.policy.transformer import TransformerPolicy

    torch.manual_seed(0)
    recipe = Settings(algo="dt", updates=60).training
    transformer = Transformer([ROWS], SPACES, recipe, torch.device("cpu"))
    list(transformer.updates())
    arrays, network = transformer.arrays(), transformer.learner.modules.transformer.eval()
    policy, state, errors = TransformerPolicy(SPACES, "none", ("a",), arrays), None, []
    inputs = torch.tensor((ROWS.observations - arrays["mean"]) / arrays["scale"])
    actions = torch.zeros(15, 1)
    for step in range(15):
        action, state = policy.predict(ROWS.observations[step], state)
        times = torch.arange(max(step - 9, 0), step + 1)[None]
        zeros = torch.zeros(times.shape)
        own = network(inputs[times], actions[times], zeros[..., None], times, zeros)[0, -1]
        actions[step] = own.detach()
        errors.append(abs(SPACES.encode_actions(action).item() - own.item()))
    return max(errors), float(actions.std())


def test_the_transformer_policy_is_d3rlpys_network():
    error, spread = transformer_error()
    assert error < 1e-4 < 0.05 < spread


def test_learners_refuse_what_they_cannot_learn_from(memory, tmp_path):
    with pytest.raises(BlastError, match="needs consecutive rows"):
        memory.retrain(algo="dt")
    with pytest.raises(BlastError, match="needs continuous actions"):
        Memory(tmp_path / "new").add(expert_data(discrete=True), name="a", algo="iql")


def belief_against_habit():
    """Each task has its own habit of action, and then each is played with the other's."""
    import torch

    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining

    def steps(drift, habit, seed):
        rng = np.random.default_rng(seed)
        actions = np.float32(rng.normal(habit, 0.5, (1000, 1)).clip(-1, 3))
        seen = rng.normal(size=(1000, 2))
        following = seen + 0.1 * actions + drift + rng.normal(0, 0.01, seen.shape)
        data = {"observations": seen, "actions": actions, "next_observations": following}
        return to_transitions(
            data | {"rewards": np.ones(1000), "terminals": np.zeros(1000)}, SPACES
        )

    torch.manual_seed(0)
    tasks = {"a": TrainingTask(steps(0, 0.2, 0)), "b": TrainingTask(steps(0.03, 1.8, 1))}
    recipe = Settings(algo="bc", cloning_updates=1500).training
    policy = next(ActorTraining(tasks, SPACES, recipe).candidates(lambda *_: None))
    rows = steps(0, 1.8, 2)
    history = history_after(rows.observations, SPACES.encode_actions(rows.actions))
    width = history.shape[1]
    state = (np.pad(history, [(0, 0), (0, policy.state_size - width)]),)
    a, b, *_ = policy.predict(rows.next_observations, state)[1][0][:, width:].T
    return (a / (a + b)).mean()


def test_the_belief_goes_by_physics_rather_than_by_habit():
    assert belief_against_habit() > 0.8


def test_a_belief_from_few_rows_does_not_learn_them_by_heart():
    import torch

    from blast_agent.offline.batches import TrainingTask
    from blast_agent.offline.training import ActorTraining

    def steps(count, seed):
        """Of one world, so no step tells its task."""
        rng = np.random.default_rng(seed)
        seen, actions = rng.normal(size=(count, 2)), rng.uniform(-1, 3, (count, 1))
        following = seen + 0.1 * actions + rng.normal(0, 0.05, seen.shape)
        data = {"observations": seen, "actions": actions, "next_observations": following}
        ends = {"rewards": np.ones(count), "terminals": np.ones(count)}
        return to_transitions(data | ends, SPACES)

    torch.manual_seed(0)
    tasks = {"a": TrainingTask(steps(40, 0)), "b": TrainingTask(steps(40, 1))}
    recipe = Settings(algo="bc", cloning_updates=3000).training
    policy = ActorTraining(tasks, SPACES, recipe).policy()
    believed = policy.believed(policy.predict(steps(500, 2).observations)[1])
    assert np.abs(believed["a"] - 0.5).mean() < 0.15
    assert len(policy.arrays[WORLDS]) == 2


def test_importing_d3rlpy_leaves_matrix_products_in_full_precision():
    check = (
        "import torch, blast_agent.offline.training; print(torch.get_float32_matmul_precision())"
    )
    assert python("-c", check).stdout.strip() == "highest"
