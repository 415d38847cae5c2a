// Packed weight formats. Each unpacks into one common form, over which the products are written.
//
// A block is 32 consecutive weights. Its codes unpack into one piece of each of two byte vectors,
// `a` and `b`: slot j (0..15 in a, 16..31 in b) holds weight order(j) of the block. So a 4-byte
// lane of a and b together covers 8 weights, which always share a scale:
//
//     weight = scale * (code - kZero) + offset
//
// A unit is the kBlocks blocks that one turn of a loop unpacks.
#pragma once

struct Codes {
  Bytes a, b;
};

// One row's scales and offsets as floats, a pair per group, followed by zeros.
struct RowScales {
  alignas(64) float scale[kMaxPackedColumns / 16 + 2 * kLanes];
  alignas(64) float offset[kMaxPackedColumns / 32 + 2 * kLanes];
};

struct FormatDefaults {
  static constexpr int kBlocks = 4;
  static constexpr int kZero = 0;
  static constexpr bool kSigned = false;  // else codes are in 0..63
  static constexpr bool kOffsets = false;
  static constexpr bool kScaleInBlock = false;  // an FP16 scale leads each block; no RowScales
  static constexpr bool kFine = false;          // a scale per 16 weights
  static constexpr int kOverread = 0;           // bytes read past the end of a unit
  static constexpr int order(int slot) { return slot; }
  static int group(const Matrix&) { return 32; }
  static void read_scales(const Matrix&, int64_t, RowScales&) {}
};

MTP_INLINE Bytes shift_right(Bytes x, int bits) { return (Bytes)((Words)x >> bits); }
MTP_INLINE Bytes shift_left(Bytes x, int bits) { return (Bytes)((Words)x << bits); }
MTP_INLINE Codes nibbles(Bytes x) { return {x & 15, shift_right(x, 4) & 15}; }

// Shifts the piece for block n right by (n / Every * Bits) % 8.
template <int Block, int Every, int Bits>
MTP_INLINE Bytes shift_by_block(Bytes x) {
  return (Bytes)((Words)x >> constant<Words, uint32_t>([](int i) { return (Block + i / 4) / Every * Bits % 8; }));
}

// MLX affine: a row is one little-endian bit stream; scales and biases are separate arrays.
template <int Bits>
struct Affine : FormatDefaults {
  static constexpr int kBlockBytes = 4 * Bits, kUnitBytes = 4 * kBlockBytes;
  static constexpr bool kOffsets = true, kSigned = Bits == 8;
  static constexpr int kOverread = Bits == 3 ? 4 : 0;

