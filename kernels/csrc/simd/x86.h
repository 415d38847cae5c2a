// The part of the SIMD layer that AVX2 and AVX-512 share.
#pragma once

MTP_INLINE float sum_of_eight(__m256 x) {
  __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_add_ps(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

MTP_INLINE float read_f16(const uint8_t* p) { return _cvtsh_ss(load<uint16_t>(p)); }

MTP_INLINE Shorts side_by_side(Words a, Words b) { return (Shorts)(a | b << 16); }

// Each width defines these: sums of neighbouring products of unsigned codes and signed x, sums of
// neighbouring 16-bit numbers, absolute values, and x with the codes' signs.
MTP_INLINE Shorts pair_products(Bytes codes, Bytes x);
MTP_INLINE Ints widen_pairs(Shorts x);
MTP_INLINE Bytes magnitude(Bytes codes);
MTP_INLINE Bytes with_sign(Bytes x, Bytes codes);

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kUnsignedBytes = true;
MTP_INLINE Ints add_fours(Ints total, Bytes codes, Bytes x);

template <int Bits, int Steps>
MTP_INLINE void add_products(Dot& dot, [[maybe_unused]] int step, Bytes codes, Bytes x) {
  dot.total = add_fours(dot.total, codes, x);
}
#else
constexpr bool kUnsignedBytes = false;

template <int Bits, int Steps>
MTP_INLINE void add_products(Dot& dot, [[maybe_unused]] int step, Bytes codes, Bytes x) {
  constexpr int kRun = Bits <= 4 ? 8 : Bits == 5 ? 4 : Bits == 6 ? 2 : 1;  // sums that 16 bits hold
  const Shorts pairs = Bits == 8 ? pair_products(magnitude(codes), with_sign(x, codes)) : pair_products(codes, x);
  dot.pairs = step % kRun ? dot.pairs + pairs : pairs;
  asm("" : "+v"(dot.pairs));  // or GCC puts off the additions, and keeps every product in memory
  if (step % kRun == kRun - 1 || step == Steps - 1) dot.total += widen_pairs(dot.pairs);
}
#endif
