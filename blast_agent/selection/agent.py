"""What heuristics and evaluation see of an agent, whichever library trained it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, length, rows_of

if TYPE_CHECKING:
    from torch import nn

_ROWS_PER_PASS = 1024  # small enough for a layer's activations to stay in cache
_IMAGES_PER_PASS = 128  # as floats, a thousand would take hundreds of megabytes

# Takes a batch of one observation and whether it starts an episode, and gives its action.
Explore = Callable[[Observations, bool], Array]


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
    actor: Callable[[Observations, bool], Array]  # takes observations and `deterministic`
    critic: Critic | None = None
    visited: Observations | None = None  # a sample of the states that its own episodes reach
    embed: Callable[[Observations], Any] | None = None  # its network's features, for images
    explorer: Callable[[np.random.Generator], Explore] | None = None  # starts one rollout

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

    def act(self, observations: Observations, deterministic: bool = True) -> Array:
        """The local policy's actions.

        :param observations: A batch of N observations.
        :param deterministic: Whether to take the policy's best action, rather than sample one.
        :return: An (N, *action_shape) array, which is (N,) for `Discrete` actions.
        """
        # Results go straight into one array: small pieces kept between passes fragment the heap.
        actions = np.empty(
            (length(observations), *self.spaces.action_shape), self.spaces.action_dtype
        )
        for start in range(0, len(actions), self._rows_per_pass):
            rows = slice(start, start + self._rows_per_pass)
            actions[rows] = self.actor(rows_of(observations, rows), deterministic)
        return actions

    @property
    def _rows_per_pass(self) -> int:
        return _IMAGES_PER_PASS if self.spaces.has_images else _ROWS_PER_PASS

    def exploring(self, rng: np.random.Generator) -> Explore:
        """A function that acts through one rollout as the agent's algorithm does in training."""
        if self.explorer:
            return self.explorer(rng)
        return lambda observations, episode_start: self.act(observations, deterministic=False)

    def predict(self, observations: Observations, state: Any = None) -> tuple[Array, None]:
        """`act`, in the form that evaluation expects of a policy. It keeps no state."""
        return self.act(observations), None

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
