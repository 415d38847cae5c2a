// The Python module. Every size is checked here, or by the operation, before a kernel sees a pointer.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "attention.h"
#include "bus_guard.h"
#include "dispatch.h"
#include "encodings.h"
#include "feed_forward.h"
#include "gated_delta.h"
#include "shortlist.h"

namespace nb = nanobind;
using namespace mtp;

namespace {

using Rows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Row = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Raw = nb::ndarray<const uint8_t, nb::ndim<3>, nb::device::cpu>;  // [matrices, rows, bytes]
using Span = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Allocations = std::map<uintptr_t, size_t>;
using Output = nb::ndarray<nb::numpy, float>;

constexpr size_t kMaxSize = 1 << 24;  // of any one axis, which keeps index arithmetic in range

template <class T = float>
nb::ndarray<nb::numpy, T> make_array(std::initializer_list<size_t> shape) {
  size_t count = 1;
  for (size_t size : shape) count *= size;
  Buffer<T> buffer = allocate<T>(count);
  nb::capsule owner(buffer.get(), [](void* p) noexcept { AlignedDelete{}(p); });
  return {buffer.release(), shape, owner};
}

int checked(size_t size, size_t most = kMaxSize) {
  require(size >= 1 && size <= most, "a size is zero or too large");
  return int(size);
}

Input input(const Rows& x) { return {x.data(), checked(x.shape(0)), checked(x.shape(1))}; }

const float* shaped(const Rows& x, size_t rows, size_t columns) {
  require(x.shape(0) == rows && x.shape(1) == columns, "an input has the wrong shape");
  return x.data();
}

std::vector<float> copied(const Row& x, size_t size) {
  require(x.shape(0) == size, "a vector has the wrong length");
  return {x.data(), x.data() + size};
}

// Releases the GIL, then has the engine to itself.
struct Operation {
  explicit Operation(Engine& engine) : lock(engine.busy), engine(engine) { engine.arena.reset(); }
  ~Operation() { engine.costs[engine.phase].seconds += std::chrono::duration<double>(Clock::now() - began).count(); }

  using Clock = std::chrono::steady_clock;
  nb::gil_scoped_release unlocked;
  std::lock_guard<std::mutex> lock;
  Engine& engine;
  const Clock::time_point began = Clock::now();
};

// Matrices of one shape (a weight, or a layer's experts), and the arrays that they point into.
struct Stack {
  std::vector<Matrix> matrices;
  std::vector<Raw> owners;

  void append(const std::string& encoding, size_t columns, const Raw& data, const std::optional<Raw>& scales,
              const std::optional<Raw>& biases, const std::string& scale_type, int group,
              const std::optional<Raw>& grid) {
    const EncodingInfo& info = encoding_named(encoding);
    const size_t count = checked(data.shape(0)), rows = checked(data.shape(1));
    auto expect = [&](const std::optional<Raw>& array, size_t row_bytes) {
      require(array && array->shape(0) == count && array->shape(1) == rows && array->shape(2) == row_bytes,
              "a weight's arrays do not match its shape");
      require(array->stride(2) == 1 && (rows == 1 || array->stride(1) == int64_t(row_bytes)),
              "a weight's rows must be contiguous");
      owners.push_back(*array);
    };
    Matrix m{};
    m.encoding = info.encoding;
    m.rows = rows;
    m.columns = checked(columns, is_float(m.encoding) ? kMaxSize : kMaxPackedColumns);
    m.row_bytes = columns / info.block_weights * info.block_bytes;
    require(columns % info.block_weights == 0, "a row is not a whole number of blocks");
    require(matrices.empty() || (matrices[0].rows == m.rows && matrices[0].columns == m.columns),
            "experts differ in shape");
    expect(data, m.row_bytes);
    if (is_affine(m.encoding)) {
      require((group == 32 || group == 64 || group == 128) && columns % group == 0,
              "the group size must be 32, 64 or 128");
      m.group = group;
      m.scale_type = float_type_named(scale_type);
      expect(scales, columns / group * float_bytes(m.scale_type));
      expect(biases, columns / group * float_bytes(m.scale_type));
    }
    if (info.grid_bytes) {
      require(grid && grid->size() == size_t(info.grid_bytes) && grid->shape(2) == grid->size() && grid->stride(2) == 1,
              "this encoding needs its codebook");
      m.grid = owners.emplace_back(*grid).data();
    }
    for (int64_t i = 0; i < int64_t(count); ++i) {
      m.data = data.data() + i * data.stride(0);
      if (m.group) m.scales = scales->data() + i * scales->stride(0), m.biases = biases->data() + i * biases->stride(0);
      matrices.push_back(m);
    }
  }

