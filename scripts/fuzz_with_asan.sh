#!/usr/bin/env bash
# Fuzzes the loaders and the kernel bindings under AddressSanitizer, on Linux with GCC.
# Run it in the development environment. Its argument is the number of cases for each fuzz test.
set -euo pipefail
cd "$(dirname "$0")/.."
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
pip install --quiet --no-deps --target "$site" -Ccmake.define.CMAKE_CXX_FLAGS="-fsanitize=address -g1" -Cinstall.strip=false .

# -S skips the environment's editable install, which would win over the instrumented one.
export PYTHONPATH="$site:$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
export LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0
python -SP -c "import mtp_kernels._native as native; assert native.__file__.startswith('$site')"
python -SP -m pytest --capture=sys --fuzz-cases "${1:-1000}" tests/kernels tests/runtime/read/test_damaged_files.py -k "not mlx and not beyond_memory"
