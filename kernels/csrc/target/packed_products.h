// Packed weights times activations quantized to 8 bits, and packed rows decoded to floats.
#pragma once

// The activations that meet one vector of codes. A row is its steps, then its sum per group.
struct Step {
  Bytes a, b;
  Floats scale;
  Floats zero;  // -kZero * (the lane's sum)
};

MTP_INLINE int padded_blocks(int columns) { return (columns + 255) / 256 * 8; }

size_t quantized_bytes(int columns) {
  const size_t blocks = padded_blocks(columns);
  return blocks / kPieces * sizeof(Step) + (blocks + 15) / 16 * 64;
}

// Index vector for spread(): lane i reads the scale of the group that holds its 8 weights.
MTP_INLINE Ints group_of_lane(int group) {
  return constant<Ints, int32_t>([](int i) { return 8 * i; }) >> __builtin_ctz(group);
}

// Moves bytes between a block's natural order and its slots. Returns slots (or weights) 16 * Half on.
template <class Format, bool ToSlots, int Half>
MTP_INLINE Bytes reorder(Bytes first, Bytes second) {
  if constexpr (Format::order(1) == 1 && Format::order(8) == 8) return Half ? second : first;
  static constexpr auto source = [](int i) {
    const int wanted = 16 * Half + i % 16;
    if (ToSlots) return Format::order(wanted);
    int slot = 0;
    while (Format::order(slot) != wanted) ++slot;
    return slot;
  };
  return shuffle(first, constant<Bytes, uint8_t>([](int i) { return source(i) < 16 ? source(i) : 128; })) |
         shuffle(second, constant<Bytes, uint8_t>([](int i) { return source(i) < 16 ? 128 : source(i) - 16; }));
}

// Returns the block's scale, which is NaN if any input is not finite.
MTP_INLINE float quantize_block(const float* x, uint8_t* out) {
  typedef uint8_t Narrow __attribute__((vector_size(kLanes)));
  Floats top{}, poison{};
  for (int i = 0; i < 32; i += kLanes) {
    const Floats value = load<Floats>(x + i);
    top = larger(top, (Floats)((Ints)value & 0x7fffffff));
    poison += value - value;
  }
  const float size = largest(top), inverse = size > 1e-30f ? 127 / size : 0;
  for (int i = 0; i < 32; i += kLanes) {
    store(out + i, __builtin_convertvector((Words)(load<Floats>(x + i) * inverse + kRounder), Narrow));
  }
  return size / 127 + sum(poison);
}

template <class Format>
void quantize_as(const Matrix& w, const float* x, uint8_t* out) {
  const int blocks = padded_blocks(w.columns), group_shift = __builtin_ctz(Format::group(w));
  Step* steps = reinterpret_cast<Step*>(out);
  float* sums = reinterpret_cast<float*>(steps + blocks / kPieces);
  if (Format::kOffsets) __builtin_memset(sums, 0, (blocks + 15) / 16 * 64);
  for (int block = 0; block < blocks; block += kPieces) {
    uint8_t codes[32 * kPieces] = {};
    float scales[4] = {};
    for (int i = 0; i < kPieces && 32 * (block + i) < w.columns; ++i) {
      scales[i] = quantize_block(x + 32 * (block + i), codes + 32 * i);
    }
    const Bytes first = load_pieces<32>(codes), second = load_pieces<32>(codes + 16), ones = Bytes{} + 1;
    Step& step = steps[block / kPieces];
    step.a = reorder<Format, true, 0>(first, second);
    step.b = reorder<Format, true, 1>(first, second);
    step.scale = spread<false>(scales, group_of_lane(32));
    const Ints lanes = dot_small(ones, step.a, ones, step.b);
    step.zero = __builtin_convertvector(lanes * -Format::kZero, Floats) * step.scale;
    for (int i = 0; Format::kOffsets && i < kPieces; ++i) {
      const int total = lanes[4 * i] + lanes[4 * i + 1] + lanes[4 * i + 2] + lanes[4 * i + 3];
      sums[32 * (block + i) >> group_shift] += total * scales[i];
    }
  }
}

