// GGUF's other formats that hold their codes as they are, in the form that formats.h describes.
#pragma once

// Word w of out is, in each lane, word w of that lane's block. Blocks are Stride bytes apart, and in the lanes' order.
template <int Stride>
MTP_INLINE void leading_words(const uint8_t* p, Bytes* out) {
  auto read = [&](int s) MTP_LAMBDA { return load_pieces<4 * Stride>(p + s * Stride); };
  const Bytes heads[4] = {read(0), read(1), read(2), read(3)};
  transpose(heads, out);
}

// Calls body(first block, the first word of each) for some rows' blocks of 32, kLanes at a time.
template <int Stride, class Body>
MTP_INLINE void for_each_leading_word(const Matrix& w, int64_t row, int rows, Body&& body) {
  const uint8_t* p = w.data + row * w.row_bytes;
  for (int block = 0, end = rows * w.columns / 32; block < end; block += kLanes, p += kLanes * Stride) {
    Bytes words[4] = {};
    if (block + kLanes <= end) {
      leading_words<Stride>(p, words);
    } else {
      for (int i = 0; i < end - block; ++i) __builtin_memcpy((uint8_t*)words + 4 * i, p + i * Stride, 4);
    }
    body(block, (Words)words[0]);
  }
}

MTP_INLINE Floats low_f16(Words x) {
  typedef uint16_t Narrow __attribute__((vector_size(kBytes / 2)));
  const Narrow halves = __builtin_convertvector(x, Narrow);
  return load_f16(&halves);
}

// All ones in byte c of each lane whose bit 4 * V + c is set.
template <int V>
MTP_INLINE Bytes where_set(Words bits) {
  const Bytes spread = shuffle((Bytes)bits, constant<Bytes, uint8_t>([](int i) { return i % 16 / 4 * 4 + V / 2; }));
  const Bytes bit = constant<Bytes, uint8_t>([](int i) { return 1 << (V % 2 * 4 + i % 4); });
  return (Bytes)((spread & bit) == bit);
}

// Blocks of 32 that end in 16 bytes of nibbles. With FifthBits, the word before those has each code's fifth bit.
template <int BlockBytes, bool FifthBits = false>
struct NibbleBlocks : FormatDefaults {
  static constexpr int kBits = 4 + FifthBits, kParcelBytes = BlockBytes, kUnitBytes = kParcels * BlockBytes;

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    auto pieces = [&](int s, int from_end) MTP_LAMBDA {
      return load_pieces<BlockBytes>(unit + BlockBytes * (First + s * kPieces + 1) - from_end);
    };
    from_nibbles(out, [&](int s) MTP_LAMBDA { return pieces(s, 16); });
    if constexpr (FifthBits) {
      const Bytes heads[4] = {pieces(0, 20), pieces(1, 20), pieces(2, 20), pieces(3, 20)};
      Bytes words[4];
      transpose(heads, words);
      unroll<8>([&](auto v) MTP_LAMBDA { out[v.value] |= where_set<decltype(v)::value>((Words)words[0]) & 16; });
    }
  }
};

// Q4_1 and Q5_1, which begin with an FP16 scale and offset.
template <int Bits>
struct Q_1 : NibbleBlocks<4 + 4 * Bits, Bits == 5> {
  static constexpr bool kOffsets = true;
  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    for_each_leading_word<4 + 4 * Bits>(w, row, rows, [&](int block, Words words) MTP_LAMBDA {
      store(out.scale + block, low_f16(words));
      store(out.offset + block, low_f16(words >> 16));
    });
  }
};

struct Q5_0 : NibbleBlocks<22, true> {
  static constexpr int kZero = 16;
  static constexpr bool kScaleInBlock = true;
};

// Q4_0's layout, with IQ4_XS's table.
struct IQ4_NL : Q4_0 {
  static constexpr int kBits = 8, kZero = 0, kMostDirect = 1;
  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    Q4_0::unpack<First>(unit, out);
    look_up_codes<kNonLinearLevels>(out);
  }
};

// Twice each 4-bit float, plus 12.
constexpr int kFp4Levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// An exponent byte, then 4-bit floats.
struct MXFP4 : NibbleBlocks<17> {
  static constexpr int kBits = 5, kZero = 12;
  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    for_each_leading_word<17>(w, row, rows, [&](int block, Words words) MTP_LAMBDA {
      const Words exponent = words & 255, subnormal = (Words{} + 0x200000) << (exponent & 1);
      store(out.scale + block, choose(exponent < 2, (Floats)subnormal, (Floats)((exponent - 1) << 23)));
    });
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    NibbleBlocks::unpack<First>(unit, out);
    look_up_codes<kFp4Levels>(out);
  }
};

constexpr uint64_t kEachByte = 0x0101010101010101;

// Parcels At and on, from a block's 64 bytes of bit pairs.
template <int At>
MTP_INLINE Codes bit_pairs(const uint8_t* p) {
  const Bytes both = shift_by_pair<At, 2>(load_alternating<At>(p + At % 8 / 4 * 32));
  return {both & 3, shift_right(both, 4) & 3};
}

// Per 256 weights: a 4-bit scale and minimum per 16, 64 bytes of bit pairs, then their two FP16 factors.
struct Q2_K : BySixteen {
  static constexpr int kBits = 2, kBlockBytes = 84, kUnitBytes = 168, kOffsetsInGroup = 2;
  static constexpr bool kOffsets = true;

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int parcel = 0; parcel < rows * w.columns / 32; parcel += 8, p += kBlockBytes) {
      const uint64_t front = load<uint64_t>(p), back = load<uint64_t>(p + 8), low = 15 * kEachByte;
      put_scales(front & low, back & low, read_f16(p + 80), parcel, out);
      scale_bytes(front >> 4 & low, -read_f16(p + 82), out.offset + 2 * parcel);
      scale_bytes(back >> 4 & low, -read_f16(p + 82), out.offset + 2 * parcel + 8);
    }
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    from_pieces<First>(out, [&](auto first) MTP_LAMBDA {
      return bit_pairs<decltype(first)::value>(unit + first.value / 8 * kBlockBytes + 16);
    });
  }
};

// Per 256 weights: 32 bytes of third bits, 64 of bit pairs, 12 of 6-bit scales, an FP16 factor.
struct Q3_K : BySixteen {
  static constexpr int kBits = 3, kBlockBytes = 110, kUnitBytes = 220, kZero = 4;

  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int parcel = 0; parcel < rows * w.columns / 32; parcel += 8, p += kBlockBytes) {
      const uint64_t lows = load<uint64_t>(p + 96), word = load<uint32_t>(p + 104), highs = word | word >> 2 << 32;
      auto minus_32 = [&](int shift) {
        const uint64_t six_bits = (lows >> shift & 15 * kEachByte) | (highs >> shift & 3 * kEachByte) << 4;
        return (six_bits + 0x60 * kEachByte) ^ 0x80 * kEachByte;
      };
      put_scales(minus_32(0), minus_32(4), read_f16(p + 108), parcel, out);
    }
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    from_pieces<First>(out, [&](auto first) MTP_LAMBDA -> Codes {
      constexpr int kAt = decltype(first)::value;
      const uint8_t* block = unit + kAt / 8 * kBlockBytes;
      const Codes low = bit_pairs<kAt>(block + 32);
      const Words shifts = constant<Words, uint32_t>([](int i) { return kAt % 8 / 4 * 4 + (kAt + i / 4) % 4 / 2; });
      const Bytes third = (Bytes)((Words)load_alternating<kAt>(block) >> shifts);
      return {low.low | (shift_left(third, 2) & 4), low.high | (third & 4)};
    });
  }
};
