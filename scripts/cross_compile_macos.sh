#!/usr/bin/env bash
# Compiles and links the kernels for arm64 macOS, from any machine, to show that they build there.
# It needs `pip install ziglang nanobind cmake`. On a Mac, the program that it leaves checks NEON against the portable target.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-$root/build/macos-arm64}
mkdir -p "$out"
out=$(cd "$out" && pwd)
zig=$(python3 -c "import ziglang; print(ziglang.__path__[0])")/zig

# CMake wants a program for each tool. Zig spells Clang's -march as a processor with features.
cat >"$out/c++" <<EOF
#!/usr/bin/env bash
exec "$zig" c++ -target aarch64-macos.14.0 -g0 "\${@/#-march=armv8*/-mcpu=apple_m1}"
EOF
for tool in ar ranlib; do
  printf '#!/bin/sh\nexec "%s" %s "$@"\n' "$zig" "$tool" >"$out/$tool"
done
chmod +x "$out/c++" "$out/ar" "$out/ranlib"

cmake -S "$root" -B "$out" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 \
  -DCMAKE_CXX_COMPILER="$out/c++" -DCMAKE_AR="$out/ar" -DCMAKE_RANLIB="$out/ranlib" -DCMAKE_INSTALL_NAME_TOOL=true \
  -DMTP_EVERY_TARGET=ON
cmake --build "$out" --parallel

# The bindings need a Mac's Python to link, so they are only compiled, against this one's headers.
python_headers=$(python3 -c "import sysconfig; print(sysconfig.get_path('include'))")
nanobind=$(python3 -c "import nanobind; print(nanobind.include_dir())")
for source in "$root"/kernels/csrc/python/*.cpp; do
  "$out/c++" -std=c++20 -O0 -I "$root/kernels/csrc" -isystem "$python_headers" -isystem "$nanobind" \
    -c "$source" -o "$out/$(basename "$source").o"
done
echo "built $out/cross_check"