// Walks the units of Rows weight rows together. The last unit comes from a zero-padded copy if it
// is partial, or if unpacking it would read past the row.
template <class Format, int Rows, class Body>
MTP_INLINE void for_each_unit(const Matrix& w, const int64_t (&rows)[Rows], Body&& body) {
  const uint8_t* units[Rows];
  unroll<Rows>([&](auto r) MTP_LAMBDA { units[r.value] = w.data + rows[r.value] * w.row_bytes; });
  uint8_t copies[Rows][Format::kUnitBytes + Format::kOverread];
  int64_t left = w.row_bytes;
  for (int block = 0; left > 0; block += Format::kBlocks, left -= Format::kUnitBytes) {
    if (Format::kBlocks == 4 && __builtin_expect(left < int64_t(sizeof copies[0]), 0)) {
      unroll<Rows>([&](auto r) MTP_LAMBDA {
        __builtin_memset(copies[r.value], 0, sizeof copies[0]);
        for (int i = 0; i < left; i += 2) store(copies[r.value] + i, load<uint16_t>(units[r.value] + i));
        units[r.value] = copies[r.value];
      });
    }
    body(units, block);
    unroll<Rows>([&](auto r) MTP_LAMBDA { units[r.value] += Format::kUnitBytes; });
  }
}

template <class Format, int Block>
MTP_INLINE Floats lane_scales(const uint8_t* unit, const float* scales, int block, int group_shift, Ints index) {
  if constexpr (Format::kScaleInBlock)
    return spread_f16<Format::kBlockBytes>(unit + Block * Format::kBlockBytes);
  else
    return spread<Format::kFine>(scales + (32 * (block + Block) >> group_shift), index);
}

template <class Format>
MTP_INLINE void clear_padding(const Matrix& w, RowScales& row) {
  const int groups = w.columns / Format::group(w);
  __builtin_memset(row.scale + groups, 0, 2 * kBytes);
  if (Format::kOffsets) __builtin_memset(row.offset + groups, 0, 2 * kBytes);
}

constexpr int kPackedTileRows = 2;

