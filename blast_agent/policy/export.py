"""Export of the memory policy and the global buffer, to files that load without this package."""

import io
import json
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from blast_agent.data.spaces import Part, Spaces
from blast_agent.data.transitions import Array, Transitions, flat_columns
from blast_agent.errors import BlastError, unknown
from blast_agent.policy.memory_policy import MemoryPolicy

if TYPE_CHECKING:
    import torch

FILES = {"onnx": "policy.onnx", "torch": "policy.pt2", "hdf5": "buffer.hdf5", "sb3": "model.zip"}
USUAL_FORMATS = ("onnx", "torch", "hdf5")
MANIFEST = "manifest.json"
_EXAMPLE_BATCH_SIZE = 2  # torch.export would treat a size of 1 as fixed


@dataclass(frozen=True)
class Buffer:
    """The global buffer, with what `add` needs to restore its tasks."""

    spaces: Spaces
    rows: Mapping[str, Transitions]  # by task
    records: Sequence[Mapping[str, Any]]  # as JSON, in the same order


def check_request(formats: Sequence[str], out: Path) -> None:
    """Refuse unknown formats, missing packages and a folder that already holds an export."""
    for name in formats:
        if name not in FILES:
            raise BlastError(unknown("format", name, FILES))
    if not formats:
        raise BlastError(f"give at least one format of {', '.join(FILES)}")
    if "onnx" in formats and not find_spec("onnxscript"):
        raise BlastError("ONNX needs `pip install onnx onnxscript`; or ask for formats torch,hdf5")
    for file in (MANIFEST, *FILES.values()):
        if os.path.lexists(out / file):
            raise BlastError(f"{out / file} already exists: export to another folder")


def _input_name(part: Part) -> str:
    return "observation" if part.key is None else f"observation.{part.key}"


def describe_policy(policy: MemoryPolicy) -> dict[str, Any]:
    """The manifest's description of the exported policy's inputs and outputs."""
    spaces = policy.spaces
    state = {"shape": ["batch", policy.state_size], "dtype": "float32"}
    action = {"shape": ["batch", *spaces.action_shape], "dtype": spaces.action_dtype}
    observations = [
        {"name": _input_name(part), "shape": ["batch", *part.shape], "dtype": part.dtype}
        for part in spaces.parts
    ]
    inputs = [*observations, {"name": "state", **state}]
    if policy.takes_masks:
        shape = ["batch", spaces.action_size]
        inputs.append({"name": "action_masks", "shape": shape, "dtype": "bool"})
    return {
        "policy_id": policy.id,
        "tasks": list(policy.tasks),
        "context": policy.context,
        "task": policy.task,
        "frame_stack": spaces.frame_stack,
        "inputs": inputs,
        "outputs": [{"name": "action", **action}, {"name": "next_state", **state}],
        "initial_state": [0.0] * policy.state_size,
        "novelty_column": policy.state_size - 1 if policy.measures_novelty else None,
    }


def write_all(
    out: Path,
    formats: Sequence[str],
    policy: MemoryPolicy | None,
    buffer: Buffer | None,
    sb3_model: bytes | None,
) -> dict[str, Any]:
    """Write what is given into the folder `out`, with the manifest, which is also returned."""
    manifest: dict[str, Any] = {"files": {name: FILES[name] for name in formats}}
    if sb3_model:
        (out / FILES["sb3"]).write_bytes(sb3_model)
        assert policy is not None
        algorithm = sb3_algorithm(policy.spaces)
        manifest |= {"policy_id": policy.id, "task": policy.task, "sb3_algorithm": algorithm}
    if policy and {"onnx", "torch"} & {*formats}:
        _write_policy(policy, formats, out)
        manifest |= describe_policy(policy)
    if buffer:
        _write_buffer(buffer, out)
    (out / MANIFEST).write_text(json.dumps(manifest, indent=2))
    return manifest


