// The SIMD layer for AVX2 with FMA and F16C. portable.h says what each function does.
#pragma once

constexpr int kBytes = 32;
constexpr int kFloatTileInputs = 3, kPackedTileInputs = 3;
#include "vectors.h"
#include "x86.h"

MTP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MTP_INLINE float sum(Floats x) { return sum_of_eight(x); }
MTP_INLINE Words load_shorts(const void* p) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(p)); }

MTP_INLINE Floats load_int8(const void* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p))));
}

MTP_INLINE Floats load_f16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
MTP_INLINE void store_f16(void* p, Floats x) { store(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

MTP_INLINE Bytes shuffle(Bytes table, Bytes index) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

MTP_INLINE Ints dot_small(Bytes a, Bytes x, Bytes b, Bytes y) {
  const __m256i pairs =
      _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)x), _mm256_maddubs_epi16((__m256i)b, (__m256i)y));
  return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

MTP_INLINE Ints dot_signed(Bytes a, Bytes x, Bytes b, Bytes y) {
  auto dot = [](__m256i codes, __m256i input) MTP_LAMBDA {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(input, codes));
    return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  };
  return dot((__m256i)a, (__m256i)x) + dot((__m256i)b, (__m256i)y);
}

MTP_INLINE Bytes load_first(const void* p, int bytes) {
  if (bytes == 16) return (Bytes)_mm256_zextsi128_si256(load<__m128i>(p));
  Bytes out{};
  __builtin_memcpy(&out, p, bytes);
  return out;
}

template <int Stride>
MTP_INLINE Bytes load_pieces(const uint8_t* p) {
  if constexpr (Stride == 16) return load<Bytes>(p);
  if constexpr (Stride == 0) return (Bytes)_mm256_broadcastsi128_si256(load<__m128i>(p));
  return (Bytes)_mm256_set_m128i(load<__m128i>(p + Stride), load<__m128i>(p));
}

template <int First, int P0, int P1, int P2, int P3>
MTP_INLINE Bytes pick_pieces(const uint8_t* p) {
  constexpr int picks[] = {P0, P1, P2, P3};
  return load_pieces<16 * (picks[First + 1] - picks[First])>(p + 16 * picks[First]);
}

MTP_INLINE Bytes load_doubled(const uint8_t* p) {
  return (Bytes)_mm256_permute4x64_epi64(_mm256_castsi128_si256(load<__m128i>(p)), 0x50);
}

MTP_INLINE Bytes low_halves(Bytes a, Bytes b) { return (Bytes)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b); }
MTP_INLINE Bytes high_halves(Bytes a, Bytes b) { return (Bytes)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b); }

template <bool Fine>
MTP_INLINE Floats spread(const float* p, Ints index) {
  const __m128 values = Fine ? _mm_loadu_ps(p) : (__m128)_mm_cvtsi64_si128(load<int64_t>(p));
  return _mm256_permutevar8x32_ps(_mm256_castps128_ps256(values), (__m256i)index);
}

template <int Stride>
MTP_INLINE Floats spread_f16(const uint8_t* p) {
  // Loaded 8 bytes early, the second number lands in the upper half.
  const __m128i both = _mm_blend_epi32(load<__m128i>(p), load<__m128i>(p + Stride - 8), 0xc);
  const __m128i copies = _mm_setr_epi16(0x100, 0x100, 0x100, 0x100, 0x908, 0x908, 0x908, 0x908);
  return _mm256_cvtph_ps(_mm_shuffle_epi8(both, copies));
}
