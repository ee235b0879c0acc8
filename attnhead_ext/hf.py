"""The back end for Hugging Face transformers."""

from attnhead_ext.capture import register

__all__ = ["register"]
