// What AVX-512 BF16 adds to a target: products of bfloat16 weights and activations, two columns to a lane.
#include <immintrin.h>

#include "../kernels.h"

namespace mtp {
namespace {

// clang-format off: each header uses the ones above it
#include "../simd/avx512.h"
#include "tiling.h"
#include "dense_products.h"
// clang-format on

struct PairStep {
  static constexpr int kColumns = 2 * kLanes, kWeightWidth = 2, kInputWidth = 2;

  static MTP_INLINE Floats weights(const uint8_t* p, int left) {
    return left >= kColumns ? load<Floats>(p) : (Floats)load_first(p, 2 * left);
  }
  static MTP_INLINE Floats inputs(const uint8_t* p, int left) { return weights(p, left); }
  static MTP_INLINE Floats add(Floats total, Floats weights, Floats inputs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));  // the intrinsic makes GCC copy the total
    return total;
  }
};

}  // namespace

namespace avx512_bf16 {
void extend(Kernels& kernels) { kernels.multiply_bf16 = multiply_dense<PairStep>; }
}  // namespace avx512_bf16
}  // namespace mtp
