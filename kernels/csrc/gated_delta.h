#pragma once

#include "tree.h"

namespace mtp {

// A Gated DeltaNet layer's constants.
struct GatedDelta {
  int key_heads, value_heads, key_size, value_size, taps;
  bool tiled;  // value head m reads key head m % key_heads (GGUF), not m / ratio
  float eps;
  std::vector<float> conv;  // [taps, channels]
  std::vector<float> decay_rate, dt_bias, norm;

  int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  int tiles() const { return int(ceil_div(value_size, kStateTile)); }
  size_t state_floats() const { return size_t(value_heads) * tiles() * key_size * kStateTile; }
};

// One sequence's state: S, a tape of rank-one updates that S has not taken yet, and conv inputs.
// A speculative pass only writes the tape, and commit() only says how much of it counts. The next
// pass applies that part as it reads S anyway, so rollback costs no pass of its own.
class GatedDeltaState {
 public:
  explicit GatedDeltaState(std::shared_ptr<const GatedDelta> layer);
  GatedDeltaState(const GatedDeltaState& other);
  const GatedDelta& layer() const { return *layer_; }
  size_t bytes() const;

  // Inputs are [rows, channels], [rows, value width] and twice [rows, value heads]. Speculative rows may have
  // `parents`: each then continues its ancestors' updates and conv window.
  void forward(Engine& engine, int rows, const float* qkv, const float* z, const float* a, const float* b,
               bool speculative, float* out, Parents parents = {});
  // Moves a path through the tape to its front, where commit() counts from.
  void gather(Path path);
  void commit(int rows);
  // The committed S as [value heads, key size, value size], and the conv window, oldest first.
  void read(Engine& engine, float* state, float* window) const;

 private:
  struct Tape {
    std::vector<float> keys, deltas, decays;  // per row: by key head, by value head, by value head
  };
  Update update(const Tape& tape, int row, int key_head, int head, int tile) const;
  int value_head(int key_head, int index) const;

  std::shared_ptr<const GatedDelta> layer_;
  Buffer<float> state_;  // [value heads, tiles, key size, kStateTile]
  Tape tape_, spare_;
  int taped_ = 0, committed_ = 0;
  bool open_ = false;          // a speculative pass awaits its commit
  std::vector<float> inputs_;  // taps - 1 rows of conv input before the tape's, then the tape's
};

}  // namespace mtp
