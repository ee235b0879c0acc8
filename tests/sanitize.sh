#!/usr/bin/env bash
# Runs the CPU kernels' tests under AddressSanitizer and UBSan. Arguments go to pytest.
# The build goes to build/sanitized, and the installed package stays as it is. Needs GCC.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/build/sanitized
flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv"

# An empty CUDA_HOME makes the build CPU-only.
mkdir -p "$folder/no_cuda"
CUDA_HOME=$folder/no_cuda CFLAGS=$flags CXXFLAGS=$flags LDFLAGS=$flags \
  python setup.py --quiet build --build-base "$folder" --build-lib "$folder/lib"
readelf --dyn-syms --wide "$folder"/lib/attnhead_ext/_C*.so | grep __asan_report >/dev/null

# Python is not built with the sanitizer, so its runtime must be loaded first. It intercepts C++
# exceptions, and for that must find libstdc++ loaded.
library() { "${CXX:-c++}" -print-file-name="$1"; }
LD_PRELOAD="$(library libasan.so) $(library libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
  PYTHONPATH=$folder/lib pytest --capture=sys -m "not emulated and not gpu" -k "cpu- or arguments" "$@"
