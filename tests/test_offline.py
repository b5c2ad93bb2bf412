"""d3rlpy changes torch's global settings when imported, so these checks run in a worker."""

import copy

import numpy as np
import pytest
from support import expert_data, make_slider

from blast_agent.experience.arrays import to_transitions
from blast_agent.pipeline.owner import owner_of
from blast_agent.settings import Settings
from blast_agent.spaces import Spaces

SPACES = Spaces.of(make_slider())
ROWS = to_transitions(expert_data(steps=300), SPACES)


@pytest.fixture
def in_worker(tmp_path):
    return owner_of(tmp_path).trainers(1).run


def critic_gradient_error(precision):
    import torch
    from d3rlpy.algos.qlearning.torch.cql_impl import CQLImpl

    from blast_agent.offline.batches import Lesson, TrainingRows
    from blast_agent.offline.cql import create_cql

    cpu, gradients = torch.device("cpu"), []
    batch = TrainingRows([Lesson(ROWS)], SPACES, "none", cpu).batch(100)
    for update, used in [(CQLImpl.update_critic, "fp32"), (None, precision)]:
        torch.manual_seed(0)
        learner = create_cql(2, SPACES, Settings(recipe="paper", precision=used).training, cpu)
        (update or type(learner).update_critic)(learner, copy.copy(batch))
        gradients.append(torch.cat([p.grad.ravel() for p in learner.q_function.parameters()]))
    return float((gradients[0] - gradients[1]).norm() / gradients[0].norm())


def test_the_critics_gradient_is_d3rlpys_own(in_worker):
    assert in_worker(critic_gradient_error, "fp32") < 1e-4
    assert in_worker(critic_gradient_error, "bf16") < 0.05


def plain_cql_actions(discrete):
    import torch

    from blast_agent.offline.batches import Lesson
    from blast_agent.offline.training import ActorTraining

    spaces = Spaces.of(make_slider({"discrete": discrete}))
    rows = to_transitions(expert_data(discrete=discrete), spaces)
    changes = {"updates": 600, "checkpoint_every": 250, "batch_size": 64}
    changes |= {"actor_hidden": (32, 32), "critic_hidden": (32, 32)}
    changes |= {"action_samples": 2, "actor_learning_rate": 1e-3}
    recipe = Settings(recipe="paper").training.model_copy(update=changes)
    torch.manual_seed(0)
    policies = list(ActorTraining({"a": Lesson(rows)}, spaces, recipe).checkpoints(lambda *_: None))
    return len(policies), policies[-1].predict(np.array([[4.0, 20.0], [6.0, 20.0]]))[0].ravel()


def test_plain_cql_learns_without_an_anchor(in_worker):
    for discrete in (False, True):
        checkpoints, (below_goal, above_goal) = in_worker(plain_cql_actions, discrete)
        assert checkpoints == 3
        assert below_goal > 1.2 > 0.8 > above_goal  # 1 is no push
