"""transformers models for the tests: pretrained ones, and small random ones."""

import os

import pytest
import torch
import transformers

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
T5 = "google-t5/t5-small"
VIT = "google/vit-base-patch16-224"

VOCABULARY, WINDOW = 97, 5

_DECODER = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 40}
_WINDOWED = _DECODER | {"sliding_window": WINDOW}
_SIZES = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6}
_VISION = {"intermediate_size": 40, "image_size": 16, "patch_size": 4}
_TEXT = _SIZES | {
    "vocab_size": VOCABULARY,
    "intermediate_size": 40,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PAIR = {
    "decoder_layers": 3,
    "decoder_attention_heads": 6,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 40,
}
_FREE = {"begin_suppress_tokens": None}
_SMALL = {
    "gpt2": ("CausalLM", {}),
    "llama": ("CausalLM", _DECODER),
    "qwen2": ("CausalLM", _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("CausalLM", _DECODER),
    "mistral": ("CausalLM", _WINDOWED),
    "gemma2": ("CausalLM", _WINDOWED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3}),
    "gpt_oss": ("CausalLM", _WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "phi3": ("CausalLM", _DECODER),
    "olmo": ("CausalLM", _DECODER | {"clip_qkv": 2.0}),
    "olmo2": ("CausalLM", _DECODER),
    "gemma3_text": ("CausalLM", _WINDOWED),
    "gpt_neox": ("CausalLM", {"intermediate_size": 40}),
    "bert": ("MaskedLM", {"intermediate_size": 40}),
    "albert": ("MaskedLM", {"intermediate_size": 40, "embedding_size": 16}),
    "roberta": ("MaskedLM", {"intermediate_size": 40}),
    "modernbert": ("MaskedLM", {"intermediate_size": 40, "local_attention": 6}),
    "distilbert": ("SequenceClassification", {"hidden_dim": 40}),
    "vit": ("ImageClassification", _VISION),
    "dinov2": ("ImageClassification", _VISION),
    "clip": (
        "ZeroShotImageClassification",
        {"text_config": _TEXT, "vision_config": _SIZES | _VISION},
    ),
    "bart": ("Seq2SeqLM", _PAIR),
    "whisper": ("SpeechSeq2Seq", _PAIR | {"num_mel_bins": 5, "max_source_positions": 7} | _FREE),
    "t5": ("Seq2SeqLM", {"d_kv": 8, "d_ff": 40, "num_decoder_layers": 3}),
}
DECODERS = ["gpt2", "llama", "qwen2", "qwen3", "mistral", "gemma2", "gpt_oss"]


def small(kind, implementation="eager", dtype=torch.float32, **changes):
    """3 layers of 6 heads, in eval mode, with the same weights at every call."""
    task, options = _SMALL[kind]
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    if kind in ("t5", "bart", "whisper"):
        tokens["decoder_start_token_id"] = 0
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, **_SIZES | tokens | options | changes
    )
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = getattr(transformers, f"AutoModelFor{task}").from_config(
            config, attn_implementation=implementation, dtype=dtype
        )
        with torch.no_grad():  # uneven patterns, and biases and norms that do something
            for parameter in model.parameters():
                parameter += 0.15 * torch.randn_like(parameter)
    return model.eval()


def pretrained(name, implementation="eager", **changes):
    config = _download(transformers.AutoConfig, name)
    config.update(changes)
    kind = getattr(transformers, config.architectures[0])
    return _download(kind, name, config=config, attn_implementation=implementation)


def tokenizer(name):
    return _download(transformers.AutoTokenizer, name)


def _download(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot get {name}: {error}")


def batch(side="none", tokens=14):
    """Three sequences, padded on one side."""
    ids = torch.randint(2, VOCABULARY, (3, tokens), generator=torch.Generator().manual_seed(2))
    lengths = torch.tensor([tokens] * 3 if side == "none" else [tokens, tokens - 5, 2])
    real = torch.arange(tokens) < lengths[:, None]
    real = real.flip(1) if side == "left" else real
    return {"input_ids": ids * real, "attention_mask": real.long()}


def inputs(model, side="none"):
    config, seeded = model.config, torch.Generator().manual_seed(2)
    given = batch(side) if model.main_input_name == "input_ids" else {}
    if size := getattr(getattr(config, "vision_config", config), "image_size", None):
        given["pixel_values"] = torch.randn(3, 3, size, size, generator=seeded).to(model.dtype)
    if model.main_input_name == "input_features":
        shape = (3, config.num_mel_bins, 2 * config.max_source_positions)
        given["input_features"] = torch.randn(shape, generator=seeded).to(model.dtype)
    if config.is_encoder_decoder:
        given |= {f"decoder_{name}": x for name, x in batch(side, 9).items()}
    return given


def real_logits(model, given):
    """Without those of padding."""
    outputs = model(**given)
    logits = outputs.logits if hasattr(outputs, "logits") else outputs.logits_per_image
    real = given.get("decoder_attention_mask", given.get("attention_mask"))
    return logits.flatten(0, -2) if logits.ndim == 2 or real is None else logits[real.bool()]


def assert_near(found, expected, share=2e-5):
    torch.testing.assert_close(found, expected, rtol=0, atol=share * expected.abs().max().item())
