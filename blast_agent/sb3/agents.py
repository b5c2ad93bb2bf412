"""Stable-Baselines3 and sb3-contrib models, live or saved, as `Agent`s."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from blast_agent.data.normalisation import Normalisation
from blast_agent.data.spaces import Part, Spaces, laid_out
from blast_agent.data.transitions import Array, Observations
from blast_agent.envs.vectorised import is_a
from blast_agent.errors import BlastError, DivergedError, explained
from blast_agent.sb3.exploration import Exploration, Explorer
from blast_agent.sb3.saved_model import SavedModel, copied_weights, saved_action_space
from blast_agent.sb3.statistics_files import (
    find_statistics,
    missing_statistics,
    read_statistics,
    was_normalised,
    zoo_config_normalises,
)
from blast_agent.selection.agent import Agent, Critic, State

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


def parts_of(observation_space: Any) -> dict[str | None, Any]:
    """The space of each key of a `Dict`. Any other space has the one key None."""
    return dict(getattr(observation_space, "spaces", {None: observation_space}))


def in_model_layout(observations: Observations, observation_space: Any) -> Observations:
    """A batch of observations, with each image's channels where a model's space has them."""
    if isinstance(observations, dict):
        return {
            key: laid_out(array, observation_space[key].shape)
            for key, array in observations.items()
        }
    return laid_out(observations, observation_space.shape)


def gym_spaces(
    spaces: Spaces, keys: Sequence[str], boxes: Mapping[str | None, Any]
) -> tuple[Any, Any]:
    """The observation space and action space from which SB3 builds a policy for `spaces`.

    `keys` orders a `Dict` observation, which decides the order of the networks' inputs. `boxes`
    has the model's own space for some keys: only that says whether an array of bytes is an image.
    """
    from gymnasium.spaces import Dict

    by_key: dict[Any, Any] = {}
    for part in spaces.in_sb3.parts:
        box = boxes.get(part.key)
        if box is not None and sorted(box.shape) != sorted(part.shape):
            raise BlastError(
                f"mismatched spaces: the agent takes observations of {box.shape}, not {part}"
            )
        by_key[part.key] = _part_space(part) if box is None else box
    if keys and set(keys) != by_key.keys():
        raise BlastError(f"mismatched spaces: the agent takes the keys {keys}, not {spaces}")
    if not spaces.keyed:
        return by_key[None], _action_space(spaces)
    # Given pairs, `Dict` keeps their order. It would sort a dictionary.
    return Dict([(key, by_key[key]) for key in keys or by_key]), _action_space(spaces)


def _part_space(part: Part) -> Any:
    from gymnasium.spaces import Box, Discrete, MultiDiscrete

    if part.image:
        return Box(0, 255, part.shape, np.uint8)
    if not part.categories:
        return Box(-np.inf, np.inf, part.shape)
    if part.shape:
        return MultiDiscrete(list(part.categories))
    return Discrete(part.categories[0])


def _action_space(spaces: Spaces) -> Any:
    from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

    if spaces.binary_actions:
        return MultiBinary(len(spaces.action_choices))
    if spaces.action_choices:
        return MultiDiscrete(list(spaces.action_choices))
    if spaces.discrete:
        return Discrete(spaces.action_count)
    low = np.array(spaces.action_low, np.float32).reshape(spaces.action_shape)
    high = np.array(spaces.action_high, np.float32).reshape(spaces.action_shape)
    return Box(low, high)


@dataclass(frozen=True)
class AgentSnapshot:
    """A copy of a policy's weights, with all that is needed to rebuild the policy."""

    policy_class: type
    policy_kwargs: dict[str, Any]
    weights: dict[str, Array]
    normalisation: Normalisation | None
    gym_spaces: tuple[Any, Any]  # of observations and of actions
    exploration: Exploration = field(default_factory=Exploration)

    @classmethod
    def of(cls, model: BaseAlgorithm) -> Self:
        """Copy a live model. This draws no random number, so its training is unaffected."""
        policy_kwargs = dict(model.policy_kwargs)
        if model.use_sde:
            policy_kwargs["use_sde"] = True
        return cls(
            policy_class=model.policy_class,
            policy_kwargs=policy_kwargs,
            weights=copied_weights(model.policy.state_dict()),
            normalisation=Normalisation.of(model.get_vec_normalize_env()),
            gym_spaces=(model.observation_space, model.action_space),
            exploration=Exploration.of(lambda name: getattr(model, name, None)),
        )

    @classmethod
    def with_statistics(cls, model: BaseAlgorithm, statistics: Path | None) -> Self:
        """Copy a model that may have been loaded without its `VecNormalize`.

        It is refused if it needs statistics, and has neither an environment nor `statistics`.
        """
        snapshot = cls.of(model)
        if statistics:
            return replace(snapshot, normalisation=read_statistics(statistics))
        boxes, off_policy = parts_of(model.observation_space), hasattr(model, "buffer_size")
        last_observations = model._last_obs, model._last_original_obs
        if model.env is None and was_normalised(*last_observations, boxes, off_policy):
            raise missing_statistics("the agent")
        return snapshot

    def load_into(self, model: BaseAlgorithm) -> None:
        """Give these weights to a model of the same shape."""
        import torch

        model.policy.load_state_dict({n: torch.tensor(array) for n, array in self.weights.items()})

    def __call__(self, spaces: Spaces, device: str) -> Agent:
        """Rebuild the policy on `device`. The agent has a critic if the policy has a Q-function."""
        from stable_baselines3.common.policies import BaseModel
        from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

        policy = self._build_policy(spaces, device)

        def normalised(observations: Observations) -> Observations:
            observations = in_model_layout(observations, self.gym_spaces[0])
            if self.normalisation is None:
                return observations
            return self.normalisation(observations, spaces.frame_stack)

        def predict(observations: Observations, **options: Any) -> Any:
            inputs = normalised(observations)
            try:
                return policy.predict(inputs, **options)
            except ValueError as error:  # torch's distributions refuse NaN
                raise DivergedError(f"the agent has diverged or does not fit: {error}") from error

        def act(observations: Observations, deterministic: bool, **masks: Array) -> Array:
            return np.asarray(predict(observations, deterministic=deterministic, **masks)[0])

        def act_with_state(
            observations: Observations, state: State, deterministic: bool
        ) -> tuple[Array, State]:
            # An LSTM's state has the batch on its second axis, and ours on the first.
            state = state and tuple(array.swapaxes(0, 1).copy() for array in state)
            actions, after = predict(observations, state=state, deterministic=deterministic)
            return actions, tuple(array.swapaxes(0, 1) for array in after)

        def as_tensors(observations: Observations) -> Any:
            tensors, _ = policy.obs_to_tensor(normalised(observations))
            return tensors

        def critic_features(observations: Observations) -> Any:
            extractor = policy.critic.features_extractor
            return policy.critic.extract_features(as_tensors(observations), extractor)

        def embed(observations: Observations) -> Any:
            extractor = next(
                module for module in policy.modules() if isinstance(module, BaseFeaturesExtractor)
            )
            return BaseModel.extract_features(policy, as_tensors(observations), extractor)

        critic = None
        if hasattr(policy, "critic") and hasattr(policy.critic, "q_networks"):  # SAC, TD3, TQC
            critic = Critic(policy.critic.q_networks[0], critic_features)
        elif hasattr(policy, "q_net"):  # DQN
            critic = Critic(policy.q_net, as_tensors)
        elif hasattr(policy, "quantile_net"):  # QR-DQN
            critic = Critic(policy.quantile_net, as_tensors)
        agent = Agent(
            spaces,
            act,
            critic,
            embed=embed,
            takes_masks=is_a(policy, "MaskableActorCriticPolicy"),
            recurrent=act_with_state if is_a(policy, "RecurrentActorCriticPolicy") else None,
        )
        return replace(agent, explorer=partial(Explorer, self.exploration, policy, agent))

    def _build_policy(self, spaces: Spaces, device: str) -> Any:
        import torch

        arguments = list(self.gym_spaces)
        # ARS takes no gradients, so its policies take no schedule of learning rates.
        if all(base.__name__ != "ARSPolicy" for base in self.policy_class.__mro__):
            arguments.append(_zero_learning_rate)
        policy = self.policy_class(*arguments, **self.policy_kwargs)
        tensors = {name: torch.as_tensor(array) for name, array in self.weights.items()}
        try:
            policy.load_state_dict(tensors)
        except RuntimeError as error:
            first_mismatch = str(error).splitlines()[1].strip()  # the line after torch's heading
            raise BlastError(
                f"mismatched spaces: the agent does not fit {spaces} ({first_mismatch})"
            ) from None
        policy.to(device).set_training_mode(False)
        if self.policy_kwargs.get("use_sde") and device != "cpu":
            policy.reset_noise()  # gSDE's matrix is no parameter, so it has not moved
        return policy


