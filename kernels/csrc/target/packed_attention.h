// Attention in integers, on keys and values in GGUF's q8_0 and q4_0 blocks.
//
// Keys are stored in groups of kKeyGroup, so that each has a lane and nothing is left to rearrange. For each block, a
// group has its keys' scales, then word 0 of each one's codes, word 1 of each... Values are stored row by row.
#pragma once

template <class Body>
MTP_INLINE void with_kv_blocks(KvType type, Body&& body) {
  if (type == KvType::Q8_0) return body(Q8_0{});
  body(Q4_0{});
}

constexpr int kHeadsAtOnce = kLanes == 16 ? 8 : 4;

void quantize_query(KvType type, const float* x, int size, QueryBlock* out) {
  const int zero = type == KvType::Q8_0 ? kZeroCode<Q8_0> : kZeroCode<Q4_0>;
  for (int first = 0; first < size; first += kKvBlock * kLanes) {
    QuantizedBlocks blocks;
    quantize_blocks(x + first, size - first, blocks);
    for (int block = 0; block < kLanes && first + kKvBlock * block < size; ++block, ++out) {
      __builtin_memcpy(out->codes, blocks.codes + kKvBlock * block, kKvBlock);
      out->scale = blocks.scales[block], out->zero = int32_t(uint32_t(blocks.totals[block]) * -zero);
    }
  }
}

// kLanes keys of a group, from the `first`.
template <class Format, int Heads>
MTP_INLINE void score_lanes(const uint8_t* group, int first, int blocks, const void* const* queries, float* scores,
                            Lookahead& ahead) {
  constexpr int kWords = (Format::kParcelBytes - 2) / 4;
  Floats totals[Heads];
  MTP_UNROLLED for (Floats& total : totals) total = Floats{};
  for (int block = 0; block < blocks; ++block, group += kKeyGroup * Format::kParcelBytes) {
    ahead.advance();
    auto query = [&](int h) MTP_LAMBDA { return static_cast<const QueryBlock*>(queries[h]) + block; };
    Dot dots[Heads];
    MTP_UNROLLED for (int h = 0; h < Heads; ++h) dots[h] = {Ints{} + query(h)->zero, Shorts{}};
    MTP_UNROLLED for (int v = 0; v < 8; ++v) {
      const Bytes stored = load<Bytes>(group + 2 * kKeyGroup + 4 * (v % kWords * kKeyGroup + first));
      const Bytes codes =
          Format::kBits == 8 ? stored ^ uint8_t(kZeroCode<Format>) : shift_right(stored, v / 4 * 4) & 15;
      MTP_UNROLLED for (int h = 0; h < Heads; ++h) {
        add_products<Format::kBits, 8>(dots[h], v, codes, (Bytes)(Words{} + load<uint32_t>(query(h)->codes + 4 * v)));
      }
    }
    const Floats scales = load_f16(group + 2 * first);
    MTP_UNROLLED for (int h = 0; h < Heads; ++h) {
      totals[h] = fma(__builtin_convertvector(dots[h].total, Floats) * query(h)->scale, scales, totals[h]);
    }
  }
  MTP_UNROLLED for (int h = 0; h < Heads; ++h) store(scores + h * kKvPage, totals[h]);
}

void score_packed(KvType type, const uint8_t* keys, int groups, int size, const void* const* queries, int count,
                  float* scores, Coming coming) {
  const int blocks = size / kKvBlock, batches = (count + kHeadsAtOnce - 1) / kHeadsAtOnce;
  Lookahead ahead = Lookahead::over(coming, batches * groups * kKeyGroup / kLanes * blocks);
  with_kv_blocks(type, [&](auto format) {
    using Format = decltype(format);
    for_each_batch<kHeadsAtOnce>(count, [&](auto heads, int first) {
      for (int key = 0; key < groups * kKeyGroup; key += kLanes) {
        const uint8_t* group = keys + int64_t(key - key % kKeyGroup) * blocks * Format::kParcelBytes;
        score_lanes<Format, decltype(heads)::value>(group, key % kKeyGroup, blocks, queries + first,
                                                    scores + first * kKvPage + key, ahead);
      }
    });
  });
}

// One block of each row of values, in 16 bits. A weight times its row's scale is rounded to a whole number of `step`s,
// also in 16 bits, so that the sums over a page are exact in 32. Rows t and t + kLanes of each 2 * kLanes are a pair.
template <class Format>
struct ValueBlocks {
  static constexpr int kMostSteps = 32767, kVectors = kKvBlock / kLanes;
  // Vectors 2n and 2n + 1 are q8_0's even and odd columns from 2n * kLanes, or q4_0's from n * kLanes and 16 further.
  Shorts codes[kVectors / 2][kKvPage / 2][2];
  alignas(kBytes) float steps[kKvPage];  // in each row's scale
  float step;
  int count, padded;

