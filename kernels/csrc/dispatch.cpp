#include "dispatch.h"

#if defined(MTP_HAS_avx2)
#include <cpuid.h>
#elif defined(MTP_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace mtp {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx_vnni {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_vnni {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

namespace avx512_bf16 {
void extend(Kernels& kernels);
}

namespace {

bool is_amd() {
#if defined(MTP_HAS_avx2)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// A target that is another with a few of its kernels replaced. Only a CPU that has the instructions may call `extend`.
[[maybe_unused]] Kernels extended(Kernels base, const char* name, void (*extend)(Kernels&)) {
  base.name = name;
  extend(base);
  return base;
}

}  // namespace

const bool kPrefersStreams = !is_amd();

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> found;
#if defined(MTP_HAS_avx2)
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool has_avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  [[maybe_unused]] const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                                           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                                           __builtin_cpu_supports("avx512vl");
#if defined(MTP_HAS_avx512_vnni)
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&avx512_vnni::kKernels);
#if defined(MTP_HAS_avx512_bf16)
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 5)) {
      static const Kernels pairs = extended(avx512_vnni::kKernels, "avx512_bf16", avx512_bf16::extend);
      found.insert(is_amd() ? found.begin() : found.end(), &pairs);  // Intel's two FMA units outrun its BF16 products
    }
#endif
  }
#endif
#if defined(MTP_HAS_avx512)
  if (has_avx512) found.push_back(&avx512::kKernels);
#endif
#if defined(MTP_HAS_avx_vnni)
  if (has_avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4)) found.push_back(&avx_vnni::kKernels);
#endif
  if (has_avx2) found.push_back(&avx2::kKernels);
#elif defined(MTP_HAS_neon) && defined(__APPLE__)
  found.push_back(&neon::kKernels);  // every Apple silicon Mac has dot products
#elif defined(MTP_HAS_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::kKernels);
#endif
  found.push_back(&portable::kKernels);
  return found;
}

}  // namespace mtp
