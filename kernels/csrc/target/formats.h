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

// The scales and offsets of up to kRowsAtOnce rows as floats, one for each Format::group weights.
struct RowScales {
  float *scale, *offset;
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

// Four vectors for parcels that are 16 bytes of nibbles, which are cheaper to transpose still packed.
template <class Read>
MTP_INLINE void hold_nibbles(Bytes* held, Read read) {
  const Bytes packed[4] = {read(0), read(1), read(2), read(3)};
  transpose(packed, held);
}

// In each lane, out[w] is word w of the 16 bytes at that lane's parcel. Parcels are Stride bytes apart.
template <int Stride>
MTP_INLINE void four_words(const uint8_t* p, Bytes* out) {
  auto read = [&](int s) MTP_LAMBDA { return load_pieces<Stride>(p + s * kPieces * Stride); };
  transpose({read(0), read(1), read(2), read(3)}, out);
}

MTP_INLINE Bytes held_nibbles(const Bytes* held, int v) { return shift_right(held[v % 4], v / 4 * 4) & 15; }

struct FormatDefaults {
  static constexpr int kZero = 0;
  static constexpr bool kOffsets = false;
  // Whether `scales<First>(unit, by half, offsets)` gives a part's as it is unpacked. If not, `read_scales` gives
  // rows'.
  static constexpr bool kScaleInBlock = false;
  static constexpr bool kSplit = false;
  static constexpr int kOffsetsInGroup = 1;
  static constexpr int kIndices = 0;            // of a part, into the matrix's codebook; see grid_formats.h
  static constexpr int kMostDirect = 1;         // input counts with a kernel of their own; each costs time to compile
  static constexpr bool kSharesInputs = false;  // two rows fit the registers beside a few inputs
  static constexpr int kRowsForOne = 2;         // that meet a lone input together; kDirectRows bounds both
  static constexpr bool kPairsTails = false;    // it has `unpack_halves`, for two rows that end in half a unit or less
  static constexpr int kOverread = 0;           // bytes read past the end of a unit
  static constexpr int parcel(int lane) { return lane % 4 * kPieces + lane / 4; }
  static constexpr int weight(int parcel, int slot) { return 32 * parcel + slot; }  // within the unit
  static constexpr int offset_place(int offset) { return offset; }                  // among a row's offsets
  static int group(const Matrix&) { return 32; }
  static void read_scales(const Matrix&, int64_t, int, RowScales) {}
  // Vector v of the codes, from what `unpack` made. Leaving the last step until here saves registers.
  static MTP_INLINE Bytes codes(const Bytes* held, int v) { return held[v]; }
};

// The lane that has a parcel, by default.
constexpr int usual_lane(int parcel) { return parcel % kPieces * 4 + parcel / kPieces; }

// The lanes' parcels where a piece holds two, or where it loads every other one.
constexpr int paired_parcel(int lane) { return lane % 4 / 2 * 2 * kPieces + lane % 2 + lane / 4 * 2; }
constexpr int paired_lane(int parcel) { return parcel / 2 % kPieces * 4 + parcel / (2 * kPieces) * 2 + parcel % 2; }

// Codes of 3, 5 or 6 bits in a stream, which returns to a byte's edge after kPeriod bytes. Four periods fill whole
// words. As kPeriod is odd, the four bytes at one place in their periods are at different places in their words, so
// merging those words lines up four codes.
template <int Bits>
struct Straddling {
  static constexpr int kPeriod = Bits == 5 ? 5 : 3, kCodes = 8 * kPeriod / Bits;

  // Of the four periods, the one whose byte `place` is byte c of a word.
  static constexpr int period(int place, int c) { return (c + 4 * kPeriod - place) * kPeriod % 4; }

  static constexpr int weight(int slot) {
    const int v = slot / 4, code = v % kCodes;
    return (v / kCodes * 4 + period(code * Bits / 8, slot % 4)) * kCodes + code;
  }

  // Byte `place` of each of the four periods.
  static MTP_INLINE Words bytes_at(const Bytes* words, int place) {
    auto source = [&](int c) MTP_LAMBDA { return words[(place + kPeriod * period(place, c)) / 4]; };
    const Bytes even = (Bytes)(Words{} + 0x00ff00ff), front = (Bytes)(Words{} + 0xffff);
    return (Words)blended(front, blended(even, source(0), source(1)), blended(even, source(2), source(3)));
  }

  // Vector v of the codes, from each lane's Bits words.
  static MTP_INLINE Bytes codes(const Bytes* words, int v) {
    const int place = v % kCodes * Bits / 8, shift = v % kCodes * Bits % 8;
    words += v / kCodes * kPeriod;
    Words x = bytes_at(words, place);
    if (shift + Bits <= 8) return (Bytes)(x >> shift) & uint8_t((1 << Bits) - 1);
    x = merged(Words{} + ((1 << shift) - 1) * 0x01010101, bytes_at(words, place + 1), x);
    return (Bytes)(x >> shift | x << (32 - shift)) & uint8_t((1 << Bits) - 1);
  }
};

// MLX affine: a row is one little-endian bit stream; scales and biases are separate arrays.
template <int Bits>
struct Affine : FormatDefaults {
  static constexpr int kBits = Bits;  // of a code; 8 means that it is signed
  static constexpr int kParcelBytes = 4 * Bits, kUnitBytes = kParcels * kParcelBytes;
  static constexpr bool kOffsets = true, kSharesInputs = Bits == 4, kStraddles = 8 % Bits != 0;
  static constexpr int kOverread = Bits == 3 ? 4 : 0, kMostDirect = Bits == 4 ? 8 : Bits == 3 ? 1 : 3;
  static constexpr int kRowsForOne = Bits == 2 ? 4 : Bits == 8 ? 1 : 2;

