"""Floats as numpy arrays. numpy lacks bfloat16, and ml_dtypes takes over a second to import.

numpy itself is imported only when a block is computed: a plain conversion never pays for it.
"""

from typing import Any

from shardmill_workers.formats.dtypes import BFLOAT16, DType
from shardmill_workers.storage import Buffer

INFINITY_BITS = {
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float32": 0x7F80 << 16,
    "float64": 0x7FF0 << 48,
}
_BFLOAT16_NAN = 0x7FC0


def decode(data: Buffer, dtype: DType) -> Any:
    """bfloat16 is the upper half of a float32, and comes back as one."""
    import numpy as np

    if dtype != BFLOAT16:
        return np.frombuffer(data, dtype.name)
    return np.left_shift(np.frombuffer(data, "uint16"), 16, dtype="uint32").view("float32")


def encode(values: Any, dtype: DType) -> memoryview:
    """Round to the nearest even, and by way of float32, as torch does."""
    import numpy as np

    with np.errstate(all="ignore"):
        values = values if dtype.size == 8 else values.astype("float32", copy=False)
        if dtype != BFLOAT16:
            return memoryview(values.astype(dtype.name, copy=False).view("uint8"))
    bits = values.view("uint32")
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    halves = rounded.astype("uint16")
    halves[np.isnan(values)] = _BFLOAT16_NAN
    return memoryview(halves.view("uint8"))


def magnitudes(data: Buffer, dtype: DType) -> Any:
    """Each value's bits without the sign, which order as the values do, with NaN above all."""
    import numpy as np

    return np.frombuffer(data, f"uint{8 * dtype.size}") & ((1 << 8 * dtype.size - 1) - 1)
