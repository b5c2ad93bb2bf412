"""Stable-Baselines3 and sb3-contrib models, live or saved, as `Agent`s."""

import json
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from blast_agent.data.spaces import Part, Spaces
from blast_agent.data.transitions import Array, Observations
from blast_agent.errors import BlastError, explained
from blast_agent.sb3.normalisation import Normalisation
from blast_agent.selection.agent import Agent, Critic

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


def refuse_unsupported(policy_class: type) -> None:
    for base in policy_class.__mro__:
        for kind in ("Recurrent", "Maskable"):
            if base.__name__.startswith(kind):
                raise BlastError(f"{kind.lower()} policies ({base.__name__}) are not supported")


def gym_spaces(spaces: Spaces, keys: Sequence[str] = ()) -> tuple[Any, Any]:
    """A model's spaces. The order of a Dict's `keys` decides that of its networks' inputs."""
    from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

    def space(part: Part) -> Any:
        if part.image:
            return Box(0, 255, part.shape, np.uint8)
        if not part.categories:
            return Box(-np.inf, np.inf, part.shape)
        return MultiDiscrete(list(part.categories)) if part.shape else Discrete(part.categories[0])

    keyed = {part.key: space(part) for part in spaces.in_sb3.parts if part.key is not None}
    seen = Dict([(k, keyed[k]) for k in keys or keyed]) if keyed else space(spaces.in_sb3.parts[0])
    if spaces.discrete:
        return seen, Discrete(spaces.action_count)
    low, high = (
        np.array(edge, np.float32).reshape(spaces.action_shape)
        for edge in (spaces.action_low, spaces.action_high)
    )
    return seen, Box(low, high)


@dataclass(frozen=True)
class AgentSnapshot:
    """A policy's weights at one moment. Taking it draws no random number."""

    policy_class: type
    policy_kwargs: dict[str, Any]
    weights: dict[str, Array]
    normalisation: Normalisation | None
    gym_spaces: tuple[Any, Any]

    @classmethod
    def of(cls, model: "BaseAlgorithm") -> Self:
        refuse_unsupported(model.policy_class)
        return cls(
            model.policy_class,
            model.policy_kwargs | ({"use_sde": True} if model.use_sde else {}),
            {k: v.cpu().numpy().copy() for k, v in model.policy.state_dict().items()},
            Normalisation.of(model.get_vec_normalize_env()),
            (model.observation_space, model.action_space),
        )

    def __call__(self, spaces: Spaces, device: str) -> Agent:
        import torch
        from stable_baselines3.common.policies import BaseModel
        from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

        from blast_agent.precision import available_device

        policy = self.policy_class(*self.gym_spaces, lambda _: 0.0, **self.policy_kwargs)
        try:
            policy.load_state_dict({k: torch.as_tensor(v) for k, v in self.weights.items()})
        except RuntimeError as error:
            detail = str(error).splitlines()[1].strip()
            raise BlastError(
                f"mismatched spaces: the agent does not fit {spaces} ({detail})"
            ) from None
        policy.to(available_device(device)).set_training_mode(False)

        def seen(observations: Observations) -> Observations:
            return self.normalisation(observations) if self.normalisation else observations

        def act(observations: Observations, deterministic: bool) -> Array:
            return np.asarray(policy.predict(seen(observations), deterministic=deterministic)[0])

        def tensors(observations: Observations) -> Any:
            return policy.obs_to_tensor(seen(observations))[0]

        def features(observations: Observations) -> Any:
            critic = policy.critic
            return critic.extract_features(tensors(observations), critic.features_extractor)

        def embed(observations: Observations) -> Any:
            extractor = next(m for m in policy.modules() if isinstance(m, BaseFeaturesExtractor))
            return BaseModel.extract_features(policy, tensors(observations), extractor)

        if hasattr(getattr(policy, "critic", None), "q_networks"):
            return Agent(spaces, act, Critic(policy.critic.q_networks[0], features), embed=embed)
        network = getattr(policy, "q_net", None) or getattr(policy, "quantile_net", None)
        return Agent(spaces, act, Critic(network, tensors) if network else None, embed=embed)


@dataclass(frozen=True)
class AgentFile:
    """A saved model. Like `SAC.load`, loading one runs the pickles inside it."""

    path: Path
    statistics: Path | None

    @classmethod
    def at(cls, path: Path, statistics: Path | None = None) -> Self:
        """Without `statistics`, look where RL Zoo and its hub copies keep them."""
        found = next((p for p in (path, path.with_name(f"{path.name}.zip")) if p.is_file()), None)
        if found is None or not zipfile.is_zipfile(found):
            raise BlastError(f"{path} is not a Stable-Baselines3 agent file")
        if statistics is None and (found.parent / "args.yml").exists():
            statistics = next(found.parent.glob("vec_normalize.pkl"), None)
        # RL Zoo trains into <env id>_<number>/ and describes the run in its <env id>/ folder.
        zoo = found.parent / found.parent.name.rpartition("_")[0]
        if statistics is None and zoo != found.parent and (zoo / "vecnormalize.pkl").exists():
            statistics = zoo / "vecnormalize.pkl"
        return cls(found.resolve(), statistics.resolve() if statistics else None)

    def _fields(self) -> dict[str, Any]:
        with explained(f"cannot load the agent {self.path}"), zipfile.ZipFile(self.path) as archive:
            return dict(json.loads(archive.read("data")))

    def acting_in(self, spaces: Spaces) -> Spaces:
        """`spaces` with this agent's actions, which SB3 also saves as text beside their pickle."""
        saved = self._fields().get("action_space") or {}
        if "n" in saved:
            return Spaces(
                parts=spaces.parts, frame_stack=spaces.frame_stack, action_count=saved["n"]
            )
        bounds = {
            f"action_{edge}": np.array(re.sub(r"[][]", " ", saved[edge]).split(), "f4").tolist()
            for edge in ("low", "high")
            if edge in saved
        }
        return spaces.updated(**bounds, action_count=0) if bounds else spaces

    def __call__(self, spaces: Spaces, device: str) -> Agent:
        with explained(f"cannot load the agent {self.path}"):
            return self.snapshot(spaces)(spaces, device)

    def snapshot(self, spaces: Spaces) -> AgentSnapshot:
        from stable_baselines3.common.save_util import load_from_zip_file

        with explained(f"cannot load the agent {self.path}"):
            # Old files hold Gym spaces and schedules that no longer load, and neither is needed.
            needed = {"policy_class", "policy_kwargs", "use_sde"}
            if spaces.keyed:
                needed.add("observation_space")
            skipped = dict.fromkeys(self._fields().keys() - needed)
            data, states, _ = load_from_zip_file(self.path, custom_objects=skipped, device="cpu")
            assert data is not None
            refuse_unsupported(data["policy_class"])
            kwargs = {k: v for k, v in data["policy_kwargs"].items() if k != "sde_net_arch"}
            weights: Any = states["policy"]
            seen, acted = gym_spaces(spaces)
            return AgentSnapshot(
                data["policy_class"],
                kwargs | ({"use_sde": True} if data.get("use_sde") else {}),
                {name: tensor.numpy() for name, tensor in weights.items()},
                Normalisation.read(self.statistics) if self.statistics else None,
                (data["observation_space"] or seen, acted),
            )
