#include "attention.h"

#include <cmath>

namespace mtp {
namespace {

constexpr int kRowsTogether = 16;           // rows that share one read of a page
constexpr int kRowsAtOnce = 64;             // of a prompt's chunk
constexpr int kTile = 16;                   // packed rows that are unpacked at a time, into the L1 cache
constexpr int64_t kPartFloats = 256 << 10;  // per thread, of parts that await merging

float fade(float exponent) { return exponent < -60 ? 0 : std::exp(exponent); }  // keeps slow subnormals away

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

// One thread's.
struct KvCache::Scratch {
  float *scores, *tile;
  float** outputs;
};

// The queries of one KV head's group of heads, row by row: as floats, or quantized to meet packed keys.
struct KvCache::Queries {
  const void* const* heads;
  bool quantized;
};

// The positions that a row attends to. Up to `direct`, each is in the slot of that number. The rest are those of its
// branch of a tree.
struct KvCache::Sight {
  int64_t position, begin, direct, end;
  const int64_t* branch;  // the slots of the positions from `direct` on

  int64_t first_page() const { return begin / kPage; }
  int64_t last_page() const { return (end - 1) / kPage; }
};

KvCache::KvCache(std::shared_ptr<const Attention> layer, std::string_view key_type, std::string_view value_type)
    : layer_(std::move(layer)),
      keys_(key_type, layer_->size),
      values_(value_type, layer_->size),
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
        std::copy_n(address(start + path[depth], head, values), format(values).row_bytes(),
                    address(start + depth, head, values));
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

uint8_t* KvCache::address(int64_t position, int kv_head, bool values) const {
  uint8_t* head = pages_[position / kPage].get() + kv_head * kPage * (keys_.row_bytes() + values_.row_bytes());
  return head + values * kPage * keys_.row_bytes() + position % kPage * format(values).row_bytes();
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
    kernels.unpack_kv_rows(stored.type(), m.data, count, layer_->size, tile, padded_);
    m.data = reinterpret_cast<const uint8_t*>(tile);
  }
  return m;
}

// Rows of one page of a type that is one of GGUF's, in place.
Matrix KvCache::blocks(int64_t position, int count, int kv_head, bool values) const {
  Matrix m{};
  m.encoding = format(values).type() == KvType::Q8_0 ? Encoding::Q8_0 : Encoding::Q4_0;
  m.rows = count;
  m.columns = layer_->size;
  m.row_bytes = format(values).row_bytes();
  m.data = address(position, kv_head, values);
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
      keys_.store(engine.kernels, vector, address(slot, head, false));
      std::copy_n(v + at, size, vector);
      values_.store(engine.kernels, vector, address(slot, head, true));
    }
    if (query >= 0) place_queries(engine, l, turns, q + query * l.query_width(), placed + query * width);
  });
  length_ += rows;
  if (queries) answer(engine, l, seen + rows - queries, queries, q, placed, out);
}

// Scores `keys` keys from `slot` on, for `count` queries from `first` on, into their scores from `place` on.
void KvCache::score(const Kernels& kernels, const Scratch& scratch, const Queries& queries, int kv_head, int64_t slot,
                    int keys, int first, int count, int place) const {
  for (int done = 0, step = keys_.type() == KvType::Float || queries.quantized ? kPage : kTile; done < keys;
       done += step) {
    const int some = std::min(step, keys - done);
    for (int i = 0; i < count; ++i) scratch.outputs[i] = scratch.scores + size_t(first + i) * kPage + place + done;
    const Matrix stored = queries.quantized ? blocks(slot, some, kv_head, false)
                                            : floats(kernels, slot + done, some, kv_head, false, scratch.tile);
    const auto multiply = queries.quantized ? kernels.multiply_quantized : kernels.multiply_floats;
    multiply(stored, 0, some, queries.heads + first, scratch.outputs, count);
  }
}

// One KV head's page, for all its query heads in `rows` rows. `parts` is [rows, those heads, part size].
void KvCache::attend_page(const Kernels& kernels, const Scratch& scratch, int64_t page, int kv_head, int group,
                          const Sight* sights, int rows, const Queries& queries, float* parts) const {
  const int64_t origin = page * kPage;
  auto within = [&](int64_t position) { return int(std::clamp<int64_t>(position - origin, 0, kPage)); };
  auto for_branch = [&](const Sight& sight, auto body) {
    for (int at = within(std::max(sight.begin, sight.direct)); at < within(sight.end); ++at)
      body(at, sight.branch[origin + at - sight.direct]);
  };
  int begin = kPage, end = 0, shared_begin = 0, shared_end = kPage;  // what any row sees directly, and what all do
  for (int row = 0; row < rows; ++row) {
    const int from = within(sights[row].begin), to = within(sights[row].direct);
    if (from < to) begin = std::min(begin, from), end = std::max(end, to);
    shared_begin = std::max(shared_begin, from), shared_end = std::min(shared_end, to);
  }

  score(kernels, scratch, queries, kv_head, origin + begin, end - begin, 0, rows * group, begin);
  for (int row = 0; row < rows; ++row) {
    for_branch(sights[row], [&](int at, int64_t slot) {
      score(kernels, scratch, queries, kv_head, slot, 1, row * group, group, at);
    });
    const int from = within(sights[row].begin), seen = within(sights[row].end) - from;
    for (size_t i = size_t(row) * group; seen && i < size_t(row + 1) * group; ++i) {
      float *part = parts + i * part_size_, *tail = part + padded_;
      std::fill(part, tail, 0.0f);
      tail[1] = kernels.exponentiate(scratch.scores + i * kPage + from, seen, tail);
    }
  }

  const bool in_place = values_.is_gguf() && rows <= 2;  // for more, it pays to unpack them once
  auto read = [&](int64_t slot, int count) {
    return in_place ? blocks(slot, count, kv_head, true) : floats(kernels, slot, count, kv_head, true, scratch.tile);
  };
  auto mix = [&](const Matrix& values, int count, int at, int row, int row_count) {
    const size_t first = size_t(row) * group;
    kernels.mix_values(values, count, scratch.scores + first * kPage + at, kPage, parts + first * part_size_,
                       part_size_, row_count * group);
  };
  for (int first = begin, step = values_.type() == KvType::Float || in_place ? 2 * kTile : kTile; first < end;
       first += step) {
    const int last = std::min(first + step, end);
    const Matrix values = read(origin + first, last - first);
    const int together = first >= shared_begin ? std::clamp(shared_end, first, last) : first;
    if (together > first) mix(values, together - first, first, 0, rows);
    for (int row = 0; together < last && row < rows; ++row) {
      const int from = std::max(together, within(sights[row].begin)), to = std::min(last, within(sights[row].direct));
      if (from >= to) continue;
      Matrix rest = values;
      rest.data += (from - first) * rest.row_bytes;
      mix(rest, to - from, from, row, 1);
    }
  }
  for (int row = 0; row < rows; ++row)
    for_branch(sights[row], [&](int at, int64_t slot) { mix(read(slot, 1), 1, at, row, 1); });
}

