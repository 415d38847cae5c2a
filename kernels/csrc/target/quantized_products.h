// Chooses how packed weights meet quantized inputs, by the number of inputs.
#pragma once

void multiply_quantized(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out,
                        int count) {
  with_format(w.encoding, [&](auto format) {
    using Format = decltype(format);
    constexpr int kMostDirect = Format::kMostDirect < kDirectInputs ? Format::kMostDirect : kDirectInputs;
    if (count <= kMostDirect) {
      unroll<kMostDirect + 1, 1, 1>([&](auto inputs) MTP_LAMBDA {
        constexpr int kInputs = decltype(inputs)::value;
        constexpr int kShared = kInputs == 1 ? Format::kRowsForOne : Format::kSharesInputs && kInputs <= 4 ? 2 : 1;
        constexpr int kRows = kShared < kDirectRows ? kShared : kDirectRows;
        if (count != kInputs) return;
        if constexpr (kFewRegisters && kInputs == 1 && kMostDirect > 1) {
          if (likes_turns()) begin = multiply_in_turns<Format>(w, begin, end, x[0], out[0]);
        }
        if (kRows > 1 && kInputs == 1 && !kFetchesFar) return;  // sharing one input was timed only on AMD
        const int64_t stop = kRows > 1 ? whole_fours<Format>(w, begin, end) : end;
        multiply_directly<Format, kInputs, kRows>(w, begin, stop, x, out, count);
        begin = stop;
      });
      // What is left goes one row and one input at a time.
      for (int i = 0; begin < end && i < count; ++i) multiply_directly<Format, 1>(w, begin, end, x + i, out + i, 1);
      return;
    }
    if constexpr (!kFewRegisters && kMostDirect > 1 && kMostDirect < kFewInputs) {
      if (count <= kFewInputs) return multiply_directly<Format, 0>(w, begin, end, x, out, count);
    }
    const int offset_count = offsets_in_row<Format>(w);
#ifdef __ARM_FEATURE_MATMUL_INT8
    if (count > kFewInputs && multiply_in_pairs(w, begin, end, x, out, count, offset_count, unpack_panel<Format>))
      return;
#endif
    if (multiply_in_panels<FormOf<Format>>(w, begin, end, x, out, count, offset_count, unpack_panel<Format>)) return;
    for (int i = 0; i < count; ++i) multiply_directly<Format, 1>(w, begin, end, x + i, out + i, 1);
  });
}
