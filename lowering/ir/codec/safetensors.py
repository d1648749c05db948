"""What the safetensors format calls things."""

from lowering.ir.types import DType

DTYPE_NAMES = {
    DType.bool: "BOOL", DType.bfloat16: "BF16", DType.complex64: "C64", DType.float8_e4m3fn: "F8_E4M3",
    DType.float8_e5m2: "F8_E5M2", DType.float8_e4m3fnuz: "F8_E4M3FNUZ", DType.float8_e5m2fnuz: "F8_E5M2FNUZ",
    DType.float8_e8m0fnu: "F8_E8M0",
    **{DType[f"float{bits}"]: f"F{bits}" for bits in (16, 32, 64)},
    **{DType[f"{kind}{bits}"]: f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}  # fmt: skip
METADATA = "__metadata__"
