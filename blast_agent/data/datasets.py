"""Datasets and replay buffers, live or saved, as columns in D4RL's layout."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from blast_agent.data.columns import MAX_VALUES, load_columns
from blast_agent.data.rings import unrolled
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions, each, length, nested_columns, rows_of
from blast_agent.errors import BlastError, explained

_MAX_NPZ_BYTES = 4 * MAX_VALUES  # unpacked, at four bytes a value


@dataclass(frozen=True)
class Dataset:
    columns: dict[str, Any]
    spaces: Spaces | None = None  # when the source describes them


def read_dataset(source: Any, trust_pickle: bool = False) -> Dataset:
    """Read a path, a mapping of arrays, `Transitions`, a Minari dataset or an SB3 replay buffer."""
    if isinstance(source, str | PathLike):
        with explained(f"cannot read {source}"):
            return _read_path(source, trust_pickle)
    if isinstance(source, Transitions):
        source = source.columns()
    if isinstance(source, Mapping):
        with explained("cannot read the arrays"):
            return Dataset(load_columns(source, "the data"))
    # Known by their attributes, so that neither library has to be imported.
    if hasattr(source, "iterate_episodes"):
        return _from_minari(source)
    if hasattr(source, "optimize_memory_usage") and hasattr(source, "pos"):
        return _from_replay_buffer(source)
    raise BlastError(f"cannot take transitions from a {type(source).__name__}")


def _read_path(source: str | PathLike[str], trust_pickle: bool) -> Dataset:
    import h5py

    path = Path(source).expanduser()
    if str(source).startswith("minari:") or (path / "data" / "metadata.json").exists():
        try:
            import minari
        except ImportError:
            raise BlastError("Minari datasets need the extra: pip install minari") from None
        if path.exists():
            return _from_minari(minari.MinariDataset(path / "data"))
        return _from_minari(minari.load_dataset(str(source).removeprefix("minari:")))
    if not path.is_file():
        raise BlastError(f"{path} is not a file or a Minari dataset")
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            return Dataset(load_columns(file, str(path)))
    if path.suffix.lower() == ".npz":
        return _read_npz(path)
    if path.suffix.lower() != ".pkl":
        raise BlastError(f"{path} is not an HDF5, .npz or .pkl file")
    if not trust_pickle:
        raise BlastError(
            f"{path} is a pickle, and loading it can run any code: "
            "if you trust it, pass --trust-pickle (trust_pickle=True)"
        )
    with path.open("rb") as file:
        return read_dataset(pickle.load(file))


def _read_npz(path: Path) -> Dataset:
    with np.load(path) as archive:
        if sum(entry.file_size for entry in archive.zip.infolist()) > _MAX_NPZ_BYTES:
            raise BlastError(f"{path} unpacks to more than {_MAX_NPZ_BYTES:,} bytes")
        # Entries that are not plain arrays (`infos`, say) would need unpickling.
        arrays = {key: archive[key] for key in archive if not key.startswith(("info", "meta"))}
    return Dataset(load_columns(nested_columns(arrays), str(path)))


def _from_minari(dataset: Any) -> Dataset:
    spaces = Spaces.of(dataset)
    episodes = []
    for episode in dataset.iterate_episodes():
        observations = episode.observations
        index = np.arange(len(episode.rewards))
        last = length(observations) - 1  # some datasets lack each episode's final observation
        episodes.append(
            {
                "observations": rows_of(observations, index),
                "next_observations": rows_of(observations, np.minimum(index + 1, last)),
                "next_observed": index < last,
                "actions": episode.actions,
                "rewards": episode.rewards,
                "terminals": episode.terminations,
                "timeouts": episode.truncations,
                "breaks": index == 0,
            }
        )
    if not episodes:
        raise BlastError("the Minari dataset has no episodes")
    columns = each(lambda *arrays: np.concatenate(arrays), *episodes)
    return Dataset(load_columns(columns, "the Minari dataset"), spaces)


def _from_replay_buffer(buffer: Any) -> Dataset:
    spaces = Spaces.of(buffer)
    if not buffer.handle_timeout_termination:
        raise BlastError(
            "this replay buffer does not tell time limits from terminal states "
            "(handle_timeout_termination=False); record with BlastCallback instead"
        )
    names = ("observations", "actions", "rewards", "dones", "next_observations", "timeouts")
    rings = {name: getattr(buffer, name) for name in names}
    columns = unrolled(rings, buffer.pos, buffer.full)
    columns["timeouts"] = columns["timeouts"] > 0
    columns["terminals"] = (columns.pop("dones") > 0) & ~columns["timeouts"]
    if not spaces.discrete:  # SB3 stores continuous actions scaled to [-1, 1]
        columns["actions"] = spaces.decode_actions(columns["actions"])
    # Each environment's rows are one run. In a full buffer, a run may begin in mid-episode.
    run_starts: Array = np.arange(len(columns["rewards"])) % max(buffer.size(), 1) == 0
    columns["breaks"] = run_starts
    columns["fragment_starts"] = run_starts & buffer.full
    return Dataset(load_columns(columns, "the replay buffer"), spaces)
