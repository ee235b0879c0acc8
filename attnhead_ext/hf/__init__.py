"""The back end for Hugging Face transformers. Only `register` is public."""

from attnhead_ext._extras import require as _require

__all__ = ["register"]


def register() -> None:
    """Lets transformers' models take `attn_implementation="attnhead"`."""
    _require("hf", "transformers")
    from attnhead_ext.hf import _backend

    _backend.register()
