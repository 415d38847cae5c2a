// How queries go through the pages of a KvCache.
#include <cmath>

#include "attention.h"

namespace mtp {
namespace {

constexpr int kRowsTogether = 16;           // rows that share one read of a page
constexpr int kRowsAtOnce = 64;             // of a prompt's chunk
constexpr int kTile = 16;                   // packed rows that are unpacked at a time, into the L1 cache
constexpr int64_t kPartFloats = 256 << 10;  // per thread, of parts that await merging

float fade(float exponent) { return exponent < -60 ? 0 : std::exp(exponent); }  // keeps slow subnormals away

int within(int64_t origin, int64_t position) { return int(std::clamp<int64_t>(position - origin, 0, kKvPage)); }

}  // namespace

// One thread's.
struct KvCache::Scratch {
  float *scores, *branch_scores, *tile;
  float** outputs;
};

// The queries of one KV head's group of heads, row by row: as floats, or quantized to meet packed keys.
struct KvCache::Queries {
  const void* const* heads;
  bool in_integers;  // for keys and values in GGUF's blocks
};

// The places in a page that any of some rows sees directly, and those that all do.
struct KvCache::Reach {
  int begin = kPage, end = 0, shared_begin = 0, shared_end = kPage;

  Reach(int64_t origin, const Sight* sights, int rows) {
    for (int row = 0; row < rows; ++row) {
      const int from = within(origin, sights[row].begin), to = within(origin, sights[row].direct);
      if (from < to) begin = std::min(begin, from), end = std::max(end, to);
      shared_begin = std::max(shared_begin, from), shared_end = std::min(shared_end, to);
    }
  }
};

// Scores `keys` keys from `slot` on, for `count` queries from `first` on, into their scores from `place` on.
void KvCache::score(const Kernels& kernels, const Scratch& scratch, const Queries& queries, int kv_head, int64_t slot,
                    int keys, int first, int count, int place) const {
  float* scores = scratch.scores + size_t(first) * kPage + place;
  if (keys > 0 && queries.in_integers && keys_.is_gguf()) {
    // Whole groups are scored. A lone key of a branch has neighbours that belong elsewhere.
    const int lead = slot % kKeyGroup, groups = int(ceil_div(lead + keys, kKeyGroup));
    const bool alone = keys == 1;
    const Coming values{address(slot, kv_head, true), keys * values_.row_bytes()};
    kernels.score_packed(keys_.type(), address(slot - lead, kv_head, false), groups, layer_->size,
                         queries.heads + first, count, alone ? scratch.branch_scores : scores - lead, values);
    for (size_t i = 0; alone && i < size_t(count); ++i) scores[i * kPage] = scratch.branch_scores[i * kPage + lead];
    return;
  }
  for (int done = 0, step = keys_.type() == KvType::Float ? kPage : kTile; done < keys; done += step) {
    const int some = std::min(step, keys - done);
    for (int i = 0; i < count; ++i) scratch.outputs[i] = scores + size_t(i) * kPage + done;
    kernels.multiply_floats(floats(kernels, slot + done, some, kv_head, false, scratch.tile), 0, some,
                            queries.heads + first, scratch.outputs, count);
  }
}

void KvCache::mix_floats(const Kernels& kernels, const Scratch& scratch, int64_t origin, int kv_head, int group,
                         const Sight* sights, int rows, float* parts) const {
  const Reach reach(origin, sights, rows);
  auto read = [&](int64_t slot, int count) { return floats(kernels, slot, count, kv_head, true, scratch.tile); };
  auto mix = [&](const Matrix& values, int count, int at, int row, int row_count) {
    const size_t first = size_t(row) * group;
    kernels.mix_values(values, count, scratch.scores + first * kPage + at, kPage, parts + first * part_size_,
                       part_size_, row_count * group);
  };
  for (size_t i = 0; i < size_t(rows) * group; ++i) std::fill_n(parts + i * part_size_, padded_, 0.0f);
  for (int first = reach.begin, step = values_.type() == KvType::Float ? 2 * kTile : kTile; first < reach.end;
       first += step) {
    const int last = std::min(first + step, reach.end);
    const Matrix values = read(origin + first, last - first);
    const int together = first >= reach.shared_begin ? std::clamp(reach.shared_end, first, last) : first;
    if (together > first) mix(values, together - first, first, 0, rows);
    for (int row = 0; together < last && row < rows; ++row) {
      const int from = std::max(together, within(origin, sights[row].begin));
      const int to = std::min(last, within(origin, sights[row].direct));
      if (from >= to) continue;
      Matrix rest = values;
      rest.data += (from - first) * rest.row_bytes;
      mix(rest, to - from, from, row, 1);
    }
  }
  for (int row = 0; row < rows; ++row)
    sights[row].for_branch(origin, [&](int at, int64_t slot) { mix(read(slot, 1), 1, at, row, 1); });
}

// Weights are rounded to suit the values that a row sees, so rows go together only if they see the whole page.
void KvCache::mix_packed(const Kernels& kernels, const Scratch& scratch, int64_t origin, int kv_head, int group,
                         const Sight* sights, int rows, float* parts) const {
  const Reach reach(origin, sights, rows);
  const int together = reach.shared_end - reach.shared_begin == kPage ? rows : 1;
  const uint8_t *first_row = address(origin, kv_head, true), *seen[kPage];
  Coming keys{};
  if (origin + kPage < length_) keys = {address(origin + kPage, kv_head, false), kPage * keys_.row_bytes()};
  for (int row = 0; row < rows; row += together) {
    const int from = within(origin, sights[row].begin), to = within(origin, sights[row].end);
    if (from >= to) continue;
    for (int at = from; at < to; ++at) seen[at] = first_row + at * values_.row_bytes();
    sights[row].for_branch(origin, [&](int at, int64_t slot) { seen[at] = address(slot, kv_head, true); });
    const size_t first = size_t(row) * group;
    kernels.mix_packed(values_.type(), seen + from, to - from, layer_->size, scratch.scores + first * kPage + from,
                       parts + first * part_size_, part_size_, together * group, std::exchange(keys, {}));
  }
}

// One KV head's page, for all its query heads in `rows` rows. `parts` is [rows, those heads, part size].
void KvCache::attend_page(const Kernels& kernels, const Scratch& scratch, int64_t page, int kv_head, int group,
                          const Sight* sights, int rows, const Queries& queries, float* parts) const {
  const int64_t origin = page * kPage;
  const Reach reach(origin, sights, rows);
  score(kernels, scratch, queries, kv_head, origin + reach.begin, reach.end - reach.begin, 0, rows * group,
        reach.begin);
  for (int row = 0; row < rows; ++row) {
    sights[row].for_branch(origin, [&](int at, int64_t slot) {
      score(kernels, scratch, queries, kv_head, slot, 1, row * group, group, at);
    });
    const int from = within(origin, sights[row].begin), seen = within(origin, sights[row].end) - from;
    for (size_t i = size_t(row) * group; seen && i < size_t(row + 1) * group; ++i) {
      float* tail = parts + i * part_size_ + padded_;
      tail[1] = kernels.exponentiate(scratch.scores + i * kPage + from, seen, tail);
    }
  }
  const auto mix = queries.in_integers && values_.is_gguf() ? &KvCache::mix_packed : &KvCache::mix_floats;
  (this->*mix)(kernels, scratch, origin, kv_head, group, sights, rows, parts);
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
    scratches[thread] = {arena.take<float>(together * kPage), arena.take<float>(together * kPage),
                         arena.take<float>(kTile * padded_), arena.take<float*>(together)};
    if (padded_ > l.size) std::fill_n(scratches[thread].tile, kTile * padded_, 0.0f);
  }

