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
    hold_nibbles(out, [&](int s) MTP_LAMBDA { return pieces(s, 16); });
    if constexpr (FifthBits) {
      const Bytes heads[4] = {pieces(0, 20), pieces(1, 20), pieces(2, 20), pieces(3, 20)};
      Bytes words[4];
      transpose(heads, words);
      const Bytes low[4] = {out[0], out[1], out[2], out[3]};
      unroll<8>([&](auto v) MTP_LAMBDA {
        out[v.value] = held_nibbles(low, v.value) | (where_set<decltype(v)::value>((Words)words[0]) & 16);
      });
    }
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) { return FifthBits ? held[v] : held_nibbles(held, v); }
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
  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    out[0] = gather_f16<Q5_0>(unit + First * kParcelBytes);
  }
};

// Q4_0's layout, with IQ4_XS's table.
struct IQ4_NL : Q4_0 {
  static constexpr int kBits = 8, kZero = 0, kMostDirect = 1;
  static constexpr bool kSharesInputs = false;
  static MTP_INLINE Bytes codes(const Bytes* held, int v) { return held_levels<kNonLinearLevels>(held, v); }
};

// Twice each 4-bit float, plus 12.
constexpr int kFp4Levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// An exponent byte, then 4-bit floats.
struct MXFP4 : NibbleBlocks<17> {
  static constexpr int kBits = 5, kZero = 12;
  static constexpr bool kScaleInBlock = true;

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    Words exponent{};
    unroll<4>([&](auto s) MTP_LAMBDA {  // byte n of the unit's piece n is parcel n's
      const Bytes index = constant<Bytes, uint8_t>(
          [](int i) { return i % 16 == 4 * decltype(s)::value ? First + parcel(i / 4) : 128; });
      exponent |= (Words)shuffle(load<Bytes>(unit + 16 * First + s.value * kBytes), index);
    });
    out[0] = choose(exponent < 2, (Floats)((exponent + 1) << 21), (Floats)((exponent - 1) << 23));
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) { return held_levels<kFp4Levels>(held, v); }
};
