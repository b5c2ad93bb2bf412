"""Offline training of the memory policy."""

from importlib import import_module

import torch

# Importing d3rlpy turns on TF32, whose mantissa is FP16's and would blank `quantization`'s scores.
_precision = torch.get_float32_matmul_precision()
import_module("d3rlpy")
torch.set_float32_matmul_precision(_precision)
