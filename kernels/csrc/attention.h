#pragma once

#include "engine.h"

namespace mtp {

// An attention layer's constants.
struct Attention {
  int heads, kv_heads, size;
  bool gated;        // each head's query is followed by its output gate
  bool interleaved;  // RoPE pairs neighbours (GGUF's Llama), not j with j + half
  float eps;
  std::vector<float> query_norm, key_norm;  // empty for none
  std::vector<float> frequencies;           // one per rotated pair

  int query_width() const { return heads * size * (gated ? 2 : 1); }
};

// One sequence's keys and values, in pages, so that growing copies nothing. A query attends to each
// page separately and the parts are merged in order: its result depends on its position alone.
class KvCache {
 public:
  KvCache(std::shared_ptr<const Attention> layer, Encoding type);
  KvCache(const KvCache&) = delete;
  const Attention& layer() const { return *layer_; }
  int64_t length() const { return length_; }
  void truncate(int64_t length);

  // Appends `rows` keys and values, then attends for the last `queries` of those rows.
  void forward(Engine& engine, int rows, const float* k, const float* v, int queries, const float* q, float* out);
  // Both [kv heads, length, size].
  void read(const Kernels& kernels, float* keys, float* values) const;

 private:
  static constexpr int kPage = 256;
  Matrix view(int64_t page, int kv_head, bool values) const;
  void attend(Engine& engine, int64_t first_position, int rows, const float* queries, float* out);

  std::shared_ptr<const Attention> layer_;
  const Encoding type_;
  const int padded_;
  int64_t length_ = 0;
  std::vector<Buffer<uint8_t>> pages_;  // each [kv heads, keys then values, kPage, padded_]
};

}  // namespace mtp
