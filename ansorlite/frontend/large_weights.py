"""Large weights, which are held in arrays outside their model's protobuf message.

Protobuf copies a field whenever it is set or read, and cannot write a message of over 2 GB. So such
a weight's message holds only a key, which survives any copy of the message. The key leads to the
array for as long as something else holds that array.
"""

from __future__ import annotations

import math
import uuid
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx

Array = np.ndarray[Any, Any]

_LEAST_BYTES = 1 << 16
_KEY = "ansorlite.array"

_arrays: WeakValueDictionary[str, Array] = WeakValueDictionary()


def is_large(tensor: onnx.TensorProto, size: int) -> bool:
    """Whether `size` bytes are enough to hold apart, and are the tensor's elements, unpacked."""
    if size < _LEAST_BYTES or tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return False
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    is_plain = not dtype.hasobject and min(tensor.dims, default=0) > 0
    return is_plain and size == math.prod(tensor.dims) * dtype.itemsize


def hold_apart(tensor: onnx.TensorProto, content: bytes | Array) -> Array:
    """Make the tensor refer to an array over these bytes, which the caller must keep."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    array = _arrays[key := uuid.uuid4().hex] = np.frombuffer(content, dtype).reshape(tensor.dims)
    array.flags.writeable = False
    forget_content(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key=_KEY, value=key)
    return array


def held_array(tensor: onnx.TensorProto) -> Array | None:
    return next((_arrays.get(x.value) for x in tensor.external_data if x.key == _KEY), None)


def embed_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Copy the weights that are held apart into the model, so that other programs can read it."""
    for tensor in model.graph.initializer:
        if (array := held_array(tensor)) is not None:
            forget_content(tensor)
            tensor.raw_data = array.tobytes()
    return model


def forget_content(tensor: onnx.TensorProto) -> None:
    """Clear a tensor's raw bytes, and any place where they are stored."""
    tensor.ClearField("raw_data")
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
