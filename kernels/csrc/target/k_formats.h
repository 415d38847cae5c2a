// GGUF's K formats, in the form that formats.h describes.
#pragma once

// Shifts parcel n's piece right by 2 * (n / 2 % Period).
template <int First, int Period>
MTP_INLINE Bytes shift_by_pair(Bytes x) {
  return (Bytes)((Words)x >> constant<Words, uint32_t>([](int i) { return (First + i / 4) / 2 % Period * 2; }));
}

// Q4_K and Q5_K, per 256 weights: two FP16 factors, 12 bytes of 6-bit scales and minimums, Q5_K's 32
// bytes of fifth bits, then 128 bytes of nibbles in which each 32 bytes hold two groups.
template <int Bits>
struct QK : FormatDefaults {
  static constexpr int kBits = Bits, kBlockBytes = 16 + 32 * Bits, kUnitBytes = 2 * kBlockBytes;
  static constexpr bool kOffsets = true, kScaleInBlock = true;

  // The scale and the offset of the group that has each lane's parcel's number. Scales 0..3 and minimums 0..3 are six
  // bits of a byte; the others join a nibble of the last four bytes with those bytes' top two bits.
  template <class In>
  static MTP_INLINE Floats group_scales(const uint8_t* unit, float* offsets) {
    const Words bits = In::bytes(unit, [](int group, int c) {
      if (group < 4) return c % 2 ? 128 : 4 + 2 * c + group;
      return c % 2 ? 2 * c - 2 + group : 8 + group;
    });
    const Words mask = In::each([](int group) { return group < 4 ? 63 : 15; });
    const Words minimum = (bits >> In::each([](int group) { return 16 + (group & 4); }) & mask) | (bits >> 26 & 48);
    const Floats factors = In::two_factors(unit);
    store(offsets, to_floats(-minimum) * doubled<1>(factors));
    return to_floats((bits & mask) | (bits >> 10 & 48)) * doubled<0>(factors);
  }
};

// Neighbouring lanes read the same bytes, one for the low nibbles and one for the high.
struct Q4_K : QK<4> {
  static constexpr int kMostDirect = 8;
  static constexpr bool kSharesInputs = true;
  static constexpr bool kHighInPlace = kUnsignedBytes;  // high nibbles stay there, and their scales are divided by 16
  static constexpr int parcel(int lane) { return paired_parcel(lane); }
  static constexpr int offset_place(int offset) { return offset - offset % kLanes + paired_lane(offset % kLanes); }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float* offsets) {
    out[0] = group_scales<Lanes<Q4_K, First>>(unit, offsets);
    if (kHighInPlace) out[0] *= constant<Floats, float>([](int lane) { return lane % 2 ? 0.0625f : 1; });
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    MTP_UNROLLED for (int n = 0; n < 4; ++n) {
      const int parcel = First + n % 2 * 2 * kPieces;
      out[n] = load_pieces<32>(unit + parcel / 8 * kBlockBytes + 16 + (parcel % 8 + n / 2) * 16);
    }
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) {
    const Bytes a = held[v / 4 * 2], b = held[v / 4 * 2 + 1];
    const Bytes words[4] = {twice_each<0>(a, b), twice_each<1>(a, b), twice_each<2>(a, b), twice_each<3>(a, b)};
    if (kHighInPlace) return words[v % 4] & constant<Bytes, uint8_t>([](int i) { return 15 << i / 4 % 2 * 4; });
    return (Bytes)((Words)words[v % 4] >> constant<Words, uint32_t>([](int lane) { return lane % 2 * 4; })) & 15;
  }
};

// A parcel is 16 bytes, whose low and high nibbles belong to different groups.
struct Q5_K : QK<5> {
  static constexpr int kMostDirect = 4;
  static constexpr bool kSplit = true;
  static constexpr int weight(int parcel, int slot) {
    return parcel / 2 * 64 + slot / 16 * 32 + parcel % 2 * 16 + slot % 16;
  }

  struct InOrder : QK {
    static constexpr int parcel(int lane) { return lane; }
  };

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float* offsets) {
    const Words all = (Words)group_scales<Lanes<InOrder, First>>(unit, offsets);
    out[0] = (Floats)permuted(all, all, [](int lane) { return parcel(lane) / 2 * 2; });
    out[1] = (Floats)permuted(all, all, [](int lane) { return parcel(lane) / 2 * 2 + 1; });
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    from_pieces<First>(out, [&](auto first) MTP_LAMBDA -> Codes {
      constexpr int kAt = decltype(first)::value;
      const uint8_t* block = unit + kAt / 8 * kBlockBytes;
      const Codes low = nibbles(load<Bytes>(block + 48 + kAt % 8 * 16));
      const Bytes high = shift_by_pair<kAt, 4>(load_alternating<kAt>(block + 16));
      return {low.low | (shift_left(high, 4) & 16), low.high | (shift_left(high, 3) & 16)};
    });
  }
};

// The formats with a scale for each 16 weights, in which a parcel's halves are 64 weights apart.
struct BySixteen : FormatDefaults {
  static constexpr bool kSplit = true, kScaleInBlock = true;
  static constexpr int weight(int parcel, int slot) {
    return parcel / 4 * 128 + slot / 16 * 64 + parcel % 4 * 16 + slot % 16;
  }
  static constexpr int scale_of(int parcel, int half) { return weight(parcel, 16 * half) / 16; }

  // From a block's 64 bytes of bit pairs, the word that has those of vectors V and V + 4.
  template <class In, int V>
  static MTP_INLINE Words pair_words(const uint8_t* p) {
    if constexpr (kPieces == 2 && In::parcel(1) == 2)  // which GCC does not find
      return (Words)twice_each<V>(load<Bytes>(p + In::kStart), load<Bytes>(p + In::kStart + kBytes));
    else
      return In::template words<16>(p, [](int parcel) { return parcel / 4 * 8 + parcel % 2 * 4 + V; });
  }

