"""A tiny model with random weights, for any causal language model of the installed transformers."""

import copy
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, LAYERS = 128, 4
_MOST_PARAMETERS = 20_000_000

_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "mamba_d_ssm out_hidden_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size block_ff_dim "
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size",
    LAYERS: "num_hidden_layers n_layer num_layers decoder_layers encoder_layers depth",
    16: "head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim kv_channels qk_head_dim "
    "kv_lora_rank q_lora_rank o_lora_rank swa_kv_lora_rank swa_q_lora_rank index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size "
    "mamba_chunk_size chunk_size hidden_size_per_layer_input query_pre_attn_scalar "
    "index_n_heads",  # with fewer, an indexer's scores have ties, which any rounding breaks anew
    8: "qk_rope_head_dim qk_nope_head_dim swa_qk_rope_head_dim swa_qk_nope_head_dim rotary_dim "
    "index_topk laurel_rank mamba_dt_rank",
    6: "sliding_window attention_chunk_size attention_window_size sliding_window_size",
    2: "num_key_value_heads num_global_key_value_heads swa_num_key_value_heads num_experts_per_tok "
    "moe_topk top_k_experts moe_k linear_num_key_heads o_groups index_block_size "
    "index_topk_blocks zero_expert_num",
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace num_dense_layers "
    "num_kv_shared_layers index_local_blocks",
    0: "num_nextn_predict_layers",
}
_SMALL: dict[str, Any] = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys(
    """
    num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
    swa_num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
    linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads
    """.split(),  # noqa: SIM905
    4,
)
_SMALL |= {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY, "is_decoder": True}
_SMALL |= {"unpadded_vocab_size": VOCABULARY}
_SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_NEEDED = ("is_decoder", "pad_token_id", "head_dim", "num_key_value_heads")  # even if None
_MAMBA = {"mamba_d_head": 32, "mamba_head_dim": 32}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
# Where sizes depend on one another in a way of the family's own.
_FURTHER: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {
        "index_n_heads": 2,
        "layer_types": ["full_attention", "indexed_attention"] * 2,
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "nemotron_h": _MAMBA,
    "deepseek_v4": {"num_key_value_heads": 1, "qk_rope_head_dim": 8},
}


def kinds() -> list[str]:
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny(kind: str, **changes: Any) -> Any:
    """In eval mode, with eager attention. It raises if the family cannot be shrunk."""
    config = shrunk(transformers.AutoConfig.for_model(kind), **changes)
    return built(transformers.AutoModelForCausalLM, config)


def built(maker: Any, config: Any) -> Any:
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"):
        size = maker.from_config(copy.deepcopy(config), **options).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = maker.from_config(config, **options)
        for parameter in model.parameters():  # uneven patterns, and norms that do something
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def shrunk(config: Any, **changes: Any) -> Any:
    given, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    small: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(own := vars(config).get(name), transformers.PreTrainedConfig):
            small[name] = shrunk(own).to_dict()
        elif name in _SMALL and (value or name in _NEEDED):
            small[name] = [_SMALL[name]] * LAYERS if isinstance(value, list) else _SMALL[name]
        elif isinstance(value, list) and len(value) == layers:
            small[name] = _one_of_each(value)
        elif isinstance(value, dict) and "mrope_section" in value:
            small[name] = _SECTIONS
    if given.get("kv_lora_rank"):  # latent attention makes keys for every head
        small["num_key_value_heads"] = 4
        small |= {"head_dim": 8} if given.get("head_dim") == given.get("qk_rope_head_dim") else {}
    return type(config)(**small | _FURTHER.get(config.model_type, {}) | changes)


def _one_of_each(per_layer: list[Any]) -> list[Any]:
    kinds = [x for at, x in enumerate(per_layer) if x not in per_layer[:at]]
    return (kinds * LAYERS)[:LAYERS]


def tokens(seed: int = 0, length: int = 20, padding: int = 4) -> dict[str, torch.Tensor]:
    """Two sequences, of which the second is padded on the left."""
    ids = torch.randint(3, 100, (2, length), generator=torch.Generator().manual_seed(seed))
    real = torch.arange(length) >= torch.tensor([[0], [padding]])
    return {"input_ids": ids * real, "attention_mask": real.long()}
