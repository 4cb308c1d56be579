"""Names a model's quant, from its file's name or from its GGUF header."""

import re
from collections.abc import Mapping

_IN_NAME = re.compile(
    r"(?<![a-z0-9])([it]?q\d(?:_[a-z0-9]{1,3}){1,3}|b?f16|f32|mxfp4)(?![a-z0-9])", re.IGNORECASE
)
# llama.cpp's `general.file_type`. The gguf library has these too, but it would load numpy.
FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K",
    11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S",
    17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS",
    23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M",
    30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4_MOE",
}  # fmt: skip


def quant_of(name: str, fields: Mapping[str, object]) -> str | None:
    """Return a model's quant. The name comes first: headers do not know mixes such as Q4_K_XL."""
    if named := _IN_NAME.findall(name):
        return str(named[-1]).upper()
    file_type = fields.get("general.file_type")
    return FILE_TYPES.get(file_type) if isinstance(file_type, int) else None