  const bool quantized = engine.quantizes() && keys_.is_gguf();
  const size_t blocks = quantized ? l.size / kKvBlock : 0;
  const void** heads = arena.take<const void*>(size_t(batch) * l.heads);
  QueryBlock* codes = arena.take<QueryBlock>(blocks * batch * l.heads);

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
      if (quantized) kernels.quantize_query(keys_.type(), query, l.size, codes + at * blocks);
      heads[place_of(at)] = quantized ? static_cast<const void*>(codes + at * blocks) : query;
    });
    for (int64_t first = first_page; first < pages; first += wave) {
      const int64_t some = std::min(wave, pages - first);
      engine.pool.run(l.kv_heads * some * sets, [&](int64_t task, int thread) {
        const int64_t page = first + task / sets % some, kv_head = task / (some * sets);
        int64_t begin = task % sets * kRowsTogether, end = std::min<int64_t>(count, begin + kRowsTogether);
        while (begin < end && own[begin].last_page() < page) ++begin;
        const int64_t place = (kv_head * count + begin) * group;
        attend_page(kernels, scratches[thread], page, int(kv_head), group, own + begin, int(end - begin),
                    {heads + place, engine.quantizes()}, parts + (page - first) * page_floats + place * part_size_);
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

}  // namespace mtp
