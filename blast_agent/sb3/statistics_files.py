"""Where a saved agent's `VecNormalize` statistics are, and whether it needs any."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from blast_agent.data.normalisation import Normalisation
from blast_agent.errors import BlastError, explained
from blast_agent.sb3.pickles import read_data


def _zoo_folders(agent_folder: Path) -> list[Path]:
    """The folders in which RL Zoo may have put the settings of the agents in `agent_folder`."""
    # Its copies on the Hugging Face Hub keep everything in one folder.
    found = [agent_folder] if (agent_folder / "args.yml").exists() else []
    # It trains into <env id>_<number>[_<uuid>]/, and uses the subfolder <env id>/.
    for marker in ("vecnormalize.pkl", "config.yml"):
        for file in sorted(agent_folder.glob(f"*/{marker}")):
            named_alike = agent_folder.name.startswith(f"{file.parent.name}_")
            if named_alike or (agent_folder / f"{file.parent.name}.zip").exists():
                found.append(file.parent)
    return found


def find_statistics(agent: Path) -> Path | None:
    """The file that SB3's `CheckpointCallback` or RL Zoo saved with the `.zip` file `agent`."""
    candidates = []
    for folder in (agent.parent.resolve(), agent.resolve().parent):  # they differ for a link
        if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", agent.stem):
            candidates.append(folder / f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl")
        for zoo_folder in _zoo_folders(folder):
            candidates += [zoo_folder / "vec_normalize.pkl", zoo_folder / "vecnormalize.pkl"]
    return next((file for file in candidates if file.is_file()), None)


def read_statistics(path: Path) -> Normalisation | None:
    """From a file that `VecNormalize.save` wrote; None if observations were not normalised."""
    with explained(f"cannot read VecNormalize statistics from {path}"), path.open("rb") as file:
        return Normalisation.of(read_data(file))


def zoo_config_normalises(agent: Path) -> bool:
    """Whether RL Zoo's settings for the `.zip` file `agent` say to normalise observations."""
    for folder in _zoo_folders(agent.parent.resolve()):
        config = folder / "config.yml"
        text = config.read_text(errors="replace").lower() if config.is_file() else ""
        setting = re.search(r"- normalize\s+- (.*)", text)
        if setting and setting[1].strip() != "false" and not re.search(r"norm_obs\W+false", text):
            return True
    return False


def _part_was_normalised(seen: Any, original: Any, box: Any, off_policy: bool) -> bool:
    if not (isinstance(seen, np.ndarray) and isinstance(original, np.ndarray)):
        return False
    if seen.dtype != np.float32 or np.array_equal(seen, original):  # `VecNormalize` gives float32
        return False
    if not off_policy or original.dtype != seen.dtype:
        return True
    # Without `VecNormalize`, an off-policy model keeps its last observation but one as the
    # original. So the two differ anyway, and only a value that cannot be observed tells.
    if getattr(box, "shape", None) != seen.shape[1:]:
        return False
    original_fits = np.all((box.low <= original) & (original <= box.high))
    margin = 1e-3 * np.abs(seen)  # simulators overshoot their bounds by rounding
    seen_fits = np.all((box.low <= seen + margin) & (seen - margin <= box.high))
    return bool(original_fits and not seen_fits)


def was_normalised(
    seen: Any, original: Any, boxes: Mapping[str | None, Any], off_policy: bool
) -> bool:
    """Whether a model's `_last_obs` and `_last_original_obs` show that it used `VecNormalize`.

    `boxes` has the observation space of each key, or of the one key None.
    """
    if not (isinstance(seen, dict) and isinstance(original, dict)):
        seen, original = {None: seen}, {None: original}
    return any(
        _part_was_normalised(seen[key], original.get(key), boxes.get(key), off_policy)
        for key in seen
    )


def missing_statistics(agent: str) -> BlastError:
    return BlastError(
        f"{agent} was trained under VecNormalize, and its statistics are missing: give the file "
        "that VecNormalize.save wrote as --vec-normalize or vec_normalize=. If its observations "
        "were not normalised, pass the model itself, loaded with its environment"
    )
