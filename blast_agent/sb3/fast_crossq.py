"""A SAC that needs far fewer steps, and less arithmetic for each.

Its critics are CrossQ's (Bhatt et al., 2024): batch norm takes the place of target networks. They
are much smaller than published, and the update runs in NumPy.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from gymnasium.spaces import Dict
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import CombinedExtractor
from threadpoolctl import threadpool_limits
from torch import nn

from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError
from blast_agent.numpy_mlp import NumpyMlp
from blast_agent.sb3.crossq_policy import FastCrossQPolicy
from blast_agent.sb3.squashed_gaussian import ActionSample, output_gradients, sample_actions
from blast_agent.stacked_mlp import linears

_AVERAGING_RATE = 0.01  # of the actor's weights, at each update
_STATISTICS_RATE = 0.003  # of the observations' mean and variance, likewise
_ENT_COEF_RATE = 2  # as a multiple of the learning rate
_ENTROPY_PER_ACTION = -0.4  # SAC's usual target of −1 explores too little
_ERROR_CLIP = 2  # as a multiple of the batch's mean error, so that a fall does not swamp it
_UPDATES_TO_FULL_CAUTION = 50_000
_SETTLING_UPDATES = 3000  # after those, the learning rates halve in this many
_LEAST_RATE_SHARE = 0.1
_RECENT_SHARE = 0.35  # of each batch, which comes from the latest steps
_RECENT_STEPS = 4000
_BATCHES_PER_DRAW = 8  # drawing from SB3's buffer costs about as much for 8 as for one
_NOISE_EXPONENT = 0.6  # its power falls as 1 / frequency to this; 0 is white and 1 is pink
_NOISE_STEPS = 1000


class _Networks(NamedTuple):
    actor: NumpyMlp
    average: NumpyMlp
    critics: NumpyMlp
    observation_mean: Array
    observation_variance: Array


class _Batch(NamedTuple):
    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    discounts: Array  # 0 after a terminal step


def coloured_noise(steps: int, shape: tuple[int, ...]) -> Array:
    """(steps, *shape) Gaussian noise of unit variance that is correlated along the steps.

    It holds a direction for long enough to get a body moving (Eberhard et al., 2023).
    """
    frequencies = np.fft.rfftfreq(steps).clip(min=1 / steps)
    amplitudes = frequencies ** (-_NOISE_EXPONENT / 2)
    amplitudes /= np.linalg.norm(np.fft.irfft(amplitudes, steps))
    white = np.random.standard_normal((*shape, steps))
    noise = np.fft.irfft(np.fft.rfft(white) * amplitudes, steps)
    return np.moveaxis(noise, -1, 0).astype(np.float32)


class FastCrossQ(SAC):
    """SAC with small batch-normalised critics, for observations that are not images.

    It runs on one core of the CPU. The arguments are SB3's, with other defaults.

    :param policy: `MlpPolicy`, or `MultiInputPolicy` for `Dict` observations.
    :param env: The environment, or its id.
    :param learning_rate: Of the networks.
    :param learning_starts: Steps of random actions before learning starts.
    :param batch_size: Transitions in each update.
    :param gamma: The discount factor.
    :param train_freq: Steps between updates.
    :param n_steps: Steps of reward in each target. SB3 allows only 1 with `Dict` observations.
    :param ent_coef: The entropy's weight, or `auto_` and its first value.
    :param kwargs: Other arguments of `stable_baselines3.SAC`. `tau` and `target_update_interval`
        have no effect, as there are no target critics.
    """

    policy_aliases: ClassVar = {"MlpPolicy": FastCrossQPolicy, "MultiInputPolicy": FastCrossQPolicy}
    policy: FastCrossQPolicy

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Any = 2e-3,
        *,
        learning_starts: int = 1000,
        batch_size: int = 128,
        gamma: float = 0.993,
        train_freq: int | tuple[int, str] = 2,
        n_steps: int = 5,
        ent_coef: str | float = "auto_0.3",
        **kwargs: Any,
    ):
        if str(kwargs.pop("device", "auto")) not in ("auto", "cpu"):
            raise BlastError("FastCrossQ runs on the CPU, where such small networks are quickest")
        super().__init__(
            policy,
            env,
            learning_rate,
            learning_starts=learning_starts,
            batch_size=batch_size,
            gamma=gamma,
            train_freq=train_freq,
            n_steps=n_steps,
            ent_coef=ent_coef,
            device="cpu",
            **kwargs,
        )

    def _setup_model(self) -> None:
        self.policy_kwargs = {"net_arch": [64, 64]} | self.policy_kwargs
        if isinstance(self.observation_space, Dict):
            self.policy_kwargs.setdefault("features_extractor_class", CombinedExtractor)
            self.n_steps = 1
        if self.target_entropy == "auto":
            self.target_entropy = _ENTROPY_PER_ACTION * get_action_dim(self.action_space)
        usual_buffers = (None, ReplayBuffer, NStepReplayBuffer, DictReplayBuffer)
        if self.replay_buffer_class not in usual_buffers or self.optimize_memory_usage:
            raise BlastError("FastCrossQ needs SB3's usual replay buffer: use FastSAC for others")
        if self.replay_buffer_class is NStepReplayBuffer and self.n_steps > 1:
            self.replay_buffer_class = None  # or loading a saved model warns without cause
        super()._setup_model()
        self._noise: list[Array] = []  # for the coming steps
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Forget what may be stale, as users can change the modules or the buffer between calls."""
        self.__dict__.pop("_networks", None)
        self._batches: Iterator[_Batch] = iter(())

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_networks", "_batches", "_noise"]

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        """As `SAC.learn`."""
        self._start_afresh()
        with threadpool_limits(1, "blas"):  # more threads only slow such small products down
            return super().learn(*args, **kwargs)

    @cached_property
    def _networks(self) -> _Networks:
        if not all(parameter.requires_grad for parameter in self.policy.parameters()):
            raise BlastError("FastCrossQ cannot train with frozen layers: use FastSAC")

        def stacked_actor(actor: Any) -> NumpyMlp:
            hidden_layers = [[layer] for layer in linears(actor.latent_pi)]
            return NumpyMlp([*hidden_layers, [actor.mu, actor.log_std]], 1)

        def by_depth(kind: type) -> list[Any]:
            networks = self.critic.q_networks
            modules = [
                [m for m in network.modules() if isinstance(m, kind)] for network in networks
            ]
            return list(zip(*modules, strict=True))

        actor = stacked_actor(self.actor)
        critics = NumpyMlp(by_depth(nn.Linear), self.critic.n_critics, by_depth(nn.BatchNorm1d))
        for owner, network in ((self.actor, actor), (self.critic, critics)):
            (vector,) = owner.optimizer.param_groups[0]["params"]
            vector.data, vector.grad = network.flat, network.flat_grad
        statistics = self.policy.observation_statistics
        mean, variance = statistics.running_mean.numpy(), statistics.running_var.numpy()
        return _Networks(actor, stacked_actor(self.policy.actor_target), critics, mean, variance)

    # Acting

    def _features(self, observations: Any) -> Array:
        """(N, features) from SB3's arrays or tensors."""
        if self.policy.reads_plain_arrays:
            return np.asarray(observations, np.float32).reshape(len(observations), -1)
        if isinstance(observations, dict):
            tensors: Any = {key: torch.as_tensor(part) for key, part in observations.items()}
        else:
            tensors = torch.as_tensor(observations)
        features = self.actor.extract_features(tensors, self.actor.features_extractor)
        return features.numpy()

    def _run_actor(self, states: Array) -> Array:
        networks = self._networks
        variance = networks.observation_variance + self.policy.observation_statistics.eps
        outputs: Array = networks.actor.forward(
            (states - networks.observation_mean) / variance**0.5
        )
        return np.asarray(outputs[0])

    def _next_noise(self, count: int) -> Array:
        if not self._noise or len(self._noise[-1]) != count:
            shape = (count, get_action_dim(self.action_space))
            self._noise = list(coloured_noise(_NOISE_STEPS, shape))
        return self._noise.pop()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[Array, Array]:
        if action_noise or self.num_timesteps < learning_starts:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        outputs = self._run_actor(self._features(self._last_obs))
        actions = sample_actions(outputs, self._next_noise(n_envs), np).actions
        actions = actions.reshape(n_envs, *self.action_space.shape or ())
        return self.policy.unscale_action(actions), actions

    # Learning

    def _draw_batches(self, batch_size: int) -> Iterator[_Batch]:
        """The latest steps come up more often, as they show where the actor goes wrong now."""
        buffer, count = self.replay_buffer, _BATCHES_PER_DRAW * batch_size
        assert buffer is not None
        recent_rows = min(max(_RECENT_STEPS // self.n_envs, 1), buffer.size())
        reach = np.where(np.random.random(count) < _RECENT_SHARE, recent_rows, buffer.size())
        ages = (np.random.random(count) * reach).astype(int)
        rows = buffer._get_samples(
            (buffer.pos - 1 - ages) % buffer.buffer_size, self._vec_normalize_env
        )
        discounts = self.gamma if rows.discounts is None else rows.discounts
        columns = (
            self._features(rows.observations),
            rows.actions.numpy(),
            rows.rewards.numpy(),
            self._features(rows.next_observations),
            (discounts * (1 - rows.dones)).numpy(),
        )
        # Column by column in memory, which is how the networks hold their activations.
        columns_in_order = [np.asfortranarray(column, np.float32) for column in columns]
        for start in range(0, count, batch_size):
            yield _Batch(*(column[start : start + batch_size] for column in columns_in_order))

    def _next_batch(self, batch_size: int) -> _Batch:
        batch = next(self._batches, None)
        if batch is None or len(batch.states) != batch_size:
            self._batches = self._draw_batches(batch_size)
            batch = next(self._batches)
        return batch

    def train(self, gradient_steps: int, batch_size: int = 128) -> None:
        """Update the networks from the replay buffer.

        :param gradient_steps: The number of updates.
        :param batch_size: The number of transitions in each update.
        """
        optimizers = [self.actor.optimizer, self.critic.optimizer]
        if self.ent_coef_optimizer is not None:
            optimizers.append(self.ent_coef_optimizer)
        self._update_learning_rate(optimizers)
        if self.ent_coef_optimizer is not None:
            group = self.ent_coef_optimizer.param_groups[0]
            group.update(lr=_ENT_COEF_RATE * group["lr"], fused=True)
        for _ in range(gradient_steps):
            self._update(self._next_batch(batch_size))
            self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _update_learning_rate(self, optimizers: Any) -> None:
        """The rates that find a gait quickly would later keep losing it."""
        super()._update_learning_rate(optimizers)
        late_updates = max(self._n_updates - _UPDATES_TO_FULL_CAUTION, 0)
        share = max(1 / (1 + late_updates / _SETTLING_UPDATES), _LEAST_RATE_SHARE)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= share

    def _update(self, batch: _Batch) -> None:
        size = len(batch.states)
        self._update_statistics(batch.states)
        # One actor pass serves both steps: the actor changes only at the end of the update.
        outputs = self._run_actor(np.concatenate([batch.states, batch.next_states]))
        noise = torch.randn(batch.actions.shape[1], 2 * size).numpy().T
        both = sample_actions(outputs, noise, np)
        self._update_critics(batch, next_actions=both.actions[size:])
        sample = both.first(size)
        self._update_actor(batch.states, sample, self._update_ent_coef(sample.entropy))

    @property
    def _caution(self) -> float:
        """From 0, which goes by the critics' mean, to 1, which goes by their minimum.

        Early on, the minimum can keep a body standing still for good. Later it steadies the gait.
        """
        return min(self._n_updates / _UPDATES_TO_FULL_CAUTION, 1)

    def _shares(self, values: Array) -> Array:
        """Each critic's part in the value of each row. Both are (critics, N, 1)."""
        is_least = (values == values.min(0)).astype(np.float32)
        shares: Array = is_least * (self._caution / is_least.sum(0)) + (1 - self._caution) / len(
            values
        )
        return shares

    def _update_critics(self, batch: _Batch, next_actions: Array) -> None:
        """This step's rows and the next step's share one pass, and so batch norm's statistics."""
        critics, size = self._networks.critics, len(batch.states)
        now = np.concatenate([batch.states, batch.actions], axis=1)
        later = np.concatenate([batch.next_states, next_actions], axis=1)
        values = critics.forward(np.concatenate([now, later]), learning=True)
        # SAC's bonus for entropy is left out, as it is one more reward for merely staying up.
        next_values = (self._shares(values[:, size:]) * values[:, size:]).sum(0)
        errors = values[:, :size] - (batch.rewards + batch.discounts * next_values)
        limit = _ERROR_CLIP * np.abs(errors).sum() / errors.size
        critics.backward(errors.clip(-limit, limit) / size)
        self.critic.optimizer.step()
        self.logger.record("train/critic_loss", float(np.vdot(errors, errors)) / (2 * size))

    def _update_actor(self, states: Array, sample: ActionSample, ent_coef: float) -> None:
        """Step on −mean(Q + ent_coef × entropy)."""
        actor, average, critics = self._networks[:3]
        values = critics.forward(np.concatenate([states, sample.actions], axis=1))
        shares = self._shares(values)
        input_grad = critics.input_gradient(shares * (-1 / len(states)))
        mean_grad, log_std_grad = output_gradients(
            sample, input_grad[:, states.shape[1] :], ent_coef
        )
        self._adjust_mean_gradient(states, sample.mean, mean_grad)
        actor.backward(np.concatenate([mean_grad, log_std_grad], axis=1)[None])
        self.actor.optimizer.step()
        average.flat.lerp_(actor.flat, _AVERAGING_RATE)
        loss = -(np.vdot(shares, values) + ent_coef * sample.entropy.sum()) / len(states)
        self.logger.record("train/actor_loss", float(loss))

    def _update_ent_coef(self, entropy: Array) -> float:
        """Returns the coefficient from before this step."""
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            return self.ent_coef_tensor.item()
        ent_coef = math.exp(self.log_ent_coef.item())
        self.logger.record("train/ent_coef", ent_coef)
        surplus = float(entropy.sum()) / len(entropy) - float(self.target_entropy)
        self.log_ent_coef.grad = torch.tensor([surplus])
        self.ent_coef_optimizer.step()
        return ent_coef

    def _update_statistics(self, states: Array) -> None:
        mean, variance = self._networks.observation_mean, self._networks.observation_variance
        count = self.policy.observation_statistics.num_batches_tracked.numpy()
        count += 1
        rate = max(1 / int(count), _STATISTICS_RATE)
        mean += rate * (states.sum(0) / len(states) - mean)
        offsets = (states - mean).T
        variance += rate * (np.vecdot(offsets, offsets) / len(states) - variance)

    def _adjust_mean_gradient(self, states: Array, mean: Array, mean_grad: Array) -> None:
        """A hook for subclasses to change `mean_grad` in place. `mean` is from before the tanh."""
