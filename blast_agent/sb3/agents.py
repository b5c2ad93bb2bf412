"""Stable-Baselines3 and sb3-contrib models, live or saved, as `Agent`s."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from blast_agent.data.spaces import Part, Spaces
from blast_agent.data.transitions import Array, Observations
from blast_agent.errors import BlastError, DivergedError, explained
from blast_agent.sb3.normalisation import Normalisation
from blast_agent.selection.agent import Agent, Critic

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


def refuse_unsupported(policy_class: type) -> None:
    """Refuse sb3-contrib's policies that need more than an observation in order to act."""
    for base in policy_class.__mro__:
        for kind in ("Recurrent", "Maskable"):
            if base.__name__.startswith(kind):
                raise BlastError(f"{kind.lower()} policies ({base.__name__}) are not supported")


def gym_spaces(spaces: Spaces, keys: Sequence[str] = ()) -> tuple[Any, Any]:
    """The observation space and action space from which SB3 builds a policy for `spaces`.

    `keys` orders a `Dict` observation, which decides the order of the networks' inputs.
    """
    return _observation_space(spaces, keys), _action_space(spaces)


def _observation_space(spaces: Spaces, keys: Sequence[str]) -> Any:
    from gymnasium.spaces import Dict

    parts = spaces.in_sb3.parts
    if not spaces.keyed:
        return _part_space(parts[0])
    by_key = {part.key: _part_space(part) for part in parts if part.key is not None}
    # Given pairs, `Dict` keeps their order. It would sort a dictionary.
    return Dict([(key, by_key[key]) for key in keys or by_key])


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
    from gymnasium.spaces import Box, Discrete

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

    @classmethod
    def of(cls, model: "BaseAlgorithm") -> Self:
        """Copy a live model. This draws no random number, so its training is unaffected."""
        refuse_unsupported(model.policy_class)
        policy_kwargs = dict(model.policy_kwargs)
        if model.use_sde:
            policy_kwargs["use_sde"] = True
        tensors = model.policy.state_dict()
        return cls(
            policy_class=model.policy_class,
            policy_kwargs=policy_kwargs,
            weights={name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()},
            normalisation=Normalisation.of(model.get_vec_normalize_env()),
            gym_spaces=(model.observation_space, model.action_space),
        )

    def __call__(self, spaces: Spaces, device: str) -> Agent:
        """Rebuild the policy on `device`. The agent has a critic if the policy has a Q-function."""
        from stable_baselines3.common.policies import BaseModel
        from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

        policy = self._build_policy(spaces, device)

        def normalised(observations: Observations) -> Observations:
            return self.normalisation(observations) if self.normalisation else observations

        def act(observations: Observations, deterministic: bool) -> Array:
            inputs = normalised(observations)
            try:
                actions, _ = policy.predict(inputs, deterministic=deterministic)
            except ValueError as error:  # torch's distributions refuse NaN
                raise DivergedError(f"the agent has diverged or does not fit: {error}") from error
            return np.asarray(actions)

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
        return Agent(spaces, act, critic, embed=embed)

    def _build_policy(self, spaces: Spaces, device: str) -> Any:
        import torch

        from blast_agent.precision import available_device

        policy = self.policy_class(*self.gym_spaces, _zero_learning_rate, **self.policy_kwargs)
        tensors = {name: torch.as_tensor(array) for name, array in self.weights.items()}
        try:
            policy.load_state_dict(tensors)
        except RuntimeError as error:
            first_mismatch = str(error).splitlines()[1].strip()  # the line after torch's heading
            raise BlastError(
                f"mismatched spaces: the agent does not fit {spaces} ({first_mismatch})"
            ) from None
        policy.to(available_device(device)).set_training_mode(False)
        return policy


def _zero_learning_rate(progress_remaining: float) -> float:
    return 0.0


