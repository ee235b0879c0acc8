"""The adapter for models that call torch's attention functions and modules, or ours."""
