"""Removing heads, and saving and loading what is left. docs/pruning.md describes the formats."""
