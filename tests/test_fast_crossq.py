from copy import deepcopy

import numpy as np
import pytest
import torch
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from support import make_slider
from torch.nn.functional import huber_loss

from blast_agent import BlastError, FastCrossQ, Memory
from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvDescription
from blast_agent.numpy_mlp import NumpyMlp
from blast_agent.sb3.fast_crossq import _ERROR_CLIP, _UPDATES_TO_FULL_CAUTION, coloured_noise
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import learner_for
from blast_agent.settings import Settings


def small(env=None, policy="MlpPolicy", **options):
    options = {"buffer_size": 2000, "learning_starts": 100, "seed": 0} | options
    return FastCrossQ(policy, env or make_slider(), **options)


def gradients(network):
    return torch.cat([parameter.grad.ravel() for parameter in network.parameters()])


def assert_same_direction_and_size(ours, autograds):
    assert (ours - autograds).norm() < 1e-3 * autograds.norm()


@pytest.mark.parametrize("widths", [[], [16], [16, 12, 8]])
def test_batch_norm_and_its_gradient_match_autograd(widths):
    model = small("Hopper-v5", policy_kwargs={"net_arch": widths}).learn(200)
    critics, reference = model._networks.critics, deepcopy(model.critic).train()
    reference.zero_grad()
    inputs, output_grad = torch.randn(64, 14) + 3, torch.randn(2, 64, 1)

    values = critics.forward(inputs.numpy(), learning=True)
    critics.backward(output_grad.numpy())
    expected = torch.stack([network(inputs) for network in reference.q_networks])
    expected.backward(output_grad)

    assert values == pytest.approx(expected.detach().numpy(), abs=1e-3)
    assert_same_direction_and_size(gradients(model.critic), gradients(reference))
    for ours, torchs in zip(model.critic.buffers(), reference.buffers(), strict=True):
        if ours.ndim:  # torch's variance is unbiased, which makes it 1/63 larger
            torch.testing.assert_close(ours, torchs, rtol=0.02, atol=1e-4)


def test_an_input_far_from_zero_keeps_its_variance():
    layer, norm = torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)
    inputs = torch.randn(256, 1, generator=torch.manual_seed(0)) + 5000
    expected = layer(norm(inputs)).detach().numpy()
    outputs = NumpyMlp([[layer]], 1, [[norm]]).forward(inputs.numpy(), learning=True)
    assert outputs[0] == pytest.approx(expected, abs=0.01)


def test_the_actors_gradient_is_that_of_sb3s_own_modules():
    model = small("Hopper-v5", ent_coef=0.3).learn(300)
    model.actor.optimizer.param_groups[0]["lr"] = 0
    model._n_updates = _UPDATES_TO_FULL_CAUTION // 4
    batch = model._next_batch(128)
    torch.manual_seed(1)
    model._update(batch)
    torch.manual_seed(1)
    noise, states = torch.randn(3, 256).T[:128], torch.tensor(batch.states)

    actor, critic = deepcopy(model.actor), deepcopy(model.critic)
    actor.zero_grad()
    mean, log_std, _ = actor.get_action_dist_params(states)
    unsquashed = mean + log_std.exp() * noise
    distribution = actor.action_dist.proba_distribution(mean, log_std)
    log_probability = distribution.log_prob(unsquashed.tanh(), unsquashed)
    both = torch.stack(critic(states, unsquashed.tanh()))[..., 0]
    values = 0.75 * both.mean(0) + 0.25 * both.amin(0)
    (0.3 * log_probability - values).mean().backward()
    assert_same_direction_and_size(gradients(model.actor), gradients(actor))


def test_the_critics_gradient_is_hubers_on_targets_from_the_same_batch():
    model = small("Hopper-v5").learn(300)
    batch, reference = model._next_batch(128), deepcopy(model.critic).train()
    reference.zero_grad()
    model._n_updates = _UPDATES_TO_FULL_CAUTION
    # With equal halves, the first one stands exactly for both in batch norm's gradient.
    batch = batch._replace(next_states=batch.states)
    model._update_critics(batch, batch.actions)

    states, actions, rewards, _, discounts = map(torch.tensor, batch)
    values = torch.stack(reference(states, actions))
    targets = (rewards + discounts * values.amin(0)).detach().expand_as(values)
    limit = _ERROR_CLIP * (values - targets).abs().mean().item()
    (huber_loss(values, targets, reduction="sum", delta=limit) / 128).backward()
    assert_same_direction_and_size(gradients(model.critic), gradients(reference))


