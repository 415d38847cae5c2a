// Threads, working memory and precision, and the matrix products that every operation is made of.
#pragma once

#include <array>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace mtp {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline bool is_float(Encoding encoding) { return encoding <= Encoding::BF16; }
inline int float_bytes(Encoding type) { return type == Encoding::F32 ? 4 : 2; }

// Rows of activations, and their quantized or narrowed forms once a product has asked for them.
struct Input {
  struct Quantized {
    Encoding encoding;
    int group;
    const uint8_t* data;
  };
  const float* data;
  int rows, columns;
  std::vector<Quantized> quantized = {};
};

// out[i] = weight . in[i] for `count` rows; pointers live in the engine's arena.
struct Product {
  const Matrix* weight;
  const void** in;
  float** out;
  int count;
  bool round;                   // to the activation type; logits stay float32
  const float* bias = nullptr;  // that `run` adds first
};

class Engine {
 public:
  Engine(const Kernels& kernels, int threads, Encoding activations, bool quantize)
      : kernels(kernels), pool(threads), activations(activations), quantize_(quantize) {}

  // Multiplies rows `from[i]` of x into rows `to[i]` of out. Null lists mean 0, 1, 2...
  Product product(const Matrix& weight, Input& x, float* out, int count, const int* from = nullptr,
                  const int* to = nullptr);
  // All of them in one dispatch.
  void run(const std::vector<Product>& products);
  // Only the listed weight rows of one product, unrounded.
  void run_rows(const Product& product, const int* rows, int count);

  // Calls body(row), on several threads only when rows * cost (in floats touched) is worth it.
  template <class Body>
  void for_rows(int64_t rows, int64_t cost, const Body& body) {
    const int64_t each = ceil_div(8192, cost);
    pool.run(ceil_div(rows, each), [&](int64_t task, int) {
      for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) body(row);
    });
  }

  void round(float* x, int64_t n) const { kernels.round(activations, x, n); }
  void rms_norm(const float* x, const float* gamma, float eps, float* out, int n) const {
    kernels.normalize(x, gamma, 1.0f / n, eps, out, n);
    round(out, n);
  }

  const Kernels& kernels;
  Pool pool;
  Arena arena;
  std::mutex busy;  // held for the length of an operation
  const Encoding activations;
  int64_t experts_read = 0;

  // Running totals for each phase of a model, which the caller names by number.
  struct Cost {
    double seconds = 0;
    int64_t bytes = 0;  // of weights, caches and state, read or written
  };
  std::array<Cost, 8> costs;
  std::atomic<size_t> phase = 0;
  void count_bytes(int64_t bytes) { costs[phase].bytes += bytes; }
  bool quantizes() const { return quantize_; }  // activations that meet packed numbers

 private:
  bool quantizes_for(const Matrix& weight) const { return quantize_ && !is_float(weight.encoding); }
  bool narrows_for(const Matrix& weight) const {
    return kernels.multiply_bf16 && weight.encoding == Encoding::BF16 && activations == Encoding::BF16;
  }
  auto multiplier(const Matrix& weight) const {
    if (narrows_for(weight)) return kernels.multiply_bf16;
    return quantizes_for(weight) ? kernels.multiply_quantized : kernels.multiply_floats;
  }
  void run_part(const Product& product, int64_t begin, int64_t end) const;
  // The rows of x, quantized or narrowed for `weight`, and `stride` bytes apart.
  const uint8_t* converted(Input& x, const Matrix& weight, size_t stride);

  const bool quantize_;
};

}  // namespace mtp
