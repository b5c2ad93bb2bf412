"""Pickling a user's environment with all of its state."""

import copyreg
import csv
import io
import os
from pathlib import Path
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle

from blast_agent.envs.vectorised import is_a

_CSV_WRITER = type(csv.writer(io.StringIO()))


def _set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def _construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kind(*args, **kwargs)


def _is_open_for_writing(value: Any) -> bool:
    is_file = isinstance(value, io.TextIOWrapper | io.BufferedWriter)
    return is_file and not value.closed and value.writable()


def _discarding_file(text: bool) -> Any:
    return Path(os.devnull).open("w" if text else "wb")


def _discarding_csv_writer() -> Any:
    return csv.writer(_discarding_file(text=True))


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _with_attributes(make: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    return make, arguments, attributes, None, None, _set_attributes


def _unconstructed(value: Any, attributes: dict[str, Any]) -> Any:
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return _with_attributes(new, (type(value),), attributes)


class _WholeStatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):  # it would keep only its constructor's arguments
            attributes = {name: one for name, one in vars(value).items() if _can_pickle(one)}
            if len(attributes) == len(vars(value)):
                return _unconstructed(value, attributes)
            # The constructor makes the rest, such as a Box2D world or a window.
            arguments = (type(value), value._ezpickle_args, value._ezpickle_kwargs)
            return _with_attributes(_construct, arguments, attributes)
        if is_a(value, "VecEnvWrapper"):  # `VecNormalize` would leave out its environment
            # Only the names of these are used, and some of their values cannot be pickled.
            names = dict.fromkeys(value.class_attributes)
            return _unconstructed(value, vars(value) | {"class_attributes": names})
        if _is_open_for_writing(value):
            return _discarding_file, (isinstance(value, io.TextIOWrapper),)
        if isinstance(value, _CSV_WRITER):
            return _discarding_csv_writer, ()

        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            # Given the id by which it tracks a script's class, cloudpickle would load the copy
            # over that very class, and cut its methods off from the script's variables.
            make, (*description, _tracking_id, extra), *rest = reduced
            return make, (*description, None, extra), *rest
        return reduced


def pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _WholeStatePickler(file).dump(value)
    return file.getvalue()
