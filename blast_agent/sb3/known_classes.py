"""The classes that a run folder or an agent's file may name without being trusted."""

from importlib import import_module

_MODULES = {
    *(f"stable_baselines3.{name}.policies" for name in ("common", "sac", "td3", "dqn")),
    *(f"sb3_contrib.{name}.policies" for name in ("tqc", "qrdqn", "crossq", "ars")),
    *(f"sb3_contrib.common.{name}.policies" for name in ("maskable", "recurrent")),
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