  // `rows` goes on to the `padded`th, with any that can be read.
  ValueBlocks(const uint8_t* const* rows, int row_count, int padded_count, int offset, Lookahead& lookahead)
      : count(row_count), padded(padded_count) {
    uint16_t halves[kKvPage];
    for (int first = 0; first < padded_count; first += 2 * kLanes) {
      lookahead.advance();
      for (int t = first; t < first + kLanes; ++t) {
        const uint8_t *one = rows[t] + offset, *other = rows[t + kLanes] + offset;
        halves[t] = load<uint16_t>(one), halves[t + kLanes] = load<uint16_t>(other);
        MTP_UNROLLED for (int n = 0; n < kVectors / 2; ++n) unpack(one + 2, other + 2, n, codes[n][t - first / 2]);
      }
    }
    Floats top{}, poison{};
    for (int t = 0; t < padded; t += kLanes) {
      const Floats scales = load_f16(halves + t);
      top = larger(top, (Floats)((Words)scales & 0x7fffffff));
      poison += scales - scales;
    }
    const float most = largest(top), inverse = most > 0 ? kMostSteps / most : 0;
    step = most / kMostSteps + sum(poison);
    for (int t = 0; t < padded; t += kLanes) store(steps + t, load_f16(halves + t) * inverse);
  }

  static MTP_INLINE void unpack(const uint8_t* one, const uint8_t* other, int n, Shorts* out) {
    typedef int16_t Signed __attribute__((vector_size(kBytes)));
    if constexpr (Format::kBits == 8) {
      const Shorts both = side_by_side(load_shorts(one + 2 * n * kLanes), load_shorts(other + 2 * n * kLanes));
      out[0] = (Shorts)((Signed)(both << 8) >> 8), out[1] = (Shorts)((Signed)both >> 8);
    } else {
      const Shorts both = side_by_side(load_bytes(one + n * kLanes), load_bytes(other + n * kLanes));
      out[0] = (both & 15) - 8, out[1] = (both >> 4) - 8;
    }
  }

  MTP_INLINE void round_weights(const float* weights, uint32_t* pairs) const {
    auto put = [&](int t, Floats one, Floats other) MTP_LAMBDA {
      const Words low = (Words)fma(one, load<Floats>(steps + t), splat(kRounder));
      const Words high = (Words)fma(other, load<Floats>(steps + t + kLanes), splat(kRounder));
      store(pairs + t / 2, (low & 0xffff) | high << 16);
    };
    auto last = [&](int t) MTP_LAMBDA { return t < count ? widen_some(weights + t, count - t) : Floats{}; };
    const int whole = count - count % (2 * kLanes);
    for (int t = 0; t < whole; t += 2 * kLanes) put(t, load<Floats>(weights + t), load<Floats>(weights + t + kLanes));
    if (whole < count) put(whole, last(whole), last(whole + kLanes));
  }
};

template <class Format, int Heads>
void mix_block(const ValueBlocks<Format>& values, const float* weights, float* out, int out_stride, Lookahead& ahead) {
  uint32_t pairs[Heads][kKvPage / 2];
  for (int h = 0; h < Heads; ++h) values.round_weights(weights + h * kKvPage, pairs[h]);
  for (int at = 0; at < kKvBlock / 2; at += kLanes) {
    Ints totals[Heads][2];
    unroll<Heads>([&](auto h) MTP_LAMBDA { totals[h.value][0] = totals[h.value][1] = Ints{}; });
    for (int first = 0; first < values.padded / 2; first += kLanes) {
      ahead.advance();
      _Pragma("GCC unroll 2") for (int pair = first; pair < first + kLanes; ++pair) {
        Shorts codes[2] = {values.codes[at / kLanes][pair][0], values.codes[at / kLanes][pair][1]};
        keep_in_register(codes[0]), keep_in_register(codes[1]);
        unroll<2 * Heads>([&](auto n) MTP_LAMBDA {
          Ints& total = totals[n.value / 2][n.value % 2];
          total = add_weighted(total, codes[n.value % 2], pairs[n.value / 2][pair]);
          keep_in_register(total);
        });
      }
    }
    unroll<Heads>([&](auto h) MTP_LAMBDA {
      auto put = [&](int column, Words total)
                     MTP_LAMBDA { store(out + h.value * out_stride + column, to_floats(total) * values.step); };
      const Words a = (Words)totals[h.value][0], b = (Words)totals[h.value][1];
      if constexpr (Format::kBits == 8) {
        put(2 * at, permuted(a, b, [](int lane) { return lane % 2 * kLanes + lane / 2; }));
        put(2 * at + kLanes, permuted(a, b, [](int lane) { return lane % 2 * kLanes + (kLanes + lane) / 2; }));
      } else {
        put(at, a), put(at + kKvBlock / 2, b);
      }
    });
  }
}

void mix_packed(KvType type, const uint8_t* const* rows, int count, int size, const float* weights, float* out,
                int out_stride, int heads, Coming coming) {
  const int batches = (heads + kHeadsAtOnce - 1) / kHeadsAtOnce, runs = (count + 2 * kLanes - 1) / (2 * kLanes);
  const int padded = runs * 2 * kLanes;
  const uint8_t* all_rows[kKvPage];
  for (int t = 0; t < padded; ++t) all_rows[t] = rows[t < count ? t : 0];
  Lookahead ahead = Lookahead::over(coming, runs * (size / kKvBlock + batches * size / (2 * kLanes)));
  with_kv_blocks(type, [&](auto format) {
    using Format = decltype(format);
    for (int column = 0; column < size; column += kKvBlock) {
      const ValueBlocks<Format> values(all_rows, count, padded, column / kKvBlock * Format::kParcelBytes, ahead);
      for_each_batch<kHeadsAtOnce>(heads, [&](auto some, int first) {
        mix_block<Format, decltype(some)::value>(values, weights + first * kKvPage, out + first * out_stride + column,
                                                 out_stride, ahead);
      });
    }
  });
}
