"""Where networks run, and the number format of their hidden layers."""

from typing import TYPE_CHECKING, get_args

from blast_agent.errors import BlastError, unknown
from blast_agent.recipe import Precision

if TYPE_CHECKING:
    import torch


def hidden_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` means bf16 on a CPU with native bf16, where it is faster, and fp32 elsewhere."""
    import torch

    if precision not in get_args(Precision):
        raise BlastError(unknown("precision", precision, get_args(Precision)))
    if precision == "auto":
        native_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return torch.bfloat16 if native_bf16 else torch.float32
    return torch.bfloat16 if precision == "bf16" else torch.float32


def require_device(name: str) -> None:
    """Refuse a GPU that torch cannot use."""
    if name == "cpu":
        return  # without the seconds that importing torch takes
    import torch

    device = torch.device(name)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise BlastError(f"device {name} is not available to this build of PyTorch")
