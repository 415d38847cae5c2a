#include "attention.h"

#include <cmath>

namespace mtp {
namespace {

constexpr int kRowsTogether = 4;          // rows that share one read of a page
constexpr int64_t kPartFloats = 4 << 20;  // bounds the parts that await merging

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

KvCache::KvCache(std::shared_ptr<const Attention> layer, Encoding type)
    : layer_(std::move(layer)), type_(type), padded_(int(round_up(layer_->size, kValueTile))) {}

void KvCache::truncate(int64_t length) {
  require(length >= 0 && length <= length_, "a cache can only be shortened");
  length_ = length;
}

Matrix KvCache::view(int64_t page, int kv_head, bool values) const {
  Matrix m{};
  m.encoding = type_;
  m.rows = kPage;
  m.columns = values ? padded_ : layer_->size;
  m.row_bytes = int64_t(padded_) * float_bytes(type_);
  m.data = pages_[page].get() + (2 * kv_head + values) * kPage * m.row_bytes;
  return m;
}

void KvCache::forward(Engine& engine, int rows, const float* k, const float* v, int queries, const float* q,
                      float* out) {
  require(queries >= 1 && queries <= rows, "there are more queries than keys");
  const Attention& l = *layer_;
  const size_t size = l.size, pairs = l.frequencies.size(), width = l.heads * size,
               query_stride = l.query_width() / l.heads;
  while (int64_t(pages_.size()) * kPage < length_ + rows) {
    pages_.push_back(allocate_zeros<uint8_t>(size_t(2) * l.kv_heads * kPage * padded_ * float_bytes(type_)));
  }

  float* placed = engine.arena.take<float>(queries * width);
  float* scratch = engine.arena.take<float>(rows * (size + 2 * pairs));
  engine.for_rows(rows, 2 * width, [&](int64_t row) {
    const int64_t position = length_ + row, query = row - (rows - queries);
    float *key = scratch + row * (size + 2 * pairs), *turns = key + size;
    for (size_t j = 0; j < pairs; ++j) {
      const float angle = float(position) * l.frequencies[j];
      turns[2 * j] = std::cos(angle), turns[2 * j + 1] = std::sin(angle);
    }
    for (int head = 0; head < l.kv_heads; ++head) {
      const size_t at = (row * l.kv_heads + head) * size;
      place(engine, l, l.key_norm, turns, k + at, key);
      for (const bool values : {false, true}) {
        const Matrix page = view(position / kPage, head, values);
        engine.kernels.narrow(type_, values ? v + at : key,
                              const_cast<uint8_t*>(page.data) + position % kPage * page.row_bytes, l.size);
      }
    }
    for (int head = 0; query >= 0 && head < l.heads; ++head) {
      float* to = placed + query * width + head * size;
      place(engine, l, l.query_norm, turns, q + (query * l.heads + head) * query_stride, to);
      engine.kernels.blend(1 / std::sqrt(float(size)), to, 0, to, l.size);
    }
  });
  length_ += rows;
  engine.count_bytes(2 * length_ * l.kv_heads * size * float_bytes(type_));

  attend(engine, length_ - queries, queries, placed, out);
  engine.for_rows(int64_t(queries) * l.heads, size, [&](int64_t at) {
    if (l.gated) engine.kernels.sigmoid_gate(q + at * query_stride + size, out + at * size, l.size);
    engine.round(out + at * size, size);
  });
}

void KvCache::attend(Engine& engine, int64_t first_position, int rows, const float* queries, float* out) {
  const Attention& l = *layer_;
  const Kernels& kernels = engine.kernels;
  const int group = l.heads / l.kv_heads, threads = engine.pool.threads(), most_queries = kRowsTogether * group;
  const int part_size = padded_ + 16;  // mixed values, then the page's top score and its sum of weights
  const int64_t all_pages = ceil_div(length_, kPage), row_floats = all_pages * l.heads * part_size;
  const int batch = int(std::min<int64_t>(rows, round_up(ceil_div(kPartFloats, row_floats), kRowsTogether)));
  float* parts = engine.arena.take<float>(batch * row_floats);
  float* all_scores = engine.arena.take<float>(size_t(threads) * most_queries * kPage);
  const void** all_inputs = engine.arena.take<const void*>(size_t(threads) * most_queries);
  float** all_outputs = engine.arena.take<float*>(size_t(threads) * most_queries);
  auto part = [&](int row, int64_t page, int head) {
    return parts + row * row_floats + (page * l.heads + head) * part_size;
  };

  for (int done = 0; done < rows; done += batch) {
    const int count = std::min(batch, rows - done);
    const int64_t start = first_position + done, pages = ceil_div(start + count, kPage),
                  sets = ceil_div(count, kRowsTogether);

    engine.pool.run(l.kv_heads * pages * sets, [&](int64_t task, int thread) {
      const int kv_head = int(task / (pages * sets)), set = int(task % sets);
      const int64_t page = task / sets % pages;
      auto visible = [&](int row) { return int(std::min<int64_t>(start + row + 1 - page * kPage, kPage)); };
      const int end = std::min(count, (set + 1) * kRowsTogether);
      int begin = set * kRowsTogether;
      while (begin < end && visible(begin) <= 0) ++begin;
      if (begin == end) return;

      const void** inputs = all_inputs + thread * most_queries;
      float** scores = all_outputs + thread * most_queries;
      for (int i = 0; i < (end - begin) * group; ++i) {
        inputs[i] = queries + (size_t(done + begin + i / group) * l.heads + kv_head * group + i % group) * l.size;
        scores[i] = all_scores + (size_t(thread) * most_queries + i) * kPage;
      }
      kernels.multiply_floats(view(page, kv_head, false), 0, visible(end - 1), inputs, scores, (end - begin) * group);
      for (int row = begin; row < end; ++row, scores += group) {
        float* first = part(row, page, kv_head * group);
        for (int i = 0; i < group; ++i) {
          float* tail = first + i * part_size + padded_;
          tail[1] = kernels.exponentiate(scores[i], visible(row), tail);
        }
        kernels.mix_values(view(page, kv_head, true), visible(row), scores[0], kPage, first, part_size, group);
      }
    });

    engine.for_rows(int64_t(count) * l.heads, pages * l.size, [&](int64_t at) {
      const int row = int(at / l.heads), head = int(at % l.heads);
      const int64_t seen = ceil_div(start + row + 1, kPage);
      float top = part(row, 0, head)[padded_], total = 0;
      for (int64_t page = 1; page < seen; ++page) top = std::max(top, part(row, page, head)[padded_]);
      for (int64_t page = 0; page < seen; ++page) {
        float* tail = part(row, page, head) + padded_;
        tail[0] = std::exp(tail[0] - top);
        total += tail[0] * tail[1];
      }
      float* result = out + (int64_t(done) * l.heads + at) * l.size;
      std::fill_n(result, l.size, 0.0f);
      for (int64_t page = 0; page < seen; ++page) {
        kernels.blend(1, result, part(row, page, head)[padded_] / total, part(row, page, head), l.size);
      }
    });
  }
}

void KvCache::read(const Kernels& kernels, float* keys, float* values) const {
  for (int head = 0; head < layer_->kv_heads; ++head) {
    for (int64_t position = 0; position < length_; ++position) {
      for (const bool of_values : {false, true}) {
        Matrix page = view(position / kPage, head, of_values);
        page.columns = layer_->size;
        kernels.decode_row(page, position % kPage,
                           (of_values ? values : keys) + (head * length_ + position) * layer_->size);
      }
    }
  }
}

}  // namespace mtp