  const Matrix& only() const {
    require(matrices.size() == 1, "expected one matrix");
    return matrices[0];
  }
};

Output product(Engine& engine, const Rows& rows, const Stack& weight, bool round) {
  Input x = input(rows);
  Output out = make_array({rows.shape(0), size_t(weight.only().rows)});
  Operation operation(engine);
  Product made = engine.product(weight.only(), x, out.data(), x.rows);
  made.round = round;
  engine.run({made});
  return out;
}

std::vector<Output> project(Engine& engine, const Rows& rows, const std::vector<const Stack*>& weights) {
  Input x = input(rows);
  std::vector<Output> outs;
  for (const Stack* weight : weights) {
    require(weight, "expected a weight");
    outs.push_back(make_array({rows.shape(0), size_t(weight->only().rows)}));
  }
  Operation operation(engine);
  std::vector<Product> products;
  for (size_t i = 0; i < weights.size(); ++i)
    products.push_back(engine.product(weights[i]->only(), x, outs[i].data(), x.rows));
  engine.run(products);
  return outs;
}

auto argmax(Engine& engine, const Rows& rows, const Stack& weight) {
  Input x = input(rows);
  const Matrix& w = weight.only();
  auto out = make_array<int32_t>({rows.shape(0)});
  Operation operation(engine);
  float* logits = engine.arena.take<float>(x.rows * w.rows);
  Product made = engine.product(w, x, logits, x.rows);
  made.round = false;
  engine.run({made});
  engine.for_rows(x.rows, w.rows,
                  [&](int64_t row) { out.data()[row] = engine.kernels.argmax(logits + row * w.rows, int(w.rows)); });
  return out;
}

auto likely_scores(Engine& engine, const Rows& row, const Shortlist& shortlist) {
  require(shortlist.made_by(engine), "the shortlist was made for another SIMD target");
  const Input x = input(row);
  const auto [ids, scores] = [&] {
    Operation operation(engine);
    return shortlist.scores(engine, x);
  }();
  std::pair out{make_array<int32_t>({ids.size()}), make_array({ids.size()})};
  std::copy(ids.begin(), ids.end(), out.first.data());
  std::copy(scores.begin(), scores.end(), out.second.data());
  return out;
}

Output embed(Engine& engine, const Stack& weight, const Ids& tokens) {
  const Matrix& w = weight.only();
  const std::vector<int32_t> ids(tokens.data(), tokens.data() + checked(tokens.shape(0)));
  for (int32_t id : ids) require(id >= -1 && id < w.rows, "a token id is out of range");
  Output out = make_array({ids.size(), size_t(w.columns)});
  Operation operation(engine);
  engine.for_rows(ids.size(), w.columns, [&](int64_t row) {
    engine.kernels.decode_row(w, ids[row] < 0 ? w.rows - 1 : ids[row], out.data() + row * w.columns);
    engine.round(out.data() + row * w.columns, w.columns);
  });
  return out;
}

Output add(Engine& engine, const Rows& rows, const Rows& other) {
  const Input x = input(rows);
  const bool broadcast = other.shape(0) == 1;
  const float* y = shaped(other, broadcast ? 1 : x.rows, x.columns);
  Output out = make_array({rows.shape(0), rows.shape(1)});
  Operation operation(engine);
  engine.for_rows(x.rows, x.columns, [&](int64_t row) {
    float* total = out.data() + row * x.columns;
    std::copy_n(x.data + row * x.columns, x.columns, total);
    engine.kernels.blend(1, total, 1, broadcast ? y : y + row * x.columns, x.columns);
    engine.round(total, x.columns);
  });
  return out;
}

Output scale(Engine& engine, const Rows& rows, float factor) {
  const Input x = input(rows);
  Output out = make_array({rows.shape(0), rows.shape(1)});
  Operation operation(engine);
  engine.for_rows(x.rows, x.columns, [&](int64_t row) {
    float* scaled = out.data() + row * x.columns;
    for (int i = 0; i < x.columns; ++i) scaled[i] = factor * x.data[row * x.columns + i];
    engine.round(scaled, x.columns);
  });
  return out;
}

Output rms_norm(Engine& engine, const Rows& rows, const Row& gamma, float eps) {
  const Input x = input(rows);
  require(gamma.shape(0) == rows.shape(1), "a norm has the wrong length");
  Output out = make_array({rows.shape(0), rows.shape(1)});
  Operation operation(engine);
  engine.for_rows(x.rows, x.columns, [&](int64_t row) {
    engine.rms_norm(x.data + row * x.columns, gamma.data(), eps, out.data() + row * x.columns, x.columns);
  });
  return out;
}

std::pair<Output, Output> add_norm(Engine& engine, const Rows& x, const Rows& delta, const Row& gamma, float eps) {
  Output total = add(engine, x, delta);
  return {total, rms_norm(engine, Rows(total), gamma, eps)};
}

Output dense_mlp(Engine& engine, const Rows& rows, const Stack& gate, const Stack& up, const Stack& down) {
  const Input x = input(rows);
  Output out = make_array({rows.shape(0), rows.shape(1)});
  Operation operation(engine);
  mlp(engine, x, {gate.matrices, up.matrices, down.matrices}, out.data());
  return out;
}

// `shared` is empty, or the shared expert's share, gate, up and down.
Output sparse_mlp(Engine& engine, const Rows& rows, int top_k, bool normalized, const Stack& router, const Stack& gate,
                  const Stack& up, const Stack& down, const std::vector<const Stack*>& shared) {
  const Input x = input(rows);
  Moe weights{router.only(), {gate.matrices, up.matrices, down.matrices}, top_k, normalized, std::nullopt};
  if (!shared.empty()) {
    require(shared.size() == 4 && shared[0] && shared[1] && shared[2] && shared[3], "a shared expert has four weights");
    weights.shared.emplace(
        SharedExpert{shared[0]->only(), {shared[1]->matrices, shared[2]->matrices, shared[3]->matrices}});
  }
  Output out = make_array({rows.shape(0), rows.shape(1)});
  Operation operation(engine);
  moe(engine, x, weights, out.data());
  return out;
}

auto route(Engine& engine, const Rows& rows, size_t top_k, bool normalized) {
  const Input logits = input(rows);
  const int k = checked(top_k, logits.columns);
  std::pair out{make_array<int32_t>({rows.shape(0), top_k}), make_array({rows.shape(0), top_k})};
  Operation operation(engine);
  choose_experts(engine, logits.data, logits.rows, logits.columns, k, normalized, out.first.data(), out.second.data());
  return out;
}

Output mix_experts(Engine& engine, const Rows& shares, const Rows& results, const std::optional<Rows>& shared,
                   const std::optional<Rows>& gate) {
  const int rows = checked(shares.shape(0)), k = checked(shares.shape(1)), width = checked(results.shape(1));
  require(shared.has_value() == gate.has_value(), "a shared expert needs its gate");
  Output out = make_array({shares.shape(0), results.shape(1)});
  Operation operation(engine);
  if (shared) std::copy_n(shaped(*shared, rows, width), shared->size(), out.data());
  add_experts(engine, rows, width, k, gate ? shaped(*gate, rows, 1) : nullptr, shares.data(),
              shaped(results, size_t(rows) * k, width), out.data());
  return out;
}

Output gated_delta(Engine& engine, GatedDeltaState& state, const Rows& qkv, const Rows& z, const Rows& a, const Rows& b,
                   bool speculative, const std::vector<int>& parents) {
  const GatedDelta& l = state.layer();
  const size_t rows = checked(qkv.shape(0)), width = size_t(l.value_heads) * l.value_size;
  Output out = make_array({rows, width});
  Operation operation(engine);
  state.forward(engine, int(rows), shaped(qkv, rows, l.channels()), shaped(z, rows, width),
                shaped(a, rows, l.value_heads), shaped(b, rows, l.value_heads), speculative, out.data(), parents);
  return out;
}

Output attention(Engine& engine, KvCache& cache, const std::optional<Rows>& q, const Rows& k, const Rows& v,
                 const std::vector<int>& parents) {
  const Attention& l = cache.layer();
  const size_t rows = checked(k.shape(0)), queries = q ? checked(q->shape(0)) : 0, width = size_t(l.kv_heads) * l.size;
  Output out = make_array({queries, size_t(l.heads) * l.size});
  Operation operation(engine);
  cache.forward(engine, int(rows), shaped(k, rows, width), shaped(v, rows, width), int(queries),
                q ? shaped(*q, queries, l.query_width()) : nullptr, out.data(), parents);
  return out;
}

void read_all(Engine& engine, const Span& data) {
  constexpr int64_t kEach = 1 << 20;
  const int64_t size = data.shape(0);
  Operation operation(engine);
  engine.pool.run(ceil_div(size, kEach), [&](int64_t task, int) {
    engine.kernels.read_all(data.data() + task * kEach, std::min(kEach, size - task * kEach));
  });
}

void bind_layers(nb::module_& m) {
  constexpr size_t kMost = 4096;  // heads, head size or taps
  nb::class_<GatedDelta>(m, "GatedDelta")
      .def("__init__",
           [](GatedDelta* self, size_t key_heads, size_t value_heads, size_t key_size, size_t value_size, bool tiled,
              float eps, const Rows& conv, const Row& decay_rate, const Row& dt_bias, const Row& norm) {
             GatedDelta l{checked(key_heads, kMost),
                          checked(value_heads, kMost),
                          checked(key_size, kMost),
                          checked(value_size, kMost),
                          checked(conv.shape(0), kMost),
                          tiled,
                          eps,
                          {},
                          copied(decay_rate, value_heads),
                          copied(dt_bias, value_heads),
                          copied(norm, value_size)};
             require(value_heads % key_heads == 0, "value heads must be a multiple of key heads");
             l.conv.assign(shaped(conv, l.taps, l.channels()), conv.data() + conv.size());
             new (self) GatedDelta(std::move(l));
           });
  nb::class_<GatedDeltaState>(m, "GatedDeltaState")
      .def("__init__",
           [](GatedDeltaState* self, std::shared_ptr<GatedDelta> layer) { new (self) GatedDeltaState(layer); })
      .def("gather", [](GatedDeltaState& self, const std::vector<int>& path) { self.gather(path); })
      .def("commit", &GatedDeltaState::commit)
      .def("copy", [](const GatedDeltaState& self) { return GatedDeltaState(self); })
      .def("allocations",
           [](const GatedDeltaState& self) {
             return Allocations{{reinterpret_cast<uintptr_t>(&self), self.bytes()}};
           })
      .def("read", [](const GatedDeltaState& self, Engine& engine) {
        const GatedDelta& l = self.layer();
        std::pair out{make_array({size_t(l.value_heads), size_t(l.key_size), size_t(l.value_size)}),
                      make_array({size_t(l.taps - 1), size_t(l.channels())})};
        Operation operation(engine);
        self.read(engine, out.first.data(), out.second.data());
        return out;
      });

  nb::class_<Attention>(m, "Attention")
      .def("__init__", [](Attention* self, size_t heads, size_t kv_heads, size_t size, bool gated, bool interleaved,
                          float eps, const Row& query_norm, const Row& key_norm, const Row& frequencies,
                          float score_gain, int window, bool causal) {
        const size_t normed = query_norm.size() ? size : 0;
        Attention l{checked(heads, kMost),
                    checked(kv_heads, kMost),
                    checked(size, kMost),
                    gated,
                    interleaved,
                    eps,
                    copied(query_norm, normed),
                    copied(key_norm, normed),
                    copied(frequencies, frequencies.size()),
                    score_gain,
                    window,
                    causal};
        require(window >= 0, "a window cannot be negative");
        require(heads % kv_heads == 0, "query heads must be a multiple of key heads");
        require(2 * frequencies.size() <= size, "more dimensions are rotated than a head has");
        new (self) Attention(std::move(l));
      });
  nb::class_<KvCache>(m, "KvCache")
      .def("__init__", [](KvCache* self, std::shared_ptr<Attention> layer, const std::string& keys,
                          const std::string& values) { new (self) KvCache(layer, keys, values); })
      .def("copy", [](const KvCache& self) { return KvCache(self); })
      .def("allocations",
           [](const KvCache& self) {
             Allocations pages;
             for (uintptr_t address : self.page_addresses()) pages[address] = self.page_bytes();
             return pages;
           })
      .def_prop_ro("length", &KvCache::length)
      .def("gather", [](KvCache& self, int64_t start, const std::vector<int>& path) { self.gather(start, path); })
      .def("truncate", &KvCache::truncate)
      .def("read", [](const KvCache& self, const Engine& engine) {
        const size_t heads = self.layer().kv_heads, length = self.length(), size = self.layer().size;
        std::pair out{make_array({heads, length, size}), make_array({heads, length, size})};
        self.read(engine.kernels, out.first.data(), out.second.data());
        return out;
      });
}

// They need no engine, as every back end samples on the host.
void bind_draws(nb::module_& m) {
  const Kernels* kernels = usable_kernels().front();
  m.def("softmax_weights", [=](const Row& logits, float scale) {
    Output out = make_array({size_t(checked(logits.size()))});
    kernels->softmax_weights(logits.data(), int(logits.size()), scale, out.data());
    return out;
  });
  m.def("hashed_uniforms", [=](const Ids& ids, uint32_t first_key, uint32_t second_key) {
    Output out = make_array({size_t(checked(ids.size()))});
    kernels->hashed_uniforms(ids.data(), int(ids.size()), first_key, second_key, out.data());
    return out;
  });
  m.def("nucleus_floor", [=](const Row& weights, double share) {
    return kernels->nucleus_floor(weights.data(), checked(weights.size()), share);
  });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model that is still referenced at exit is no leak
  m.def("targets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
    return names;
  });

