"""What heuristics and evaluation see of an agent, whichever library trained it."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, length, rows_of
from blast_agent.errors import BlastError
from blast_agent.progress import report_progress

if TYPE_CHECKING:
    from torch import nn

_ROWS_PER_PASS = 1024  # small enough for a layer's activations to stay in cache
_IMAGES_PER_PASS = 128  # as floats, a thousand would take hundreds of megabytes

State = tuple[Array, ...] | None  # each array has a row for each episode. None starts them
# Takes a batch of one observation, whether it starts an episode, and any masks. Gives its action.
Explore = Callable[[Observations, bool, Array | None], Array]


@dataclass(frozen=True)
class Critic:
    """A Q-network, and the function that turns a batch of observations into its `inputs`.

    With continuous actions `network` takes the inputs joined to an encoded action, and gives
    (N, outputs). With discrete ones it takes the inputs alone, and gives (N, actions) or
    (N, outputs, actions). Several outputs are quantiles, whose mean is the value. The value of an
    action of several entries is the sum of theirs.
    """

    network: nn.Module
    inputs: Callable[[Observations], Any]


@dataclass(frozen=True)
class Agent:
    """A task's local policy and Q-function, as a heuristic is given them.

    Observations and actions are in the environment's own units. A batch of observations is an
    (N, ...) array, or a dictionary of such arrays.
    """

    spaces: Spaces
    actor: Callable[..., Array]  # takes observations, `deterministic` and any `action_masks`
    critic: Critic | None = None
    visited: Observations | None = None  # a sample of the states that its own episodes reach
    embed: Callable[[Observations], Any] | None = None  # its network's features, for images
    explorer: Callable[[np.random.Generator], Explore] | None = None  # starts one rollout
    takes_masks: bool = False
    # If its actions depend on the episode so far: as `actor`, with the state before and after.
    recurrent: Callable[[Observations, State, bool], tuple[Array, State]] | None = None

    def features(self, observations: Observations) -> Array:
        """Coordinates in which to measure the distance between states.

        They are the flattened observations, with discrete entries one-hot. For images they are the
        features of the agent's own network, since distances between pixels mean little.

        :param observations: A batch of N observations.
        :return: An (N, D) array.
        """
        import torch

        if not self.spaces.has_images:
            return np.asarray(self.spaces.features(observations))
        assert self.embed is not None
        passes = []
        with torch.inference_mode():
            for start in range(0, length(observations), self._rows_per_pass):
                rows = slice(start, start + self._rows_per_pass)
                passes.append(self.embed(rows_of(observations, rows)))
        return torch.cat(passes).cpu().numpy()

    def act(
        self,
        observations: Observations,
        deterministic: bool = True,
        action_masks: Array | None = None,
    ) -> Array:
        """The local policy's actions. A recurrent policy acts as at the start of an episode.

        :param observations: A batch of N observations.
        :param deterministic: Whether to take the policy's best action, rather than sample one.
        :param action_masks: The rows' `masks`, which a maskable policy obeys.
        :return: An (N, *action_shape) array, which is (N,) for `Discrete` actions.
        """
        # Results go straight into one array: small pieces kept between passes fragment the heap.
        actions = np.empty(
            (length(observations), *self.spaces.action_shape), self.spaces.action_dtype
        )
        for start in range(0, len(actions), self._rows_per_pass):
            rows = slice(start, start + self._rows_per_pass)
            masks = {}
            if self.takes_masks and action_masks is not None:
                masks = {"action_masks": action_masks[rows]}
            actions[rows] = self.actor(rows_of(observations, rows), deterministic, **masks)
        return actions

    def act_on(self, rows: Transitions) -> Array:
        """The best action in each row. A recurrent policy needs the rows of whole episodes."""
        actions = np.empty_like(rows.actions)
        episodes = np.unique(rows.episodes, return_inverse=True)[1]
        states: State = None
        done = 0
        for batch in self._batches(rows):
            done += len(batch)
            report_progress("labelling rows", done, len(rows))
            before = states and tuple(array[episodes[batch]] for array in states)
            now = rows[batch].in_memory()
            actions[batch], after = self.predict(now.observations, before, action_masks=now.masks)
            if after:
                count = episodes.max() + 1
                states = states or tuple(np.zeros((count, *a.shape[1:]), a.dtype) for a in after)
                for array, new in zip(states, after, strict=True):
                    array[episodes[batch]] = new
        return actions

    def _batches(self, rows: Transitions) -> Iterator[Array]:
        """Positions of rows to act on at once. A recurrent policy takes them step by step."""
        groups = [np.arange(len(rows))]
        if self.recurrent:
            order = np.argsort(rows.steps, kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(rows.steps[order])) + 1)
        for group in groups:
            for start in range(0, len(group), self._rows_per_pass):
                yield group[start : start + self._rows_per_pass]

    @property
    def _rows_per_pass(self) -> int:
        return _IMAGES_PER_PASS if self.spaces.has_images else _ROWS_PER_PASS

    def exploring(self, rng: np.random.Generator) -> Explore:
        """A function that acts through one rollout as the agent's algorithm does in training."""
        if self.explorer:
            return self.explorer(rng)
        return lambda observations, episode_start, masks: self.act(observations, False, masks)

    def predict(
        self,
        observations: Observations,
        state: State = None,
        deterministic: bool = True,
        action_masks: Array | None = None,
    ) -> tuple[Array, State]:
        """`act`, in the form that evaluation expects of a policy."""
        if self.takes_masks and action_masks is None:
            raise BlastError(
                "the agent needs action masks: give it an environment that has action_masks(), "
                "and any data a column action_masks"
            )
        if self.recurrent:
            return self.recurrent(observations, state, deterministic)
        return self.act(observations, deterministic, action_masks), None

    def q_values(self, observations: Observations, actions: Array) -> Array:
        """The critic's values of K actions in each of N states.

        :param observations: A batch of N observations.
        :param actions: An (N, K, *action_shape) array, which is (N, K) for `Discrete` actions.
        :return: An (N, K) array.
        """
        import torch

        per_pass = max(1, self._rows_per_pass // actions.shape[1])
        values = np.empty(actions.shape[:2], np.float32)
        with torch.inference_mode():
            for start in range(0, len(actions), per_pass):
                rows = slice(start, start + per_pass)
                batch_values = self._values(rows_of(observations, rows), actions[rows])
                values[rows] = batch_values.cpu().numpy()
        return values

    def _values(self, observations: Observations, actions: Array) -> Any:
        import torch

        assert self.critic is not None
        network = self.critic.network
        inputs = self.critic.inputs(observations)
        device = next(network.parameters()).device
        count, choices = actions.shape[:2]
        if self.spaces.discrete:
            values = network(inputs).view(count, -1, self.spaces.action_count).mean(1)
            entries = torch.tensor(actions, device=device).view(count, choices, -1)
            columns = self.spaces.choice_columns(values)
            return sum(own.gather(1, entries[..., i]) for i, own in enumerate(columns))
        encoded = torch.as_tensor(self.spaces.encode_actions(actions), device=device)
        values = network(torch.cat([inputs.repeat_interleave(choices, 0), encoded], 1))
        return values.mean(1).view(count, choices)

    def with_critic_weights(self, change: Callable[[Array], Array]) -> Self:
        """A copy in which each array of the critic's weights has gone through `change`."""
        assert self.critic is not None
        network = copy.deepcopy(self.critic.network)
        for module in network.modules():
            if hasattr(module, "running_mean"):  # pruning a batch norm would remove whole inputs
                continue
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.new_tensor(change(parameter.detach().cpu().numpy()))
        return replace(self, critic=replace(self.critic, network=network))


AgentSource = Callable[[Spaces, str], Agent]  # builds an agent on a device, inside a worker
