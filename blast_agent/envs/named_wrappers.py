"""Wrappers that are given by name, as in RL Zoo's configs."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, JsonValue

from blast_agent.errors import BlastError, explained
from blast_agent.user_code import load_named

if TYPE_CHECKING:
    import gymnasium


def _checked(value: Any) -> Any:
    """One wrapper may stand for a list of one."""
    wrappers = value if isinstance(value, list | tuple) else [value]
    for wrapper in wrappers:
        has_arguments = isinstance(wrapper, dict) and len(wrapper) == 1
        if not (isinstance(wrapper, str) or (has_arguments and _is_named(wrapper))):
            raise ValueError(
                f'write a wrapper as "module.Name" or {{ "module.Name" = {{ key = value }} }}, '
                f"with the name in quotes, not as {wrapper!r}"
            )
    return wrappers


def _is_named(wrapper: dict[str, Any]) -> bool:
    """Without quotes, TOML takes the dots of a name for nested tables."""
    ((name, arguments),) = wrapper.items()
    return "." in name and isinstance(arguments, dict)


Wrappers = Annotated[tuple[str | dict[str, dict[str, JsonValue]], ...], BeforeValidator(_checked)]


def _names_and_arguments(wrappers: Wrappers) -> Iterator[tuple[str, dict[str, Any]]]:
    for wrapper in wrappers:
        yield from ({wrapper: {}} if isinstance(wrapper, str) else wrapper).items()


def wrapped(env: gymnasium.Env[Any, Any], wrappers: Wrappers) -> gymnasium.Env[Any, Any]:
    """This imports and runs whatever `wrappers` name."""
    import gymnasium

    for name, arguments in _names_and_arguments(wrappers):
        with explained(f"cannot apply the wrapper {name}"):
            env = load_named(name)(env, **arguments)
        if not isinstance(env, gymnasium.Env):
            raise BlastError(f"the wrapper {name} gives no Gymnasium environment")
    return env


def are_at_hand(wrappers: Wrappers) -> bool:
    """Whether each is a wrapper class of a module that is imported already, and names no path."""
    import gymnasium

    for name, arguments in _names_and_arguments(wrappers):
        module, _, attribute = name.replace(":", ".").rpartition(".")
        # `vars` has no lazy attribute, whose use would import something.
        found = vars(sys.modules[module]).get(attribute) if sys.modules.get(module) else None
        is_wrapper = isinstance(found, type) and issubclass(found, gymnasium.Wrapper)
        if not is_wrapper or ".py:" in name or "/" in json.dumps(arguments):
            return False
    return True
