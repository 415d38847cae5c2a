// The SIMD layer in compiler vector extensions alone. It also documents what each layer provides.
#pragma once

constexpr int kBytes = 16;
constexpr int kFloatTileInputs = 2;   // activation rows to a tile of float products
constexpr int kPackedTileInputs = 1;  // and of packed ones, whose tiles have four weight rows
constexpr int kDirectInputs = 1;      // that meet packed weights while those are in registers
constexpr int kDirectRows = 1;  // of weights, at most, that are in registers together and share the loads of inputs
#include "vectors.h"

MTP_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
MTP_INLINE float sum(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }

MTP_INLINE Words load_shorts(const void* p) {
  typedef uint16_t Narrow __attribute__((vector_size(8)));
  return __builtin_convertvector(load<Narrow>(p), Words);
}

MTP_INLINE Floats load_int8(const void* p) {
  typedef int8_t Narrow __attribute__((vector_size(4)));
  return __builtin_convertvector(__builtin_convertvector(load<Narrow>(p), Ints), Floats);
}

MTP_INLINE Floats load_f16(const void* p) {
  const Words half = load_shorts(p), size = half & 0x7fff;
  const Words special = (Words)(size >= 0x7c00), tiny = (Words)(size < 0x400);
  const Words normal = ((size << 13) + (112u << 23)) | (special & 0x7f800000);
  const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  return (Floats)((normal & ~tiny) | (subnormal & tiny) | (half & 0x8000) << 16);
}

MTP_INLINE void store_f16(void* p, Floats x) {
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t bits = ((Words)x)[i], size = bits & 0x7fffffff;
    uint32_t half;
    if (size > 0x7f800000) {
      half = 0x7e00;
    } else if (size >= 0x477ff000) {  // 65520 rounds up to infinity
      half = 0x7c00;
    } else if (size < 0x38800000) {  // subnormal: adding 0.5 rounds to a multiple of 2^-24
      half = __builtin_bit_cast(uint32_t, __builtin_bit_cast(float, size) + 0.5f) & 0x7ff;
    } else {
      half = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    }
    store(static_cast<uint8_t*>(p) + 2 * i, uint16_t(half | (bits >> 16 & 0x8000)));
  }
}

// Byte i of each piece becomes that piece's table[index[i]], or zero for an index of 128.
MTP_INLINE Bytes shuffle(Bytes table, Bytes index) {
  Bytes out{};
  for (int i = 0; i < kBytes; ++i) out[i] = index[i] < 16 ? table[index[i]] : 0;
  return out;
}

// Whether 8-bit codes must be unsigned, and not signed.
constexpr bool kUnsignedBytes = false;

// Adds each lane's 4 products, as that step of Steps; `total` is right after the last. x is in -127..127,
// and codes are unsigned of at most Bits bits, or as kUnsignedBytes says if Bits is 8.
template <int Bits, int Steps>
MTP_INLINE void add_products(Dot& dot, [[maybe_unused]] int step, Bytes codes, Bytes x) {
  typedef int16_t Signed __attribute__((vector_size(kBytes)));
  auto even = [](Bytes v) { return (Signed)((Shorts)v << 8) >> 8; };
  auto odd = [](Bytes v) { return (Signed)v >> 8; };
  const Signed pairs = even(codes) * even(x) + odd(codes) * odd(x);
  dot.total += ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

// Two vectors of 16-bit numbers as one, in whatever order suits `add_weighted`.
MTP_INLINE Shorts side_by_side(Words a, Words b) { return (Shorts)(a | b << 16); }

// Adds a times the low half of `weights`, and b times the high half, for those side by side. All are signed.
MTP_INLINE Ints add_weighted(Ints total, Shorts both, uint32_t weights) {
  return total + ((Ints)((Words)both << 16) >> 16) * int16_t(weights) + ((Ints)both >> 16) * int16_t(weights >> 16);
}

#include "one_piece.h"
