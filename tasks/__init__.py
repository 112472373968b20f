"""Tasks: from a catalogue, from your own definition, or cut from a network."""

from ansorlite.tasks.catalogue import (
    attention,
    conv2d,
    group_norm,
    layer_norm,
    matmul,
    packed_matmul,
    quantized_conv2d,
    quantized_matmul,
    softmax,
)
from ansorlite.tasks.task import Task, define
from ansorlite.tasks.workloads import register

__all__ = [
    "Task",
    "attention",
    "conv2d",
    "define",
    "group_norm",
    "layer_norm",
    "matmul",
    "packed_matmul",
    "quantized_conv2d",
    "quantized_matmul",
    "register",
    "softmax",
]
