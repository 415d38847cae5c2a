// GGUF's other formats that hold their codes as they are, in the form that formats.h describes.
#pragma once

MTP_INLINE Floats low_f16(Words x) {
  typedef uint16_t Narrow __attribute__((vector_size(kBytes / 2)));
  const Narrow halves = __builtin_convertvector(x, Narrow);
  return load_f16(&halves);
}

// Blocks of 32 that begin with an FP16 scale, and an offset if they have one, and end in 16 bytes of nibbles. With five
// bits, the four bytes between those have each code's fifth.
template <int Bits, bool Offsets>
struct NibbleBlocks : FormatDefaults {
  static constexpr int kFifths = Offsets ? 4 : 2;  // where they start
  static constexpr int kBits = Bits, kParcelBytes = kFifths + 4 * Bits, kUnitBytes = kParcels * kParcelBytes;
  static constexpr int kZero = Offsets ? 0 : 1 << (Bits - 1);
  static constexpr bool kOffsets = Offsets, kScaleInBlock = true;
  static constexpr int offset_place(int offset) { return offset - offset % kLanes + usual_lane(offset % kLanes); }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float* offsets) {
    Bytes head[4];
    four_words<kParcelBytes>(unit + First * kParcelBytes, head);
    out[0] = low_f16((Words)head[0]);
    if constexpr (Offsets) store(offsets, low_f16((Words)head[0] >> 16));
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    four_words<kParcelBytes>(unit + (First + 1) * kParcelBytes - 16, out);
    if constexpr (Bits == 5) {
      Bytes head[4];
      four_words<kParcelBytes>(unit + First * kParcelBytes, head);
      unroll<4>([&](auto n) MTP_LAMBDA {  // each byte of fifth bits fills a lane
        constexpr int kAt = kFifths + decltype(n)::value;
        out[4 + n.value] =
            shuffle(head[kAt / 4], constant<Bytes, uint8_t>([](int i) { return i % 16 / 4 * 4 + kAt % 4; }));
      });
    }
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) {
    if (Bits == 4) return held_nibbles(held, v);
    return with_sixteen(held_nibbles(held, v), held[4 + v / 2], (Bytes)(Words{} + (0x08040201u << v % 2 * 4)));
  }
};

using Q4_1 = NibbleBlocks<4, true>;
using Q5_0 = NibbleBlocks<5, false>;
using Q5_1 = NibbleBlocks<5, true>;

// Q4_0's layout, with IQ4_XS's table.
struct IQ4_NL : Q4_0 {
  static constexpr int kBits = 8, kZero = 0, kMostDirect = 1;
  static constexpr bool kSharesInputs = false;
  static MTP_INLINE Bytes codes(const Bytes* held, int v) { return held_levels<kNonLinearLevels>(held, v); }
};

// Twice each 4-bit float, plus 12.
constexpr int kFp4Levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// An exponent byte, then 4-bit floats. So piece n of a unit has parcel n's exponent in its byte n, and the bytes of
// that parcel's codes run from there on into the next piece. They are used as they lie, rotated by n + 1.
struct MXFP4 : FormatDefaults {
  static constexpr int kBits = 5, kZero = 12, kUnitBytes = kParcels * 17;
  static constexpr bool kScaleInBlock = true;
  static constexpr int weight(int parcel, int slot) { return 32 * parcel + slot / 16 * 16 + (slot + 15 - parcel) % 16; }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    Bytes pieces[4];
    unroll<4>([&](auto s) MTP_LAMBDA {
      constexpr int kFirst = First + decltype(s)::value * kPieces;
      const Bytes later = constant<Bytes, uint8_t>([](int i) { return i % 16 <= kFirst + i / 16 ? 255 : 0; });
      pieces[s.value] = blended(later, load<Bytes>(unit + 16 * kFirst + 16), load<Bytes>(unit + 16 * kFirst));
    });
    transpose(pieces, out);
  }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    Bytes all = load<Bytes>(unit + 16 * First);
    unroll<4, 1, 1>([&](auto s) MTP_LAMBDA {
      constexpr int kFirst = First + decltype(s)::value * kPieces;
      const Bytes later = constant<Bytes, uint8_t>([](int i) { return i % 16 >= kFirst ? 255 : 0; });
      all = blended(later, load<Bytes>(unit + 16 * kFirst), all);
    });
    const Words exponent =
        (Words)shuffle(all, constant<Bytes, uint8_t>([](int i) { return i % 4 ? 128 : First + parcel(i / 4); }));
    out[0] = choose(exponent < 2, (Floats)((exponent + 1) << 21), (Floats)((exponent - 1) << 23));
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) { return held_levels<kFp4Levels>(held, v); }
};