def test_exploration_noise_has_unit_variance_and_keeps_its_direction():
    np.random.seed(0)
    noise = coloured_noise(1000, (50, 3))
    assert noise.shape == (1000, 50, 3)
    assert noise.var() == pytest.approx(1, abs=0.03)
    assert 0.3 < (noise[1:] * noise[:-1]).mean() < 0.6


@pytest.mark.parametrize("keyed", [False, True])
def test_it_learns_with_several_normalised_environments(keyed):
    env = VecNormalize(make_vec_env(lambda: make_slider({"keyed": keyed}), 2), norm_reward=False)
    model = small(env, "MultiInputPolicy" if keyed else "MlpPolicy", gamma=0.9, train_freq=1)
    assert evaluate_policy(model.learn(1600), env, 20)[0] > 45  # random play earns about 30


def test_a_saved_model_trains_on_as_if_it_had_not_stopped(tmp_path):
    model = small().learn(300)
    model.save(tmp_path / "model")
    loaded = FastCrossQ.load(tmp_path / "model", make_slider())
    loaded.replay_buffer = model.replay_buffer
    before = deepcopy(model.policy.state_dict())
    for one in (model, loaded):
        one.set_random_seed(1)
        one.learn(0, reset_num_timesteps=False).train(5)
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict())
    for name in ("actor.mu.weight", "actor_target.mu.weight", "critic.qf0.1.weight"):
        assert (model.policy.state_dict()[name] != before[name]).any()


def test_its_file_is_an_agent_that_needs_no_trust(tmp_path):
    model = small(gamma=0.9).learn(1600)
    model.save(tmp_path / "model")
    memory = Memory(tmp_path / "run")
    memory.add(model.replay_buffer, name="a", env=make_slider, agent=tmp_path / "model.zip")
    own_return = evaluate_policy(model, Monitor(make_slider()), 20)[0]
    assert memory.tasks[0].reference == pytest.approx(own_return, abs=1.5)


@pytest.mark.parametrize(
    "options",
    [
        {"use_sde": True},
        {"policy_kwargs": {"activation_fn": torch.nn.Tanh}},
        {"replay_buffer_class": HerReplayBuffer},
        {"optimize_memory_usage": True},
        {"device": "cuda"},
    ],
    ids="-".join,
)
def test_what_it_cannot_do_is_refused(options):
    with pytest.raises(BlastError, match="FastCrossQ"):
        small(**options)


def test_frozen_layers_are_refused_and_not_trained():
    model = small().learn(110)
    model.actor.mu.requires_grad_(False)
    with pytest.raises(BlastError, match="frozen"):
        model.learn(110)


def test_a_streams_learner_follows_its_name_its_recipe_and_its_spaces():
    def kind(env, settings, **options):
        model = learner_for(EnvDescription(id=env).make, Learner(**options), settings, 9, 0)
        return type(model).train.__qualname__, model.batch_size

    assert kind("Pendulum-v1", Settings()) == ("FastCrossQ.train", 128)
    assert kind("Pendulum-v1", Settings(), algorithm="Fast-SAC") == ("FastSAC.train", 256)
    assert kind("Pendulum-v1", Settings(recipe="paper")) == (SAC.train.__qualname__, 256)
    assert kind("CartPole-v1", Settings(), batch_size=7) == ("DQN.train", 7)
    with pytest.raises(BlastError, match="sac needs continuous actions"):
        kind("CartPole-v1", Settings(), algorithm="sac")


def test_a_stream_has_the_defaults_of_the_class_and_takes_exactly_its_steps():
    model, env = FastCrossQ("MlpPolicy", "Pendulum-v1"), EnvDescription(id="Pendulum-v1")
    config = Learner().completed(Spaces.of(model), Settings())
    assert list(config.net_arch) == model.policy.net_arch
    assert config.train_freq == model.train_freq.frequency
    for name in ("learning_rate", "gamma", "batch_size", "learning_starts"):
        assert getattr(config, name) == getattr(model, name)
    assert learner_for(env.make, config, Settings(), 7, 0).learn(7).num_timesteps == 7


def test_the_learning_rate_falls_only_late_and_never_to_nothing():
    model, rates = small(learning_rate=0.01).learn(110), []
    for updates in (_UPDATES_TO_FULL_CAUTION, _UPDATES_TO_FULL_CAUTION + 3000, 10**7):
        model._n_updates = updates
        model.train(1)
        rates.append(model.critic.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.01, 0.005, 0.001])