// Goes through the pages a wave at a time, so that working memory does not grow with the context.
void KvCache::attend(Engine& engine, const Attention& l, const Sight* sights, int rows, const float* queries,
                     float* out) const {
  const Kernels& kernels = engine.kernels;
  Arena& arena = engine.arena;
  const int batch = std::min(rows, kRowsAtOnce), threads = engine.pool.threads(), group = l.heads / l.kv_heads;
  const size_t together = size_t(std::min(rows, kRowsTogether)) * group;
  const int64_t page_floats = int64_t(batch) * l.heads * part_size_;
  const int64_t wave = std::min(ceil_div(length_, kPage), ceil_div(kPartFloats * threads, page_floats));
  float* parts = arena.take<float>(wave * page_floats);
  float *tops = arena.take<float>(size_t(batch) * l.heads), *totals = arena.take<float>(size_t(batch) * l.heads);
  Scratch* scratches = arena.take<Scratch>(threads);
  for (int thread = 0; thread < threads; ++thread) {
    scratches[thread] = {arena.take<float>(together * kPage), arena.take<float>(kTile * padded_),
                         arena.take<float*>(together)};
    if (padded_ > l.size) std::fill_n(scratches[thread].tile, kTile * padded_, 0.0f);
  }

  const Matrix keys = blocks(first_held_, 1, 0, false);
  const bool quantized = keys_.is_gguf() && engine.quantizes_for(keys);
  const size_t quantized_bytes = quantized ? kernels.quantized_bytes(l.size) : 0;
  const void** heads = arena.take<const void*>(size_t(batch) * l.heads);
  uint8_t* codes = arena.take<uint8_t>(quantized_bytes * batch * l.heads);

  for (int done = 0; done < rows; done += batch) {
    const int count = std::min(batch, rows - done);
    const Sight* own = sights + done;
    const int64_t sets = ceil_div(count, kRowsTogether);
    int64_t first_page = own->first_page(), pages = 0;
    for (int row = 0; row < count; ++row)
      first_page = std::min(first_page, own[row].first_page()), pages = std::max(pages, own[row].last_page() + 1);
    // Queries and parts are by KV head, then by row.
    auto place_of = [&](int64_t at) { return (at % l.heads / group * count + at / l.heads) * group + at % group; };
    engine.for_rows(int64_t(count) * l.heads, quantized ? 2 * l.size : 1, [&](int64_t at) {
      const float* query = queries + (int64_t(done) * l.heads + at) * l.size;
      if (quantized) kernels.quantize(keys, query, codes + at * quantized_bytes);
      heads[place_of(at)] = quantized ? static_cast<const void*>(codes + at * quantized_bytes) : query;
    });
    for (int64_t first = first_page; first < pages; first += wave) {
      const int64_t some = std::min(wave, pages - first);
      engine.pool.run(l.kv_heads * some * sets, [&](int64_t task, int thread) {
        const int64_t page = first + task / sets % some, kv_head = task / (some * sets);
        int64_t begin = task % sets * kRowsTogether, end = std::min<int64_t>(count, begin + kRowsTogether);
        while (begin < end && own[begin].last_page() < page) ++begin;
        const int64_t place = (kv_head * count + begin) * group;
        attend_page(kernels, scratches[thread], page, int(kv_head), group, own + begin, int(end - begin),
                    {heads + place, quantized}, parts + (page - first) * page_floats + place * part_size_);
      });

      engine.for_rows(int64_t(count) * l.heads, some * l.size, [&](int64_t at) {
        const Sight& sight = own[at / l.heads];
        const int64_t seen = sight.last_page() + 1;
        float* result = out + (int64_t(done) * l.heads + at) * l.size;
        for (int64_t page = std::max(first, sight.first_page()); page < std::min(seen, first + some); ++page) {
          const float *part = parts + (page - first) * page_floats + place_of(at) * part_size_, *tail = part + padded_;
          if (page == sight.first_page()) {
            std::copy_n(part, l.size, result);
            tops[at] = tail[0], totals[at] = tail[1];
          } else {
            const float top = std::max(tops[at], tail[0]), keep = fade(tops[at] - top), add = fade(tail[0] - top);
            kernels.blend(keep, result, add, part, l.size);
            tops[at] = top, totals[at] = keep * totals[at] + add * tail[1];
          }
          if (page == seen - 1) kernels.blend(1 / totals[at], result, 0, result, l.size);
        }
      });
    }
  }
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
