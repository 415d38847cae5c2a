// Packed weight formats. Each unpacks into one common form, over which the products are written.
//
// A row is cut into units of 512 weights, and a unit into 16 parcels of 32, one for each lane of a
// vector (narrow vectors take a unit in several parts). A parcel's codes lie in that lane of eight
// byte vectors: slot 4v + c is byte c of vector v. So 32 products add up as integers before one
// conversion to float, and a lane needs one scale, or one for each half if the format is kSplit:
//
//     weight = scale * (code - kZero) + offset
#pragma once

constexpr int kUnit = 512, kParcels = 16;

struct Codes {
  Bytes low, high;  // a piece holds slots 0..15 of a parcel; slots 16..31
};

// The scales and offsets of up to kRowsAtOnce rows as floats, one for each Format::group weights, or half of that.
struct RowScales {
  float *scale, *second, *offset;  // `second` is for formats in which each half of a parcel has its own
};

MTP_INLINE Bytes shift_right(Bytes x, int bits) { return (Bytes)((Words)x >> bits); }
MTP_INLINE Bytes shift_left(Bytes x, int bits) { return (Bytes)((Words)x << bits); }
MTP_INLINE Codes nibbles(Bytes x) { return {x & 15, shift_right(x, 4) & 15}; }

// Within each piece, word s of out[w] is word w of in[s].
MTP_INLINE void transpose(const Bytes (&in)[4], Bytes* out) {
  const Bytes a = low_words(in[0], in[1]), b = high_words(in[0], in[1]);
  const Bytes c = low_words(in[2], in[3]), d = high_words(in[2], in[3]);
  out[0] = low_halves(a, c), out[1] = high_halves(a, c), out[2] = low_halves(b, d), out[3] = high_halves(b, d);
}

// From read(Index<first parcel>), which gives the Codes of kPieces consecutive parcels.
template <int First, class Read>
MTP_INLINE void from_pieces(Bytes* out, Read read) {
  Bytes low[4], high[4];
  unroll<4>([&](auto s) MTP_LAMBDA {
    const Codes codes = read(Index<First + decltype(s)::value * kPieces>{});
    low[s.value] = codes.low, high[s.value] = codes.high;
  });
  transpose(low, out);
  transpose(high, out + 4);
}

// The same for parcels that are 16 bytes of nibbles, which are cheaper to transpose still packed.
template <class Read>
MTP_INLINE void from_nibbles(Bytes* out, Read read) {
  const Bytes packed[4] = {read(0), read(1), read(2), read(3)};
  transpose(packed, out);
  unroll<4>([&](auto v) MTP_LAMBDA {
    const Codes codes = nibbles(out[v.value]);
    out[v.value] = codes.low, out[4 + v.value] = codes.high;
  });
}

// Shifts parcel n's piece right by 2 * (n / 2 % Period).
template <int First, int Period>
MTP_INLINE Bytes shift_by_pair(Bytes x) {
  return (Bytes)((Words)x >> constant<Words, uint32_t>([](int i) { return (First + i / 4) / 2 % Period * 2; }));
}

struct FormatDefaults {
  static constexpr int kZero = 0;
  static constexpr bool kOffsets = false;
  static constexpr bool kScaleInBlock = false;  // an FP16 scale leads each parcel; no RowScales
  static constexpr bool kSplit = false;
  static constexpr bool kSecondScales = false;  // of each parcel's second half
  static constexpr int kOffsetsInGroup = 1;
  static constexpr bool kGrid = false;   // `unpack` takes the matrix's codebook
  static constexpr int kMostDirect = 1;  // input counts with a kernel of their own; each costs time to compile
  static constexpr int kOverread = 0;    // bytes read past the end of a unit
  static constexpr int parcel(int lane) { return lane % 4 * kPieces + lane / 4; }
  static constexpr int weight(int parcel, int slot) { return 32 * parcel + slot; }  // within the unit
  static constexpr int scale_of(int parcel, int) { return parcel; }                 // with groups of 32
  static int group(const Matrix&) { return 32; }
  static void read_scales(const Matrix&, int64_t, int, RowScales) {}
};

// The lanes' parcels where a piece holds two, or where it loads every other one.
constexpr int paired_parcel(int lane) { return lane % 4 / 2 * 2 * kPieces + lane % 2 + lane / 4 * 2; }

