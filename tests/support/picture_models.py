"""Tiny vision-language models, and texts with pictures for them."""

import copy

import torch
import transformers

import tiny_models

KINDS = ["smolvlm", "llava", "qwen2_5_vl", "gemma3"]
PICTURE, START, END = 120, 121, 122

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": tiny_models.VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {"hidden_size": 32, "intermediate_size": 24, "patch_size": 4}
_TOWER = _VISION | {"num_hidden_layers": 3, "num_attention_heads": 4, "image_size": 16}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_WINDOWS = {"depth": 3, "num_heads": 4, "window_size": 16, "fullatt_block_indexes": [2]}
_OPTIONS = {
    "smolvlm": {
        "text_config": _TEXT,
        "vision_config": _TOWER,
        "scale_factor": 2,
        "pad_token_id": 0,
    },
    "llava": {"text_config": _TEXT, "vision_config": _TOWER},
    "qwen2_5_vl": {
        "text_config": _TEXT | {"rope_parameters": _ROTARY},
        "vision_config": _VISION | _WINDOWS | {"out_hidden_size": 64},
        "vision_start_token_id": START,
        "vision_end_token_id": END,
    },
    "gemma3": {
        "text_config": _TEXT
        | {
            "head_dim": 16,
            "sliding_window": 9,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "vision_config": _TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
}
_TOKENS = {"smolvlm": 4, "llava": 16, "qwen2_5_vl": 12, "gemma3": 4}


def model(kind):
    options = _OPTIONS[kind] | {"image_token_id": PICTURE}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(options))
    return tiny_models.built(transformers.AutoModelForImageTextToText, config)


def inputs(kind, seed=0):
    """Two texts with a picture each. The second is padded."""
    given, seeded = tiny_models.tokens(seed, 48), torch.Generator().manual_seed(seed)
    ids, count = given["input_ids"], _TOKENS[kind]
    ids[:, 7], ids[:, 8 : 8 + count], ids[:, 8 + count] = START, PICTURE, END
    pixels = torch.randn(2, 3, 16, 16, generator=seeded)
    if kind == "qwen2_5_vl":
        given["mm_token_type_ids"] = (ids == PICTURE).long()
        given["image_grid_thw"] = torch.tensor([[1, 6, 8]] * 2)
        pixels = torch.randn(2 * 48, 3 * 2 * 4 * 4, generator=seeded)
    if kind == "gemma3":
        given["token_type_ids"] = (ids == PICTURE).long()
    return given | {"pixel_values": pixels[:, None] if kind == "smolvlm" else pixels}
