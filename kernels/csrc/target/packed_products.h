// Packed weights times activations quantized to 8 bits, and packed rows decoded to floats.
#pragma once

// The activations that meet one part of a unit, laid out as its codes unpack. A row is its parts,
// then its sum per group.
template <class Format>
struct Part {
  static constexpr int kHalves = Format::kSplit ? 2 : 1;
  Bytes codes[8];
  Floats scale[kHalves];
  Floats zero[Format::kZero ? kHalves : 0];  // -kZero * (the lane's sum)
};

MTP_INLINE int parts_in(int columns) { return (columns + 32 * kLanes - 1) / (32 * kLanes); }

size_t quantized_bytes(int columns) { return size_t(parts_in(columns)) * sizeof(Part<Q6_K>) + 64; }

// For each byte of a unit's unpacked codes, the weight that it holds.
template <class Format>
struct Order {
  uint16_t weight[kUnit];
  constexpr Order() : weight() {
    for (int at = 0; at < kUnit; ++at) {
      const int part = at / (8 * kBytes), vector = at / kBytes % 8, lane = at % kBytes / 4;
      weight[at] = uint16_t(Format::weight(part * kLanes + Format::parcel(lane), 4 * vector + at % 4));
    }
  }
  static constexpr int kRun = Format::weight(0, 1) == 1 ? 4 : 1;  // bytes that stay together
};

template <class Format>
constexpr Order<Format> kOrder;

// Returns the block's scale, which is NaN if any input is not finite. `total` is the codes' sum.
MTP_INLINE float quantize_block(const float* x, uint8_t* out, float& total) {
  typedef uint8_t Narrow __attribute__((vector_size(kLanes)));
  Floats top{}, poison{};
  for (int i = 0; i < 32; i += kLanes) {
    const Floats value = load<Floats>(x + i);
    top = larger(top, (Floats)((Ints)value & 0x7fffffff));
    poison += value - value;
  }
  const float size = largest(top), inverse = size > 1e-30f ? 127 / size : 0;
  Floats whole{};
  for (int i = 0; i < 32; i += kLanes) {
    const Floats shifted = load<Floats>(x + i) * inverse + kRounder;
    store(out + i, __builtin_convertvector((Words)shifted, Narrow));
    whole += shifted - kRounder;
  }
  total = sum(whole);
  return size / 127 + sum(poison);
}

template <class Format>
MTP_INLINE Ints dot_half(const Bytes* codes, const Bytes* x, int half) {
  constexpr int kVectors = Format::kSplit ? 4 : 8;
  return dot<Format::kBits, kVectors>(codes + half * kVectors, x + half * kVectors);
}

template <class Format>
void quantize_as(const Matrix& w, const float* x, uint8_t* out) {
  const int count = parts_in(w.columns), group_shift = __builtin_ctz(Format::group(w));
  Part<Format>* parts = reinterpret_cast<Part<Format>*>(out);
  float* sums = reinterpret_cast<float*>(parts + count);
  if (Format::kOffsets) __builtin_memset(sums, 0, count * kBytes);
  for (int part = 0; part < count; ++part) {
    const int first = part * 32 * kLanes;
    uint8_t codes[32 * kLanes] = {};
    float scales[kLanes] = {};
    for (int block = 0; block < kLanes && first + 32 * block < w.columns; ++block) {
      float total;
      scales[block] = quantize_block(x + first + 32 * block, codes + 32 * block, total);
      if (Format::kOffsets) sums[(first + 32 * block) >> group_shift] += total * scales[block];
    }
    Part<Format>& made = parts[part];
    for (int at = 0; at < 32 * kLanes; at += Order<Format>::kRun) {
      __builtin_memcpy(reinterpret_cast<uint8_t*>(made.codes) + at, codes + kOrder<Format>.weight[at],
                       Order<Format>::kRun);
    }
    unroll<Part<Format>::kHalves>([&](auto half) MTP_LAMBDA {
      constexpr int kHalf = decltype(half)::value;
      made.scale[kHalf] = look_up(scales, constant<Ints, int32_t>([](int lane) {
                                    return Format::weight(Format::parcel(lane), 16 * kHalf) / 32;
                                  }));
      if constexpr (Format::kZero != 0) {
        Bytes ones[8];
        for (Bytes& vector : ones) vector = Bytes{} + 1;
        const Ints zeros = dot_half<Format>(ones, made.codes, kHalf) * -Format::kZero;
        made.zero[kHalf] = __builtin_convertvector(zeros, Floats) * made.scale[kHalf];
      }
    });
  }
}

// What an Unpacker keeps in memory. Its own fields then stay in registers, which short rows need.
template <class Format>
struct Workspace {
  RowScales scales;
  uint8_t copy[kMaxPackedColumns / kUnit * Format::kUnitBytes + Format::kOverread];

  __attribute__((noinline, cold)) const uint8_t* padded(const uint8_t* row, int64_t bytes, int64_t reach) {
    __builtin_memset(copy, 0, reach);
    __builtin_memcpy(copy, row, bytes);
    return copy;
  }
};

