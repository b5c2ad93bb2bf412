"""The memory policy: a small network in NumPy, with SB3's `predict`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import (
    Array,
    Observations,
    Transitions,
    each,
    flat_columns,
    length,
    nested_columns,
    rows_of,
)
from blast_agent.errors import BlastError, unknown
from blast_agent.policy.belief import (
    BELIEF_FLOOR,
    BELIEF_HIDDEN,
    CHANGE_UNIT,
    SHARES_BETWEEN,
    WORLDS,
    novelty,
    prediction,
    task_shares,
    updated_belief,
    updated_surprise,
    world_log_odds,
)
from blast_agent.policy.network import actor_inputs, history_after, history_before, mlp_forward
from blast_agent.policy.own_units import in_own_units
from blast_agent.policy.vision import encode_images, vision_layers
from blast_agent.recipe import Context, Recipe
from blast_agent.task_names import spelled_as

MASKED = "takes_masks"  # among the arrays, if any task's rows have action masks
_TOLD = "told"  # the arrays of the actor that `for_task` uses, if it is a second one
_NEGLIGIBLE_SHARE = 1e-6
_FLOAT_BYTES = 4
_HEADER_BYTES = 256  # for the names and shapes of one layer's arrays


@dataclass
class _OwnState:
    """The state that `predict` keeps for a caller who does not pass it back."""

    states: Array | None = None


@dataclass(frozen=True, eq=False)
class MemoryPolicy:
    """One deterministic policy for all of `tasks`, in the environment's own units.

    :param spaces: The observations and actions that the tasks share.
    :param context: What the actor gets beside the observation.
    :param tasks: The names of the tasks that it was trained on.
    :param arrays: The actor's input `mean` and `scale`, and `weight{i}` (in, out) and `bias{i}` of
        each layer; also the arrays of the belief and of the convolutions, if it has them.
    :param id: Its number in the run folder's catalog, once it is stored.
    :param task: The task that `for_task` told it.
    :param blend: The share of each task that `for_blend` told it.
    """

    spaces: Spaces
    context: Context
    tasks: tuple[str, ...]
    arrays: Mapping[str, Any]
    id: int | None = None
    task: str | None = None
    blend: Mapping[str, float] | None = None
    _own: _OwnState = field(default_factory=_OwnState, init=False, repr=False)

    def predict(
        self,
        observation: Observations,
        state: tuple[Array, ...] | None = None,
        episode_start: Array | None = None,
        deterministic: bool = True,
        action_masks: Array | None = None,
    ) -> tuple[Array, tuple[Array, ...]]:
        """Choose an action, with the signature of SB3's recurrent and maskable policies.

        :param observation: One observation, or a batch of N, as the environment gives them.
        :param state: The state that the last call returned. If no call passes one, the policy
            keeps its own. After a call that did pass one, None starts an episode.
        :param episode_start: (N,) flags for the environments whose episode has just started.
            Their part of `state` is reset.
        :param deterministic: Ignored, since the policy is always deterministic.
        :param action_masks: True for each discrete choice that is allowed, as for MaskablePPO.
        :return: The action or batch of actions, and the state to pass to the next call.
        """
        observations, is_single = self._as_batch(observation)
        if state is None:
            batch_size = length(observations)
            states = self._own.states
            if states is None or len(states) != batch_size:
                states = np.zeros((batch_size, self.state_size), np.float32)
        else:
            states = state[0]
        if episode_start is not None:
            continuing = ~np.asarray(episode_start, bool).reshape(-1, 1)
            states = states * continuing

        masks = None if action_masks is None else self._checked_masks(action_masks, len(states))
        actions, next_states = self.step(observations, states, masks=masks)
        self._own.states = next_states if state is None else None
        if is_single:
            actions = actions[0]
        return actions, (next_states,)

    def _checked_masks(self, action_masks: Array, batch_size: int) -> Array:
        masks, size = np.asarray(action_masks, bool), self.spaces.action_count
        if masks.size != batch_size * size:
            raise BlastError(
                f"got action masks of shape {masks.shape}; the policy has {self.spaces}"
            )
        return masks.reshape(batch_size, size)

    def _as_batch(self, observation: Observations) -> tuple[Observations, bool]:
        """The batch in the units and layout of the rows, and whether it was one observation."""
        spaces = self.spaces
        observation = in_own_units(each(np.asarray, observation), spaces.frame_stack)
        if spaces.has_images:
            observation = spaces.laid_out(observation)
        expected_shape, shape = spaces.parts[0].shape, spaces.first_array(observation).shape
        if shape == expected_shape:
            return rows_of(observation, np.newaxis), True
        if shape[1:] != expected_shape:
            raise BlastError(f"got an observation of shape {shape}; the policy has {spaces}")
        return observation, False

    def reset(self) -> None:
        """Forget the episode so far, for a caller who passes no state to `predict`."""
        self._own.states = None

    def for_task(self, task: str) -> MemoryPolicy:
        """Tell the policy its task, which `context="task"` needs, and which fixes a belief.

        The contexts `history` and `none` have no input for the task, so a second actor takes over.

        :param task: One of `tasks`.
        :return: A copy of the policy that shares its weights.
        """
        task = spelled_as(task, self.tasks)
        if task not in self.tasks:
            raise BlastError(unknown("task", task, self.tasks))
        if told := nested_columns(self.arrays).get(_TOLD):
            return MemoryPolicy(self.spaces, "task", self.tasks, told, self.id, task)
        return replace(self, task=task, blend=None)

    def for_blend(self, shares: Mapping[str, float]) -> MemoryPolicy:
        """A copy whose action is a weighted mean of those that it takes in several tasks.

        :param shares: The weight of each task by name. They sum to 1.
        """
        told = self.for_task(max(shares, key=lambda task: shares[task]))
        return replace(told, blend={task: share for task, share in shares.items() if share})

    def neighbours(self, task: str) -> list[str]:
        """The other tasks, from the nearest in the tree that the worlds between tasks form."""
        order = [self.tasks.index(task)]
        if WORLDS in self.arrays:
            linked = self.arrays[WORLDS].T @ self.arrays[WORLDS] > 0
            for known in order:  # a breadth-first search: the list grows as it is read
                order += [int(i) for i in np.flatnonzero(linked[known]) if i not in order]
        unlinked = [i for i in reversed(range(len(self.tasks))) if i not in order]
        return [self.tasks[i] for i in order[1:] + unlinked]

    @property
    def takes_task(self) -> bool:
        """Whether its actor has an input for the task."""
        return self.context in ("task", "belief")

    @property
    def takes_masks(self) -> bool:
        """Whether it learned under action masks, and so should be given them."""
        return MASKED in self.arrays

    @property
    def sees_history(self) -> bool:
        """Whether its actor has inputs for the last step."""
        task_size = len(self.tasks) if self.takes_task else 0
        return len(self.arrays["mean"]) > self.spaces.feature_size + task_size

    def with_actor_for_tasks(self, told: MemoryPolicy) -> Self:
        return replace(self, arrays={**self.arrays, **flat_columns({_TOLD: told.arrays})})

    def as_deployed_in(self, task: str) -> MemoryPolicy:
        """A copy to play a task with, which is told the task only if it cannot act otherwise."""
        return self.for_task(task) if self.context == "task" else replace(self)

    def believed(self, state: tuple[Array, ...]) -> dict[str, Array]:
        """The probability that the policy gives to each task. A world between two is shared out.

        :param state: A state that `predict` returned.
        :return: (N,) probabilities by task name; empty unless `context="belief"`.
        """
        if self.context != "belief":
            return {}
        belief = task_shares(self.arrays, state[0][:, self._belief_columns])
        return dict(zip(self.tasks, belief.T, strict=True))

    def novelty(self, state: tuple[Array, ...]) -> Array:
        """How far the last few dozen steps are from every known task. It starts each episode at 0.

        :param state: A state that `predict` returned.
        :return: (N,) values from 0 to 1. Over one half, the world is probably not a known one.
        """
        if not self.measures_novelty:
            raise BlastError(
                "novelty needs a policy that infers its task: one with context 'belief', without "
                "for_task, and trained on whole steps by this version"
            )
        return np.asarray(state[0][:, -1])

    @property
    def measures_novelty(self) -> bool:
        return self._has_predictor and self.task is None

    @property
    def state_size(self) -> int:
        """A state holds the history, then any belief, each feature's surprise, and the novelty."""
        novelty_size = self.spaces.feature_size + 1 if self._has_predictor else 0
        return int(self._belief_columns.stop) + novelty_size

    def inputs_in(self, rows: Transitions) -> tuple[Array, Array]:
        """The features of each stored row, and the history on reaching it."""
        previous = encode_images(self.arrays, self.spaces, rows.previous_observations)
        history = history_before(replace(rows, previous_observations=previous), self.spaces.seen)
        return self._features(rows.observations, np), history

    def act_on(self, rows: Transitions) -> Array:
        """The action in each stored row, given its history and a uniform prior belief."""
        return self.act_along(rows, 1)

    def act_along(self, rows: Transitions, steps: int) -> Array:
        """As `act_on`, but each stretch of `steps` rows passes its belief on, like an episode."""
        states = np.zeros((len(rows), self.state_size), np.float32)
        states[:, : self._history_size] = self.inputs_in(rows)[1]
        actions = np.empty((len(rows), *self.spaces.action_shape), self.spaces.action_dtype)
        for step in range(min(steps, len(rows))):
            now = slice(step, None, steps)
            observations, masks = rows_of(rows.observations, now), rows[now].masks
            actions[now], after = self.step(observations, states[now], masks=masks)
            following = states[step + 1 :: steps]
            following[:, self._belief_columns] = after[: len(following), self._belief_columns]
        return actions

    def step(
        self, observations: Any, state: Any, xp: Any = np, masks: Any = None
    ) -> tuple[Any, Any]:
        """The actions and the next (N, state_size) state. `xp` is NumPy, or torch for export."""
        features = self._features(observations, xp)
        history = state[:, : self._history_size]
        belief = state[:, self._belief_columns]  # has no columns in other contexts
        of_novelty = state[:, self._belief_columns.stop :]
        if self.context == "belief" and self.task is None:
            predicted = prediction(self.arrays, features, history) if self._has_predictor else None
            log_odds = world_log_odds(self.arrays, features, history, predicted, xp)
            belief = updated_belief(belief, log_odds, self.arrays[BELIEF_FLOOR], xp)
            outputs = self._act_on_belief(features, history, belief, xp)
            if predicted:
                shares, has_step = task_shares(self.arrays, belief), history[:, -1:]
                surprise = updated_surprise(of_novelty[:, :-1], predicted, shares, has_step, xp)
                of_novelty = xp.concatenate([surprise, novelty(surprise, xp)], axis=1)
        else:
            told: Mapping[Any, float] = self.blend or {self.task: 1.0}
            outputs = 0
            for task, share in told.items():
                one_hot = self._one_hot(task, xp)
                outputs = outputs + share * self._actor(features, history, one_hot, xp)
            if self.context == "belief":
                shares = [told.get(task, 0.0) for task in self.tasks]
                shares += [0.0] * (belief.shape[1] - len(shares))
                belief = xp.asarray(shares, dtype=xp.float32) * xp.ones_like(belief)

        encoded = self._encoded_actions(outputs, masks, xp)
        parts = [history_after(features, encoded, xp), belief, of_novelty]
        return self.spaces.decode_actions(encoded, xp), xp.concatenate(parts, axis=1)

    def _actor(self, features: Any, history: Any, task: Any, xp: Any) -> Any:
        inputs = actor_inputs(self.context, features, history, task, xp, self.sees_history)
        return self._squashed(mlp_forward(self.arrays, inputs), xp)

    def _act_on_belief(self, features: Any, history: Any, belief: Any, xp: Any) -> Any:
        """Blend the actions of the two likeliest tasks, if there are worlds between tasks.

        The actor learned each task alone. A blend of its actions changes smoothly with the shares,
        and its action for a blended input does not.
        """
        if WORLDS not in self.arrays:
            return self._actor(features, history, belief, xp)
        shares = task_shares(self.arrays, belief)
        first = _one_hot_of_largest(shares, xp)
        second = _one_hot_of_largest(shares - 2 * first, xp)
        outputs = self._actor(features, history, first, xp)
        second_share = (shares * second).sum(1) / (shares * (first + second)).sum(1)
        if xp is np and second_share.max() < _NEGLIGIBLE_SHARE:  # an export cannot branch
            return outputs
        second_outputs = self._actor(features, history, second, xp)
        return outputs + second_share[:, None] * (second_outputs - outputs)

    @property
    def _belief_columns(self) -> slice:
        worlds = len(self.arrays.get(WORLDS, self.tasks)) if self.context == "belief" else 0
        return slice(self._history_size, self._history_size + worlds)

    @property
    def _has_predictor(self) -> bool:
        return self.context == "belief" and CHANGE_UNIT in self.arrays

    @property
    def _history_size(self) -> int:
        return self.spaces.feature_size + self.spaces.action_size + 1

    def _features(self, observations: Any, xp: Any) -> Any:
        without_images = encode_images(self.arrays, self.spaces, observations, xp)
        return self.spaces.seen.features(without_images, xp)

    def _one_hot(self, task: str | None, xp: Any) -> Any:
        """(tasks,), or None if the actor has no input for the task."""
        if not self.takes_task:
            return None
        if task is None:
            raise BlastError("this policy needs its task: use policy.for_task(name) or --task")
        return xp.asarray([name == task for name in self.tasks], dtype=xp.float32)

    def _squashed(self, outputs: Any, xp: Any) -> Any:
        """Continuous actions in [-1, 1], or the values of discrete ones."""
        return outputs if self.spaces.discrete else xp.tanh(outputs)

    def _encoded_actions(self, squashed: Any, masks: Any, xp: Any) -> Any:
        """(N, action_size): in [-1, 1], or one-hot for each entry of a discrete action."""
        if not self.spaces.discrete:
            return squashed
        if masks is not None:
            squashed = xp.where(masks, squashed, -np.inf)
        entries = self.spaces.choice_columns(squashed)
        return xp.concatenate([_one_hot_of_largest(values, xp) for values in entries], axis=1)


