// GGUF's IQ2 and IQ3 formats, in the form that formats.h describes. An index picks the magnitudes of 8 or 4
// weights from a codebook, and each weight has a sign. A block of 256 begins with an FP16 factor.
//
// Matrix::grid is the codebook in 16 bits an entry, and then 16 codes. An entry's weight i is in nibble 3 - i % 4, as
// the number of its magnitude: of 3 bits, or of 2 with weights 4..7 above the others. With the sign as its top bit,
// that nibble picks a code.
//
// `indices` stores a part's kIndices for `unpack`. A whole row's are stored first, so that no look-up waits for its
// own.
#pragma once

// Four groups of 7 signs as 4 bytes, of which the top bits are left over.
MTP_INLINE Words sevens_apart(Words sevens) {
  const Words pairs = (sevens & 0x3fff) | (sevens << 2 & 0x3fff0000);
  return (pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00);
}

// Adds each byte's eighth sign, which makes its parity even.
MTP_INLINE Words with_parity(Words sevens) {
  const Bytes odd = constant<Bytes, uint8_t>([](int i) { return (0x6996 >> i % 16 & 1) << 7; });
  return sevens | (Words)shuffle(odd, (Bytes)(sevens ^ sevens >> 4) & 15);
}

// Bytes 2 * Half and the next of each lane, as its two 16-bit numbers.
template <int Half>
MTP_INLINE Shorts byte_pair(Words x) {
  return (Shorts)shuffle(
      (Bytes)x, constant<Bytes, uint8_t>([](int i) { return i % 2 ? 128 : i % 16 / 4 * 4 + 2 * Half + i % 4 / 2; }));
}

template <int BlockBytes, int Entries>
struct Grid : FormatDefaults {
  static constexpr int kBits = 7, kZero = 64, kBlockBytes = BlockBytes, kUnitBytes = 2 * BlockBytes, kRowsForOne = 1;
  static constexpr bool kScaleInBlock = true;
  static constexpr int parcel(int lane) { return paired_parcel(lane); }

  // Each parcel's first or second word, of the two that follow the factor.
  template <int First, int Word>
  static MTP_INLINE Words word_of_two(const uint8_t* unit) {
    if constexpr (kPieces == 2) {
      const uint8_t* words = unit + First / 8 * BlockBytes + 2;
      return (Words)alternate_words<Word>(load<Bytes>(words), load<Bytes>(words + kBytes));
    } else {
      return Lanes<Grid, First>::template words<16>(unit + 2, [](int parcel) { return 2 * parcel + Word; });
    }
  }

  // Two vectors of codes, from four magnitudes and the low four signs in each 16 bits.
  static MTP_INLINE void put_codes(Shorts magnitudes, Shorts signs, const uint8_t* grid, Bytes* out) {
    Shorts spreader = Shorts{} + 0x8421;
    keep_in_register(spreader);  // or GCC multiplies by shifting and adding
    const Codes picks = nibbles((Bytes)(magnitudes | ((signs & 15) * spreader & 0x8888)));
    const Bytes codes = load_pieces<0>(grid + 2 * Entries);
    out[0] = shuffle(codes, picks.low), out[1] = shuffle(codes, picks.high);
  }

  // Which of four weights put_codes leaves in a slot.
  static constexpr int among_four(int slot) { return 3 - slot % 2 * 2 - slot / 4 % 2; }

  static MTP_INLINE Floats scale(Floats factor, float step, Words nibble) {
    return to_floats(nibble + nibble + 1) * (factor * step);
  }
};

// Entries of 8 weights. Each half of a parcel has two.
template <int BlockBytes, int Entries>
struct GridOfEights : Grid<BlockBytes, Entries> {
  static constexpr int kIndices = 4 * kLanes;
  static constexpr int weight(int parcel, int slot) {
    return 32 * parcel + slot / 16 * 16 + slot % 4 / 2 * 8 + slot / 8 % 2 * 4 + GridOfEights::among_four(slot);
  }

