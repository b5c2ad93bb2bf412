"""The classes that a run folder or an agent's file may name without being trusted."""

from importlib import import_module

from blast_agent.errors import BlastError

_MODULES = {
    *(f"stable_baselines3.{name}.policies" for name in ("common", "sac", "td3", "dqn")),
    *(f"sb3_contrib.{name}.policies" for name in ("tqc", "qrdqn", "crossq", "ars")),
    "stable_baselines3.common.torch_layers",
    "blast_agent.sb3.crossq_policy",
    "torch.nn.modules.activation",
}
_IDENTITY = ("torch.nn.modules.linear", "Identity")  # the one activation that lives elsewhere


def is_known(module: str, name: str) -> bool:
    return module in _MODULES or (module, name) == _IDENTITY


def known_class(module: str, name: str) -> type | None:
    """One of SB3's policies and feature extractors or torch's activations, or else None."""
    if not is_known(module, name):
        return None
    found = getattr(import_module(module), name, None)
    if isinstance(found, type) and is_known(found.__module__, found.__name__):
        return found
    return None


def refuse_unsupported(policy_class: type) -> None:
    """Refuse sb3-contrib's policies that need more than an observation in order to act."""
    for base in policy_class.__mro__:
        for kind in ("Recurrent", "Maskable"):
            if base.__name__.startswith(kind):
                raise BlastError(f"{kind.lower()} policies ({base.__name__}) are not supported")
