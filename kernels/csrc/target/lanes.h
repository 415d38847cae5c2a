// Ways to bring each lane what its parcel needs from a block of 256 weights (see formats.h). `p` points into a unit's
// first block, First is the part's first parcel, and `place` is told a parcel's number within its block.
#pragma once

// Lane i is word index(i) of a, then b.
template <class Function, int... I>
MTP_INLINE Words permuted(Words a, Words b, Function, Pack<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Function{}(I)...);
#else
  return __builtin_shuffle(a, b, constant<Words, uint32_t>(Function{}));
#endif
}

template <class Function>
MTP_INLINE Words permuted(Words a, Words b, Function index) {
  return permuted(a, b, index, typename Indices<kLanes>::All{});
}

// Lane i is all the lanes of x[i], combined in some order.
template <int Count = kLanes, class Combine>
MTP_INLINE Words combine_each(const Words* x, Combine combine) {
  if constexpr (Count == 1) {
    return x[0];
  } else {
    const Words a = combine_each<Count / 2>(x, combine), b = combine_each<Count / 2>(x + Count / 2, combine);
    return combine(permuted(a, b, [](int lane) { return 2 * lane; }),
                   permuted(a, b, [](int lane) { return 2 * lane + 1; }));
  }
}

// The bits of a where `mask` has ones, and elsewhere those of b. AVX-512 and NEON have one instruction for this form.
template <class Vector>
MTP_INLINE Vector merged(Vector mask, Vector a, Vector b) {
  return ((a ^ b) & mask) ^ b;
}

template <class Format, int First>
struct Lanes {
  static constexpr int kBlock = Format::kBlockBytes, kStart = First / 8 * kBlock;
  static constexpr int parcel(int lane) { return (First + Format::parcel(lane)) % 8; }
  static constexpr bool in_second_block(int lane) { return Format::parcel(lane) >= 8; }

  // The constant place(parcel).
  template <class Place>
  static MTP_INLINE Words each(Place) {
    return constant<Words, uint32_t>([](int lane) { return Place{}(parcel(lane)); });
  }

  // Word place(parcel) of the Count at p, which is 8 or 16. Of 16, each four parcels keep to their own half.
  template <int Count, class Place>
  static MTP_INLINE Words words(const uint8_t* p, Place) {
    constexpr int kSkipped = kLanes == 4 && Count == 16 ? First % 8 * 2 : 0;
    const uint8_t* first = p + kStart + 4 * kSkipped;
    const uint8_t* second = kLanes == 16 ? first + kBlock + 4 * Count - kBytes : first + (Count > kLanes ? kBytes : 0);
    auto index = [](int lane) { return Place{}(parcel(lane)) - kSkipped + (in_second_block(lane) ? 32 - Count : 0); };
    return permuted(load<Words>(first), load<Words>(second), index);
  }

  // Byte c is byte place(parcel, c) of the 16 at p, or zero if that is 128.
  template <class Place>
  static MTP_INLINE Words bytes(const uint8_t* p, Place) {
    Bytes picked{};
    unroll<(kLanes + 7) / 8>([&](auto block) MTP_LAMBDA {
      const Bytes index = constant<Bytes, uint8_t>(
          [](int i) { return in_second_block(i / 4) == decltype(block)::value ? Place{}(parcel(i / 4), i % 4) : 128; });
      picked |= shuffle(load_pieces<0>(p + kStart + block.value * kBlock), index);
    });
    return (Words)picked;
  }

  // The FP16 number at p.
  static MTP_INLINE Floats factor(const uint8_t* p) {
    Shorts halves = Shorts{} + load<uint16_t>(p + kStart);
    if constexpr (kLanes == 16) {
      const Shorts second = constant<Shorts, uint16_t>([](int i) { return in_second_block(i % 16) ? 0xffff : 0; });
      keep_in_register(halves);  // or GCC merges them as scalars
      halves = merged(second, Shorts{} + load<uint16_t>(p + kBlock), halves);
    }
    return load_f16(&halves);
  }

  // The two FP16 numbers at p, in each even lane and the next. Those two lanes' parcels must be in one block.
  static MTP_INLINE Floats two_factors(const uint8_t* p) {
    Words pairs = Words{} + load<uint32_t>(p + kStart);
    if constexpr (kLanes == 16) {
      const Words second = constant<Words, uint32_t>([](int i) { return in_second_block(i % 8 * 2) ? ~0u : 0; });
      keep_in_register(pairs);
      pairs = merged(second, Words{} + load<uint32_t>(p + kBlock), pairs);
    }
    return load_f16(&pairs);
  }
};

// The even lanes of x, or the odd ones, each twice.
template <int Odd>
MTP_INLINE Floats doubled(Floats x) {
  return (Floats)permuted((Words)x, (Words)x, [](int lane) { return lane / 2 * 2 + Odd; });
}

MTP_INLINE Floats to_floats(Words x) { return __builtin_convertvector((Ints)x, Floats); }
