// The SIMD layer for AVX2 with FMA and F16C, with AVX-VNNI or without.
// portable.h says what each function does.
#pragma once

constexpr int kBytes = 32;
constexpr int kFloatTileInputs = 3;
constexpr int kPackedTileInputs = 2;
constexpr int kDirectInputs = 4, kDirectRows = 1;
#include "vectors.h"
#include "x86.h"

MTP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MTP_INLINE float sum(Floats x) { return sum_of_eight(x); }

MTP_INLINE Floats sum_each(const Floats (&x)[4]) {
  auto halved = [](__m256 a, __m256 b)
                    MTP_LAMBDA { return _mm256_permute2f128_ps(a, b, 0x21) + _mm256_blend_ps(a, b, 0xf0); };
  const __m256 even = halved(x[0], x[2]), odd = halved(x[1], x[3]);
  const __m256 pairs = _mm256_shuffle_ps(even, odd, 0x44) + _mm256_shuffle_ps(even, odd, 0xee);
  return _mm256_permutevar8x32_ps(pairs + _mm256_movehdup_ps(pairs), (__m256i)Ints{0, 2, 4, 6});
}

MTP_INLINE Words load_shorts(const void* p) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(p)); }
MTP_INLINE Words load_bytes(const void* p) { return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(p))); }

MTP_INLINE Floats load_int8(const void* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p))));
}

MTP_INLINE Floats load_f16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
MTP_INLINE void store_f16(void* p, Floats x) { store(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

MTP_INLINE Bytes shuffle(Bytes table, Bytes index) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

MTP_INLINE Shorts pair_products(Bytes codes, Bytes x) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
}
MTP_INLINE Ints widen_pairs(Shorts x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
MTP_INLINE Bytes magnitude(Bytes codes) { return (Bytes)_mm256_abs_epi8((__m256i)codes); }
MTP_INLINE Bytes with_sign(Bytes x, Bytes codes) { return (Bytes)_mm256_sign_epi8((__m256i)x, (__m256i)codes); }

#if defined(__AVXVNNI__)
MTP_INLINE Ints add_fours(Ints total, Bytes codes, Bytes x) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)codes, (__m256i)x);
}
#elif defined(__AVX512VNNI__)  // the same instruction in its older encoding, which lets more machines test this target
MTP_INLINE Ints add_fours(Ints total, Bytes codes, Bytes x) {
  return (Ints)_mm256_dpbusd_epi32((__m256i)total, (__m256i)codes, (__m256i)x);
}
#endif

MTP_INLINE Ints add_weighted(Ints total, Shorts both, uint32_t weights) {
  return total + (Ints)_mm256_madd_epi16((__m256i)both, _mm256_set1_epi32(int(weights)));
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

template <int First>
MTP_INLINE Bytes load_alternating(const uint8_t* p) {
  return load<Bytes>(p);
}

MTP_INLINE Bytes low_words(Bytes a, Bytes b) { return (Bytes)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b); }
MTP_INLINE Bytes high_words(Bytes a, Bytes b) { return (Bytes)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b); }
MTP_INLINE Bytes low_halves(Bytes a, Bytes b) { return (Bytes)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b); }
MTP_INLINE Bytes high_halves(Bytes a, Bytes b) { return (Bytes)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b); }

template <int Entries, int Count>
MTP_INLINE void look_up_shorts(const uint8_t* table, const uint16_t* index, Shorts (&x)[Count]) {
  auto piece = [&](int n) MTP_LAMBDA { return (__m128i)look_up_eight(table, index + 8 * n); };
  MTP_UNROLLED for (int i = 0; i < Count; ++i) x[i] = (Shorts)_mm256_set_m128i(piece(2 * i + 1), piece(2 * i));
}

template <int K>
MTP_INLINE Bytes twice_each(Bytes a, Bytes b) {
  return (Bytes)_mm256_shuffle_ps((__m256)a, (__m256)b, K * 0x55);
}

template <int K>
MTP_INLINE Bytes alternate_words(Bytes a, Bytes b) {
  return (Bytes)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88 + K * 0x55);
}

MTP_INLINE Bytes blended(Bytes mask, Bytes a, Bytes b) {
  return (Bytes)_mm256_blendv_epi8((__m256i)b, (__m256i)a, (__m256i)mask);
}

MTP_INLINE Bytes with_sixteen(Bytes codes, Bytes flags, Bytes bit) {
  return codes | ((Bytes)((flags & bit) == bit) & 16);
}

MTP_INLINE Floats look_up(const float* p, Ints index) {
  return _mm256_permutevar8x32_ps(load<Floats>(p), (__m256i)index);
}
MTP_INLINE Floats add_pieces(Floats x) { return x + (Floats)_mm256_permute2f128_ps(x, x, 1); }

template <class Format>
MTP_INLINE Floats gather_f16(const uint8_t* p) {
  __m128i halves{};
  unroll<8>([&](auto i) MTP_LAMBDA {
    constexpr int kLane = decltype(i)::value;
    halves = _mm_insert_epi16(halves, load<int16_t>(p + Format::parcel(kLane) * Format::kParcelBytes), kLane);
  });
  return _mm256_cvtph_ps(halves);
}
