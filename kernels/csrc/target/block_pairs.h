// Q4_0's blocks on AVX2, which has no cheap way to gather their scales.
//
// Two blocks are nine words. One load takes the last eight: the first block's codes but for two bytes, the second's
// scale, and its codes. The first word has what is missing, so halves of words need only change places.
#pragma once

struct ScaledNibbles : FormatDefaults {
  static constexpr int weight(int parcel, int slot) {
    return 32 * parcel + (parcel % 2 ? slot : slot / 16 * 16 + (slot + 2) % 16);
  }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    Bytes words[4];
    const __m128i firsts = read(unit + 18 * First, words);
    const __m128i both = _mm_blend_epi16(firsts, _mm256_castsi256_si128((__m256i)words[3]), 0xaa);
    out[0] =
        _mm256_cvtph_ps(_mm_shuffle_epi8(both, _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)));
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    const __m128i firsts = read(unit + 18 * First, out);
    const __m128i codes = _mm_blend_epi16(_mm256_castsi256_si128((__m256i)out[3]), firsts, 0xaa);
    out[3] = (Bytes)_mm256_blend_epi32((__m256i)out[3], _mm256_castsi128_si256(codes), 0x0f);
  }

 private:
  // Transposes four pairs' last eight words, and returns their first.
  static MTP_INLINE __m128i read(const uint8_t* pairs, Bytes* words) {
    hold_nibbles(words, [&](int pair) MTP_LAMBDA { return load<Bytes>(pairs + 36 * pair + 4); });
    auto with_first = [&](int pair) MTP_LAMBDA { return load<__m128i>(pairs + 32 * pair); };  // as word `pair`
    return _mm_blend_epi32(_mm_blend_epi32(with_first(0), with_first(1), 2),
                           _mm_blend_epi32(with_first(2), with_first(3), 8), 12);
  }
};
