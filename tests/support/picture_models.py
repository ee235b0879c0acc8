"""Tiny vision-language models, and texts with pictures for them."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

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


def processor(kind):
    """The family's own, with a tokenizer of plain words and its own tokens for pictures."""
    marks = {
        "smolvlm": ("<image>", "<fake_token_around_image>", "<global-img>"),
        "llava": ("<image>", "<a>", "<b>"),
        "qwen2_5_vl": ("<|image_pad|>", "<|vision_start|>", "<|video_pad|>"),
        "gemma3": ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    }[kind]
    names = ["[PAD]", "[BOS]", "[EOS]", "[UNK]", *(f"w{n}" for n in range(4, PICTURE)), *marks]
    names += [f"x{n}" for n in range(len(names), tiny_models.VOCABULARY)]
    words = Tokenizer(WordLevel({word: n for n, word in enumerate(names)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = dict(zip(("image_token", "boi_token", "eoi_token"), marks, strict=True))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="[UNK]", pad_token="[PAD]", extra_special_tokens=roles
    )
    square = {"height": 16, "width": 16}
    if kind == "smolvlm":  # as the released ones: tiles, and the whole picture after them
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 48}, max_image_size={"longest_edge": 16}
        )
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    if kind == "llava":  # a crop of the middle
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=square)
        options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(images, tokenizer, patch_size=4, **options)
    if kind == "qwen2_5_vl":  # merged patches, which the tower puts into windows
        images = transformers.Qwen2VLImageProcessor(
            patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600}
        )
        return transformers.Qwen2_5_VLProcessor(
            images, tokenizer, transformers.Qwen2VLVideoProcessor()
        )
    return transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=square), tokenizer, image_seq_length=4
    )
