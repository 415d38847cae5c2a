// The part of the SIMD layer that all 16-byte targets share.
#pragma once

// The first `bytes` bytes at p, then zeros. Reads nothing further.
MTP_INLINE Bytes load_first(const void* p, int bytes) {
  Bytes out{};
  __builtin_memcpy(&out, p, bytes);
  return out;
}

// Piece i is the 16 bytes at p + i * Stride.
template <int Stride>
MTP_INLINE Bytes load_pieces(const uint8_t* p) {
  return load<Bytes>(p);
}

// Of the four pieces at p, the ones numbered P0..P3; a narrow vector starts at entry First.
template <int First, int P0, int P1, int P2, int P3>
MTP_INLINE Bytes pick_pieces(const uint8_t* p) {
  constexpr int picks[] = {P0, P1, P2, P3};
  return load<Bytes>(p + 16 * picks[First]);
}

// Both halves of piece i are the 8 bytes at p + 8 * i.
MTP_INLINE Bytes load_doubled(const uint8_t* p) { return (Bytes)(Longs{} + load<uint64_t>(p)); }

// Per piece: the low halves of a and b; the high halves.
MTP_INLINE Bytes low_halves(Bytes a, Bytes b) { return (Bytes)Longs{((Longs)a)[0], ((Longs)b)[0]}; }
MTP_INLINE Bytes high_halves(Bytes a, Bytes b) { return (Bytes)Longs{((Longs)a)[1], ((Longs)b)[1]}; }

// Lane i is p[index[i]], where index[i] is i / 2 if Fine, else i / 4, i / 8 or i / 16.
template <bool Fine>
MTP_INLINE Floats spread(const float* p, Ints) {
  return Fine ? Floats{p[0], p[0], p[1], p[1]} : splat(p[0]);
}

MTP_INLINE float read_f16(const uint8_t* p) {
  const uint64_t alone = load<uint16_t>(p);
  return load_f16(&alone)[0];
}

// Every lane of piece i is the FP16 number at p + i * Stride.
template <int Stride>
MTP_INLINE Floats spread_f16(const uint8_t* p) {
  return splat(read_f16(p));
}

// out[i] = scale * (signed byte i of `bytes`), for 8 bytes.
MTP_INLINE void scale_bytes(uint64_t bytes, float scale, float* out) {
  for (int i = 0; i < 8; ++i) out[i] = scale * int8_t(bytes >> 8 * i);
}