// MLX affine: a row is one little-endian bit stream; scales and biases are separate arrays.
template <int Bits>
struct Affine : FormatDefaults {
  static constexpr int kBits = Bits;  // of a code; 8 means that it is signed
  static constexpr int kParcelBytes = 4 * Bits, kUnitBytes = kParcels * kParcelBytes;
  static constexpr bool kOffsets = true;
  static constexpr int kOverread = Bits == 3 ? 4 : 0, kMostDirect = Bits == 4 ? 8 : Bits == 3 ? 1 : 3;

  static constexpr int parcel(int lane) { return Bits == 2 ? paired_parcel(lane) : FormatDefaults::parcel(lane); }
  static constexpr int weight(int parcel, int slot) {
    if (Bits == 2) return 32 * parcel + slot / 16 * 16 + slot % 4 * 4 + slot / 4 % 4;
    return 32 * parcel + (Bits == 4 ? slot % 16 * 2 + slot / 16 : slot);
  }
  static int group(const Matrix& w) { return w.group; }

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    const int per_row = w.columns >> __builtin_ctz(w.group), groups = rows * per_row;
    with_float_type(w.scale_type, [&](auto type) MTP_LAMBDA {
      constexpr Encoding kType = decltype(type)::value;
      for (int i = 0; i < groups; i += kLanes) {
        const int64_t at = (row * per_row + i) * kWidth<kType>;
        __builtin_prefetch(w.scales + at + 512);
        __builtin_prefetch(w.biases + at + 512);
        const Floats scale = widen_some<kType>(w.scales + at, groups - i);
        const Floats bias = widen_some<kType>(w.biases + at, groups - i);
        store(out.scale + i, scale);
        store(out.offset + i, Bits == 8 ? fma(scale, splat(128), bias) : bias);
      }
    });
  }

  // 16 codes that start at byte Start of each piece. Any two neighbours lie within two bytes:
  // gather those, multiply the pair to the top of its 16 bits, then move each to its own byte.
  template <int Start>
  static MTP_INLINE Bytes straddling(Bytes x) {
    const Bytes sources = constant<Bytes, uint8_t>([](int i) { return Start + i % 16 / 2 * 2 * Bits / 8 + i % 2; });
    const Shorts lift = constant<Shorts, uint16_t>([](int i) { return 1 << (16 - 2 * Bits - i % 8 * 2 * Bits % 8); });
    const Shorts pairs = (Shorts)shuffle(x, sources) * lift;
    constexpr uint16_t kLow = (1 << Bits) - 1, kHigh = kLow << 8;
    return (Bytes)((pairs >> (16 - 2 * Bits) & kLow) | (pairs >> (8 - Bits) & kHigh));
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    const uint8_t* part = unit + First * kParcelBytes;
    if constexpr (Bits == 2) {
      const Bytes a = load<Bytes>(part), b = load<Bytes>(part + kBytes), c = low_words(a, b), d = high_words(a, b);
      const Bytes words[2] = {low_words(c, d), high_words(c, d)};
      unroll<8>([&](auto v) MTP_LAMBDA { out[v.value] = shift_right(words[v.value / 4], v.value % 4 * 2) & 3; });
    } else if constexpr (Bits == 4) {
      from_nibbles(out, [&](int s) MTP_LAMBDA { return load<Bytes>(part + s * kBytes); });
    } else {
      from_pieces<First>(out, [&](auto first) MTP_LAMBDA -> Codes {
        const uint8_t* p = unit + first.value * kParcelBytes;
        const Bytes start = load_pieces<kParcelBytes>(p);
        if constexpr (Bits == 3) {
          return {straddling<0>(start), straddling<6>(start)};
        } else if constexpr (Bits == 8) {
          return {start ^ 0x80, load_pieces<32>(p + 16) ^ 0x80};
        } else {
          return {straddling<0>(start), straddling<16 - 2 * Bits>(load_pieces<kParcelBytes>(p + kParcelBytes - 16))};
        }
      });
    }
  }
};

