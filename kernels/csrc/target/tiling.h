// What the float and the packed products share.
#pragma once

constexpr int kRowsAtOnce = 4;
constexpr bool kFewRegisters = kBytes == 32;  // AVX2 has 16, and the others 32
constexpr int kPrefetchBytes = 4096;          // hardware prefetchers stop at each page's end

MTP_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }

// Asks for bytes a little at a time, so that they arrive while others are multiplied.
struct Lookahead {
  const uint8_t* next;
  int step;  // bytes

  static MTP_INLINE Lookahead over(Coming coming, int steps) {
    return {static_cast<const uint8_t*>(coming.data), (int(coming.bytes) + steps - 1) / steps};
  }

  MTP_INLINE void advance() {
    for (int at = 0; at < step; at += 64) prefetch(next + at);
    next += step;
  }
};

// A prompt's activations outgrow the cache, so a pass over a long row of n asks for the page after `x`.
MTP_INLINE void prefetch_if_long(const float* x, int64_t n) {
  if (n >= 512) prefetch(x + kPrefetchBytes / sizeof(float));
}

// An Intel core reads memory about a third faster from several places at once, straight into its L1 cache, than from
// one. So a product goes through four quarters of its rows side by side, and asks for each a short way ahead.
constexpr int kStreams = 4, kStreamAhead = 1152;

// Where kFetchesFar, streams are asked for further ahead, and packed rows are read as one.
constexpr int kFarStreamAhead = 2304, kFarAhead = 7168;

// AMD's cores before AVX-512 do better still if four streams take short turns, which their own prefetcher follows.
constexpr int kTurnAhead = 768;
MTP_INLINE bool likes_turns() { return kFewRegisters && kFetchesFar; }

// Asks for Size bytes at each of Places that are `apart`, in the way that suits this CPU.
template <int Places, int Size = 64>
MTP_INLINE void prefetch_streams(const uint8_t* p, int64_t apart) {
  constexpr int kLines = (Size + 63) / 64;
  if (kFetchesFar) {
    MTP_UNROLLED for (int n = 0; n < Places * kLines; ++n) prefetch(p + n / kLines * apart + n % kLines * 64);
  } else {
    MTP_UNROLLED for (int n = 0; n < Places * kLines; ++n) __builtin_prefetch(p + n / kLines * apart + n % kLines * 64);
  }
}

MTP_INLINE int stream_ahead() { return kFetchesFar ? kFarStreamAhead : kStreamAhead; }

// Stores the first `rows` lanes, and at most four, `stride` apart.
MTP_INLINE void store_four(Floats sums, int rows, float* out, int64_t stride) {
  if (rows >= kRowsAtOnce && stride == 1) return (void)__builtin_memcpy(out, &sums, kRowsAtOnce * sizeof(float));
  MTP_UNROLLED for (int row = 0; row < kRowsAtOnce; ++row) {
    if (row < rows) out[row * stride] = sums[row];
  }
}

// Splits `count` inputs into even batches of at most Most, and calls body(Index<size>, first).
template <int Most, class Body>
MTP_INLINE void for_each_batch(int count, Body&& body) {
  for (int first = 0, batches = (count + Most - 1) / Most; batches > 0; --batches) {
    const int size = (count - first + batches - 1) / batches;
    unroll<Most + 1, 1, 1>([&](auto candidate) MTP_LAMBDA {
      if (size == candidate.value) body(candidate, first);
    });
    first += size;
  }
}