  static constexpr int parcel(int lane) { return Bits == 2 ? paired_parcel(lane) : FormatDefaults::parcel(lane); }
  static constexpr int weight(int parcel, int slot) {
    if constexpr (kStraddles) return 32 * parcel + Straddling<Bits>::weight(slot);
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

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    const uint8_t* part = unit + First * kParcelBytes;
    if constexpr (Bits == 2) {
      const Bytes a = load<Bytes>(part), b = load<Bytes>(part + kBytes);
      out[0] = alternate_words<0>(a, b), out[1] = alternate_words<1>(a, b);
    } else if constexpr (Bits == 8) {
      four_words<32>(part, out);
      four_words<32>(part + 16, out + 4);
    } else {
      if constexpr (Bits > 4) four_words<kParcelBytes>(part + kParcelBytes - 16, out + Bits - 4);
      four_words<kParcelBytes>(part, out);
    }
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) {
    if constexpr (kStraddles) return Straddling<Bits>::codes(held, v);
    if (Bits == 2) return shift_right(held[v / 4], v % 4 * 2) & 3;
    return Bits == 4 ? held_nibbles(held, v) : held[v] ^ 0x80;
  }
};

// The rest are GGUF's, as are those in the files beside this. Q4_0: a scale, then 16 bytes of nibbles.
#ifdef MTP_LAYER_AVX2
#include "block_pairs.h"
#else
struct ScaledNibbles : FormatDefaults {
  static constexpr int kParcelBytes = 18;
  static constexpr int parcel(int lane) { return paired_parcel(lane); }  // a stride of whole words loads faster
  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    out[0] = gather_f16<ScaledNibbles>(unit + First * kParcelBytes);
  }
  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    hold_nibbles(out, [&](int s) MTP_LAMBDA { return load_pieces<36>(unit + 18 * (First + parcel(s)) + 2); });
  }
  // The first halves of two units: in each piece, two lanes of one and then two of the other.
  static MTP_INLINE void unpack_halves(const uint8_t* one, const uint8_t* other, Bytes* out) {
    hold_nibbles(out,
                 [&](int s) MTP_LAMBDA { return load_pieces<36>((s < 2 ? one : other) + 18 * parcel(s % 2) + 2); });
  }
};
#endif

struct Q4_0 : ScaledNibbles {
  static constexpr int kBits = 4, kParcelBytes = 18, kUnitBytes = kParcels * 18, kZero = 8, kMostDirect = 8;
  static constexpr bool kScaleInBlock = true, kSharesInputs = true, kPairsTails = kLanes == kParcels;
  static MTP_INLINE Bytes codes(const Bytes* held, int v) { return held_nibbles(held, v); }
};

// A scale, then 32 signed bytes.
struct Q8_0 : FormatDefaults {
  static constexpr int kBits = 8, kParcelBytes = 34, kUnitBytes = kParcels * 34, kMostDirect = 8, kRowsForOne = 1;
  static constexpr bool kScaleInBlock = true;
  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    out[0] = gather_f16<Q8_0>(unit + First * kParcelBytes);
  }
  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    from_pieces<First>(out, [&](auto first) MTP_LAMBDA -> Codes {
      return {load_pieces<34>(unit + 34 * first.value + 2), load_pieces<34>(unit + 34 * first.value + 18)};
    });
  }
};

constexpr int kNonLinearLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

template <const int (&Levels)[16]>
MTP_INLINE Bytes held_levels(const Bytes* held, int v) {
  return shuffle(constant<Bytes, int8_t>([](int i) { return Levels[i % 16]; }), held_nibbles(held, v));
}

// Per 256 weights: an FP16 factor, 6-bit scales split over 2 and 4 bytes, then nibbles that index a table.
struct IQ4_XS : FormatDefaults {
  static constexpr int kBits = 8, kBlockBytes = 136, kUnitBytes = 272, kMostDirect = 3;
  static constexpr bool kScaleInBlock = true;

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    using In = Lanes<IQ4_XS, First>;
    const Words bits = In::bytes(unit, [](int parcel, int c) { return c ? 2 + parcel / 4 : 4 + parcel / 2; });
    const Words low = bits >> In::each([](int parcel) { return parcel % 2 * 4; });
    const Words high = bits >> In::each([](int parcel) { return 4 + parcel % 4 * 2; });
    out[0] = to_floats(((low & 15) | (high & 48)) - 32) * In::factor(unit);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out) {
    hold_nibbles(out, [&](int s) MTP_LAMBDA {
      const int parcel = First + s * kPieces;
      return load<Bytes>(unit + parcel / 8 * kBlockBytes + 8 + parcel % 8 * 16);
    });
  }

  static MTP_INLINE Bytes codes(const Bytes* held, int v) { return held_levels<kNonLinearLevels>(held, v); }
};
