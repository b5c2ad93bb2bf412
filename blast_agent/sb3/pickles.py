"""Reading the arrays and plain values of a pickle, without running or importing what it names."""

import pickle
from typing import IO, Any, Self

# All that a pickle needs of NumPy to rebuild arrays and scalars, and where NumPy 2 has it.
_NUMPY_MODULES = {
    "_reconstruct": "numpy._core.multiarray",
    "scalar": "numpy._core.multiarray",
    "_frombuffer": "numpy._core.numeric",
    "ndarray": "numpy",
    "dtype": "numpy",
}


class Placeholder:
    """Takes the place of each other class or function. Its `__module__` and `__name__` are theirs.

    An instance only holds the `arguments` that it was made with, and its attributes.
    """

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __call__(self, *arguments: Any) -> Placeholder:
        return Placeholder(*arguments)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in _NUMPY_MODULES:
            return super().find_class(_NUMPY_MODULES[name], name)
        if name == "OrderedDict":
            return dict
        return type(name, (Placeholder,), {"__module__": module})


def read_data(file: IO[bytes]) -> Any:
    """It also reads pickles whose classes are not installed, such as the old Gym's spaces."""
    return _DataOnly(file).load()