// Unpacks a matrix's rows in order, a part at a time.
template <class Format>
class Unpacker {
 public:
  static constexpr int kHalves = Part<Format>::kHalves;
  const int group_shift, groups, parts;

  MTP_INLINE Unpacker(const Matrix& w, int64_t first, Workspace<Format>& space)
      : group_shift(__builtin_ctz(Format::group(w))),
        groups(w.columns >> group_shift),
        parts(parts_in(w.columns)),
        w_(w),
        space_(space),
        reach_((w.columns + kUnit - 1) / kUnit * Format::kUnitBytes + Format::kOverread),
        last_safe_(uintptr_t(w.data) + w.rows * w.row_bytes - reach_),
        next_(w.data + first * w.row_bytes) {
    unroll<kHalves>([&](auto half) MTP_LAMBDA {
      constexpr int kHalf = decltype(half)::value;
      index_[kHalf] = constant<Ints, int32_t>([](int lane) { return Format::scale_of(Format::parcel(lane), kHalf); }) >>
                      (group_shift - 5);
    });
  }

  // Takes the scales of the next rows. Doing a few at once keeps their stores apart from their loads.
  MTP_INLINE void start(int64_t first, int rows) {
    if constexpr (!Format::kScaleInBlock) {
      Format::read_scales(w_, first, rows, space_.scales);
      store(space_.scales.scale + rows * groups, Floats{});
      store(space_.scales.second + rows * groups, Floats{});
    }
  }

  MTP_INLINE const float* offsets(int row) const { return space_.scales.second + row * groups; }

  // Calls body(part, codes, scales by half) for the next row, which is the `row`th since start(). A
  // last, partial unit runs on into the row after, where it meets zero activations; only at the end
  // of the matrix does a row come from a padded copy.
  template <class Body>
  MTP_INLINE void row(int row, Body&& body) {
    const uint8_t* unit = next_;
    if (__builtin_expect(uintptr_t(unit) > last_safe_, 0)) unit = space_.padded(unit, w_.row_bytes, reach_);
    next_ += w_.row_bytes;
    const int64_t ahead = kPrefetchBytes + (Format::kSplit ? kRowsAtOnce * w_.row_bytes : 0);  // of start(), too
    const RowScales& scales = space_.scales;
    int part = 0;
    do {
      unroll<Format::kUnitBytes, 64>([&](auto at) MTP_LAMBDA { prefetch(unit + ahead + at.value); });
      unroll<kParcels, kLanes>([&](auto first) MTP_LAMBDA {
        constexpr int kFirst = decltype(first)::value;
        if (kFirst && part == parts) return;
        Bytes codes[8];
        Floats scale[kHalves];
        Format::template unpack<kFirst>(unit, codes);
        if constexpr (Format::kScaleInBlock) {
          scale[0] = gather_f16<Format>(unit + kFirst * Format::kParcelBytes);
        } else {
          const int at = row * groups + (part * 32 * kLanes >> group_shift);
          scale[0] = look_up(scales.scale + at, index_[0]);
          if constexpr (Format::kSplit)
            scale[1] = look_up((Format::kOffsets ? scales.scale : scales.second) + at, index_[1]);
        }
        body(part++, codes, scale);
      });
      unit += Format::kUnitBytes;
    } while (part < parts);
  }

 private:
  const Matrix w_;
  Workspace<Format>& space_;
  const int64_t reach_;  // bytes read from the start of a row
  const uintptr_t last_safe_;
  const uint8_t* next_;
  Ints index_[kHalves];
};

// Lanes 0..3 become the sums of the four vectors, each added in the same order.
MTP_INLINE Floats sums_of_four(const Floats (&x)[4]) {
  auto pairs = [](Floats a, Floats b) MTP_LAMBDA {
    return (Bytes)((Floats)low_words((Bytes)a, (Bytes)b) + (Floats)high_words((Bytes)a, (Bytes)b));
  };
  const Bytes front = pairs(x[0], x[1]), back = pairs(x[2], x[3]);
  return add_pieces((Floats)low_halves(front, back) + (Floats)high_halves(front, back));
}

constexpr int kMostInputs = 16;

