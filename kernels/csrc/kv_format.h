// How one head's key or value is stored. target/kv_rows.h and target/packed_attention.h have the layouts.
#pragma once

#include <string_view>

#include "engine.h"

namespace mtp {

class KvFormat {
 public:
  // A float type's name, q8_0, q4_0, q4_0r, turbo3 or turbo4.
  KvFormat(std::string_view name, int size, bool of_keys);

  KvType type() const { return type_; }
  Encoding float_type() const { return float_type_; }
  bool is_gguf() const { return type_ == KvType::Q8_0 || type_ == KvType::Q4_0; }
  int64_t row_bytes() const { return row_bytes_; }

  // Turbo types and q4_0r store a rotated vector, so queries are rotated too, and mixed values rotated back.
  void rotate(float* x) const;
  void rotate_back(float* x) const;
  // Row `at` of a page's `rows`, which lies in pieces if they are in groups. `store` overwrites `x`.
  void store(const Kernels& kernels, float* x, uint8_t* rows, int at) const;
  void copy(const uint8_t* from_rows, int from, uint8_t* to_rows, int to) const;
  // `count` packed rows from `at` on, as floats.
  void unpack(const Kernels& kernels, const uint8_t* rows, int at, int count, float* out, int out_stride) const;

 private:
  int block_bytes() const { return type_ == KvType::Q8_0 ? 34 : 18; }
  template <class Body>
  void for_pieces(int block, int at, const Body& body) const;
  void store_turbo(const Kernels& kernels, const float* x, uint8_t* row) const;

  KvType type_ = KvType::Float;
  Encoding float_type_ = Encoding::F32;
  int size_;
  bool in_groups_;
  int64_t row_bytes_;
  std::vector<float> signs_;  // empty if nothing is rotated
};

}  // namespace mtp
