// The SIMD layer for Armv8.2 with dot products. portable.h says what each function does.
#pragma once

constexpr int kBytes = 16;
constexpr int kFloatTileInputs = 5;
constexpr int kPackedTileInputs = 3;
constexpr int kDirectInputs = 4, kDirectRows = 1;
#include "vectors.h"

MTP_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
MTP_INLINE float sum(Floats x) { return vaddvq_f32((float32x4_t)x); }
MTP_INLINE Words load_shorts(const void* p) { return (Words)vmovl_u16(load<uint16x4_t>(p)); }

MTP_INLINE Floats load_int8(const void* p) {
  const int8x8_t bytes = vcreate_s8(load<uint32_t>(p));
  return (Floats)vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

MTP_INLINE Floats load_f16(const void* p) { return (Floats)vcvt_f32_f16(load<float16x4_t>(p)); }
MTP_INLINE void store_f16(void* p, Floats x) { store(p, vcvt_f16_f32((float32x4_t)x)); }

MTP_INLINE Bytes shuffle(Bytes table, Bytes index) { return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index); }

constexpr bool kUnsignedBytes = false;

template <int Bits, int Steps>
MTP_INLINE void add_products(Dot& dot, [[maybe_unused]] int step, Bytes codes, Bytes x) {
  dot.total = (Ints)vdotq_s32((int32x4_t)dot.total, (int8x16_t)codes, (int8x16_t)x);
}

MTP_INLINE Shorts side_by_side(Words a, Words b) { return (Shorts)vuzp1q_u16((uint16x8_t)a, (uint16x8_t)b); }

MTP_INLINE Ints add_weighted(Ints total, Shorts both, uint32_t weights) {
  const int16x4_t two = vcreate_s16(weights);
  const int32x4_t first = vmlal_lane_s16((int32x4_t)total, vget_low_s16((int16x8_t)both), two, 0);
  return (Ints)vmlal_high_lane_s16(first, (int16x8_t)both, two, 1);
}

#include "one_piece.h"
