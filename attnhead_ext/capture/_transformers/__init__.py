"""The adapter for transformers models, which call us as their attention back end.

Only `backend` and `mask_rules` import transformers.
"""