// The rest are GGUF's. Q4_0: a scale, then 16 bytes of nibbles.
struct Q4_0 : FormatDefaults {
  static constexpr int kBits = 4, kParcelBytes = 18, kUnitBytes = kParcels * 18, kZero = 8, kMostDirect = 8;
  static constexpr bool kScaleInBlock = true;
  static constexpr int parcel(int lane) { return paired_parcel(lane); }  // a stride of whole words loads faster
  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    from_nibbles(out, [&](int s) MTP_LAMBDA { return load_pieces<36>(unit + 18 * (First + parcel(s)) + 2); });
  }
};

// A scale, then 32 signed bytes.
struct Q8_0 : FormatDefaults {
  static constexpr int kBits = 8, kParcelBytes = 34, kUnitBytes = kParcels * 34, kMostDirect = 8;
  static constexpr bool kScaleInBlock = true;
  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    from_pieces<First>(out, [&](auto first) MTP_LAMBDA -> Codes {
      return {load_pieces<34>(unit + 34 * first.value + 2), load_pieces<34>(unit + 34 * first.value + 18)};
    });
  }
};

// Q4_K and Q5_K, per 256 weights: two FP16 factors, 12 bytes of 6-bit scales and minimums, Q5_K's 32
// bytes of fifth bits, then 128 bytes of nibbles in which each 32 bytes hold two groups.
template <int Bits>
struct QK : FormatDefaults {
  static constexpr int kBits = Bits, kBlockBytes = 16 + 32 * Bits, kUnitBytes = 2 * kBlockBytes,
                       kMostDirect = Bits == 4 ? 8 : 4;
  static constexpr bool kOffsets = true, kSplit = true;
  static constexpr int weight(int parcel, int slot) {
    return parcel / 2 * 64 + slot / 16 * 32 + parcel % 2 * 16 + slot % 16;
  }
  static constexpr int scale_of(int parcel, int half) { return parcel / 2 * 2 + half; }

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    // A piece holds one block's first 16 bytes. Scales 0..3 and minimums 0..3 are six bits of a
    // byte; the others join a nibble of the last four bytes with those bytes' top two bits.
    const Bytes lows = constant<Bytes, uint8_t>([](int i) { return i % 4 + (i % 8 >= 4 ? 12 : 4 + i % 16 / 8 * 4); });
    const Bytes tops = constant<Bytes, uint8_t>([](int i) { return i % 8 >= 4 ? i % 4 + 4 + i % 16 / 8 * 4 : 128; });
    const Words shifts = constant<Words, uint32_t>([](int i) { return i % 4 == 3 ? 4 : 0; });
    const Bytes masks = constant<Bytes, uint8_t>([](int i) { return i % 8 >= 4 ? 15 : 63; });
    for (int group = 0, end = rows * w.columns / 32; group < end; group += 8 * kPieces, p += kPieces * kBlockBytes) {
      Bytes heads{};
      if (group + 8 * kPieces <= end) {
        heads = load_pieces<kBlockBytes>(p);
      } else {
        for (int i = 0; i < (end - group) / 8; ++i)
          __builtin_memcpy(reinterpret_cast<uint8_t*>(&heads) + 16 * i, p + i * kBlockBytes, 16);
      }
      const Bytes both =
          ((Bytes)((Words)shuffle(heads, lows) >> shifts) & masks) | (shift_right(shuffle(heads, tops), 2) & 48);
      unroll<2>([&](auto which) MTP_LAMBDA {
        constexpr int kMinimum = decltype(which)::value;
        const Bytes small =
            shuffle(both, constant<Bytes, uint8_t>([](int i) { return i % 2 ? 128 : 8 * kMinimum + i % 16 / 2; }));
        const Bytes copies = shuffle(heads, constant<Bytes, uint8_t>([](int i) { return 2 * kMinimum + i % 2; }));
        const Shorts factors = (Shorts)copies ^ uint16_t(kMinimum << 15);
        unroll<2 * kLanes, kLanes>([&](auto at) MTP_LAMBDA {
          const Ints whole = (Ints)load_shorts(reinterpret_cast<const uint8_t*>(&small) + 2 * at.value);
          const Floats factor = load_f16(reinterpret_cast<const uint8_t*>(&factors) + 2 * at.value);
          store((kMinimum ? out.offset : out.scale) + group + at.value,
                __builtin_convertvector(whole, Floats) * factor);
        });
      });
    }
  }

  static MTP_INLINE Bytes low_bits(const uint8_t* unit, int parcel) {
    return load<Bytes>(unit + (parcel / 8 + 1) * kBlockBytes - 128 + parcel % 8 * 16);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    if constexpr (Bits == 4) {
      from_nibbles(out, [&](int s) MTP_LAMBDA { return low_bits(unit, First + s * kPieces); });
    } else {
      from_pieces<First>(out, [&](auto first) MTP_LAMBDA -> Codes {
        constexpr int kAt = decltype(first)::value;
        const Codes low = nibbles(low_bits(unit, kAt));
        const Bytes high = shift_by_pair<kAt, 4>(load_alternating<kAt>(unit + kAt / 8 * kBlockBytes + 16));
        return {low.low | (shift_left(high, 4) & 16), low.high | (shift_left(high, 3) & 16)};
      });
    }
  }
};

