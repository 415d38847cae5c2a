#pragma once

#include <optional>

#include "kv_format.h"
#include "tree.h"

namespace mtp {

// An attention layer's constants.
struct Attention {
  int heads, kv_heads, size;
  bool gated;        // each head's query is followed by its output gate
  bool interleaved;  // RoPE pairs neighbours (GGUF's Llama), not j with j + half
  float eps;
  std::vector<float> query_norm, key_norm;  // empty for none
  std::vector<float> frequencies;           // one per rotated pair
  float score_gain = 1;                     // scores are this over the root of the size, times q . k
  int window = 0;                           // a query sees only the keys that are nearer than this; 0 for all
  bool causal = true;                       // if not, it sees the later rows of its own call too

  int query_width() const { return heads * size * (gated ? 2 : 1); }
};

// An image's rows in a sequence; mtp_kernels/grids.py says where RoPE places them.
struct Grid {
  int64_t start, height, width;

  int64_t end() const { return start + height * width; }
};

// Queries that are not those of a cache's rows. All see the rows before `end`, and are rotated for `position`.
struct Vantage {
  int64_t end, position;
};

// One sequence's keys and values, in pages, so that growing copies nothing. A query attends to each
// page separately and the parts are merged in order: its result depends on its position alone.
// A copy of a cache shares its pages until either writes to one.
class KvCache {
 public:
  KvCache(std::shared_ptr<const Attention> layer, std::string_view key_type, std::string_view value_type);
  const Attention& layer() const { return *layer_; }
  int64_t length() const { return length_; }
  void truncate(int64_t length);
  // Frees the pages whose rows are all before that one. Nothing may attend to them again.
  void forget(int64_t before);
  int64_t first_held() const { return first_held_; }
  // Moves a path through the rows from `start` on to their front.
  void gather(int64_t start, Path path);
  // Says where the sequence's images are, those to come too, and which axis each rotated pair follows in them.
  void lay_out(std::vector<Grid> grids, std::vector<int> axes);
  int64_t page_bytes() const { return layer_->kv_heads * kPage * (keys_.row_bytes() + values_.row_bytes()); }
  std::vector<uintptr_t> page_addresses() const;

  // Appends `rows` keys and values, then attends for the last `queries` of those rows. `parents` are those of the
  // cache's last rows, the new ones among them. A row of a tree gets the bits that its path alone would give.
  void forward(Engine& engine, int rows, const float* k, const float* v, int queries, const float* q, float* out,
               Parents parents = {});
  // Attends with another layer's queries, and adds nothing. Without a vantage, they are those of the last `rows` rows.
  void recall(Engine& engine, const Attention& reader, int rows, const float* q, float* out, Parents parents,
              std::optional<Vantage> vantage) const;
  // Both [kv heads, rows that it holds, size].
  void read(const Kernels& kernels, float* keys, float* values) const;

 private:
  static constexpr int kPage = kKvPage;
  struct Scratch;
  struct Queries;
  struct Sight;
  struct Reach;
  const KvFormat& format(bool values) const { return values ? values_ : keys_; }
  uint8_t* page_rows(int64_t position, int kv_head, bool values) const;
  const uint8_t* address(int64_t position, int kv_head, bool values) const;
  Matrix floats(const Kernels& kernels, int64_t position, int count, int kv_head, bool values, float* tile) const;
  void turn(const Attention& l, int64_t position, float* turns) const;
  void own_pages(int64_t begin, int64_t end);
  Sight* sights(Arena& arena, const Attention& l, int64_t end, int rows, Parents parents) const;
  void place_queries(const Engine& engine, const Attention& l, const float* turns, const float* q, float* placed) const;
  void answer(Engine& engine, const Attention& l, const Sight* sights, int rows, const float* q, const float* placed,
              float* out) const;
  void score(const Kernels& kernels, const Scratch& scratch, const Queries& queries, int kv_head, int64_t slot,
             int keys, int first, int count, int place) const;
  void mix_floats(const Kernels& kernels, const Scratch& scratch, int64_t origin, int kv_head, int group,
                  const Sight* sights, int rows, float* parts) const;
  void mix_packed(const Kernels& kernels, const Scratch& scratch, int64_t origin, int kv_head, int group,
                  const Sight* sights, int rows, float* parts) const;
  void attend_page(const Kernels& kernels, const Scratch& scratch, int64_t page, int kv_head, int group,
                   const Sight* sights, int rows, const Queries& queries, float* parts) const;
  void attend(Engine& engine, const Attention& l, const Sight* sights, int rows, const float* queries,
              float* out) const;

  std::shared_ptr<const Attention> layer_;
  KvFormat keys_, values_;
  int padded_, part_size_;  // a part is a page's mixed values, then its top score and its sum of weights
  int64_t length_ = 0, first_held_ = 0;
  std::vector<Grid> grids_;
  std::vector<int> axes_;
  std::vector<std::shared_ptr<uint8_t[]>> pages_;  // each [kv heads, keys then values, kPage, row bytes]
};

// The positions that a row attends to. Up to `direct`, each is in the slot of that number. The rest are those of its
// branch of a tree.
struct KvCache::Sight {
  int64_t position, begin, direct, end;
  const int64_t* branch;  // the slots of the positions from `direct` on

  int64_t first_page() const { return begin / kPage; }
  int64_t last_page() const { return (end - 1) / kPage; }

  // Calls body(place in the page, slot) for the branch's positions in the page that starts at `origin`.
  template <class Body>
  void for_branch(int64_t origin, const Body& body) const {
    for (int64_t at = std::max({begin, direct, origin}); at < std::min(end, origin + kPage); ++at)
      body(int(at - origin), branch[at - direct]);
  }
};

}  // namespace mtp
