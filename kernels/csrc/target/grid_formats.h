// GGUF's IQ2 and IQ3 formats, in the form that formats.h describes. An index picks the magnitudes of 8 or 4
// weights from a codebook, and each weight has a sign. A block of 256 begins with an FP16 factor.
#pragma once

// Four groups of 7 signs as 4 bytes. Each eighth sign makes its byte's parity even.
MTP_INLINE Words with_parity(Words sevens) {
  const Words bytes = (sevens & 0x7f) | (sevens << 1 & 0x7f00) | (sevens << 2 & 0x7f0000) | (sevens << 3 & 0x7f000000);
  Words parity = bytes ^ bytes << 4;
  parity ^= (parity & 0x30303030) << 2;
  return bytes | ((parity ^ parity << 1) & 0x80808080);
}

// The vector whose element i is element(i), put together in registers.
template <class Vector, class Function, int... I>
MTP_INLINE Vector gathered(Function element, Pack<I...>) {
  return Vector{element(I)...};
}

template <class Vector, class Function>
MTP_INLINE Vector gathered(Function element) {
  return gathered<Vector>(element, typename Indices<kBytes / sizeof(Vector{}[0])>::All{});
}

// Self gives, for a parcel of a block, `index(block, parcel, n)` of each Entry, and `signs(block, parcel)`.
template <class Self, class Entry, int BlockBytes, bool SevenSigns>
struct Grid : FormatDefaults {
  static constexpr int kBits = 7, kZero = 64, kBlockBytes = BlockBytes, kUnitBytes = 2 * BlockBytes;
  static constexpr bool kGrid = true;

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out, const uint8_t* grid) {
    unpack_part(unit + First / 8 * BlockBytes, First % 8, grid, out);
  }

  // Not inlined, as it is long.
  __attribute__((noinline)) static void unpack_part(const uint8_t* p, int first, const uint8_t* grid, Bytes* out) {
    if (kLanes >= 8) first = 0;
    auto entry = [&](int at, int n) MTP_LAMBDA {
      return load<Entry>(grid + sizeof(Entry) * Self::index(p + at / 8 * BlockBytes, first + at % 8, n));
    };
    Bytes magnitudes[8];
    if constexpr (sizeof(Entry) == 8) {
      from_pieces<0>(magnitudes, [&](auto at) MTP_LAMBDA -> Codes {
        auto half = [&](int n) MTP_LAMBDA {
          return (Bytes)gathered<Longs>([&](int i) MTP_LAMBDA { return entry(at.value + i / 2, n + i % 2); });
        };
        return {half(0), half(2)};
      });
    } else {
      unroll<8>([&](auto v) MTP_LAMBDA {
        magnitudes[v.value] = (Bytes)gathered<Words>([&](int i) MTP_LAMBDA { return entry(parcel(i), v.value); });
      });
    }
    const Words words = gathered<Words>(
        [&](int i) MTP_LAMBDA { return Self::signs(p + parcel(i) / 8 * BlockBytes, first + parcel(i) % 8); });
    const Words signs = SevenSigns ? with_parity(words) : words;
    unroll<8>([&](auto v) MTP_LAMBDA {
      const Bytes negative = where_set<decltype(v)::value>(signs);
      out[v.value] = (magnitudes[v.value] ^ negative) - negative + kZero;
    });
  }

  // Self gives `nibbles(block, half)`, a byte for each parcel. The scale is the factor * (2 * nibble + 1) * kStep.
  static MTP_INLINE void read_scales(const Matrix& w, int64_t row, int rows, RowScales out) {
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int parcel = 0; parcel < rows * w.columns / 32; parcel += 8, p += BlockBytes) {
      const float factor = read_f16(p) * Self::kStep;
      scale_bytes(2 * Self::nibbles(p, 0) + kEachByte, factor, out.scale + parcel);
      if constexpr (Self::kSplit) scale_bytes(2 * Self::nibbles(p, 1) + kEachByte, factor, out.second + parcel);
    }
  }
};

// The top nibbles of 8 bytes that are Stride apart.
template <int Stride>
MTP_INLINE uint64_t top_nibbles(const uint8_t* p) {
  uint64_t bytes = 0;
  unroll<8>([&](auto i) MTP_LAMBDA { bytes |= uint64_t(p[Stride * i.value]) << 8 * i.value; });
  return bytes >> 4 & 15 * kEachByte;
}