  static MTP_INLINE void put_indices(Shorts front, Shorts back, uint16_t* out) {
    store(out, front), store(out + 2 * kLanes, back);
  }

  static MTP_INLINE void put_halves(const uint16_t* indices, const Shorts (&signs)[2], const uint8_t* grid,
                                    Bytes* out) {
    Shorts entries[2];
    look_up_shorts<Entries>(grid, indices, entries);
    MTP_UNROLLED for (int half = 0; half < 2; ++half) {
      GridOfEights::put_codes(entries[half] & 0x3333, signs[half], grid, out + 4 * half);
      GridOfEights::put_codes(entries[half] >> 2 & 0x3333, signs[half] >> 4, grid, out + 4 * half + 2);
    }
  }

  // From a byte for each parcel, which end the block.
  template <class In>
  static MTP_INLINE void split_scales(const uint8_t* unit, Floats* out) {
    const Words both = In::bytes(unit + BlockBytes - 16, [](int parcel, int c) { return c ? 128 : 8 + parcel; });
    out[0] = GridOfEights::scale(In::factor(unit), 0.125f, both & 15);
    out[1] = GridOfEights::scale(In::factor(unit), 0.125f, both >> 4);
  }
};

// Per parcel: 4 indices, then a word of 28 signs under a 4-bit scale.
struct IQ2_XXS : GridOfEights<66, 256> {
  template <int First>
  static MTP_INLINE void indices(const uint8_t* unit, uint16_t* out) {
    put_indices(byte_pair<0>(word_of_two<First, 0>(unit)), byte_pair<1>(word_of_two<First, 0>(unit)), out);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out, const uint8_t* grid, const uint16_t* indices) {
    const Words signs = with_parity(sevens_apart(word_of_two<First, 1>(unit)));
    put_halves(indices, {byte_pair<0>(signs), byte_pair<1>(signs)}, grid, out);
  }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    out[0] = scale(Lanes<IQ2_XXS, First>::factor(unit), 0.125f, word_of_two<First, 1>(unit) >> 28);
  }
};

// Per 8 weights: 7 signs over a 9-bit index. Then a 4-bit scale per 16.
struct IQ2_XS : GridOfEights<74, 512> {
  static constexpr bool kSplit = true;

  template <int First>
  static MTP_INLINE void indices(const uint8_t* unit, uint16_t* out) {
    put_indices((Shorts)word_of_two<First, 0>(unit) & 511, (Shorts)word_of_two<First, 1>(unit) & 511, out);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out, const uint8_t* grid, const uint16_t* indices) {
    const Shorts front = (Shorts)word_of_two<First, 0>(unit), back = (Shorts)word_of_two<First, 1>(unit);
    const Shorts signs = (Shorts)with_parity((Words)(front >> 9 | (back >> 1 & 0x7f00)));
    put_halves(indices, {signs, signs >> 8}, grid, out);
  }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    split_scales<Lanes<IQ2_XS, First>>(unit, out);
  }
};

// 32 indices, 32 bytes of signs, the indices' two top bits, then a 4-bit scale per 16.
struct IQ2_S : GridOfEights<82, 1024> {
  static constexpr bool kSplit = true;
  static constexpr int parcel(int lane) { return lane; }

  template <int First>
  static MTP_INLINE void indices(const uint8_t* unit, uint16_t* out) {
    using In = Lanes<IQ2_S, First>;
    const Words lows = In::template words<8>(unit + 2, [](int parcel) { return parcel; });
    const Words top = In::bytes(unit + 66, [](int parcel, int c) { return c ? 128 : parcel; });
    const Shorts tops = (Shorts)(top << 8 | top << 22);
    put_indices(byte_pair<0>(lows) | (tops & 0x300), byte_pair<1>(lows) | (tops >> 4 & 0x300), out);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out, const uint8_t* grid, const uint16_t* indices) {
    const Words signs = Lanes<IQ2_S, First>::template words<8>(unit + 34, [](int parcel) { return parcel; });
    put_halves(indices, {byte_pair<0>(signs), byte_pair<1>(signs)}, grid, out);
  }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    split_scales<Lanes<IQ2_S, First>>(unit, out);
  }
};

