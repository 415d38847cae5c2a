// The part of the SIMD layer that AVX2 and AVX-512 share.
#pragma once

MTP_INLINE float sum_of_eight(__m256 x) {
  __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_add_ps(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

MTP_INLINE float read_f16(const uint8_t* p) { return _cvtsh_ss(load<uint16_t>(p)); }

MTP_INLINE void scale_bytes(uint64_t bytes, float scale, float* out) {
  const __m256i wide = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(bytes)));
  _mm256_storeu_ps(out, _mm256_mul_ps(_mm256_cvtepi32_ps(wide), _mm256_set1_ps(scale)));
}
