"""Tensor element types, under the names that torch and safetensors give them."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    size: int
    storage: str | None
    """torch's storage class, for the types that have one."""
    safetensors: str | None

    @property
    def is_float(self) -> bool:
        """Whether a cast keeps its meaning. 8-bit floats are quantized, so they do not count."""
        return self.name in ("float16", "bfloat16", "float32", "float64")


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, "DoubleStorage", "F64"),
        DType("float32", 4, "FloatStorage", "F32"),
        DType("float16", 2, "HalfStorage", "F16"),
        DType("bfloat16", 2, "BFloat16Storage", "BF16"),
        DType("int64", 8, "LongStorage", "I64"),
        DType("int32", 4, "IntStorage", "I32"),
        DType("int16", 2, "ShortStorage", "I16"),
        DType("int8", 1, "CharStorage", "I8"),
        DType("uint8", 1, "ByteStorage", "U8"),
        DType("bool", 1, "BoolStorage", "BOOL"),
        DType("complex64", 8, "ComplexFloatStorage", "C64"),
        DType("complex128", 16, "ComplexDoubleStorage", None),
        DType("uint16", 2, None, "U16"),
        DType("uint32", 4, None, "U32"),
        DType("uint64", 8, None, "U64"),
        DType("float8_e4m3fn", 1, None, "F8_E4M3"),
        DType("float8_e5m2", 1, None, "F8_E5M2"),
        DType("float8_e4m3fnuz", 1, None, "F8_E4M3FNUZ"),
        DType("float8_e5m2fnuz", 1, None, "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", 1, None, "F8_E8M0"),
        DType("float4_e2m1fn_x2", 1, None, None),
    )
}
FLOAT32, FLOAT16, BFLOAT16, UINT8 = (
    DTYPES[name] for name in ("float32", "float16", "bfloat16", "uint8")
)
