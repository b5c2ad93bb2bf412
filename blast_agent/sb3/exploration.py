"""How an algorithm explores while it trains. SB3 keeps that on the model, not on its policy."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from blast_agent.data.transitions import Array, Observations
from blast_agent.sb3.pickles import Placeholder
from blast_agent.schema import Schema
from blast_agent.selection.agent import Agent, State


class ActionNoise(Schema):
    """Noise on actions that are scaled to [-1, 1]: Gaussian, or with `theta` Ornstein-Uhlenbeck."""

    mean: tuple[float, ...]
    sigma: tuple[float, ...]
    theta: float | None = None
    dt: float | None = None

    @classmethod
    def of(cls, noise: Any) -> Self | None:
        """From one of SB3's kinds of action noise. None for anything else."""
        noise = getattr(noise, "_base_noise", noise)  # with several environments
        if not (hasattr(noise, "_mu") and hasattr(noise, "_sigma")):
            return None
        mean, sigma = np.ravel(noise._mu).tolist(), np.ravel(noise._sigma).tolist()
        if hasattr(noise, "_theta"):
            return cls(mean=mean, sigma=sigma, theta=float(noise._theta), dt=float(noise._dt))
        return cls(mean=mean, sigma=sigma)

    def after(self, previous: Array, rng: np.random.Generator) -> Array:
        """The next step's noise."""
        mean, shock = np.array(self.mean), self.sigma * rng.standard_normal(len(previous))
        if self.theta is None or self.dt is None:
            return np.asarray(mean + shock)
        drift = self.theta * (mean - previous) * self.dt
        return np.asarray(previous + drift + shock * math.sqrt(self.dt))


def _steps_per_rollout(attribute: Callable[[str], Any]) -> int | None:
    """The steps that the model takes between updates, or None if it counts episodes."""
    train_freq = attribute("train_freq")
    if train_freq is None:  # an on-policy model
        return int(attribute("n_steps"))
    if isinstance(train_freq, int):  # old files have -1 for episodes
        return train_freq if train_freq > 0 else None
    count, unit = train_freq.arguments if isinstance(train_freq, Placeholder) else train_freq
    if isinstance(unit, Placeholder):
        unit = unit.arguments[-1]
    return int(count) if "step" in str(unit).lower() else None


class Exploration(Schema):
    """What a model adds to the actions that its policy samples.

    :param epsilon: The chance of a uniformly random action, as in DQN.
    :param noise: Noise on each action, as in TD3.
    :param sde_steps: With gSDE, the steps between new noise matrices.
    :param sde_each_episode: With gSDE, whether each episode gets a new noise matrix.
    """

    epsilon: float = 0.0
    noise: ActionNoise | None = None
    sde_steps: int | None = None
    sde_each_episode: bool = False

    @classmethod
    def of(cls, attribute: Callable[[str], Any]) -> Self:
        """`attribute(name)` gives an attribute of a live or saved model, or None."""
        sde_steps, sde_each_episode = None, False
        if attribute("use_sde"):
            # SB3 draws a matrix at the start of each rollout, and every `sde_sample_freq` steps.
            rollout_steps = _steps_per_rollout(attribute)
            periods = [rollout_steps, attribute("sde_sample_freq")]
            sde_steps = min((int(steps) for steps in periods if steps and steps > 0), default=None)
            sde_each_episode = rollout_steps is None
        return cls(
            epsilon=float(attribute("exploration_rate") or 0),
            noise=ActionNoise.of(attribute("action_noise")),
            sde_steps=sde_steps,
            sde_each_episode=sde_each_episode,
        )


class Explorer:
    """Gives the action at each step of one rollout of `agent`, whose SB3 policy is `policy`."""

    def __init__(
        self, exploration: Exploration, policy: Any, agent: Agent, rng: np.random.Generator
    ):
        self._exploration = exploration
        self._policy = policy
        self._agent = agent
        self._rng = rng
        self._steps = 0
        self._state: State = None
        self._noise: Array = np.zeros(agent.spaces.action_size)

    def __call__(
        self, observations: Observations, episode_start: bool, masks: Array | None
    ) -> Array:
        exploration, spaces = self._exploration, self._agent.spaces
        period_is_over = exploration.sde_steps and self._steps % exploration.sde_steps == 0
        if period_is_over or (episode_start and exploration.sde_each_episode):
            self._policy.reset_noise()
        self._steps += 1

        if self._rng.random() < exploration.epsilon:
            return spaces.random_actions(1, self._rng)
        state = None if episode_start else self._state
        actions, self._state = self._agent.predict(
            observations, state, deterministic=False, action_masks=masks
        )
        if exploration.noise is None or spaces.discrete:
            return actions
        if episode_start:
            self._noise = np.zeros(spaces.action_size)
        self._noise = exploration.noise.after(self._noise, self._rng)
        noisy = np.clip(spaces.encode_actions(actions) + self._noise, -1, 1)
        return np.asarray(spaces.decode_actions(noisy), np.float32)