  // The same, with V's in bits 0 and 1 of each byte, and the other's in bits 4 and 5.
  template <class In, int V>
  static MTP_INLINE Bytes bit_pairs(const uint8_t* p) {
    return (Bytes)(pair_words<In, V>(p) >> In::each([](int parcel) { return parcel & 2; }));
  }
};

// Per 256 weights: 128 bytes of nibbles, 64 of upper bit pairs, a signed scale per 16, an FP16 factor.
struct Q6_K : BySixteen {
  static constexpr int kBits = 6, kBlockBytes = 210, kUnitBytes = 420, kZero = 32, kMostDirect = 8;

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    using In = Lanes<Q6_K, First>;
    const Words both = In::bytes(unit + 192, [](int parcel, int c) { return scale_of(parcel, c / 2); });
    out[0] = to_floats((Words)((Ints)(both << 16) >> 24)) * In::factor(unit + 208);
    out[1] = to_floats((Words)((Ints)both >> 24)) * In::factor(unit + 208);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    hold_nibbles(out, [&](int s) MTP_LAMBDA {
      const int parcel = First + s * kPieces;
      return load<Bytes>(unit + parcel / 8 * kBlockBytes + parcel % 8 * 16);
    });
    unroll<4>([&](auto v)
                  MTP_LAMBDA { out[4 + v.value] = bit_pairs<Lanes<Q6_K, First>, decltype(v)::value>(unit + 128); });
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) {
    return held_nibbles(held, v) | (shift_left(held[4 + v % 4], v < 4 ? 4 : 0) & 48);
  }
};

// Per 256 weights: a 4-bit scale and minimum per 16, 64 bytes of bit pairs, then their two FP16 factors. Codes stay
// where they are in their bytes, as far as the products allow, and the scales make up for that.
struct Q2_K : BySixteen {
  static constexpr int kBits = 4, kBlockBytes = 84, kUnitBytes = 168, kOffsetsInGroup = 2;
  static constexpr bool kOffsets = true;
  static constexpr int kHighShift = kUnsignedBytes ? 0 : 4;  // of the second half's codes

  // Two lanes share their factors, so they must be in one block.
  static constexpr int parcel(int lane) { return kLanes > 8 ? paired_parcel(lane) : BySixteen::parcel(lane); }
  static constexpr int lane_of(int parcel) { return kLanes > 8 ? paired_lane(parcel) : usual_lane(parcel); }

  // A part's offsets are its lanes' first halves', then their second halves'.
  static constexpr int offset_place(int offset) {
    const int own = offset % (2 * kLanes);
    return offset - own + own / 4 % 2 * kLanes + lane_of(own / 8 * 4 + own % 4);
  }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float* offsets) {
    using In = Lanes<Q2_K, First>;
    const Words both = In::bytes(unit, [](int parcel, int c) { return c < 2 ? scale_of(parcel, 1 - c) : 128; });
    auto correction = [](int lane) { return (parcel(lane) & 2 ? 0.25f : 1) / (16 >> kHighShift); };
    const Floats factors = In::two_factors(unit + 80);
    const Floats step = doubled<0>(factors) * constant<Floats, float>(correction),
                 least = doubled<1>(factors) * -0.0625f;
    out[0] = to_floats(both >> (4 + kHighShift) & 0xf0 >> kHighShift) * step;
    out[1] = to_floats(both & 15) * step;
    store(offsets, to_floats(both >> 8 & 0xf0) * least);
    store(offsets + kLanes, to_floats(both & 0xf0) * least);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    unroll<4>([&](auto v)
                  MTP_LAMBDA { out[v.value] = (Bytes)pair_words<Lanes<Q2_K, First>, decltype(v)::value>(unit + 16); });
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) {
    const Bytes low = constant<Bytes, uint8_t>([](int i) { return 3 << (parcel(i / 4) & 2); });
    return v < 4 ? held[v] & low : shift_right(held[v - 4], kHighShift) & shift_left(low, 4 - kHighShift);
  }
};

// Per 256 weights: 32 bytes of third bits, 64 of bit pairs, 12 of 6-bit scales, an FP16 factor.
struct Q3_K : BySixteen {
  static constexpr int kBits = 3, kBlockBytes = 110, kUnitBytes = 220, kZero = 4;

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    using In = Lanes<Q3_K, First>;  // the bytes are each half's low four bits, then both halves' top two
    const Words bits = In::bytes(unit + 94, [](int parcel, int c) { return c < 3 ? 2 + 4 * c + parcel % 4 : 128; }) >>
                       In::each([](int parcel) { return parcel & 4; });
    out[0] = to_floats(((bits & 15) | (bits >> 12 & 48)) - 32) * In::factor(unit + 108);
    out[1] = to_floats(((bits >> 8 & 15) | (bits >> 14 & 48)) - 32) * In::factor(unit + 108);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    using In = Lanes<Q3_K, First>;
    unroll<4>([&](auto v) MTP_LAMBDA {
      constexpr int kV = decltype(v)::value;
      const Bytes low = bit_pairs<In, kV>(unit + 32);
      const Bytes third = (Bytes)(In::template words<8>(unit, [](int parcel) { return parcel % 2 * 4 + kV; }) >>
                                  In::each([](int parcel) { return parcel / 4 * 4 + parcel % 4 / 2; }));
      out[kV] = (low & 3) | (shift_left(third, 2) & 4), out[4 + kV] = (shift_right(low, 4) & 3) | (third & 4);
    });
  }
};