// Per parcel: 4 indices, then a word of 28 signs under a 4-bit scale.
struct IQ2_XXS : Grid<IQ2_XXS, uint64_t, 66, true> {
  static constexpr float kStep = 0.125f;
  static MTP_INLINE int index(const uint8_t* p, int parcel, int n) { return p[2 + 8 * parcel + n]; }
  static MTP_INLINE uint32_t signs(const uint8_t* p, int parcel) { return load<uint32_t>(p + 6 + 8 * parcel); }
  static MTP_INLINE uint64_t nibbles(const uint8_t* p, int) { return top_nibbles<8>(p + 9); }
};

// Per 8 weights: 7 signs over a 9-bit index. Then a 4-bit scale per 16.
struct IQ2_XS : Grid<IQ2_XS, uint64_t, 74, true> {
  static constexpr float kStep = 0.125f;
  static constexpr bool kSplit = true, kSecondScales = true;
  static MTP_INLINE int index(const uint8_t* p, int parcel, int n) {
    return load<uint16_t>(p + 2 + 8 * parcel + 2 * n) & 511;
  }
  static MTP_INLINE uint32_t signs(const uint8_t* p, int parcel) {
    const uint64_t apart = load<uint64_t>(p + 2 + 8 * parcel) >> 9 & 0x007f007f007f007f;
    const uint64_t pairs = (apart | apart >> 9) & 0x00003fff00003fff;
    return uint32_t(pairs | pairs >> 18);
  }
  static MTP_INLINE uint64_t nibbles(const uint8_t* p, int half) {
    return load<uint64_t>(p + 66) >> 4 * half & 15 * kEachByte;
  }
};

// 32 indices, 32 bytes of signs, the indices' two top bits, then a 4-bit scale per 16.
struct IQ2_S : Grid<IQ2_S, uint64_t, 82, false> {
  static constexpr float kStep = 0.125f;
  static constexpr bool kSplit = true, kSecondScales = true;
  static MTP_INLINE int index(const uint8_t* p, int parcel, int n) {
    return p[2 + 4 * parcel + n] | (p[66 + parcel] << (8 - 2 * n) & 0x300);
  }
  static MTP_INLINE uint32_t signs(const uint8_t* p, int parcel) { return load<uint32_t>(p + 34 + 4 * parcel); }
  static MTP_INLINE uint64_t nibbles(const uint8_t* p, int half) {
    return load<uint64_t>(p + 74) >> 4 * half & 15 * kEachByte;
  }
};

// 64 indices, then per parcel a word of 28 signs under a 4-bit scale.
struct IQ3_XXS : Grid<IQ3_XXS, uint32_t, 98, true> {
  static constexpr float kStep = 0.25f;
  static MTP_INLINE int index(const uint8_t* p, int parcel, int n) { return p[2 + 8 * parcel + n]; }
  static MTP_INLINE uint32_t signs(const uint8_t* p, int parcel) { return load<uint32_t>(p + 66 + 4 * parcel); }
  static MTP_INLINE uint64_t nibbles(const uint8_t* p, int) { return top_nibbles<4>(p + 69); }
};

// 64 indices, their top bits, 32 bytes of signs, then a 4-bit scale per 32.
struct IQ3_S : Grid<IQ3_S, uint32_t, 110, false> {
  static constexpr float kStep = 1;
  static MTP_INLINE int index(const uint8_t* p, int parcel, int n) {
    return p[2 + 8 * parcel + n] | (p[66 + parcel] << (8 - n) & 256);
  }
  static MTP_INLINE uint32_t signs(const uint8_t* p, int parcel) { return load<uint32_t>(p + 74 + 4 * parcel); }
  static MTP_INLINE uint64_t nibbles(const uint8_t* p, int) {
    uint64_t bytes = load<uint32_t>(p + 106);
    bytes = (bytes | bytes << 16) & 0x0000ffff0000ffff;
    bytes = (bytes | bytes << 8) & 0x00ff00ff00ff00ff;
    return (bytes | bytes << 4) & 15 * kEachByte;
  }
};
