import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from support import make_slider

from blast_agent import FastSAC


def flat(model):
    return torch.cat([parameter.detach().ravel() for parameter in model.policy.parameters()])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ent_coef": 0.3, "gradient_steps": 3, "target_update_interval": 2},
        {"n_steps": 3, "learning_rate": lambda left: 1e-3 * (left + 0.1)},
        {"policy_kwargs": {"net_arch": {"pi": [8], "qf": [16, 12, 8]}, "n_critics": 3}},
        {
            "policy_kwargs": {"n_critics": 1, "optimizer_class": torch.optim.SGD},
            "learning_rate": 1e-2,
        },
        {"policy_kwargs": {"activation_fn": torch.nn.Tanh}},
        {"use_sde": True},
        {"keyed": True},
    ],
    ids="-".join,
)
def test_updates_match_stock_sb3_on_the_same_batches_and_noise(options):
    options = dict(options)
    keyed = options.pop("keyed", False)
    models = []
    for algorithm, extra in [(SAC, {}), (FastSAC, {"precision": "fp32"})]:
        env = VecNormalize(make_vec_env(lambda: make_slider({"keyed": keyed}), 2))
        policy = "MultiInputPolicy" if keyed else "MlpPolicy"
        model = algorithm(policy, env, buffer_size=500, seed=0, **options, **extra)
        start = flat(model)
        models.append(model.learn(112))
    stock, fast = models
    assert (flat(fast) - flat(stock)).norm() < 1e-3 * (flat(stock) - start).norm()
    assert dict(fast.logger.name_to_value) == pytest.approx(
        dict(stock.logger.name_to_value), rel=1e-3
    )


def test_bf16_gradients_point_where_stock_ones_do():
    moves = []
    for algorithm, extra in [(SAC, {}), (FastSAC, {"precision": "bf16"})]:
        kwargs = {"optimizer_class": torch.optim.SGD}
        model = algorithm(
            "MlpPolicy", "Hopper-v5", buffer_size=500, policy_kwargs=kwargs, seed=0, **extra
        )
        start = flat(model)
        moves.append(flat(model.learn(101)) - start)
    assert 0 < (moves[0] - moves[1]).norm() < 0.05 * moves[0].norm()


@pytest.mark.parametrize(("saver", "loader"), [(FastSAC, SAC), (SAC, FastSAC), (FastSAC, FastSAC)])
def test_files_load_either_way_and_training_goes_on(tmp_path, saver, loader):
    model = saver("MlpPolicy", make_slider(), buffer_size=500, seed=0).learn(110)
    model.save(tmp_path / "sac")
    assert b"blast_agent" not in (tmp_path / "sac.zip").read_bytes()
    loaded = loader.load(tmp_path / "sac", make_slider())
    assert (flat(loaded) == flat(model)).all()
    loaded.learn(5, reset_num_timesteps=False)
    assert not any(
        (a == b).all()
        for a, b in zip(loaded.policy.parameters(), model.policy.parameters(), strict=True)
    )


def test_users_may_clear_gradients_and_freeze_layers_between_calls():
    model = FastSAC("MlpPolicy", make_slider(), buffer_size=500, seed=0).learn(105)
    free, frozen = model.actor.mu.weight, model.actor.latent_pi[0].weight
    for meddle in (model.policy.zero_grad, lambda: frozen.requires_grad_(False)):
        meddle()
        before = free.clone(), frozen.clone()
        model.learn(3, reset_num_timesteps=False)
        assert (free != before[0]).any()
        assert (frozen != before[1]).any() == frozen.requires_grad


def test_it_learns_as_well_as_stock_over_seeds():
    def final_return(algorithm, seed):
        env = VecNormalize(make_vec_env(make_slider), norm_reward=False)
        options = {"learning_rate": 3e-3, "batch_size": 64, "policy_kwargs": {"net_arch": [32, 32]}}
        model = algorithm("MlpPolicy", env, buffer_size=999, gamma=0.9, seed=seed, **options)
        return evaluate_policy(model.learn(600), env, 20)[0]

    fast, stock = (np.mean([final_return(a, seed) for seed in range(3)]) for a in (FastSAC, SAC))
    assert fast > max(45, stock - 1)  # random play earns about 30, and perfect play 49