@dataclass(frozen=True)
class AgentFile:
    """A saved model. Like `SAC.load`, loading one runs the pickles inside it.

    :param path: The model's `.zip` file.
    :param statistics: The file of its `VecNormalize` statistics, if it has any.
    """

    path: Path
    statistics: Path | None

    @classmethod
    def at(cls, path: Path, statistics: Path | None = None) -> Self:
        """`path` may lack its `.zip`. Without `statistics`, look where RL Zoo keeps them."""
        file = path if path.is_file() else path.with_name(f"{path.name}.zip")
        if not file.is_file() or not zipfile.is_zipfile(file):
            raise BlastError(f"{path} is not a Stable-Baselines3 agent file")
        if statistics is None:
            statistics = _find_zoo_statistics(file.parent)
        return cls(file.resolve(), statistics.resolve() if statistics else None)

    def acting_in(self, spaces: Spaces) -> Spaces:
        """`spaces` with this agent's actions, read from the text that SB3 saves beside a pickle."""
        saved = self._saved_fields().get("action_space") or {}
        if "n" in saved:  # a `Discrete` space
            return Spaces(
                parts=spaces.parts, frame_stack=spaces.frame_stack, action_count=saved["n"]
            )
        bounds = {}
        for side in ("low", "high"):
            if side in saved:
                bounds[f"action_{side}"] = _parse_printed_array(saved[side])
        if not bounds:
            return spaces
        return spaces.updated(**bounds, action_count=0)

    def __call__(self, spaces: Spaces, device: str) -> Agent:
        """Load the agent onto `device`."""
        with explained(f"cannot load the agent {self.path}"):
            snapshot = self.snapshot(spaces)
            return snapshot(spaces, device)

    def snapshot(self, spaces: Spaces) -> AgentSnapshot:
        """Read the policy's class, arguments, weights and statistics, without building it."""
        from stable_baselines3.common.save_util import load_from_zip_file

        with explained(f"cannot load the agent {self.path}"):
            needed = {"policy_class", "policy_kwargs", "use_sde"}
            if spaces.keyed:
                needed.add("observation_space")  # for the order of its keys
            # The rest is replaced by None: old files hold spaces and schedules that no longer load.
            skipped = dict.fromkeys(self._saved_fields().keys() - needed)
            data, states, _ = load_from_zip_file(self.path, custom_objects=skipped, device="cpu")
            assert data is not None
            refuse_unsupported(data["policy_class"])

            policy_kwargs = dict(data["policy_kwargs"])
            policy_kwargs.pop("sde_net_arch", None)  # SB3 no longer accepts it
            if data.get("use_sde"):
                policy_kwargs["use_sde"] = True
            tensors: Any = states["policy"]
            observation_space, action_space = gym_spaces(spaces)
            return AgentSnapshot(
                policy_class=data["policy_class"],
                policy_kwargs=policy_kwargs,
                weights={name: tensor.numpy() for name, tensor in tensors.items()},
                normalisation=Normalisation.read(self.statistics) if self.statistics else None,
                gym_spaces=(data["observation_space"] or observation_space, action_space),
            )

    def _saved_fields(self) -> dict[str, Any]:
        with explained(f"cannot load the agent {self.path}"), zipfile.ZipFile(self.path) as archive:
            return dict(json.loads(archive.read("data")))


def _find_zoo_statistics(agent_folder: Path) -> Path | None:
    # RL Zoo's copies on the Hugging Face Hub keep everything in one folder.
    hub_file = agent_folder / "vec_normalize.pkl"
    if (agent_folder / "args.yml").exists() and hub_file.exists():
        return hub_file
    # RL Zoo itself trains into <env id>_<number>/, and keeps them in its subfolder <env id>/.
    env_id, _, _ = agent_folder.name.rpartition("_")
    zoo_file = agent_folder / env_id / "vecnormalize.pkl"
    if env_id and zoo_file.exists():
        return zoo_file
    return None


def _parse_printed_array(text: str) -> list[float]:
    """The numbers of an array as NumPy prints it, such as `[[-1. -1.] [-2. -2.]]`."""
    numbers = text.replace("[", " ").replace("]", " ").split()
    values: list[float] = np.array(numbers, np.float32).tolist()
    return values
