// The part of the SIMD layer that all 16-byte targets share.
#pragma once

// The first `bytes` bytes at p, then zeros. Reads nothing further.
MTP_INLINE Bytes load_first(const void* p, int bytes) {
  Bytes out{};
  __builtin_memcpy(&out, p, bytes);
  return out;
}

// kLanes unsigned bytes, one to a lane.
MTP_INLINE Words load_bytes(const void* p) { return (Words{} + load<uint32_t>(p)) >> Words{0, 8, 16, 24} & 255; }

// Lanes 0..3 become sum(x[0])... sum(x[3]), to the bit.
MTP_INLINE Floats sum_each(const Floats (&x)[4]) { return Floats{sum(x[0]), sum(x[1]), sum(x[2]), sum(x[3])}; }

// Piece i is the 16 bytes at p + i * Stride.
template <int Stride>
MTP_INLINE Bytes load_pieces(const uint8_t* p) {
  return load<Bytes>(p);
}

// The two pieces at p in turn, starting with piece First % 2.
template <int First>
MTP_INLINE Bytes load_alternating(const uint8_t* p) {
  return load<Bytes>(p + First % 2 * 16);
}

// Per piece: the low two words of a and b, interleaved; the high two.
MTP_INLINE Bytes low_words(Bytes a, Bytes b) {
  return (Bytes)Words{((Words)a)[0], ((Words)b)[0], ((Words)a)[1], ((Words)b)[1]};
}
MTP_INLINE Bytes high_words(Bytes a, Bytes b) {
  return (Bytes)Words{((Words)a)[2], ((Words)b)[2], ((Words)a)[3], ((Words)b)[3]};
}

// Per piece: the low halves of a and b; the high halves.
MTP_INLINE Bytes low_halves(Bytes a, Bytes b) { return (Bytes)Longs{((Longs)a)[0], ((Longs)b)[0]}; }
MTP_INLINE Bytes high_halves(Bytes a, Bytes b) { return (Bytes)Longs{((Longs)a)[1], ((Longs)b)[1]}; }

// Lane i is p[index[i]], where each index is below kLanes or 8, whichever is more.
MTP_INLINE Floats look_up(const float* p, Ints index) {
  return Floats{p[index[0]], p[index[1]], p[index[2]], p[index[3]]};
}

// x becomes those entries of a table of 16-bit numbers.
template <int Entries, int Count>
MTP_INLINE void look_up_shorts(const uint8_t* table, const uint16_t* index, Shorts (&x)[Count]) {
  MTP_UNROLLED for (int i = 0; i < Count; ++i) x[i] = look_up_eight(table, index + 8 * i);
}

// Per piece: word K of a twice, then word K of b twice.
template <int K>
MTP_INLINE Bytes twice_each(Bytes a, Bytes b) {
  return (Bytes)Words{((Words)a)[K], ((Words)a)[K], ((Words)b)[K], ((Words)b)[K]};
}

// Per piece: words K and K + 2 of a, then those of b.
template <int K>
MTP_INLINE Bytes alternate_words(Bytes a, Bytes b) {
  return (Bytes)Words{((Words)a)[K], ((Words)a)[K + 2], ((Words)b)[K], ((Words)b)[K + 2]};
}

// The bytes of a where `mask` is 255, and those of b where it is 0.
MTP_INLINE Bytes blended(Bytes mask, Bytes a, Bytes b) { return ((a ^ b) & mask) ^ b; }

// Adds 16 to each code, which is below that, whose byte of `flags` has its `bit`.
MTP_INLINE Bytes with_sixteen(Bytes codes, Bytes flags, Bytes bit) {
  return codes | ((Bytes)((flags & bit) == bit) & 16);
}

// The first piece becomes the sum of all pieces.
MTP_INLINE Floats add_pieces(Floats x) { return x; }

// Lane i is the FP16 number that leads parcel Format::parcel(i) at p.
template <class Format>
MTP_INLINE Floats gather_f16(const uint8_t* p) {
  Shorts halves{};
  unroll<4>([&](auto i)
                MTP_LAMBDA { halves[i.value] = load<uint16_t>(p + Format::parcel(i.value) * Format::kParcelBytes); });
  return load_f16(&halves);
}

MTP_INLINE float read_f16(const uint8_t* p) {
  const uint64_t alone = load<uint16_t>(p);
  return load_f16(&alone)[0];
}