def _one_hot_of_largest(values: Any, xp: Any) -> Any:
    is_largest = values.argmax(1)[:, None] == xp.arange(values.shape[1])
    return is_largest * xp.ones_like(values)  # a cast that NumPy and torch both accept


def policy_bytes(spaces: Spaces, recipe: Recipe, tasks: int) -> int:
    """An upper bound on the size of a stored policy."""
    history_inputs = 2 * spaces.feature_size + spaces.action_size + 1
    widest_inputs = history_inputs + tasks
    actor = [
        widest_inputs,
        *recipe.sized_for(tasks, spaces.motors).actor_hidden,
        spaces.action_size,
    ]
    classifier = [history_inputs, *BELIEF_HIDDEN, tasks]
    predictor = [history_inputs, *BELIEF_HIDDEN, (tasks + 1) * spaces.feature_size]

    layers = [*pairwise(actor), *pairwise(classifier), *pairwise(predictor)]
    vision = [(inputs, outputs) for _, inputs, outputs in vision_layers(spaces)]
    layers += vision
    if recipe.context in ("history", "none") and tasks > 1:
        told_hidden = recipe.told_task.sized_for(tasks, spaces.motors).actor_hidden
        told = [widest_inputs, *told_hidden, spaces.action_size]
        layers += [*pairwise(told), *vision]
    worlds = tasks + len(SHARES_BETWEEN) * (tasks - 1)
    total = _FLOAT_BYTES * worlds * tasks + _HEADER_BYTES
    for inputs, outputs in layers:
        # One more row for the bias, and two more columns for the inputs' mean and scale.
        total += _FLOAT_BYTES * (inputs + 1) * (outputs + 2) + _HEADER_BYTES
    return total
