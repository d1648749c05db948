"""What a config does not say of a tower, since the model's code fixes it. A test holds this against transformers."""

from __future__ import annotations

import re
from typing import Any

_AS_QWEN = """
    cohere_compass cosmos3_edge dots3_note ernie4_5_vl_moe exaone4_5 glm4v glm4v_moe glm5_next glm_image glm_ocr
    hunyuan_vl hy_v4_vl lfm3_vl llava_onevision1_5 qwen2_5_omni qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe
    qwen3_omni_moe qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe video_llama_3
""".split()
_MUSE = {"merge": (1,), "align_corners": False, "zero_outside": True, "transposed": True}

# Fields of `Geometry`, by the model's package in transformers. A merge size of 1 is raster order.
KNOWN: dict[str, dict[str, Any]] = {
    **{family: {} for family in _AS_QWEN},
    "kimi_k25": {"merge": (1,), "bicubic": True, "align_corners": False, "whole_clips": True},
    "minimax_m3_vl": {"whole_clips": True, "time_axis": True},
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE,
    "ovis2_5": {"bicubic": True, "align_corners": False},
    "paddleocr_vl": {"merge": (1,), "align_corners": False},
}
# What checkpoints that are older than their model's package call it.
_EARLIER_NAMES = {
    "ernie4_5_moe_vl": "ernie4_5_vl_moe",
    "rice_vit": "llava_onevision1_5",
    "videollama3": "video_llama_3",
}


def find_family(model_type: str) -> str:
    """The name under which the model, or its tower, would be in `KNOWN`."""
    name = re.sub(r"_(vision|vision_encoder|thinker)$", "", model_type)
    return _EARLIER_NAMES.get(name, name)
