// The Python module. Every size is checked here, or by the operation, before a kernel sees a pointer.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "../bus_guard.h"
#include "../dispatch.h"
#include "../shortlist.h"
#include "arrays.h"

namespace mtp {
void bind_readers(nb::module_& m);
}

using namespace mtp;

namespace {

using Allocations = std::map<uintptr_t, size_t>;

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

Output some_logits(Engine& engine, const Rows& row, const Stack& weight, const Ids& tokens) {
  Input x = input(row);
  const Matrix& w = weight.only();
  const std::vector<int> ids(tokens.data(), tokens.data() + checked(tokens.shape(0)));
  require(x.rows == 1 && std::adjacent_find(ids.begin(), ids.end(), std::greater()) == ids.end() && ids.front() >= 0 &&
              ids.back() < w.rows,
          "one row is scored, for tokens that exist and ascend");
  Output out = make_array({1, ids.size()});
  Operation operation(engine);
  float* logits = engine.arena.take<float>(w.rows);
  engine.run_rows(engine.product(w, x, logits, 1), ids.data(), int(ids.size()));
  for (size_t i = 0; i < ids.size(); ++i) out.data()[i] = logits[ids[i]];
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

auto route(Engine& engine, const Rows& rows, const Choosing& choosing) {
  const Input logits = input(rows);
  const size_t top_k = checked(choosing.top_k, logits.columns);
  std::pair out{make_array<int32_t>({rows.shape(0), top_k}), make_array({rows.shape(0), top_k})};
  Operation operation(engine);
  choose_experts(engine, logits, choosing, out.first.data(), out.second.data());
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

void read_all(Engine& engine, const Span& data) {
  constexpr int64_t kEach = 1 << 20;
  const int64_t size = data.shape(0);
  Operation operation(engine);
  engine.pool.run(ceil_div(size, kEach), [&](int64_t task, int) {
    engine.kernels.read_all(data.data() + task * kEach, std::min(kEach, size - task * kEach));
  });
}

// Frees the arena, and returns to the system what long passes have left free in the heap.
void release_memory(Engine& engine) {
  Exclusive exclusive(engine);
  engine.arena = Arena();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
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
      .def("forget", &KvCache::forget)
      .def("lay_out",
           [](KvCache& self, const std::vector<std::array<int64_t, 3>>& given, std::vector<int> axes) {
             std::vector<Grid> grids;
             for (const auto& [start, height, width] : given) grids.push_back({start, height, width});
             self.lay_out(std::move(grids), std::move(axes));
           })
      .def("read", [](const KvCache& self, const Engine& engine) {
        const size_t heads = self.layer().kv_heads, length = self.length() - self.first_held(),
                     size = self.layer().size;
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

  nb::class_<Engine> engine(m, "Engine");
  engine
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
      .def("argmax", argmax)
      .def("likely_scores", likely_scores)
      .def("some_logits", some_logits)
      .def("route", route)
      .def("mix_experts", mix_experts, nb::arg("shares"), nb::arg("results"), nb::arg("shared") = nb::none(),
           nb::arg("gate") = nb::none())
      .def("release_memory", release_memory)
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
  bind_operations(m, engine);
  bind_draws(m);
  bind_readers(m);
}