// The formats with a scale for each 16 weights, in which a parcel's halves are 64 weights apart.
struct BySixteen : FormatDefaults {
  static constexpr bool kSplit = true, kSecondScales = true;
  static constexpr int weight(int parcel, int slot) {
    return parcel / 4 * 128 + slot / 16 * 64 + parcel % 4 * 16 + slot % 16;
  }

  // From the signed bytes of a block's 16 scales, in order.
  static MTP_INLINE void put_scales(uint64_t front, uint64_t back, float factor, int parcel, RowScales out) {
    scale_bytes(uint32_t(front) | back << 32, factor, out.scale + parcel);
    scale_bytes(front >> 32 | back >> 32 << 32, factor, out.second + parcel);
  }
};

// Per 256 weights: 128 bytes of nibbles, 64 of upper bit pairs, a signed scale per 16, an FP16 factor.
struct Q6_K : BySixteen {
  static constexpr int kBits = 6, kBlockBytes = 210, kUnitBytes = 420, kZero = 32, kMostDirect = 4;

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int parcel = 0; parcel < rows * w.columns / 32; parcel += 8, p += kBlockBytes) {
      put_scales(load<uint64_t>(p + 192), load<uint64_t>(p + 200), read_f16(p + 208), parcel, out);
    }
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    from_pieces<First>(out, [&](auto first) MTP_LAMBDA -> Codes {
      constexpr int kAt = decltype(first)::value;
      const uint8_t* block = unit + kAt / 8 * kBlockBytes;
      const Codes low = nibbles(load<Bytes>(block + kAt % 8 * 16));
      const Bytes high = shift_by_pair<kAt, 2>(load_alternating<kAt>(block + 128 + kAt % 8 / 4 * 32));
      return {low.low | (shift_left(high, 4) & 48), low.high | (high & 48)};
    });
  }
};

constexpr int kNonLinearLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

template <const int (&Levels)[16]>
MTP_INLINE void look_up_codes(Bytes* codes) {
  const Bytes levels = constant<Bytes, int8_t>([](int i) { return Levels[i % 16]; });
  unroll<8>([&](auto v) MTP_LAMBDA { codes[v.value] = shuffle(levels, codes[v.value]); });
}

// Per 256 weights: an FP16 factor, 6-bit scales split over 2 and 4 bytes, then nibbles that index a table.
struct IQ4_XS : FormatDefaults {
  static constexpr int kBits = 8, kBlockBytes = 136, kUnitBytes = 272, kMostDirect = 3;

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int group = 0; group < rows * w.columns / 32; group += 8, p += kBlockBytes) {
      uint64_t low = load<uint32_t>(p + 4), high = load<uint16_t>(p + 2);
      low = (low | low << 16) & 0x0000ffff0000ffff, high = (high | high << 24) & 0x000000ff000000ff;
      low = (low | low << 8) & 0x00ff00ff00ff00ff, high = (high | high << 12) & 0x000f000f000f000f;
      low = (low | low << 4) & 0x0f0f0f0f0f0f0f0f, high = (high | high << 6) & 0x0303030303030303;
      const uint64_t minus_32 = ((low | high << 4) + 0x6060606060606060) ^ 0x8080808080808080;
      scale_bytes(minus_32, read_f16(p), out.scale + group);
    }
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    from_nibbles(out, [&](int s) MTP_LAMBDA {
      const int parcel = First + s * kPieces;
      return load<Bytes>(unit + parcel / 8 * kBlockBytes + 8 + parcel % 8 * 16);
    });
    look_up_codes<kNonLinearLevels>(out);
  }
};