  static constexpr int order(int slot) {
    return Bits == 4 ? slot % 16 * 2 + slot / 16 : Bits == 2 ? slot % 8 * 4 + slot / 8 : slot;
  }
  static int group(const Matrix& w) { return w.group; }

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, RowScales& out) {
    const int groups = w.columns >> __builtin_ctz(w.group);
    with_float_type(w.scale_type, [&](auto type) MTP_LAMBDA {
      constexpr Encoding kType = decltype(type)::value;
      for (int i = 0; i < groups; i += kLanes) {
        const int64_t at = (row * groups + i) * kWidth<kType>;
        __builtin_prefetch(w.scales + at + 512);
        __builtin_prefetch(w.biases + at + 512);
        const Floats scale = widen_some<kType>(w.scales + at, groups - i);
        const Floats bias = widen_some<kType>(w.biases + at, groups - i);
        store(out.scale + i, scale);
        store(out.offset + i, kSigned ? fma(scale, splat(128), bias) : bias);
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

  template <int Block>
  static MTP_INLINE Codes codes(const uint8_t* unit) {
    const uint8_t* p = unit + Block * kBlockBytes;
    if constexpr (Bits == 2) {
      const Longs twice = (Longs)load_doubled(p);
      const Bytes low = (Bytes)(twice >> constant<Longs, uint64_t>([](int i) { return i % 2 * 2; }));
      return {low & 3, shift_right(low, 4) & 3};
    } else if constexpr (Bits == 3) {
      const Bytes x = load_pieces<kBlockBytes>(p);
      return {straddling<0>(x), straddling<6>(x)};
    } else if constexpr (Bits == 4) {
      return nibbles(load<Bytes>(p));
    } else if constexpr (Bits == 8) {
      return {load_pieces<32>(p) ^ 0x80, load_pieces<32>(p + 16) ^ 0x80};
    } else {
      return {straddling<0>(load_pieces<kBlockBytes>(p)),
              straddling<16 - 2 * Bits>(load_pieces<kBlockBytes>(p + kBlockBytes - 16))};
    }
  }
};

// The rest are GGUF's. Q4_0: scale, 16 bytes of nibbles.
struct Q4_0 : FormatDefaults {
  static constexpr int kBlockBytes = 18, kUnitBytes = 72, kZero = 8;
  static constexpr bool kScaleInBlock = true;
  template <int Block>
  static MTP_INLINE Codes codes(const uint8_t* unit) {
    return nibbles(load_pieces<18>(unit + 18 * Block + 2));
  }
};

// Scale, 32 signed bytes.
struct Q8_0 : FormatDefaults {
  static constexpr int kBlockBytes = 34, kUnitBytes = 136;
  static constexpr bool kScaleInBlock = true, kSigned = true;
  template <int Block>
  static MTP_INLINE Codes codes(const uint8_t* unit) {
    return {load_pieces<34>(unit + 34 * Block + 2), load_pieces<34>(unit + 34 * Block + 18)};
  }
};

// Q4_K and Q5_K: two FP16 factors, 12 bytes of 6-bit scales and minimums, Q5_K's 32 bytes of fifth
// bits, then 128 bytes of nibbles in which each 32 bytes hold two blocks.
template <int Bits>
struct QK : FormatDefaults {
  static constexpr int kBlocks = 8, kUnitBytes = 16 + 32 * Bits;
  static constexpr bool kOffsets = true;

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, RowScales& out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int block = 0; block < w.columns / 32; block += 8, p += kUnitBytes) {
      const uint32_t scales = load<uint32_t>(p + 4), minimums = load<uint32_t>(p + 8), rest = load<uint32_t>(p + 12);
      auto join = [](uint32_t first, uint32_t low) {
        return (first & 0x3f3f3f3f) | uint64_t((low & 0x0f0f0f0f) | (first >> 2 & 0x30303030)) << 32;
      };
      scale_bytes(join(scales, rest), read_f16(p), out.scale + block);
      scale_bytes(join(minimums, rest >> 4), -read_f16(p + 2), out.offset + block);
    }
  }

  template <int Block>
  static MTP_INLINE Codes codes(const uint8_t* unit) {
    const uint8_t* low = unit + kUnitBytes - 128 + Block / 4 * 64;
    Codes out{shift_by_block<Block, 1, 4>(pick_pieces<Block % 4, 0, 0, 2, 2>(low)) & 15,
              shift_by_block<Block, 1, 4>(pick_pieces<Block % 4, 1, 1, 3, 3>(low)) & 15};
    if constexpr (Bits == 5) {
      out.a |= shift_left(shift_by_block<Block, 1, 1>(load_pieces<0>(unit + 16)), 4) & 16;
      out.b |= shift_left(shift_by_block<Block, 1, 1>(load_pieces<0>(unit + 32)), 4) & 16;
    }
    return out;
  }
};

// 128 bytes of nibbles, 64 of upper bit pairs, 16 signed scales, an FP16 factor.
struct Q6_K : FormatDefaults {
  static constexpr int kBlocks = 8, kUnitBytes = 210, kZero = 32;
  static constexpr bool kFine = true;
  static constexpr int order(int slot) { return slot % 8 + slot / 16 * 8 + slot / 8 % 2 * 16; }
  static int group(const Matrix&) { return 16; }

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, RowScales& out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int group = 0; group < w.columns / 16; group += 16, p += kUnitBytes) {
      const float factor = read_f16(p + 208);
      scale_bytes(load<uint64_t>(p + 192), factor, out.scale + group);
      scale_bytes(load<uint64_t>(p + 200), factor, out.scale + group + 8);
    }
  }

  template <int Block>
  static MTP_INLINE Codes codes(const uint8_t* unit) {
    const uint8_t *low = unit + Block / 4 * 64, *high = unit + 128 + Block / 4 * 32;
    auto join = [](Bytes nibble, Bytes pair) MTP_LAMBDA {
      return (shift_by_block<Block, 2, 4>(nibble) & 15) | (shift_left(shift_by_block<Block, 1, 2>(pair), 4) & 48);
    };
    const Bytes first = join(pick_pieces<Block % 4, 0, 2, 0, 2>(low), load_pieces<0>(high));
    const Bytes second = join(pick_pieces<Block % 4, 1, 3, 1, 3>(low), load_pieces<0>(high + 16));
    return {low_halves(first, second), high_halves(first, second)};
  }
};

// An FP16 factor, 6-bit scales split over 2 and 4 bytes, then nibbles that index a fixed table.
struct IQ4_XS : FormatDefaults {
  static constexpr int kBlocks = 8, kUnitBytes = 136;
  static constexpr bool kSigned = true;

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, RowScales& out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int block = 0; block < w.columns / 32; block += 8, p += kUnitBytes) {
      uint64_t low = load<uint32_t>(p + 4), high = load<uint16_t>(p + 2);
      low = (low | low << 16) & 0x0000ffff0000ffff, high = (high | high << 24) & 0x000000ff000000ff;
      low = (low | low << 8) & 0x00ff00ff00ff00ff, high = (high | high << 12) & 0x000f000f000f000f;
      low = (low | low << 4) & 0x0f0f0f0f0f0f0f0f, high = (high | high << 6) & 0x0303030303030303;
      const uint64_t minus_32 = ((low | high << 4) + 0x6060606060606060) ^ 0x8080808080808080;
      scale_bytes(minus_32, read_f16(p), out.scale + block);
    }
  }

  template <int Block>
  static MTP_INLINE Codes codes(const uint8_t* unit) {
    const Bytes levels = constant<Bytes, int8_t>([](int i) {
      constexpr int kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
      return kLevels[i % 16];
    });
    const Codes index = nibbles(load<Bytes>(unit + 8 + 16 * Block));
    return {shuffle(levels, index.a), shuffle(levels, index.b)};
  }
};

template <class Body>
MTP_INLINE void with_format(Encoding encoding, Body&& body) {
  switch (encoding) {
    case Encoding::Affine2: return body(Affine<2>{});
    case Encoding::Affine3: return body(Affine<3>{});
    case Encoding::Affine4: return body(Affine<4>{});
    case Encoding::Affine5: return body(Affine<5>{});
    case Encoding::Affine6: return body(Affine<6>{});
    case Encoding::Affine8: return body(Affine<8>{});
    case Encoding::Q4_0: return body(Q4_0{});
    case Encoding::Q8_0: return body(Q8_0{});
    case Encoding::Q4_K: return body(QK<4>{});
    case Encoding::Q5_K: return body(QK<5>{});
    case Encoding::Q6_K: return body(Q6_K{});
    case Encoding::IQ4_XS: return body(IQ4_XS{});
    default: return;
  }
}
