#!/usr/bin/env bash
# Builds, tests, sanitizes and benchmarks on a GPU. See --help.
exec python3 "$(dirname "$0")/gpu/gpu_check.py" "$@"
