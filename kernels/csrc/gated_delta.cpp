#include "gated_delta.h"

#include <cmath>

namespace mtp {
namespace {

constexpr int kRowsAhead = 6;   // a head's channels are far apart from row to row, so they are asked for
constexpr int kMostAhead = 16;  // rows in a pass whose time is too short to hide the reading of S

float decay_factor(float rate, float step) {
  const float softplus = step > 20 ? step : std::log1p(std::exp(step));
  const float exponent = rate * softplus;
  return exponent < -60 ? 0 : std::exp(exponent);  // keeps slow subnormals out of the state
}

// Where a row reads S, as its ancestors left it.
struct Lineage {
  int parent;
  int copy;  // of the tile, among a thread's trial ones; -1 for S itself
};

// Returns how many copies are needed. A row's last child takes its copy over, so a chain needs one.
int trace_lineage(int rows, Parents parents, bool speculative, Lineage* lineage, int* last_child) {
  for (int row = 0; row < rows; ++row) {
    lineage[row] = {parents.empty() ? row - 1 : parents[row], -1};
    if (lineage[row].parent >= 0) last_child[lineage[row].parent] = row;
  }
  int copies = 0;
  for (int row = 0; speculative && row < rows; ++row) {
    const int parent = lineage[row].parent;
    if (parent < 0) continue;
    lineage[row].copy = last_child[parent] == row && lineage[parent].copy >= 0 ? lineage[parent].copy : copies++;
  }
  return copies;
}

}  // namespace

GatedDeltaState::GatedDeltaState(std::shared_ptr<const GatedDelta> layer)
    : layer_(std::move(layer)),
      state_(allocate_zeros<float>(layer_->state_floats())),
      inputs_(size_t(layer_->taps - 1) * layer_->channels()) {}

GatedDeltaState::GatedDeltaState(const GatedDeltaState& other)
    : layer_(other.layer_),
      state_(allocate<float>(layer_->state_floats())),
      tape_(other.tape_),
      taped_(other.taped_),
      committed_(other.committed_),
      open_(other.open_),
      inputs_(other.inputs_) {
  std::copy_n(other.state_.get(), layer_->state_floats(), state_.get());
}

size_t GatedDeltaState::bytes() const {
  return sizeof(float) * (layer_->state_floats() + inputs_.size() + tape_.keys.size() + tape_.deltas.size());
}

int GatedDeltaState::value_head(int key_head, int index) const {
  const GatedDelta& l = *layer_;
  return l.tiled ? index * l.key_heads + key_head : key_head * (l.value_heads / l.key_heads) + index;
}

Update GatedDeltaState::update(const Tape& tape, int row, int key_head, int head, int tile) const {
  const GatedDelta& l = *layer_;
  const size_t at = size_t(row) * l.value_heads + head;
  return {&tape.keys[(size_t(row) * l.key_heads + key_head) * l.key_size],
          &tape.deltas[(at * l.tiles() + tile) * kStateTile], tape.decays[at]};
}

void GatedDeltaState::gather(Path path) {
  require(open_, "gather needs a speculative pass");
  check_path(path, taped_);
  const size_t window = size_t(layer_->taps - 1) * layer_->channels();
  for (size_t depth = 0; depth < path.size(); ++depth) {
    if (path[depth] == int(depth)) continue;
    auto move = [&](float* rows, size_t floats) {
      const size_t each = floats / taped_;
      std::copy_n(rows + path[depth] * each, each, rows + depth * each);
    };
    for (std::vector<float>* part : {&tape_.keys, &tape_.deltas, &tape_.decays}) move(part->data(), part->size());
    move(inputs_.data() + window, inputs_.size() - window);
  }
}

void GatedDeltaState::commit(int rows) {
  require(open_ && rows >= 0 && rows <= taped_, "commit needs a speculative pass of at least that many rows");
  committed_ = rows;
  open_ = false;
}

void GatedDeltaState::forward(Engine& engine, int rows, const float* qkv, const float* z, const float* a,
                              const float* b, bool speculative, float* out, Parents parents) {
  require(!open_, "the last speculative pass was not committed");
  require(parents.empty() || (speculative && int(parents.size()) == rows), "a tree is one whole speculative pass");
  check_parents(parents);
  const GatedDelta& l = *layer_;
  const Kernels& k = engine.kernels;
  const size_t channels = l.channels(), tile_size = size_t(l.key_size) * kStateTile;
  const int tiles = l.tiles(), padded = tiles * kStateTile, ratio = l.value_heads / l.key_heads;

  // A pass that cannot be undone updates S as it goes, and tapes only its last row.
  const int taped = speculative ? rows : 1;
  spare_.keys.resize(size_t(taped) * l.key_heads * l.key_size);
  spare_.deltas.resize(size_t(taped) * l.value_heads * padded);
  spare_.decays.resize(size_t(taped) * l.value_heads);

  // Rows before the pass's own are the committed ones. Each task moves its channels of those that are kept.
  const int kept = l.taps - 1 + taped;
  inputs_.resize(std::max(inputs_.size(), kept * channels));
  auto input = [&](int row) {
    return row < 0 ? &inputs_[(committed_ + l.taps - 1 + row) * channels] : qkv + row * channels;
  };
  const float** windows = engine.arena.take<const float*>(size_t(rows) * l.taps);
  for (int row = 0; row < rows; ++row) {
    for (int tap = l.taps - 1, from = row; tap >= 0; --tap) {
      windows[size_t(row) * l.taps + tap] = input(from);
      from = from < 0 || parents.empty() ? from - 1 : parents[from];
    }
  }

  Lineage* lineage = engine.arena.take<Lineage>(rows);
  const int copies = trace_lineage(rows, parents, speculative, lineage, engine.arena.take<int>(rows));
  const size_t keys_size = round_up(size_t(rows) * l.key_size, 16), values_size = size_t(rows) * padded;
  const size_t each = copies * tile_size + 2 * keys_size + 2 * values_size + round_up(3 * size_t(rows), 16);
  Update* all_updates = engine.arena.take<Update>(size_t(committed_) * l.key_heads);
  float* scratch = engine.arena.take<float>(each * engine.pool.threads());

  engine.pool.run(l.key_heads, [&](int64_t task, int thread) {
    const int key_head = int(task);
    float *trials = scratch + thread * each, *queries = trials + copies * tile_size, *keys = queries + keys_size;
    float *deltas = keys + keys_size, *outputs = deltas + values_size;
    float *overlaps = outputs + values_size, *decays = overlaps + rows, *betas = decays + rows;
    Update* replayed = all_updates + task * committed_;
    auto value_channel = [&](int head) { return size_t(2) * l.key_heads * l.key_size + size_t(head) * l.value_size; };
    auto for_channels = [&](auto body) {
      body(size_t(key_head) * l.key_size, l.key_size);
      body(size_t(l.key_heads + key_head) * l.key_size, l.key_size);
      for (int index = 0; index < ratio; ++index) body(value_channel(value_head(key_head, index)), l.value_size);
    };
    auto convolve = [&](int row, size_t channel, float* to, int n) {
      if (row + kRowsAhead < rows) ask_for(input(row + kRowsAhead) + channel, n);
      k.convolve(windows + size_t(row) * l.taps, l.conv.data(), channels, l.taps, channel, to, n);
      engine.round(to, n);
    };

    for_channels([&](size_t channel, int n) {
      for (int tap = 0; tap < l.taps; ++tap)
        ask_for(&l.conv[tap * channels + channel], n), ask_for(windows[tap] + channel, n);
    });
    for (int row = 0; row < rows; ++row) {
      float *query = queries + size_t(row) * l.key_size, *key = keys + size_t(row) * l.key_size;
      convolve(row, size_t(key_head) * l.key_size, query, l.key_size);
      convolve(row, size_t(l.key_heads + key_head) * l.key_size, key, l.key_size);
      k.normalize(query, nullptr, float(l.key_size), 1e-6f * l.key_size, query, l.key_size);
      k.normalize(key, nullptr, 1, 1e-6f, key, l.key_size);
      overlaps[row] = k.dot(query, key, l.key_size);
      const int slot = row - (rows - taped);
      if (slot >= 0) std::copy_n(key, l.key_size, &spare_.keys[(size_t(slot) * l.key_heads + key_head) * l.key_size]);
    }

    for (int index = 0; index < ratio; ++index) {
      const int head = value_head(key_head, index);
      const int next_head =
          index + 1 < ratio ? value_head(key_head, index + 1) : value_head((key_head + 1) % l.key_heads, 0);
      for (int row = 0; row < rows; ++row) {
        const size_t at = size_t(row) * l.value_heads + head;
        float* values = deltas + size_t(row) * padded;  // each becomes its delta below
        convolve(row, value_channel(head), values, l.value_size);
        std::fill(values + l.value_size, values + padded, 0.0f);
        decays[row] = decay_factor(l.decay_rate[head], a[at] + l.dt_bias[head]);
        betas[row] = 1 / (1 + std::exp(-b[at]));
      }

      for (int tile = 0; tile < tiles; ++tile) {
        float* state = &state_[(size_t(head) * tiles + tile) * tile_size];
        const float* next = tile + 1 < tiles ? state + tile_size : &state_[size_t(next_head) * tiles * tile_size];
        const int64_t share = tile_size / rows;  // of that tile, which each row's sweep asks for
        for (int row = 0; row < committed_; ++row) replayed[row] = update(tape_, row, key_head, head, tile);
        for (int row = 0; row < rows; ++row) {
          // One sweep applies the parent's update, or at first those of the tape, and reads S for this row.
          auto tile_of = [&](int some) {
            return lineage[some].copy < 0 ? state : trials + lineage[some].copy * tile_size;
          };
          auto delta_of = [&](int some) { return deltas + size_t(some) * padded + tile * kStateTile; };
          const int parent = lineage[row].parent;
          const Update last =
              parent < 0 ? Update{} : Update{keys + size_t(parent) * l.key_size, delta_of(parent), decays[parent]};
          const Coming coming{next + row * share, rows > kMostAhead ? 0 : share * int64_t(sizeof(float))};
          const float *key = keys + size_t(row) * l.key_size, *query = queries + size_t(row) * l.key_size;
          float *delta = delta_of(row), *output = outputs + (delta - deltas);
          float recalled[kStateTile];
          k.advance_tile(parent < 0 ? state : tile_of(parent), tile_of(row), l.key_size, row ? &last : replayed,
                         row ? parent >= 0 : committed_, key, query, recalled, output, coming);
          k.blend(betas[row], delta, -betas[row] * decays[row], recalled, kStateTile);
          k.blend(decays[row], output, overlaps[row], delta, kStateTile);
        }
      }

      for (int row = 0; row < rows; ++row) {
        const size_t at = (size_t(row) * l.value_heads + head) * l.value_size;
        if (const size_t ahead = at + size_t(kRowsAhead) * l.value_heads * l.value_size; row + kRowsAhead < rows)
          ask_for(z + ahead, l.value_size), ask_for(out + ahead, l.value_size);
        k.normalize(outputs + size_t(row) * padded, l.norm.data(), 1.0f / l.value_size, l.eps, out + at, l.value_size);
        k.silu_gate(z + at, out + at, l.value_size);
        engine.round(out + at, l.value_size);
        const int slot = row - (rows - taped);
        if (slot < 0) continue;
        spare_.decays[size_t(slot) * l.value_heads + head] = decays[row];
        std::copy_n(deltas + size_t(row) * padded, padded,
                    &spare_.deltas[(size_t(slot) * l.value_heads + head) * padded]);
      }
    }

    for_channels([&](size_t channel, int n) {
      for (int row = 0; row < kept; ++row)
        std::memmove(&inputs_[row * channels + channel], input(rows - kept + row) + channel, n * sizeof(float));
    });
  });

  inputs_.resize(kept * channels);
  engine.count_bytes(sizeof(float) * (2 * tile_size * tiles * l.value_heads + l.conv.size()));
  std::swap(tape_, spare_);
  taped_ = taped;
  committed_ = speculative ? 0 : taped;
  open_ = speculative;
}

void GatedDeltaState::read(Engine& engine, float* state, float* window) const {
  const GatedDelta& l = *layer_;
  const size_t tile_size = size_t(l.key_size) * kStateTile, channels = l.channels();
  std::copy_n(inputs_.data() + committed_ * channels, (l.taps - 1) * channels, window);
  float* copy = engine.arena.take<float>(tile_size);
  for (int pair = 0; pair < l.value_heads; ++pair) {
    const int key_head = pair % l.key_heads, head = value_head(key_head, pair / l.key_heads);
    for (int tile = 0; tile < l.tiles(); ++tile) {
      std::copy_n(&state_[(size_t(head) * l.tiles() + tile) * tile_size], tile_size, copy);
      for (int row = 0; row < committed_; ++row) {
        const Update step = update(tape_, row, key_head, head, tile);
        engine.kernels.advance_tile(copy, copy, l.key_size, &step, 1, nullptr, nullptr, nullptr, nullptr, {});
      }
      for (int key = 0; key < l.key_size; ++key) {
        std::copy_n(copy + key * kStateTile, std::min(kStateTile, l.value_size - tile * kStateTile),
                    state + (size_t(head) * l.key_size + key) * l.value_size + tile * kStateTile);
      }
    }
  }
}

}  // namespace mtp