def sb3_algorithm(spaces: Spaces) -> str:
    """The class of stock SB3 that loads an export with these actions."""
    if spaces.action_choices:
        return "PPO"
    return "DQN" if spaces.discrete else "SAC"


def _write_policy(policy: MemoryPolicy, formats: Sequence[str], out: Path) -> None:
    """Write the policy into the folder `out`, as `torch`, `onnx` or both."""
    import torch

    program = _trace(policy)
    if "torch" in formats:
        content = io.BytesIO()  # torch's own writer aborts the process if the disk is full
        torch.export.save(program, content)
        (out / FILES["torch"]).write_bytes(content.getbuffer())
    if "onnx" in formats:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                program,
                f=out / FILES["onnx"],
                input_names=[one["name"] for one in describe_policy(policy)["inputs"]],
                output_names=["action", "next_state"],
                dynamo=True,
                external_data=False,
                verbose=False,
            )


def _trace(policy: MemoryPolicy) -> torch.export.ExportedProgram:
    """Trace the policy's own `step`, so that the export does the same arithmetic."""
    import torch

    parts = policy.spaces.parts

    def as_observations(arrays: Sequence[Any]) -> Any:
        if not policy.spaces.keyed:
            return arrays[0]
        return {part.key: array for part, array in zip(parts, arrays, strict=True)}

    class Program(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            for name, array in policy.arrays.items():
                self.register_buffer(name, torch.tensor(array))

        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            observations, (state, *masks) = inputs[: len(parts)], inputs[len(parts) :]
            torch_policy = replace(policy, arrays=dict(self.named_buffers()))
            return torch_policy.step(as_observations(observations), state, torch, *masks)

    examples = [
        np.zeros((_EXAMPLE_BATCH_SIZE, *one["shape"][1:]), one["dtype"])
        for one in describe_policy(policy)["inputs"]
    ]
    policy.predict(as_observations(examples[: len(parts)]))  # fills the spaces' caches first

    inputs = tuple(torch.from_numpy(array) for array in examples)
    batch = torch.export.Dim("batch")
    input_shapes = tuple({0: batch} for _ in inputs)
    # `forward` has one parameter, `*inputs`, hence the outer tuple.
    return torch.export.export(Program().eval(), inputs, dynamic_shapes=(input_shapes,))


def _write_buffer(buffer: Buffer, out: Path) -> None:
    """Write the rows as HDF5 in D4RL's layout, with this package's other columns beside it."""
    import h5py

    tasks = buffer.rows
    rows = Transitions.concatenate(list(tasks.values()))
    sizes = [len(task_rows) for task_rows in tasks.values()]
    task_ids = np.repeat(np.arange(len(tasks), dtype=np.int32), sizes)
    extra_columns = {"timeouts": _timeouts(rows, task_ids), "task_ids": task_ids}
    columns = flat_columns(rows.shared_columns() | extra_columns)
    del columns["probe_actions"]  # tasks differ in their number of probes, so each has its array
    for number, task_rows in enumerate(tasks.values()):
        if task_rows.probe_actions.size:
            columns[f"probe_actions/{number}"] = task_rows.probe_actions
    # Through a Python file, so that a full disk raises a plain `OSError`.
    with (out / FILES["hdf5"]).open("x+b") as stream, h5py.File(stream, "w") as file:
        file.attrs["tasks"] = json.dumps(list(tasks))
        file.attrs["records"] = json.dumps(buffer.records)
        file.attrs["spaces"] = buffer.spaces.model_dump_json()
        for name, array in columns.items():
            file.create_dataset(name, data=array)


def _timeouts(rows: Transitions, task_ids: Array) -> Array:
    """Flag the rows that are neither terminal nor followed by their next step.

    D4RL's readers take each next observation from the next row, except after a timeout.
    """
    same_episode = (np.diff(task_ids) == 0) & (np.diff(rows.episodes) == 0)
    has_next_step = np.append(same_episode & (np.diff(rows.steps) == 1), False)
    return np.asarray(~has_next_step & ~rows.terminals)