// Each part is unpacked once, and meets every input. Fixed is their count, which keeps their totals in
// registers, or 0 to take `count`.
template <class Format, int Fixed>
void multiply_packed(const Matrix& w, int64_t begin, int64_t end, const void* const* inputs, float* const* out,
                     int count) {
  auto for_each_input = [&](auto body) MTP_LAMBDA {
    if constexpr (Fixed)
      unroll<Fixed>([&](auto i) MTP_LAMBDA { body(i.value); });
    else
      for (int i = 0; i < count; ++i) body(i);
  };
  const Part<Format>* x[Fixed ? Fixed : kMostInputs];
  for_each_input([&](int i) MTP_LAMBDA { x[i] = static_cast<const Part<Format>*>(inputs[i]); });
  Workspace<Format> space;
  Unpacker<Format> unpacker(w, begin, space);
  for (int64_t first = begin; first < end; first += kRowsAtOnce) {
    const int rows = end - first < kRowsAtOnce ? int(end - first) : kRowsAtOnce;
    unpacker.start(first, rows);
    Floats by_row[Fixed ? Fixed : kMostInputs][kRowsAtOnce];
    for (int row = 0; row < kRowsAtOnce; ++row) {
      Floats totals[Fixed ? Fixed : kMostInputs];
      for_each_input([&](int i) MTP_LAMBDA { totals[i] = Floats{}; });
      if (row < rows) {
        unpacker.row(row, [&](int part, const Bytes* codes, const Floats* scale) MTP_LAMBDA {
          for_each_input([&](int i) MTP_LAMBDA {
            const Part<Format>& input = x[i][part];
            unroll<Part<Format>::kHalves>([&](auto half) MTP_LAMBDA {
              Floats dots = __builtin_convertvector(dot_half<Format>(codes, input.codes, half.value), Floats);
              if constexpr (Format::kZero != 0)
                dots = fma(dots, input.scale[half.value], input.zero[half.value]);
              else
                dots *= input.scale[half.value];
              totals[i] = fma(dots, scale[half.value], totals[i]);
            });
          });
        });
        if constexpr (Format::kOffsets) {
          int group = 0;
          do {
            const Floats offsets = load<Floats>(unpacker.offsets(row) + group);
            for_each_input([&](int i) MTP_LAMBDA {
              const float* sums = reinterpret_cast<const float*>(x[i] + unpacker.parts);
              totals[i] = fma(offsets, load<Floats>(sums + group), totals[i]);
            });
          } while ((group += kLanes) < unpacker.groups);
        }
      }
      for_each_input([&](int i) MTP_LAMBDA { by_row[i][row] = totals[i]; });
    }
    for_each_input([&](int i) MTP_LAMBDA {
      const Floats sums = sums_of_four(by_row[i]);
      if (__builtin_expect(rows == kRowsAtOnce, 1))
        __builtin_memcpy(out[i] + first, &sums, kRowsAtOnce * sizeof(float));
      else
        unroll<kRowsAtOnce - 1>([&](auto row) MTP_LAMBDA {
          if (row.value < rows) out[i][first + row.value] = sums[row.value];
        });
    });
  }
}

template <class Format>
void decode_packed_row(const Matrix& w, int64_t row, float* out) {
  Workspace<Format> space;
  Unpacker<Format> unpacker(w, row, space);
  unpacker.start(row, 1);
  unpacker.row(0, [&](int part, const Bytes* codes, const Floats* scale) MTP_LAMBDA {
    uint8_t natural[32 * kLanes];
    float scales[2 * kLanes];  // per 16 weights
    for (int at = 0; at < 32 * kLanes; at += Order<Format>::kRun) {
      __builtin_memcpy(natural + kOrder<Format>.weight[at], reinterpret_cast<const uint8_t*>(codes) + at,
                       Order<Format>::kRun);
    }
    unroll<2 * kLanes>([&](auto i) MTP_LAMBDA {
      constexpr int kLane = decltype(i)::value / 2, kHalf = decltype(i)::value % 2, kParcel = Format::parcel(kLane);
      scales[Format::kSplit ? Format::weight(kParcel, 16 * kHalf) / 16 : 2 * kParcel + kHalf] =
          scale[Format::kSplit ? kHalf : 0][kLane];
    });
    for (int at = 0, column = part * 32 * kLanes; at < 32 * kLanes && column < w.columns;
         at += kLanes, column += kLanes) {
      const float offset = Format::kOffsets ? unpacker.offsets(0)[column >> unpacker.group_shift] : 0;
      store(out + column, fma(load_int8(natural + at) - float(Format::kZero), splat(scales[at / 16]), splat(offset)));
    }
  });
}

void quantize(const Matrix& w, const float* x, uint8_t* out) {
  with_format(w.encoding, [&](auto format) { quantize_as<decltype(format)>(w, x, out); });
}

void multiply_quantized(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out,
                        int count) {
  with_format(w.encoding, [&](auto format) {
    using Format = decltype(format);
    if (count == 1) return multiply_packed<Format, 1>(w, begin, end, x, out, 1);
    if (count == 3) return multiply_packed<Format, 3>(w, begin, end, x, out, 3);     // the default block
    const int fit = (24 << 10) / (parts_in(w.columns) * int(sizeof(Part<Format>)));  // in the L1 cache
    const int most = fit < 6 ? 6 : fit > kMostInputs ? kMostInputs : fit;
    for (int first = 0, batches = (count + most - 1) / most; batches > 0; --batches) {
      const int size = (count - first + batches - 1) / batches;
      multiply_packed<Format, 0>(w, begin, end, x + first, out + first, size);
      first += size;
    }
  });
}
