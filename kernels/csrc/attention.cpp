#include "attention.h"

#include <cmath>

namespace mtp {
namespace {

// Norm, then RoPE with `turns` holding a cosine and a sine per pair.
void place(const Engine& engine, const Attention& l, const std::vector<float>& norm, const float* turns, const float* x,
           float* out) {
  if (norm.empty())
    std::copy_n(x, l.size, out);
  else
    engine.rms_norm(x, norm.data(), l.eps, out, l.size);
  const int pairs = int(l.frequencies.size()), step = l.interleaved ? 2 : 1, apart = l.interleaved ? 1 : pairs;
  for (int j = 0; j < pairs; ++j) {
    const float first = out[j * step], second = out[j * step + apart];
    out[j * step] = first * turns[2 * j] - second * turns[2 * j + 1];
    out[j * step + apart] = second * turns[2 * j] + first * turns[2 * j + 1];
  }
  engine.round(out, 2 * pairs);
}

}  // namespace

KvCache::KvCache(std::shared_ptr<const Attention> layer, std::string_view key_type, std::string_view value_type)
    : layer_(std::move(layer)),
      keys_(key_type, layer_->size, true),
      values_(value_type, layer_->size, false),
      padded_(int(round_up(layer_->size, kValueTile))),
      part_size_(padded_ + 16) {}

void KvCache::truncate(int64_t length) {
  require(length >= first_held_ && length <= length_, "a cache can only be shortened, to a row that it holds");
  length_ = length;
}

void KvCache::forget(int64_t before) {
  require(before <= length_, "a cache can only forget rows that it has");
  for (; first_held_ + kPage <= before; first_held_ += kPage) pages_[first_held_ / kPage].reset();
}

void KvCache::gather(int64_t start, Path path) {
  require(start >= first_held_ && start <= length_, "the path starts outside the cache");
  check_path(path, length_ - start);
  own_pages(start, start + path.size());
  for (int64_t depth = 0; depth < int64_t(path.size()); ++depth) {
    for (int head = 0; path[depth] != depth && head < layer_->kv_heads; ++head) {
      for (const bool values : {false, true}) {
        const int64_t from = start + path[depth], to = start + depth;
        format(values).copy(page_rows(from, head, values), from % kPage, page_rows(to, head, values), to % kPage);
      }
    }
  }
}

void KvCache::lay_out(std::vector<Grid> grids, std::vector<int> axes) {
  constexpr int64_t kFar = 1 << 24;
  int64_t free = 0;
  for (const Grid& grid : grids) {
    require(std::min(grid.height, grid.width) >= 1 && std::max({grid.start, grid.height, grid.width}) <= kFar,
            "a grid is empty or too large");
    require(grid.start >= free, "grids must follow each other");
    free = grid.end();
  }
  require(grids.empty() || axes.size() == layer_->frequencies.size(), "each rotated pair needs an axis");
  for (const int axis : axes) require(axis >= 0 && axis < 3, "there are three axes");
  grids_ = std::move(grids), axes_ = std::move(axes);
}

// A cosine and a sine for each rotated pair of the sequence's row at `position`.
void KvCache::turn(const Attention& l, int64_t position, float* turns) const {
  int64_t time = position, further[3] = {};  // by axis
  for (const Grid& grid : grids_) {
    if (position >= grid.end()) {
      time -= grid.height * grid.width - std::max(grid.height, grid.width);
    } else if (const int64_t cell = position - grid.start; cell >= 0) {
      time -= cell, further[1] = cell / grid.width, further[2] = cell % grid.width;
    }
  }
  for (size_t j = 0; j < l.frequencies.size(); ++j) {
    const float angle = float(grids_.empty() ? time : time + further[axes_[j]]) * l.frequencies[j];
    turns[2 * j] = std::cos(angle), turns[2 * j + 1] = std::sin(angle);
  }
}

std::vector<uintptr_t> KvCache::page_addresses() const {
  std::vector<uintptr_t> addresses;
  for (const auto& page : pages_) {
    if (page) addresses.push_back(reinterpret_cast<uintptr_t>(page.get()));
  }
  return addresses;
}

// The keys, or the values, of the page that has that position.
uint8_t* KvCache::page_rows(int64_t position, int kv_head, bool values) const {
  uint8_t* head = pages_[position / kPage].get() + kv_head * kPage * (keys_.row_bytes() + values_.row_bytes());
  return head + values * kPage * keys_.row_bytes();
}

const uint8_t* KvCache::address(int64_t position, int kv_head, bool values) const {
  return page_rows(position, kv_head, values) + position % kPage * format(values).row_bytes();
}

// Rows of one page, as floats: in place, or unpacked into `tile`.
Matrix KvCache::floats(const Kernels& kernels, int64_t position, int count, int kv_head, bool values,
                       float* tile) const {
  const KvFormat& stored = format(values);
  Matrix m{};
  m.encoding = stored.float_type();
  m.rows = count;
  m.columns = values ? padded_ : layer_->size;
  m.row_bytes = int64_t(padded_) * float_bytes(m.encoding);
  m.data = address(position, kv_head, values);
  if (stored.type() != KvType::Float) {
    stored.unpack(kernels, page_rows(position, kv_head, values), position % kPage, count, tile, padded_);
    m.data = reinterpret_cast<const uint8_t*>(tile);
  }
  return m;
}

// Makes the pages that those slots will be written to.
void KvCache::own_pages(int64_t begin, int64_t end) {
  for (size_t page = begin / kPage; int64_t(page) * kPage < end; ++page) {
    if (page == pages_.size()) {
      pages_.push_back(allocate_lasting(page_bytes()));
    } else if (pages_[page].use_count() > 1) {
      auto copy = allocate_lasting(page_bytes());
      std::memcpy(copy.get(), pages_[page].get(), page_bytes());
      pages_[page] = std::move(copy);
    }
  }
}

// Those of the `rows` rows before `end`.
KvCache::Sight* KvCache::sights(Arena& arena, const Attention& l, int64_t end, int rows, Parents parents) const {
  const int64_t branching = parents.size(), base = end - branching;
  require(!branching || (l.causal && branching >= rows && base >= first_held_),
          "a tree must be causal, hold the new rows, and fit in the cache");
  check_parents(parents);
  Sight* made = arena.take<Sight>(rows);
  for (int64_t slot = end - rows; slot < end; ++slot) {
    Sight& sight = made[slot - (end - rows)] = {slot, 0, slot + 1, slot + 1, nullptr};
    if (!parents.empty()) {
      int depth = 0;
      for (int row = int(slot - base); row >= 0; row = parents[row]) ++depth;
      int64_t* path = arena.take<int64_t>(depth);
      for (int row = int(slot - base), at = depth; row >= 0; row = parents[row]) path[--at] = base + row;
      int straight = 0;
      while (straight < depth && path[straight] == base + straight) ++straight;
      sight = {base + depth - 1, 0, base + straight, base + depth, path + straight};
    } else if (!l.causal) {
      sight.direct = sight.end = l.window ? std::min(end, slot + l.window) : end;
    }
    if (l.window) sight.begin = std::max<int64_t>(0, sight.position - l.window + 1);
    require(sight.begin >= first_held_, "a query would see rows that the cache has forgotten");
  }
  return made;
}

// One row's.
void KvCache::place_queries(const Engine& engine, const Attention& l, const float* turns, const float* q,
                            float* placed) const {
  for (int head = 0; head < l.heads; ++head) {
    float* to = placed + size_t(head) * l.size;
    place(engine, l, l.query_norm, turns, q + size_t(head) * (l.query_width() / l.heads), to);
    engine.kernels.blend(l.score_gain / std::sqrt(float(l.size)), to, 0, to, l.size);
    keys_.rotate(to);
  }
}

// From the placed queries to the output. `q` has their gates.
void KvCache::answer(Engine& engine, const Attention& l, const Sight* sights, int rows, const float* q,
                     const float* placed, float* out) const {
  const size_t size = l.size, query_stride = l.query_width() / l.heads;
  engine.count_bytes((length_ - sights->begin) * (page_bytes() / kPage));
  attend(engine, l, sights, rows, placed, out);
  engine.for_rows(int64_t(rows) * l.heads, size, [&](int64_t at) {
    values_.rotate_back(out + at * size);
    if (l.gated) engine.kernels.sigmoid_gate(q + at * query_stride + size, out + at * size, l.size);
    engine.round(out + at * size, size);
  });
}

void KvCache::recall(Engine& engine, const Attention& reader, int rows, const float* q, float* out, Parents parents,
                     std::optional<Vantage> vantage) const {
  const size_t pairs = reader.frequencies.size(), width = size_t(reader.heads) * reader.size;
  require(
      reader.kv_heads == layer_->kv_heads && reader.size == layer_->size && (grids_.empty() || pairs == axes_.size()),
      "the reader's heads are not the cache's");
  require(vantage ? parents.empty() && vantage->end >= 1 && vantage->end <= length_ : rows <= length_,
          "the queries do not fit the cache");
  Sight* seen = vantage ? engine.arena.take<Sight>(rows) : sights(engine.arena, reader, length_, rows, parents);
  if (vantage) {
    std::fill_n(seen, rows, *sights(engine.arena, reader, vantage->end, 1, {}));
    for (int row = 0; row < rows; ++row) seen[row].position = vantage->position;
  }
  float *placed = engine.arena.take<float>(rows * width), *turns = engine.arena.take<float>(rows * 2 * pairs);
  engine.for_rows(rows, width, [&](int64_t row) {
    turn(reader, seen[row].position, turns + row * 2 * pairs);
    place_queries(engine, reader, turns + row * 2 * pairs, q + row * reader.query_width(), placed + row * width);
  });
  answer(engine, reader, seen, rows, q, placed, out);
}

void KvCache::forward(Engine& engine, int rows, const float* k, const float* v, int queries, const float* q, float* out,
                      Parents parents) {
  require(queries >= 0 && queries <= rows, "there are more queries than keys");
  const Attention& l = *layer_;
  const size_t size = l.size, pairs = l.frequencies.size(), width = l.heads * size;
  const Sight* seen = sights(engine.arena, l, length_ + rows, rows, parents);
  own_pages(length_, length_ + rows);

  float* placed = engine.arena.take<float>(queries * width);
  float* scratch = engine.arena.take<float>(rows * (size + 2 * pairs));
  engine.for_rows(rows, 2 * width, [&](int64_t row) {
    const int64_t slot = length_ + row, query = row - (rows - queries);
    float *vector = scratch + row * (size + 2 * pairs), *turns = vector + size;
    turn(l, seen[row].position, turns);
    for (int head = 0; head < l.kv_heads; ++head) {
      const size_t at = (row * l.kv_heads + head) * size;
      place(engine, l, l.key_norm, turns, k + at, vector);
      keys_.store(engine.kernels, vector, page_rows(slot, head, false), slot % kPage);
      std::copy_n(v + at, size, vector);
      values_.store(engine.kernels, vector, page_rows(slot, head, true), slot % kPage);
    }
    if (query >= 0) place_queries(engine, l, turns, q + query * l.query_width(), placed + query * width);
  });
  length_ += rows;
  if (queries) answer(engine, l, seen + rows - queries, queries, q, placed, out);
}

void KvCache::read(const Kernels& kernels, float* keys, float* values) const {
  std::vector<float> tile(padded_);
  for (int head = 0; head < layer_->kv_heads; ++head) {
    for (int64_t position = first_held_; position < length_; ++position) {
      for (const bool of_values : {false, true}) {
        float* to =
            (of_values ? values : keys) + (head * (length_ - first_held_) + position - first_held_) * layer_->size;
        Matrix row = floats(kernels, position, 1, head, of_values, tile.data());
        row.columns = layer_->size;
        kernels.decode_row(row, 0, to);
        format(of_values).rotate_back(to);
      }
    }
  }
}

}  // namespace mtp