  nb::class_<Stack>(m, "Stack")
      .def(nb::init<>())
      .def("append", &Stack::append, nb::arg("encoding"), nb::arg("columns"), nb::arg("data").noconvert(),
           nb::arg("scales").none().noconvert() = nb::none(), nb::arg("biases").none().noconvert() = nb::none(),
           nb::arg("scale_type") = "", nb::arg("group") = 0, nb::arg("grid").none().noconvert() = nb::none());

  nb::class_<Engine>(m, "Engine")
      .def("__init__",
           [](Engine* self, const std::string& target, size_t threads, const std::string& type, bool quantize) {
             for (const Kernels* kernels : usable_kernels()) {
               if (target == kernels->name)
                 return void(new (self) Engine(*kernels, checked(threads, 1024), float_type_named(type), quantize));
             }
             throw std::invalid_argument("this CPU cannot run that SIMD target");
           })
      .def_ro("experts_read", &Engine::experts_read)
      .def("enter", [](Engine& self, size_t phase) { self.phase = std::min(phase, self.costs.size() - 1); })
      .def("cost", [](const Engine& self,
                      size_t phase) { return std::pair(self.costs.at(phase).seconds, self.costs.at(phase).bytes); })
      .def("embed", embed)
      .def("add", add)
      .def("scale", scale)
      .def("rms_norm", rms_norm)
      .def("add_norm", add_norm)
      .def("product", product)
      .def("project", project)
      .def("argmax", argmax)
      .def("likely_scores", likely_scores)
      .def("mlp", dense_mlp)
      .def("moe", sparse_mlp)
      .def("route", route)
      .def("mix_experts", mix_experts, nb::arg("shares"), nb::arg("results"), nb::arg("shared") = nb::none(),
           nb::arg("gate") = nb::none())
      .def("gated_delta", gated_delta)
      .def("attention", attention, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("read_all", read_all);

  nb::class_<Shortlist>(m, "Shortlist")
      .def(
          "__init__",
          [](Shortlist* self, Engine& engine, const Stack& weight, size_t candidates, const Row& centre,
             const Rows& directions) {
            const size_t columns = weight.only().columns;
            const float* first = shaped(directions, checked(directions.shape(0), 64), columns);
            Operation operation(engine);
            new (self) Shortlist(engine, weight.only(), checked(candidates), copied(centre, columns).data(),
                                 {first, first + directions.size()});
          },
          nb::keep_alive<1, 3>());

  nb::class_<BusGuard>(m, "BusGuard")
      .def(
          "__init__", [](BusGuard* self, const Span& mapped) { new (self) BusGuard(mapped.data(), mapped.size()); },
          nb::keep_alive<1, 2>())
      .def_prop_ro("tripped", &BusGuard::tripped);

  bind_layers(m);
  bind_draws(m);
}
