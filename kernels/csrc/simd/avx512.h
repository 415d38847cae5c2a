// The SIMD layer for AVX-512 (F, BW, DQ, VL), with VNNI or without.
// portable.h says what each function does.
#pragma once

constexpr int kBytes = 64;
constexpr int kFloatTileInputs = 6;
constexpr int kPackedTileInputs = 3;
#ifdef __AVX512VNNI__
constexpr int kDirectInputs = 8, kDirectRows = 4;
#else
constexpr int kDirectInputs = 4, kDirectRows = 1;
#endif
#include "vectors.h"
#include "x86.h"

MTP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

MTP_INLINE float sum(Floats x) {
  return sum_of_eight(_mm256_add_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1)));
}

MTP_INLINE Floats sum_each(const Floats (&x)[4]) {
  auto halved = [](__m512 a, __m512 b)
                    MTP_LAMBDA { return _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xee); };
  const __m512 front = halved(x[0], x[1]), back = halved(x[2], x[3]);
  __m512 pieces = _mm512_shuffle_f32x4(front, back, 0x88) + _mm512_shuffle_f32x4(front, back, 0xdd);
  pieces += _mm512_permute_ps(pieces, 0x4e);
  return _mm512_permutexvar_ps((__m512i)Ints{0, 4, 8, 12}, pieces + _mm512_movehdup_ps(pieces));
}

MTP_INLINE Words load_shorts(const void* p) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(p)); }
MTP_INLINE Words load_bytes(const void* p) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(p)); }
MTP_INLINE Floats load_int8(const void* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
MTP_INLINE Floats load_f16(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
MTP_INLINE void store_f16(void* p, Floats x) { store(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

MTP_INLINE Bytes shuffle(Bytes table, Bytes index) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}

MTP_INLINE Shorts pair_products(Bytes codes, Bytes x) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
}
MTP_INLINE Ints widen_pairs(Shorts x) { return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
MTP_INLINE Bytes magnitude(Bytes codes) { return (Bytes)_mm512_abs_epi8((__m512i)codes); }
MTP_INLINE Bytes with_sign(Bytes x, Bytes codes) {
  return (Bytes)_mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)codes), __m512i{}, (__m512i)x);
}

#ifdef __AVX512VNNI__
MTP_INLINE Ints add_fours(Ints total, Bytes codes, Bytes x) {
#ifdef __clang__
  return (Ints)_mm512_dpbusd_epi32((__m512i)total, (__m512i)codes, (__m512i)x);
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(x));  // GCC copies the total around the intrinsic
  return total;
#endif
}
#endif

MTP_INLINE Ints add_weighted(Ints total, Shorts both, uint32_t weights) {
  const __m512i twos = _mm512_set1_epi32(int(weights));
#ifndef __AVX512VNNI__
  return total + (Ints)_mm512_madd_epi16((__m512i)both, twos);
#elif defined(__clang__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)total, (__m512i)both, twos);
#else
  asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(both), "v"(twos));
  return total;
#endif
}

MTP_INLINE Bytes load_first(const void* p, int bytes) {
  return (Bytes)_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, p);
}

template <int Stride>
MTP_INLINE Bytes load_pieces(const uint8_t* p) {
  if constexpr (Stride == 16) return load<Bytes>(p);
  if constexpr (Stride == 0) return (Bytes)_mm512_broadcast_i32x4(load<__m128i>(p));
  if constexpr (Stride % 4 == 0 && Stride > 16 && Stride <= 36) {  // two loads span the pieces
    constexpr int kSecond = 3 * Stride + 16 - kBytes;
    const Ints index = constant<Ints, int32_t>([](int i) {
      const int word = i / 4 * Stride / 4 + i % 4;
      return word < 16 ? word : 16 + word - kSecond / 4;
    });
    return (Bytes)_mm512_permutex2var_epi32(load<__m512i>(p), (__m512i)index, load<__m512i>(p + kSecond));
  }
  if constexpr (Stride % 2 == 0 && Stride > 16 && Stride < 32) {  // likewise, in 16-bit words
    constexpr int kSecond = 3 * Stride + 16 - kBytes;
    const Shorts index = constant<Shorts, uint16_t>([](int i) {
      const int at = i / 8 * Stride / 2 + i % 8;
      return at < 32 ? at : 32 + at - kSecond / 2;
    });
    return (Bytes)_mm512_permutex2var_epi16(load<__m512i>(p), (__m512i)index, load<__m512i>(p + kSecond));
  }
  __m512i out = _mm512_castsi128_si512(load<__m128i>(p));
  out = _mm512_inserti32x4(out, load<__m128i>(p + Stride), 1);
  out = _mm512_inserti32x4(out, load<__m128i>(p + 2 * Stride), 2);
  return (Bytes)_mm512_inserti32x4(out, load<__m128i>(p + 3 * Stride), 3);
}

