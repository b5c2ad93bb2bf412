"""What a user's process has set that decides which environment a function makes."""

import os
import pickle
import site
import sys
import sysconfig
import uuid
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, Self

import gymnasium
import numpy as np

from blast_agent.envs.copying import pickled

_THIS_PROCESS = uuid.uuid4().hex
_MAX_ITEMS = 1000  # a larger collection or array is data, and not a setting
_MAX_DEPTH = 6
_SCALARS = (type(None), int, float, str, PurePath, Enum, np.generic)
_WORKERS_OWN_VARIABLES = (
    "_NUM_THREADS",
    "_MAXIMUM_THREADS",
    "CUDA_VISIBLE_DEVICES",
)  # endings of their names

# In a worker, the id of the state that each module was last set from. Setting it for each copy
# of an environment would undo what the other copies keep there, such as the next free port.
_last_restored: dict[str, str] = {}


@cache
def is_users_own(file: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    libraries.append(str(Path(__file__).parent.parent))
    return not any(Path(file).is_relative_to(library) for library in libraries)


def is_setting(value: Any, depth: int = 0) -> bool:
    if isinstance(value, _SCALARS):
        return True
    if isinstance(value, np.ndarray):
        return value.size <= _MAX_ITEMS
    if isinstance(value, Namespace | SimpleNamespace) or is_dataclass(type(value)):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict):
        value = list(value.items())
    if not isinstance(value, list | tuple | set) or len(value) > _MAX_ITEMS or depth > _MAX_DEPTH:
        return False
    return all(is_setting(item, depth + 1) for item in value)


def _owners(module: Any) -> dict[str, Any]:
    """The module under the name "", and the classes that it defines."""
    classes = {
        name: value
        for name, value in list(vars(module).items())
        if isinstance(value, type) and value.__module__ == module.__name__
    }
    return {"": module} | {n: kind for n, kind in classes.items() if not issubclass(kind, Enum)}


def _module_settings() -> dict[str, dict[tuple[str, str], bytes]]:
    """For each of the user's own modules, its plain variables and those of its classes."""
    found: dict[str, dict[tuple[str, str], bytes]] = {}
    for module_name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if module_name == "__main__" or not (isinstance(file, str) and is_users_own(file)):
            continue  # a script's functions are pickled with the variables that they use
        settings = found[module_name] = {}
        for owner_name, owner in _owners(module).items():
            for name, value in list(vars(owner).items()):
                if not name.startswith("__") and is_setting(value):
                    with suppress(Exception):  # then the worker's own import has to do
                        settings[owner_name, name] = pickle.dumps(value)
    return found


def _own_registrations() -> tuple[bytes, ...]:
    """The ids that this process has added to Gymnasium's registry, which a worker lacks."""
    found = []
    for spec in list(gymnasium.registry.values()):
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("gymnasium."):
            continue
        with suppress(Exception):  # if it is needed after all, making the environment says so
            found.append(pickled(spec))
    return tuple(found)


def _assign(owner: Any, name: str, value: Any) -> None:
    current = vars(owner).get(name)
    if isinstance(current, dict) and isinstance(value, dict):  # others may hold on to it
        current.clear()
        current.update(value)
    else:
        setattr(owner, name, value)


@dataclass(frozen=True)
class ProcessState:
    """Restoring it does nothing in the process that it came from."""

    process: str
    directory: str
    import_paths: tuple[str, ...]
    variables: Mapping[str, str]
    registrations: tuple[bytes, ...]
    module_settings: Mapping[str, Mapping[tuple[str, str], bytes]]
    id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)

    @classmethod
    def now(cls) -> Self:
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.endswith(_WORKERS_OWN_VARIABLES)
        }
        places = str(Path.cwd()), tuple(sys.path)
        return cls(_THIS_PROCESS, *places, variables, _own_registrations(), _module_settings())

    def for_other_machines(self) -> Self:
        """They have their own paths, and environment variables often hold secrets."""
        return replace(self, directory=os.curdir, import_paths=(), variables={})

    def restore(self) -> None:
        if self.process == _THIS_PROCESS:
            return
        with suppress(FileNotFoundError):  # it has been deleted since
            os.chdir(self.directory)
        sys.path += [path for path in self.import_paths if path not in sys.path]
        os.environ.update(self.variables)
        for registration in self.registrations:
            with suppress(Exception):  # as when it was pickled
                spec = pickle.loads(registration)
                gymnasium.registry[spec.id] = spec

    def restore_modules(self) -> set[str]:
        """Set the variables of the user's modules that are imported by now, and name those."""
        if self.process == _THIS_PROCESS:
            return set()
        imported = self.module_settings.keys() & sys.modules.keys()
        for module_name in imported:
            if _last_restored.get(module_name) == self.id:
                continue
            _last_restored[module_name] = self.id
            owners = _owners(sys.modules[module_name])
            for (owner_name, name), value in self.module_settings[module_name].items():
                with suppress(Exception):  # its class may be in the user's script
                    _assign(owners[owner_name], name, pickle.loads(value))
        return imported
