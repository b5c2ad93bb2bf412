"""The memory policy: a small network in NumPy, with SB3's `predict`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, each
from blast_agent.errors import BlastError, unknown
from blast_agent.policy.vision import see, vision_layers
from blast_agent.settings import Context, Recipe

RECOGNISER, PREDICTOR = "recogniser_", "predictor_"  # begin the names of their arrays
BELIEF_FLOOR = "belief_floor"
RECOGNISER_HIDDEN = (128, 128)
# One odd step can say only so much against a task, and none is ever ruled out for good.
_MOST_EVIDENCE = math.log(50)
_BELIEF_FLOORS = (1e-30, 1e-6)  # of long and of short episodes
_DOUBT_SHARE = 0.04  # of an episode
# The recogniser goes by gait as much as by physics, and would bear out the policy's mistakes.
_RECOGNISER_WEIGHT = 0.3


def remembered(features: Any, encoded_actions: Any, xp: Any = np) -> Any:
    """The state after a step: its observation, its action, and 1 to say that there was a step."""
    return xp.concatenate([features, encoded_actions, xp.ones_like(features[:, :1])], axis=1)


def state_before(rows: Transitions, spaces: Spaces) -> Array:
    """The state that a policy would have had on reaching each row."""
    features = spaces.features(rows.previous_observations)
    state = remembered(features, spaces.encode_actions(rows.previous_actions))
    return np.asarray(state * (rows.steps > 0)[:, None])


def network_inputs(context: Context, features: Any, state: Any, task: Any, xp: Any = np) -> Any:
    """Observation features beside the context. `state` is all zero at an episode's start."""
    if context == "none":
        return features
    if context != "history":
        return xp.concatenate([features, task * xp.ones_like(features[:, :1])], axis=1)
    size = features.shape[1]
    change = (features - state[:, :size]) * state[:, -1:]
    return xp.concatenate([features, change, state[:, size:]], axis=1)


def policy_bytes(spaces: Spaces, recipe: Recipe, tasks: int) -> int:
    """At least the size of a stored policy, whatever its context."""
    history = 2 * spaces.feature_size + spaces.action_size + 1
    actor = [max(history, spaces.feature_size + tasks), *recipe.actor_hidden, spaces.action_size]
    layers = [*pairwise(actor), *pairwise([history, *RECOGNISER_HIDDEN, tasks])]
    layers += pairwise([history, *RECOGNISER_HIDDEN, (tasks + 1) * spaces.feature_size])
    layers += [(before, after) for _, before, after in vision_layers(spaces)]
    return sum(4 * (before + 1) * (after + 2) + 256 for before, after in layers)


def _perceptron(arrays: Mapping[str, Any], inputs: Any, prefix: str = "") -> Any:
    x, layer = (inputs - arrays[f"{prefix}mean"]) / arrays[f"{prefix}scale"], 0
    while f"{prefix}weight{layer}" in arrays:
        x = x.clip(min=0) if layer else x
        x = x @ arrays[f"{prefix}weight{layer}"] + arrays[f"{prefix}bias{layer}"]
        layer += 1
    return x


