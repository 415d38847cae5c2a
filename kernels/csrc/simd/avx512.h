// The SIMD layer for AVX-512 (F, BW, DQ, VL), with VNNI or without.
// portable.h says what each function does.
#pragma once

constexpr int kBytes = 64;
constexpr int kFloatTileInputs = 6, kPackedTileInputs = 4;
#include "vectors.h"
#include "x86.h"

MTP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

MTP_INLINE float sum(Floats x) {
  return sum_of_eight(_mm256_add_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1)));
}

MTP_INLINE Words load_shorts(const void* p) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(p)); }
MTP_INLINE Floats load_int8(const void* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
MTP_INLINE Floats load_f16(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
MTP_INLINE void store_f16(void* p, Floats x) { store(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

MTP_INLINE Bytes shuffle(Bytes table, Bytes index) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}

// total + (unsigned codes) . (signed input), 4 bytes to a lane
MTP_INLINE __m512i add_dot(__m512i total, __m512i codes, __m512i input) {
#ifdef __AVX512VNNI__
  return _mm512_dpbusd_epi32(total, codes, input);
#else
  return _mm512_add_epi32(total, _mm512_madd_epi16(_mm512_maddubs_epi16(codes, input), _mm512_set1_epi16(1)));
#endif
}

MTP_INLINE Ints dot_small(Bytes a, Bytes x, Bytes b, Bytes y) {
#ifdef __AVX512VNNI__
  return (Ints)add_dot(add_dot(__m512i{}, (__m512i)a, (__m512i)x), (__m512i)b, (__m512i)y);
#else
  const __m512i pairs =
      _mm512_add_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)x), _mm512_maddubs_epi16((__m512i)b, (__m512i)y));
  return (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#endif
}

MTP_INLINE Ints dot_signed(Bytes a, Bytes x, Bytes b, Bytes y) {
  auto add = [](__m512i total, __m512i codes, __m512i input) MTP_LAMBDA {
    const __m512i flipped = _mm512_mask_sub_epi8(input, _mm512_movepi8_mask(codes), __m512i{}, input);
    return add_dot(total, _mm512_abs_epi8(codes), flipped);
  };
  return (Ints)add(add(__m512i{}, (__m512i)a, (__m512i)x), (__m512i)b, (__m512i)y);
}

MTP_INLINE Bytes load_first(const void* p, int bytes) {
  return (Bytes)_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, p);
}

template <int Stride>
MTP_INLINE Bytes load_pieces(const uint8_t* p) {
  if constexpr (Stride == 16) return load<Bytes>(p);
  if constexpr (Stride == 0) return (Bytes)_mm512_broadcast_i32x4(load<__m128i>(p));
  __m512i out = _mm512_castsi128_si512(load<__m128i>(p));
  out = _mm512_inserti32x4(out, load<__m128i>(p + Stride), 1);
  out = _mm512_inserti32x4(out, load<__m128i>(p + 2 * Stride), 2);
  return (Bytes)_mm512_inserti32x4(out, load<__m128i>(p + 3 * Stride), 3);
}

template <int First, int P0, int P1, int P2, int P3>
MTP_INLINE Bytes pick_pieces(const uint8_t* p) {
  const __m512i all = load<__m512i>(p);
  return (Bytes)_mm512_shuffle_i32x4(all, all, P0 | P1 << 2 | P2 << 4 | P3 << 6);
}

MTP_INLINE Bytes load_doubled(const uint8_t* p) {
  const __m512i twice = _mm512_setr_epi64(0, 0, 1, 1, 2, 2, 3, 3);
  return (Bytes)_mm512_permutexvar_epi64(twice, _mm512_castsi256_si512(load<__m256i>(p)));
}

MTP_INLINE Bytes low_halves(Bytes a, Bytes b) { return (Bytes)_mm512_unpacklo_epi64((__m512i)a, (__m512i)b); }
MTP_INLINE Bytes high_halves(Bytes a, Bytes b) { return (Bytes)_mm512_unpackhi_epi64((__m512i)a, (__m512i)b); }

template <bool Fine>
MTP_INLINE Floats spread(const float* p, Ints index) {
  const __m512 values = Fine ? _mm512_castps256_ps512(_mm256_loadu_ps(p)) : _mm512_castps128_ps512(_mm_loadu_ps(p));
  return _mm512_permutexvar_ps((__m512i)index, values);
}

template <int Stride>
MTP_INLINE Floats spread_f16(const uint8_t* p) {
  // One load reaches all four numbers of a short stride, and two loads those of a long one.
  constexpr bool kShort = 3 * Stride < kBytes;
  const Shorts index = constant<Shorts, uint16_t>([](int i) { return i / 4 % 4 * Stride / 2; });
  const __m512i copies = kShort
                             ? _mm512_permutexvar_epi16((__m512i)index, load<__m512i>(p))
                             : _mm512_permutex2var_epi16(load<__m512i>(p), (__m512i)index, load<__m512i>(p + kBytes));
  return _mm512_cvtph_ps(_mm512_castsi512_si256(copies));
}
