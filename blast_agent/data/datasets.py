"""Datasets and replay buffers, live or saved, as columns in D4RL's layout."""

import pickle
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from blast_agent.data import tables
from blast_agent.data.exports import ExportedTask, exported_tasks, is_export
from blast_agent.data.layouts import columns_of, joined_episodes
from blast_agent.data.loading import MAX_VALUES, load_columns
from blast_agent.data.replay_buffers import buffer_columns
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.errors import BlastError, explained

_MAX_NPZ_BYTES = 4 * MAX_VALUES  # unpacked, at four bytes a value
_MINARI_COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")


@dataclass(frozen=True)
class Dataset:
    columns: dict[str, Any]
    spaces: Spaces | None = None  # when the source describes them
    tasks: Sequence[ExportedTask] = ()  # when the source is an export


def read_dataset(
    source: Any, trust_pickle: bool = False, scaled_actions: bool | None = None
) -> Dataset:
    """Read any source that docs/data.md lists. The other arguments are those of `Memory.add`."""
    is_path = isinstance(source, str | PathLike)
    what = str(source) if is_path else "the data"
    with explained(f"cannot read {what}"):
        if is_path and Path(source).suffix.lower() == ".pkl":
            source, is_path = _unpickled(Path(source).expanduser(), trust_pickle), False
        # Objects are known by their attributes, so that no library has to be imported.
        if hasattr(source, "optimize_memory_usage") and hasattr(source, "pos"):
            spaces = Spaces.of(source)
            return Dataset(buffer_columns(source, spaces, scaled_actions), spaces)
        if scaled_actions is not None:
            raise BlastError("scaled_actions applies only to an SB3 replay buffer")
        return _read_path(source) if is_path else _read_object(source, what)


def _read_object(source: Any, what: str) -> Dataset:
    if isinstance(source, Transitions):
        source = source.shared_columns()
    if isinstance(source, Mapping):
        return _from_mapping(source, what)
    if hasattr(source, "iterate_episodes"):
        return _from_minari(source)
    if hasattr(source, "transition_picker"):  # d3rlpy's ReplayBuffer and MDPDataset
        source = [_d3rlpy_episode(episode) for episode in source.episodes]
    if isinstance(source, list | tuple) and all(isinstance(part, Mapping) for part in source):
        return Dataset(joined_episodes(enumerate(source), what))
    if hasattr(source, "__arrow_c_stream__"):  # tables of pyarrow, pandas and Polars
        return Dataset(load_columns(tables.read_table(source, what), what))
    raise BlastError(f"cannot take transitions from a {type(source).__name__}")


def _from_mapping(source: Mapping[str, Any], what: str) -> Dataset:
    columns = columns_of(source, what)
    if not is_export(source):
        return Dataset(columns)
    described = getattr(source, "attrs", {}).get("spaces")
    spaces = Spaces.model_validate_json(described) if described else None
    return Dataset(columns, spaces, exported_tasks(source, len(columns["rewards"]), what))


def _read_path(source: str | PathLike[str]) -> Dataset:
    import h5py

    path = Path(source).expanduser()
    if str(source).startswith("minari:") and not path.exists():
        return _from_minari(_minari().load_dataset(str(source).removeprefix("minari:")))
    for folder in (path / "data", path):
        if (folder / "metadata.json").exists():
            return _from_minari(_minari().MinariDataset(folder))
    if not path.is_file():
        raise BlastError(f"{path} is not a file or a Minari dataset")
    # Minari knows this file's spaces, and decodes its images. Its other arrays need no library.
    is_minari = path.name == "main_data.hdf5" and path.with_name("metadata.json").exists()
    if is_minari and find_spec("minari"):
        return _from_minari(_minari().MinariDataset(path.parent))
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            return _from_mapping(file, str(path))
    if path.suffix.lower() == ".npz":
        return _read_npz(path)
    if path.suffix.lower() in tables.SUFFIXES:
        return Dataset(load_columns(tables.read_table(path, str(path)), str(path)))
    raise BlastError(f"{path} is not an HDF5, .npz, .csv, .tsv, .parquet or .pkl file")


def _unpickled(path: Path, trust_pickle: bool) -> Any:
    if not path.is_file():
        raise BlastError(f"{path} is not a file or a Minari dataset")
    if not trust_pickle:
        raise BlastError(
            f"{path} is a pickle, and loading it can run any code: "
            "if you trust it, pass --trust-pickle (trust_pickle=True)"
        )
    with path.open("rb") as file:
        return pickle.load(file)


@dataclass(frozen=True)
class _NpzEntry:
    """Read only if it is needed, since an extra array of objects cannot be without unpickling."""

    archive: Mapping[str, Array]
    name: str

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.archive[self.name], dtype)


def _read_npz(path: Path) -> Dataset:
    if not zipfile.is_zipfile(path):
        raise BlastError(f"{path} is damaged, or was not written by numpy.savez")
    with np.load(path) as archive:
        if sum(entry.file_size for entry in archive.zip.infolist()) > _MAX_NPZ_BYTES:
            raise BlastError(f"{path} unpacks to more than {_MAX_NPZ_BYTES:,} bytes")
        return _from_mapping({name: _NpzEntry(archive, name) for name in archive}, str(path))


def _minari() -> Any:
    try:
        import minari
    except ImportError:
        raise BlastError("Minari datasets need the extra: pip install minari") from None
    return minari


def _from_minari(dataset: Any) -> Dataset:
    spaces = Spaces.of(dataset)
    episodes = (
        (episode.id, {name: getattr(episode, name) for name in _MINARI_COLUMNS})
        for episode in dataset.iterate_episodes()
    )
    return Dataset(joined_episodes(episodes, "the Minari dataset"), spaces)


def _d3rlpy_episode(episode: Any) -> dict[str, Any]:
    """The parts of a tuple of observations get the keys that they have in d3rlpy's files."""
    columns = dict(episode.serialize())
    if isinstance(columns["observations"], list | tuple):
        columns["observations"] = {str(i): part for i, part in enumerate(columns["observations"])}
    return columns