// Entries of 4 weights, whose indices' low bytes follow the factor. Entries n and n + 4 share a lane.
template <int BlockBytes, int Entries>
struct GridOfFours : Grid<BlockBytes, Entries> {
  static constexpr int kIndices = 8 * kLanes;
  static constexpr int weight(int parcel, int slot) {
    return 32 * parcel + slot % 4 / 2 * 16 + slot / 8 * 4 + GridOfFours::among_four(slot);
  }

  // Bit n of each 16 in `tops` is an index's ninth.
  template <int First>
  static MTP_INLINE void put_indices(const uint8_t* unit, Shorts tops, uint16_t* out) {
    const Words front = GridOfFours::template word_of_two<First, 0>(unit);
    const Words back = GridOfFours::template word_of_two<First, 1>(unit);
    const Shorts early = (Shorts)((front & 0xffff) | back << 16), late = (Shorts)(front >> 16 | (back & 0xffff0000));
    const Shorts lows[4] = {early & 255, early >> 8, late & 255, late >> 8};
    MTP_UNROLLED for (int n = 0; n < 4; ++n) store(out + 2 * kLanes * n, lows[n] | (tops << (8 - n) & 256));
  }

  static MTP_INLINE void put_parcels(const uint16_t* indices, Words signs, const uint8_t* grid, Bytes* out) {
    Shorts entries[4];
    look_up_shorts<Entries>(grid, indices, entries);
    MTP_UNROLLED for (int n = 0; n < 4; ++n) {
      GridOfFours::put_codes(entries[n], (Shorts)signs >> 4 * n, grid, out + 2 * n);
    }
  }
};

// 64 indices, then per parcel a word of 28 signs under a 4-bit scale.
struct IQ3_XXS : GridOfFours<98, 256> {
  template <int First>
  static MTP_INLINE Words word(const uint8_t* unit) {
    return Lanes<IQ3_XXS, First>::template words<8>(unit + 66, [](int parcel) { return parcel; });
  }

  template <int First>
  static MTP_INLINE void indices(const uint8_t* unit, uint16_t* out) {
    put_indices<First>(unit, Shorts{}, out);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out, const uint8_t* grid, const uint16_t* indices) {
    put_parcels(indices, with_parity(sevens_apart(word<First>(unit))), grid, out);
  }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    out[0] = scale(Lanes<IQ3_XXS, First>::factor(unit), 0.25f, word<First>(unit) >> 28);
  }
};

// 64 indices, their top bits, 32 bytes of signs, then a 4-bit scale per 32.
struct IQ3_S : GridOfFours<110, 512> {
  template <int First>
  static MTP_INLINE void indices(const uint8_t* unit, uint16_t* out) {
    const Words top = Lanes<IQ3_S, First>::bytes(unit + 66, [](int parcel, int c) { return c ? 128 : parcel; });
    put_indices<First>(unit, (Shorts)(top | top << 12), out);
  }

  template <int First>
  static MTP_INLINE void unpack(const uint8_t* unit, Bytes* out, const uint8_t* grid, const uint16_t* indices) {
    const Words signs = Lanes<IQ3_S, First>::template words<8>(unit + 74, [](int parcel) { return parcel; });
    put_parcels(indices, signs, grid, out);
  }

  template <int First>
  static MTP_INLINE void scales(const uint8_t* unit, Floats* out, float*) {
    using In = Lanes<IQ3_S, First>;
    const Words both = In::bytes(unit + 94, [](int parcel, int c) { return c ? 128 : 12 + parcel / 2; });
    out[0] = scale(In::factor(unit), 1, both >> In::each([](int parcel) { return parcel % 2 * 4; }) & 15);
  }
};
