#!/usr/bin/env bash
# Cross-builds the kernels for Arm and checks NEON, with and without i8mm, against the portable target, under qemu.
# It needs Debian's cmake, g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
cmake -S "$(dirname "$0")/.." -B "$build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static >/dev/null
cmake --build "$build" --parallel 2 >/dev/null
qemu-aarch64 -cpu max "$build/cross_check" | tee "$build/log"
grep -qx "checked neon" "$build/log"
grep -qx "checked neon_i8mm" "$build/log"