def log_likelihoods(predicted: Any, change: Any, xp: Any = np) -> Any:
    """(N, tasks), by Student's t. `predicted` is the log of its scale, then each task's mean."""
    size = change.shape[1]
    means = predicted[:, size:].reshape(-1, predicted.shape[1] // size - 1, size)
    log_scale = predicted[:, None, :size].clip(-6, 2)
    errors = (change[:, None] - means) / xp.exp(log_scale)
    return (-2 * xp.log1p(errors * errors / 3) - log_scale).sum(2)


def _bounded(logits: Any, xp: Any) -> Any:
    return (logits - xp.amax(logits, 1)[:, None]).clip(min=-_MOST_EVIDENCE)


def _evidence(arrays: Mapping[str, Any], features: Any, history: Any, xp: Any) -> Any:
    """(N, tasks) log-odds: whose the last step looks like, and whose physics foretold it."""
    inputs = network_inputs("history", features, history, None, xp)
    looks = _bounded(_perceptron(arrays, inputs, RECOGNISER), xp)
    if f"{PREDICTOR}mean" not in arrays:
        return looks
    size, stepped = features.shape[1], history[:, -1:]
    change = inputs[:, size : 2 * size] / arrays[f"{PREDICTOR}unit"]
    predicted = _perceptron(arrays, history[:, :-1], PREDICTOR)
    foretold = _bounded(log_likelihoods(predicted, change, xp), xp)
    return looks + stepped * (foretold - (1 - _RECOGNISER_WEIGHT) * looks)


def belief_floor(episode_steps: int) -> Array:
    """The least chance of a task, which sets how many steps it takes to come to believe in it.

    Finely stepped physics mislead for many steps in a row, as while a foot lands. A short episode
    would be lost before so many had passed.
    """
    floor = math.exp(-_MOST_EVIDENCE * _DOUBT_SHARE * episode_steps)
    return np.array([floor], np.float32).clip(*_BELIEF_FLOORS)


def updated_belief(belief: Any, evidence: Any, floor: Any, xp: Any = np) -> Any:
    """Bayes' rule over tasks. A belief of all zeros, as at an episode's start, is uniform."""
    joint = belief.clip(min=floor) * xp.exp(evidence)  # ONNX would drop so small a sum
    return joint / joint.sum(1)[:, None]


@dataclass(frozen=True, eq=False)
class MemoryPolicy:
    """One deterministic policy for all of `tasks`, in the environment's own units."""

    spaces: Spaces
    context: Context
    tasks: tuple[str, ...]
    arrays: Mapping[str, Any]  # mean, scale, then weight{i} (in, out) and bias{i} of each layer
    id: int | None = None  # in the catalog
    task: str | None = None

    @property
    def state_size(self) -> int:
        """The last step, then with `context="belief"` the chance of each task."""
        return self._history_size + len(self.tasks) * (self.context == "belief")

    @property
    def _history_size(self) -> int:
        return self.spaces.feature_size + self.spaces.action_size + 1

    def for_task(self, task: str) -> Self:
        """Tell the policy its task. Only `context="task"` needs this, or makes use of it."""
        if self.context == "task" and task not in self.tasks:
            raise BlastError(unknown("task", task, self.tasks))
        return replace(self, task=task)

    def act_on(self, rows: Transitions) -> Array:
        """Actions in stored rows, believing in the task that it was told, if any."""
        state = np.zeros((len(rows), self.state_size), np.float32)
        previous = see(self.arrays, self.spaces, rows.previous_observations)
        seen = replace(rows, previous_observations=previous)
        state[:, : self._history_size] = state_before(seen, self.spaces.seen)
        if self.context == "belief" and self.task in self.tasks:
            state[:, self._history_size + self.tasks.index(self.task)] = 1
        return np.asarray(self.step(rows.observations, state)[0])

    def believed(self, state: tuple[Array, ...]) -> dict[str, Array]:
        """The chance of each task in a state that `predict` returned, with `context="belief"`."""
        chances = state[0][:, self._history_size :].T
        return dict(zip(self.tasks, chances, strict=True)) if self.context == "belief" else {}

    def _features(self, observations: Any, xp: Any) -> Any:
        return self.spaces.seen.features(see(self.arrays, self.spaces, observations, xp), xp)

    def _told_task(self, xp: Any) -> Any:
        """One-hot, with `context="task"`."""
        if self.context != "task":
            return None
        if self.task is None:
            raise BlastError("this policy needs its task: use policy.for_task(name) or --task")
        return xp.asarray([name == self.task for name in self.tasks], dtype=xp.float32)

    def _encoded(self, outputs: Any, xp: Any) -> Any:
        if not self.spaces.discrete:
            return xp.tanh(outputs)
        return (outputs.argmax(1)[:, None] == xp.arange(outputs.shape[1])) * xp.ones_like(outputs)

    def step(self, observations: Any, state: Any, xp: Any = np) -> tuple[Any, Any]:
        """Actions and the next state for a batch, on NumPy or torch."""
        features, task = self._features(observations, xp), self._told_task(xp)
        history, belief = state[:, : self._history_size], state[:, self._history_size :]
        if self.context == "belief":
            evidence = _evidence(self.arrays, features, history, xp)
            floor = self.arrays.get(BELIEF_FLOOR, _BELIEF_FLOORS[1])
            task = belief = updated_belief(belief, evidence, floor, xp)
        inputs = network_inputs(self.context, features, history, task, xp)
        encoded = self._encoded(_perceptron(self.arrays, inputs), xp)
        return self.spaces.decode_actions(encoded, xp), xp.concatenate(
            [remembered(features, encoded, xp), belief], axis=1
        )

    def predict(
        self,
        observation: Observations,
        state: tuple[Array, ...] | None = None,
        episode_start: Array | None = None,
        deterministic: bool = True,
    ) -> tuple[Array, tuple[Array, ...]]:
        """As in SB3, for one observation or a batch. Pass the returned state to the next call."""
        observation = each(np.asarray, observation)
        part = self.spaces.parts[0]
        shape = self.spaces.first_array(observation).shape
        if part.shape not in (shape, shape[1:]):
            raise BlastError(f"got an observation of shape {shape}; the policy has {self.spaces}")
        single = shape == part.shape
        if state is None:
            state = (np.zeros((1 if single else shape[0], self.state_size), np.float32),)
        history = state[0]
        if episode_start is not None:
            history = history * ~np.asarray(episode_start, bool).reshape(-1, 1)
        actions, history = self.step(observation, history)
        return actions[0] if single else actions, (history,)