template <int First>
MTP_INLINE Bytes load_alternating(const uint8_t* p) {
  return (Bytes)_mm512_broadcast_i64x4(load<__m256i>(p));
}

MTP_INLINE Bytes low_words(Bytes a, Bytes b) { return (Bytes)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b); }
MTP_INLINE Bytes high_words(Bytes a, Bytes b) { return (Bytes)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b); }
MTP_INLINE Bytes low_halves(Bytes a, Bytes b) { return (Bytes)_mm512_unpacklo_epi64((__m512i)a, (__m512i)b); }
MTP_INLINE Bytes high_halves(Bytes a, Bytes b) { return (Bytes)_mm512_unpackhi_epi64((__m512i)a, (__m512i)b); }

// One permutation serves 64 entries, and the indices' higher bits choose among those. Past 512 entries, loading each
// one is as quick, and quicker on a core that another thread shares.
template <int Entries, int Count>
MTP_INLINE void look_up_shorts(const uint8_t* table, const uint16_t* index, Shorts (&x)[Count]) {
  if constexpr (Entries == 64) {
    const __m512i low = load<__m512i>(table), high = load<__m512i>(table + kBytes);
    MTP_UNROLLED for (int i = 0; i < Count; ++i) {
      x[i] = (Shorts)_mm512_permutex2var_epi16(low, load<__m512i>(index + 32 * i), high);
    }
  } else if constexpr (Entries > 512) {
    MTP_UNROLLED for (int i = 0; i < Count; ++i) {
      auto piece = [&](int n) MTP_LAMBDA { return (__m128i)look_up_eight(table, index + 32 * i + 8 * n); };
      const __m512i front = _mm512_castsi256_si512(_mm256_set_m128i(piece(1), piece(0)));
      x[i] = (Shorts)_mm512_inserti64x4(front, _mm256_set_m128i(piece(3), piece(2)), 1);
    }
  } else {
    Shorts low[Count], high[Count];
    look_up_shorts<Entries / 2>(table, index, low);
    look_up_shorts<Entries / 2>(table + Entries, index, high);
    MTP_UNROLLED for (int i = 0; i < Count; ++i) {
      const __mmask32 is_high = _mm512_test_epi16_mask(load<__m512i>(index + 32 * i), _mm512_set1_epi16(Entries / 2));
      x[i] = (Shorts)_mm512_mask_blend_epi16(is_high, (__m512i)low[i], (__m512i)high[i]);
    }
  }
}

template <int K>
MTP_INLINE Bytes twice_each(Bytes a, Bytes b) {
  return (Bytes)_mm512_shuffle_ps((__m512)a, (__m512)b, K * 0x55);
}

template <int K>
MTP_INLINE Bytes alternate_words(Bytes a, Bytes b) {
  return (Bytes)_mm512_shuffle_ps((__m512)a, (__m512)b, 0x88 + K * 0x55);
}

MTP_INLINE Bytes blended(Bytes mask, Bytes a, Bytes b) {
  return (Bytes)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)mask), (__m512i)b, (__m512i)a);
}

MTP_INLINE Bytes with_sixteen(Bytes codes, Bytes flags, Bytes bit) {
  const __mmask64 is_set = _mm512_test_epi8_mask((__m512i)flags, (__m512i)bit);
  return (Bytes)_mm512_mask_add_epi8((__m512i)codes, is_set, (__m512i)codes, _mm512_set1_epi8(16));
}

MTP_INLINE Floats look_up(const float* p, Ints index) { return _mm512_permutexvar_ps((__m512i)index, load<Floats>(p)); }

MTP_INLINE Floats add_pieces(Floats x) {
  x += (Floats)_mm512_shuffle_f32x4(x, x, 0x4e);
  return x + (Floats)_mm512_shuffle_f32x4(x, x, 0xb1);
}

template <class Format>
MTP_INLINE Floats gather_f16(const uint8_t* p) {
  // With an odd stride in 16-bit words, the numbers fall on different words of successive vectors.
  constexpr int kStride = Format::kParcelBytes / 2;
  static_assert(kStride % 2 == 1);
  __m512i merged = load<__m512i>(p);
  unroll<15 * kStride / 32 + 1, 1, 1>([&](auto vector) MTP_LAMBDA {
    constexpr uint32_t kMask = [] {
      uint32_t mask = 0;
      for (int n = 0; n < 16; ++n) mask |= uint32_t(n * kStride / 32 == decltype(vector)::value) << n * kStride % 32;
      return mask;
    }();
    merged = _mm512_mask_loadu_epi16(merged, kMask, p + vector.value * kBytes);
  });
  const Shorts index = constant<Shorts, uint16_t>([](int i) { return Format::parcel(i % 16) * kStride % 32; });
  return _mm512_cvtph_ps(_mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)index, merged)));
}