def _zero_learning_rate(progress_remaining: float) -> float:
    return 0.0


@dataclass(frozen=True)
class AgentFile:
    """A saved model.

    :param path: The model's `.zip` file.
    :param statistics: The file of its `VecNormalize` statistics, if it has any.
    :param trust: Whether to run the file's pickles, if its policy has classes that are not SB3's.
    """

    path: Path
    statistics: Path | None
    trust: bool = False

    @classmethod
    def at(cls, path: Path, statistics: Path | None = None, *, trust: bool = False) -> Self:
        """`path` may lack its `.zip`. Without `statistics`, look where SB3 and RL Zoo keep them."""
        file = path if path.is_file() else path.with_name(f"{path.name}.zip")
        if not file.is_file() or not zipfile.is_zipfile(file):
            raise BlastError(f"{path} is not a Stable-Baselines3 agent file")
        statistics = statistics or find_statistics(file)
        if statistics is None and _needs_statistics(file):
            raise missing_statistics(f"the agent {file}")
        return cls(file.resolve(), statistics.resolve() if statistics else None, trust)

    def acting_in(self, spaces: Spaces) -> Spaces:
        """`spaces` with this agent's actions."""
        with explained(f"cannot load the agent {self.path}"):
            actions = saved_action_space(SavedModel(self.path).attribute("action_space"))
        return spaces if actions is None else spaces.acting_in(actions)

    def __call__(self, spaces: Spaces, device: str) -> Agent:
        """Load the agent onto `device`."""
        with explained(f"cannot load the agent {self.path}"):
            snapshot = self.snapshot(spaces)
            return snapshot(spaces, device)

    def snapshot(self, spaces: Spaces) -> AgentSnapshot:
        """Read the policy's class, arguments, weights and statistics, without building it."""
        with explained(f"cannot load the agent {self.path}"):
            saved = SavedModel(self.path)
            policy_class, policy_kwargs = saved.policy(self.trust)
            boxes = saved.observation_parts()
            keys = [key for key in boxes if key is not None]
            return AgentSnapshot(
                policy_class=policy_class,
                policy_kwargs=policy_kwargs,
                weights=saved.weights(),
                normalisation=read_statistics(self.statistics) if self.statistics else None,
                gym_spaces=gym_spaces(spaces, keys, boxes),
                exploration=Exploration.of(saved.attribute),
            )


def _needs_statistics(file: Path) -> bool:
    with explained(f"cannot load the agent {file}"):
        saved = SavedModel(file)
        return zoo_config_normalises(file) or was_normalised(
            saved.attribute("_last_obs"),
            saved.attribute("_last_original_obs"),
            saved.observation_parts(),
            off_policy=saved.attribute("buffer_size") is not None,
        )
