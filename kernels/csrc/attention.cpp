#include "attention.h"

#include <cmath>

namespace mtp {
namespace {

constexpr int kRowsTogether = 16;           // rows that share one read of a page: the largest block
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
  const void** inputs;
  float** outputs;
};

// Each head's query in some rows: as floats, or quantized to meet packed keys.
struct KvCache::Queries {
  const void* const* heads;
  bool quantized;
};

KvCache::KvCache(std::shared_ptr<const Attention> layer, std::string_view key_type, std::string_view value_type)
    : layer_(std::move(layer)),
      keys_(key_type, layer_->size),
      values_(value_type, layer_->size),
      padded_(int(round_up(layer_->size, kValueTile))),
      part_size_(padded_ + 16) {}

void KvCache::truncate(int64_t length) {
  require(length >= 0 && length <= length_, "a cache can only be shortened");
  length_ = length;
}

std::vector<uintptr_t> KvCache::page_addresses() const {
  std::vector<uintptr_t> addresses;
  for (const auto& page : pages_) addresses.push_back(reinterpret_cast<uintptr_t>(page.get()));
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

// Makes the pages that rows up to `end` will be written to.
void KvCache::own_pages(int64_t end) {
  for (size_t page = length_ / kPage; int64_t(page) * kPage < end; ++page) {
    if (page == pages_.size()) {
      pages_.push_back(allocate_lasting(page_bytes()));
    } else if (pages_[page].use_count() > 1) {
      auto copy = allocate_lasting(page_bytes());
      std::memcpy(copy.get(), pages_[page].get(), page_bytes());
      pages_[page] = std::move(copy);
    }
  }
}

void KvCache::forward(Engine& engine, int rows, const float* k, const float* v, int queries, const float* q,
                      float* out) {
  require(queries >= 1 && queries <= rows, "there are more queries than keys");
  const Attention& l = *layer_;
  const size_t size = l.size, pairs = l.frequencies.size(), width = l.heads * size,
               query_stride = l.query_width() / l.heads;
  own_pages(length_ + rows);

  float* placed = engine.arena.take<float>(queries * width);
  float* scratch = engine.arena.take<float>(rows * (size + 2 * pairs));
  engine.for_rows(rows, 2 * width, [&](int64_t row) {
    const int64_t position = length_ + row, query = row - (rows - queries);
    float *vector = scratch + row * (size + 2 * pairs), *turns = vector + size;
    for (size_t j = 0; j < pairs; ++j) {
      const float angle = float(position) * l.frequencies[j];
      turns[2 * j] = std::cos(angle), turns[2 * j + 1] = std::sin(angle);
    }
    for (int head = 0; head < l.kv_heads; ++head) {
      const size_t at = (row * l.kv_heads + head) * size;
      place(engine, l, l.key_norm, turns, k + at, vector);
      keys_.store(engine.kernels, vector, address(position, head, false));
      std::copy_n(v + at, size, vector);
      values_.store(engine.kernels, vector, address(position, head, true));
    }
    for (int head = 0; query >= 0 && head < l.heads; ++head) {
      float* to = placed + query * width + head * size;
      place(engine, l, l.query_norm, turns, q + (query * l.heads + head) * query_stride, to);
      engine.kernels.blend(l.score_gain / std::sqrt(float(size)), to, 0, to, l.size);
      keys_.rotate(to);
    }
  });
  length_ += rows;
  engine.count_bytes(length_ * (page_bytes() / kPage));

  attend(engine, length_ - queries, queries, placed, out);
  engine.for_rows(int64_t(queries) * l.heads, size, [&](int64_t at) {
    values_.rotate_back(out + at * size);
    if (l.gated) engine.kernels.sigmoid_gate(q + at * query_stride + size, out + at * size, l.size);
    engine.round(out + at * size, size);
  });
}

// One KV head's page, for all its query heads in `rows` rows, of which the first is at `position`.
// `parts` is [rows, heads, part size].
void KvCache::attend_page(const Kernels& kernels, const Scratch& scratch, int64_t page, int kv_head, int64_t position,
                          int rows, const Queries& queries, float* parts) const {
  const Attention& l = *layer_;
  const int group = l.heads / l.kv_heads;
  auto visible = [&](int row) { return int(std::min<int64_t>(position + row + 1 - page * kPage, kPage)); };
  auto head_of = [&](int query) { return size_t(query / group) * l.heads + kv_head * group + query % group; };
  const int count = rows * group, longest = visible(rows - 1);

  for (int i = 0; i < count; ++i) scratch.inputs[i] = queries.heads[head_of(i)];
  for (int first = 0, step = keys_.type() == KvType::Float || queries.quantized ? kPage : kTile; first < longest;
       first += step) {
    const int some = std::min(step, longest - first);
    for (int i = 0; i < count; ++i) scratch.outputs[i] = scratch.scores + size_t(i) * kPage + first;
    if (queries.quantized) {
      const Matrix keys = blocks(page * kPage, some, kv_head, false);
      kernels.multiply_quantized(keys, 0, some, scratch.inputs, scratch.outputs, count);
    } else {
      const Matrix keys = floats(kernels, page * kPage + first, some, kv_head, false, scratch.tile);
      kernels.multiply_floats(keys, 0, some, scratch.inputs, scratch.outputs, count);
    }
  }
  for (int i = 0; i < count; ++i) {
    float *part = parts + head_of(i) * part_size_, *tail = part + padded_;
    std::fill(part, tail, 0.0f);
    tail[1] = kernels.exponentiate(scratch.scores + size_t(i) * kPage, visible(i / group), tail);
  }
  const bool in_place = values_.is_gguf() && rows <= 2;  // for more, it pays to unpack them once
  const int step = values_.type() == KvType::Float || in_place ? 2 * kTile : kTile;
  for (int first = 0; first < longest; first += step) {
    const int some = std::min(step, longest - first);
    const Matrix values = in_place ? blocks(page * kPage + first, some, kv_head, true)
                                   : floats(kernels, page * kPage + first, some, kv_head, true, scratch.tile);
    for (int row = 0; row < rows; ++row) {
      kernels.mix_values(values, std::min(step, visible(row) - first),
                         scratch.scores + size_t(row) * group * kPage + first, kPage,
                         parts + head_of(row * group) * part_size_, part_size_, group);
    }
  }
}

// Goes through the pages a wave at a time, so that working memory does not grow with the context.
void KvCache::attend(Engine& engine, int64_t first_position, int rows, const float* queries, float* out) const {
  const Attention& l = *layer_;
  const Kernels& kernels = engine.kernels;
  Arena& arena = engine.arena;
  const int batch = std::min(rows, kRowsAtOnce), threads = engine.pool.threads();
  const size_t together = size_t(std::min(rows, kRowsTogether)) * (l.heads / l.kv_heads);
  const int64_t page_floats = int64_t(batch) * l.heads * part_size_;
  const int64_t wave = std::min(ceil_div(length_, kPage), ceil_div(kPartFloats * threads, page_floats));
  float* parts = arena.take<float>(wave * page_floats);
  float *tops = arena.take<float>(size_t(batch) * l.heads), *totals = arena.take<float>(size_t(batch) * l.heads);
  Scratch* scratches = arena.take<Scratch>(threads);
  for (int thread = 0; thread < threads; ++thread) {
    scratches[thread] = {arena.take<float>(together * kPage), arena.take<float>(kTile * padded_),
                         arena.take<const void*>(together), arena.take<float*>(together)};
    if (padded_ > l.size) std::fill_n(scratches[thread].tile, kTile * padded_, 0.0f);
  }

  const Matrix keys = blocks(0, 1, 0, false);
  const bool quantized = keys_.is_gguf() && engine.quantizes_for(keys);
  const size_t quantized_bytes = quantized ? kernels.quantized_bytes(l.size) : 0;
  const void** heads = arena.take<const void*>(size_t(batch) * l.heads);
  uint8_t* codes = arena.take<uint8_t>(quantized_bytes * batch * l.heads);

  for (int done = 0; done < rows; done += batch) {
    const int count = std::min(batch, rows - done);
    const int64_t start = first_position + done, pages = ceil_div(start + count, kPage),
                  sets = ceil_div(count, kRowsTogether);
    engine.for_rows(int64_t(count) * l.heads, quantized ? 2 * l.size : 1, [&](int64_t at) {
      const float* query = queries + (int64_t(done) * l.heads + at) * l.size;
      if (quantized) kernels.quantize(keys, query, codes + at * quantized_bytes);
      heads[at] = quantized ? static_cast<const void*>(codes + at * quantized_bytes) : query;
    });
    for (int64_t first = 0; first < pages; first += wave) {
      const int64_t some = std::min(wave, pages - first);
      engine.pool.run(l.kv_heads * some * sets, [&](int64_t task, int thread) {
        const int64_t page = first + task / sets % some, set = task % sets;
        const int64_t begin = std::max(set * kRowsTogether, page * kPage - start);
        const int64_t end = std::min<int64_t>(count, (set + 1) * kRowsTogether);
        if (begin >= end) return;
        attend_page(kernels, scratches[thread], page, int(task / (some * sets)), start + begin, int(end - begin),
                    {heads + begin * l.heads, quantized},
                    parts + (page - first) * page_floats + begin * l.heads * part_size_);
      });

      engine.for_rows(int64_t(count) * l.heads, some * l.size, [&](int64_t at) {
        const int64_t seen = ceil_div(start + at / l.heads + 1, kPage);
        float* result = out + (int64_t(done) * l.heads + at) * l.size;
        for (int64_t page = first; page < std::min(seen, first + some); ++page) {
          const float *part = parts + (page - first) * page_floats + at * part_size_, *tail = part + padded_;
          if (page == 0) {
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
    for (int64_t position = 0; position < length_; ++position) {
      for (const bool of_values : {false, true}) {
        float* to = (of_values ? values : keys) + (head * length_ + position) * layer_->size;
        Matrix row = floats(kernels, position, 1, head, of_values, tile.data());
        row.columns = layer_->size;
        kernels.decode_row(row, 0, to);
        format(of_values).rotate_back(to);
      }
    }
  }
}

}  // namespace mtp
