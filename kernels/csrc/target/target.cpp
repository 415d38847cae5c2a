// Compiled once per instruction set, with MTP_TARGET naming it. Everything but the table has
// internal linkage and no standard-library template is used, so no code is shared between units.
#include "../kernels.h"

#if defined(MTP_LAYER_AVX2) || defined(MTP_LAYER_AVX512)
#include <immintrin.h>
#elif defined(MTP_LAYER_NEON)
#include <arm_neon.h>
#endif

namespace mtp {
namespace {

// clang-format off: each header uses the ones above it
#if defined(MTP_LAYER_AVX512)
#include "../simd/avx512.h"
#elif defined(MTP_LAYER_AVX2)
#include "../simd/avx2.h"
#elif defined(MTP_LAYER_NEON)
#include "../simd/neon.h"
#else
#include "../simd/portable.h"
#endif
#include "floats.h"
#include "tiling.h"
#include "lanes.h"
#include "formats.h"
#include "k_formats.h"
#include "more_formats.h"
#include "grid_formats.h"
#include "unpacking.h"
#include "packed_products.h"
#include "panel_products.h"
#ifdef __ARM_FEATURE_MATMUL_INT8
#include "paired_products.h"
#endif
#include "quantized_products.h"
#include "dense_products.h"
#include "float_products.h"
#include "sign_products.h"
#include "rowwise.h"
#include "mixers.h"
#include "kv_rows.h"
#include "packed_attention.h"
#include "draws.h"
// clang-format on

}  // namespace

#define MTP_QUOTE(name) #name
#define MTP_NAME(name) MTP_QUOTE(name)

namespace MTP_TARGET {
extern const Kernels kKernels = {
    .name = MTP_NAME(MTP_TARGET),
    .quantized_bytes = quantized_bytes,
    .quantize = quantize,
    .multiply_quantized = multiply_quantized,
    .multiply_floats = multiply_floats,
    .multiply_bf16 = nullptr,
    .decode_row = decode_row,
    .sign_panel_rows = kBytes,
    .sign_panel_bytes = sign_panel_bytes,
    .sign_tables_bytes = sign_tables_bytes,
    .pack_signs = pack_signs,
    .make_sign_tables = make_sign_tables,
    .multiply_signs = multiply_signs,
    .round = round_row,
    .narrow = narrow,
    .normalize = normalize,
    .layer_norm = layer_norm,
    .gelu = gelu,
    .gelu_gate = gelu_gate,
    .silu_gate = silu_gate,
    .sigmoid_gate = sigmoid_gate,
    .blend = blend,
    .dot = dot_floats,
    .exponentiate = exponentiate,
    .argmax = argmax,
    .convolve = convolve,
    .advance_tile = advance_tile,
    .mix_values = mix_values,
    .unpack_kv_rows = unpack_kv_rows,
    .quantize_query = quantize_query,
    .score_packed = score_packed,
    .mix_packed = mix_packed,
    .softmax_weights = softmax_weights,
    .hashed_uniforms = hashed_uniforms,
    .nucleus_floor = nucleus_floor,
    .read_all = read_all,
};
}  // namespace MTP_TARGET
}  // namespace mtp
