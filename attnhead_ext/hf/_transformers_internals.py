"""Every private name of transformers that attnhead_ext uses. Any release may move one.

Importing this file does not import transformers.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

# The functions of masking_utils that make the parts of a mask, and for each the variable that its
# result closes over.
MASK_MAKERS = {
    "and_masks": "mask_functions",
    "sliding_window_overlay": "sliding_window",
    "sliding_window_bidirectional_overlay": "sliding_window",
    "remap_positions_for_packed_sequence": "mask_function",
    "packed_sequence_mask_function": "packed_sequence_mask",
}


def backend_of(config: Any) -> str | None:
    return config._attn_implementation  # type: ignore[no-any-return]


def set_backend(config: Any, name: str | None) -> None:
    config._attn_implementation = name


def calls_a_backend(module: nn.Module) -> bool:
    """Its own `forward` does, or a base class's to which that hands on."""
    for forward in (
        vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind)
    ):
        names = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())
        if "ALL_ATTENTION_FUNCTIONS" in names or "forward" not in names:
            return "ALL_ATTENTION_FUNCTIONS" in names
    return False


def output_collector() -> Any:
    """Its `get` gives None, or what the running model gathers from its layers, by such names as
    "attentions"."""
    from transformers.utils import output_capturing

    return output_capturing._active_collector


def is_prefilling_in_chunks() -> bool:
    """Whether `generate` is giving the running model only a piece of its prompt."""
    return any(len(given.get("input_chunks", ())) > 1 for given in _calls_of("_prefill"))


def length_of_prompt() -> int | None:
    """While `generate` gives the running model its prompt: the tokens in it, cached ones too."""
    return next(map(_length_of_prompt, _calls_of("_prefill")), None)


def length_with_first_draft() -> int | None:
    """The same where `generate` checks drafts, with the one that follows the prompt."""
    for given in _calls_of("_assisted_decoding"):
        if given.get("is_first_iteration") and "candidate_length" in given:
            return _length_of_prompt(given) + int(given["candidate_length"])
    return None


def _length_of_prompt(given: Mapping[str, Any]) -> int:
    arguments = given["model_kwargs"]
    parts = (given["input_ids"], *map(arguments.get, ("attention_mask", "inputs_embeds")))
    told = getattr(given["generation_config"], "_mask_length", 0)
    return max(told, *(x.shape[1] for x in parts if hasattr(x, "shape")))


def _calls_of(step: str) -> Iterator[Mapping[str, Any]]:
    """The variables of each running call of this step of `generate`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == step and "model_kwargs" in frame.f_locals:
            yield frame.f_locals
        frame = frame.f_back


def origin_of(mask_function: Any) -> tuple[str | None, Any]:
    """Which of MASK_MAKERS made it, and from what. None if it is of no known kind."""
    is_theirs = getattr(mask_function, "__module__", None) == "transformers.masking_utils"
    if not (is_theirs and mask_function.__closure__):
        return None, None
    cells = zip(mask_function.__code__.co_freevars, mask_function.__closure__, strict=True)
    given = {name: cell.cell_contents for name, cell in cells}
    maker = mask_function.__qualname__.split(".")[0]
    is_known = maker in MASK_MAKERS and MASK_MAKERS[maker] in given
    return (maker, given[MASK_MAKERS[maker]]) if is_known else (None, None)


def size_static_caches_lazily(model: Any) -> None:
    """From the first keys that they get, and not from the configuration's count of heads."""
    vars(model)["_get_static_cache_init_shape"] = _no_shape


def _no_shape() -> None:
    return None


def name_in_checkpoints(model: Any, key: str) -> str:
    """`save_pretrained` gives some families' weights the names that they had in older releases."""
    from transformers.core_model_loading import revert_weight_conversion

    return str(*revert_weight_conversion(model, {key: Tensor()}))


def file_of_model(model: str, name: str, **where: Any) -> str | None:
    """Its path, in a folder or in the hub's cache, or None if the model has no such file."""
    from transformers.utils.hub import cached_file

    return cached_file(
        model,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **where,
    )


def expect_missing_weights(model: Any, pattern: str) -> None:
    model._keys_to_ignore_on_load_missing = {
        *(model._keys_to_ignore_on_load_missing or ()),
        pattern,
    }