template <class Format, int Inputs>
void multiply_packed_tiles(const Matrix& matrix, int64_t begin, int64_t end, const void* const* inputs,
                           float* const* out) {
  constexpr int kRows = kPackedTileRows;
  const Matrix w = matrix;
  const int group_shift = __builtin_ctz(Format::group(w)), steps = padded_blocks(w.columns) / kPieces;
  const Ints index = group_of_lane(Format::group(w));
  const int64_t ahead = kPrefetchBytes + (kRows - 1) * w.row_bytes;
  const Step* x[Inputs];
  unroll<Inputs>([&](auto i) MTP_LAMBDA { x[i.value] = static_cast<const Step*>(inputs[i.value]); });
  RowScales scales[kRows];
  for (RowScales& row : scales) clear_padding<Format>(w, row);

  for (int64_t row = begin; row < end; row += kRows) {
    int64_t rows[kRows];
    Floats totals[kRows][Inputs] = {};
    unroll<kRows>([&](auto r) MTP_LAMBDA {
      rows[r.value] = row + r.value < end ? row + r.value : row;
      Format::read_scales(w, rows[r.value], scales[r.value]);
    });
    const uint8_t* next = w.data + row * w.row_bytes + ahead;
    for_each_unit<Format>(w, rows, [&](const uint8_t* const* units, int block) MTP_LAMBDA {
      unroll<kRows * Format::kUnitBytes, 64>([&](auto at) MTP_LAMBDA { prefetch(next + at.value); });
      next += kRows * Format::kUnitBytes;
      unroll<Format::kBlocks, kPieces>([&](auto in_unit) MTP_LAMBDA {
        constexpr int kBlock = decltype(in_unit)::value;
        unroll<kRows>([&](auto r) MTP_LAMBDA {
          const Codes codes = Format::template codes<kBlock>(units[r.value]);
          const Floats scale =
              lane_scales<Format, kBlock>(units[r.value], scales[r.value].scale, block, group_shift, index);
          unroll<Inputs>([&](auto i) MTP_LAMBDA {
            const Step& step = x[i.value][unsigned(block) / kPieces + kBlock / kPieces];
            const Ints dot = Format::kSigned ? dot_signed(codes.a, step.a, codes.b, step.b)
                                             : dot_small(codes.a, step.a, codes.b, step.b);
            const Floats exact = __builtin_convertvector(dot, Floats);
            const Floats part = Format::kZero ? fma(exact, step.scale, step.zero) : exact * step.scale;
            totals[r.value][i.value] = fma(part, scale, totals[r.value][i.value]);
          });
        });
      });
    });
    for (int group = 0; Format::kOffsets && group < w.columns >> group_shift; group += kLanes) {
      unroll<kRows * Inputs>([&](auto pair) MTP_LAMBDA {
        constexpr int r = decltype(pair)::value / Inputs, i = decltype(pair)::value % Inputs;
        const float* sums = reinterpret_cast<const float*>(x[i] + steps);
        totals[r][i] = fma(load<Floats>(scales[r].offset + group), load<Floats>(sums + group), totals[r][i]);
      });
    }
    unroll<kRows * Inputs>([&](auto pair) MTP_LAMBDA {
      constexpr int r = decltype(pair)::value / Inputs, i = decltype(pair)::value % Inputs;
      out[i][rows[r]] = sum(totals[r][i]);
    });
  }
}

template <class Format>
void decode_packed_row(const Matrix& w, int64_t row, float* out) {
  RowScales scales;
  Format::read_scales(w, row, scales);
  const int group_shift = __builtin_ctz(Format::group(w));
  const int64_t rows[1] = {row};
  for_each_unit<Format>(w, rows, [&](const uint8_t* const* units, int block) MTP_LAMBDA {
    Bytes halves[Format::kBlocks / kPieces][2];
    unroll<Format::kBlocks, kPieces>([&](auto in_unit) MTP_LAMBDA {
      constexpr int kBlock = decltype(in_unit)::value;
      const Codes codes = Format::template codes<kBlock>(units[0]);
      halves[kBlock / kPieces][0] = reorder<Format, false, 0>(codes.a, codes.b);
      halves[kBlock / kPieces][1] = reorder<Format, false, 1>(codes.a, codes.b);
    });
    for (int at = 0; at < 32 * Format::kBlocks && 32 * block + at < w.columns; at += kLanes) {
      const int column = 32 * block + at, in_unit = at / 32;
      const uint8_t* codes = reinterpret_cast<const uint8_t*>(&halves[in_unit / kPieces][at / 16 % 2]);
      float scale;
      if constexpr (Format::kScaleInBlock)
        scale = read_f16(units[0] + in_unit * Format::kBlockBytes);
      else
        scale = scales.scale[column >> group_shift];
      const float offset = Format::kOffsets ? scales.offset[column >> group_shift] : 0;
      const Floats centred = load_int8(codes + in_unit % kPieces * 16 + at % 16) - float(Format::kZero);
      store(out + column, fma(centred, splat(scale), splat(offset)));
    }
  });
}

void quantize(const Matrix& w, const float* x, uint8_t* out) {
  with_format(w.encoding, [&](auto format) { quantize_as<decltype(format)>(w, x, out); });
}

void multiply_quantized(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out,
                        int count) {
  with_format(w.encoding, [&](auto format) {
    for_each_batch<kPackedTileInputs>(count, [&](auto inputs, int first) {
      multiply_packed_tiles<decltype(format), decltype(inputs)::value>(w, begin, end, x + first, out + first);
    });
  });
}
