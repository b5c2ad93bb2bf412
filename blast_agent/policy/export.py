"""The memory policy and the global buffer, in forms that need nothing of this package."""

import json
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from blast_agent.data.spaces import Part
from blast_agent.data.transitions import Transitions, flat_columns
from blast_agent.errors import BlastError, unknown
from blast_agent.policy.memory_policy import MemoryPolicy

FILES = {"onnx": "policy.onnx", "torch": "policy.pt2", "hdf5": "buffer.hdf5"}
MANIFEST = "manifest.json"


def check_request(formats: Sequence[str], out: Path) -> None:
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
    spaces = policy.spaces
    state = {"shape": ["batch", policy.state_size], "dtype": "float32"}
    action = {"shape": ["batch", *spaces.action_shape], "dtype": spaces.action_dtype}
    observations = [
        {"name": _input_name(part), "shape": ["batch", *part.shape], "dtype": part.dtype}
        for part in spaces.parts
    ]
    return {
        "policy_id": policy.id,
        "tasks": list(policy.tasks),
        "context": policy.context,
        "task": policy.task,
        "frame_stack": spaces.frame_stack,
        "inputs": [*observations, {"name": "state", **state}],
        "outputs": [{"name": "action", **action}, {"name": "next_state", **state}],
        "initial_state": [0.0] * policy.state_size,
    }


def write_policy(policy: MemoryPolicy, formats: Sequence[str], out: Path) -> None:
    """Traces the policy's own `step`, so the exported arithmetic is the original's."""
    import torch

    parts = policy.spaces.parts

    def observations(arrays: Sequence[Any]) -> Any:
        keyed = {part.key: array for part, array in zip(parts, arrays, strict=True)}
        return keyed if policy.spaces.keyed else arrays[0]

    class Program(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            for name, array in policy.arrays.items():
                self.register_buffer(name, torch.tensor(array))

        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            on_torch = replace(policy, arrays=dict(self.named_buffers()))
            return on_torch.step(observations(inputs[:-1]), inputs[-1], torch)

    examples = [np.zeros((2, *part.shape), part.dtype) for part in parts]
    inputs = tuple(map(torch.from_numpy, [*examples, np.zeros((2, policy.state_size), "f4")]))
    policy.predict(observations(examples))  # fills the spaces' caches before tracing
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        Program().eval(), inputs, dynamic_shapes=((batch,) * len(inputs),)
    )
    if "torch" in formats:
        torch.export.save(program, out / FILES["torch"])
    if "onnx" in formats:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                program,
                f=out / FILES["onnx"],
                input_names=[*map(_input_name, parts), "state"],
                output_names=["action", "next_state"],
                dynamo=True,
                external_data=False,
                verbose=False,
            )


def write_buffer(tasks: Mapping[str, Transitions], out: Path) -> None:
    """D4RL's layout, with every column of ours beside it."""
    import h5py

    rows = Transitions.concatenate(list(tasks.values()))
    task_ids = np.repeat(np.arange(len(tasks), dtype=np.int32), [len(r) for r in tasks.values()])
    follows = (np.diff(task_ids) == 0) & (np.diff(rows.episodes) == 0) & (np.diff(rows.steps) == 1)
    # Readers that take the next observation from the next row must be told where they may not.
    timeouts = ~np.append(follows, False) & ~rows.terminals
    columns = flat_columns(rows.columns() | {"timeouts": timeouts, "task_ids": task_ids})
    del columns["probe_actions"]  # their states are known only to the run folder
    with h5py.File(out / FILES["hdf5"], "x") as file:
        file.attrs["tasks"] = json.dumps(list(tasks))
        for name, array in columns.items():
            file.create_dataset(name, data=array)
