#include "dispatch.h"

#include <cstdint>

#if defined(MTP_HAS_avx2)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace mtp {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_vnni { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace neon_i8mm { extern const Kernels kKernels; }
// These replace a few of another target's kernels. Only a CPU that has the instructions may call them.
namespace avx512_bf16 { void extend(Kernels& kernels); }
namespace amx { void extend(Kernels& kernels); }
// clang-format on

namespace {

using Targets = std::vector<const Kernels*>;

#if defined(MTP_HAS_avx2)
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  Leaf(unsigned number, unsigned part) { __get_cpuid_count(number, part, &a, &b, &c, &d); }
};

bool is_amd() { return Leaf(0, 0).b == signature_AMD_ebx; }

[[maybe_unused]] Kernels extended(Kernels base, const char* name, void (*extend)(Kernels&)) {
  base.name = name;
  extend(base);
  return base;
}

// Linux gives a process the tile registers on request. It refuses if a signal stack is too small to save them on.
[[maybe_unused]] bool may_use_tiles() {
#if defined(__linux__)
  constexpr unsigned kTileAndBf16 = 1 << 24 | 1 << 22;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return (Leaf(7, 0).d & kTileAndBf16) == kTileAndBf16 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

[[maybe_unused]] void add_bf16_targets([[maybe_unused]] const Kernels& base, [[maybe_unused]] Targets& found) {
#if defined(MTP_HAS_avx512_bf16)
  if (Leaf(7, 1).a & 1 << 5) {
    static const Kernels pairs = extended(base, "avx512_bf16", avx512_bf16::extend);
    found.insert(is_amd() ? found.begin() : found.end(), &pairs);  // Intel's two FMA units outrun its BF16 products
  }
#endif
#if defined(MTP_HAS_amx)
  if (may_use_tiles()) {
    static const Kernels tiles = extended(base, "amx", amx::extend);
    if (bf16_products_agree(tiles)) found.insert(found.begin(), &tiles);
  }
#endif
}

Targets vector_targets() {
  Targets found;
  if (!(Leaf(1, 0).c & bit_F16C) || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
#if defined(MTP_HAS_avx512_vnni)
    if (__builtin_cpu_supports("avx512vnni")) {
      found.push_back(&avx512_vnni::kKernels);
      add_bf16_targets(avx512_vnni::kKernels, found);
    }
#endif
#if defined(MTP_HAS_avx512)
    found.push_back(&avx512::kKernels);
#endif
  }
#if defined(MTP_HAS_avx_vnni)
  if (Leaf(7, 1).a & 1 << 4) found.push_back(&avx_vnni::kKernels);
#endif
  found.push_back(&avx2::kKernels);
  return found;
}
#else
bool is_amd() { return false; }

Targets vector_targets() {
  [[maybe_unused]] bool has_dot_products = false, has_i8mm = false;
#if defined(MTP_HAS_neon) && defined(__APPLE__)
  int flag = 0;
  size_t size = sizeof flag;
  has_dot_products = true;  // on all Apple silicon
  has_i8mm = sysctlbyname("hw.optional.arm.FEAT_I8MM", &flag, &size, nullptr, 0) == 0 && flag;
#elif defined(MTP_HAS_neon) && defined(__linux__)
  has_dot_products = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  has_i8mm = getauxval(AT_HWCAP2) & 1 << 13;  // HWCAP2_I8MM, which older headers lack
#endif
  Targets found;
#if defined(MTP_HAS_neon_i8mm)
  if (has_dot_products && has_i8mm) found.push_back(&neon_i8mm::kKernels);
#endif
#if defined(MTP_HAS_neon)
  if (has_dot_products) found.push_back(&neon::kKernels);
#endif
  return found;
}
#endif

}  // namespace

const bool kFetchesFar = is_amd();

bool bf16_products_agree(const Kernels& kernels) {
  // The numbers are whole and small, so that sums are exact in any order. The sizes leave every kind of remainder.
  constexpr int kRows = 35, kInputs = 35, kColumns = 2101;
  std::vector<float> numbers((kRows + kInputs) * kColumns), results[2];
  uint32_t state = 1;
  for (float& number : numbers) number = float(int((state = state * 1664525 + 1013904223) >> 27) - 16);
  std::vector<uint16_t> narrow(numbers.size());
  kernels.narrow(Encoding::BF16, numbers.data(), narrow.data(), int(numbers.size()));
  Matrix w{};
  w.encoding = Encoding::BF16, w.rows = kRows, w.columns = kColumns, w.row_bytes = 2 * kColumns;
  w.data = reinterpret_cast<const uint8_t*>(narrow.data());
  for (const bool narrowed : {false, true}) {
    results[narrowed].resize(kInputs * kRows);
    const void* in[kInputs];
    float* out[kInputs];
    for (int i = 0, at = kRows * kColumns; i < kInputs; ++i, at += kColumns) {
      in[i] = narrowed ? static_cast<const void*>(&narrow[at]) : &numbers[at];
      out[i] = &results[narrowed][i * kRows];
    }
    (narrowed ? kernels.multiply_bf16 : kernels.multiply_floats)(w, 0, kRows, in, out, kInputs);
  }
  return results[0] == results[1];
}

std::vector<const Kernels*> usable_kernels() {
  static const Targets found = [] {
    Targets all = vector_targets();
    all.push_back(&portable::kKernels);
    return all;
  }();
  return found;
}

}  // namespace mtp
