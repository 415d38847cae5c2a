// A layer's operations, for Python. Given arrays, each computes at once. Given slots, it records a step of their
// program.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "../grid_attention.h"
#include "../program.h"
#include "arrays.h"

namespace mtp {
namespace {

using Arrays = Program::Arrays;
using Stacks = std::vector<const Stack*>;

struct Recording : Program {
  using Program::Program;
  std::vector<nb::object> weights;  // that its steps point into
};

// Stands for an array while a program is recorded.
struct Slot {
  nb::object owner;
  size_t number;

  Recording& recording() const { return nb::cast<Recording&>(owner); }
};

std::vector<size_t> numbers(const std::vector<Slot>& slots) {
  std::vector<size_t> found;
  for (const Slot& slot : slots) {
    require(slot.owner.is(slots[0].owner), "the slots are of different programs");
    found.push_back(slot.number);
  }
  return found;
}

// Computes without the GIL, and converts the result with it.
template <class Guard = Operation, class Compute>
auto computed(Engine& engine, const Compute& compute) {
  const auto result = [&] {
    Guard guard(engine);
    return compute();
  }();
  return to_python(result);
}

// `step` goes from the inputs to that many results.
template <class Step>
std::vector<Output> apply(Engine& engine, const std::vector<Rows>& inputs, const Stacks&, size_t, Step step) {
  Arrays arrays;
  for (const Rows& x : inputs) arrays.push_back(view(x));
  return computed(engine, [&] { return step(arrays); });
}

template <class Step>
std::vector<Slot> apply(Engine& engine, const std::vector<Slot>& inputs, const Stacks& weights, size_t count,
                        Step step) {
  Recording& recording = inputs[0].recording();
  require(&recording.engine == &engine, "the slots are of another engine");
  for (const Stack* weight : weights) recording.weights.push_back(nb::find(weight));
  const size_t first = recording.add(numbers(inputs), count, [step](const Arrays& in, auto) { return step(in); });
  std::vector<Slot> results;
  for (size_t i = 0; i < count; ++i) results.push_back({inputs[0].owner, first + i});
  return results;
}

const Stacks& present(const Stacks& weights) {
  for (const Stack* weight : weights) require(weight, "expected a weight");
  return weights;
}

Mlp mlp_of(const Stacks& weights, size_t first) {
  return {weights[first]->matrices, weights[first + 1]->matrices, weights[first + 2]->matrices};
}

// X is Rows or Slot.
template <class X>
void bind_stateless(nb::class_<Engine>& engine) {
  using In = std::vector<X>;
  engine
      .def("add",
           [](Engine& e, const X& x, const X& y) {
             return apply(e, In{x, y}, {}, 1,
                          [&e](const Arrays& in) { return Arrays{operations::add(e, in[0], in[1])}; })[0];
           })
      .def("scale",
           [](Engine& e, const X& x, float factor) {
             return apply(e, In{x}, {}, 1,
                          [&e, factor](const Arrays& in) { return Arrays{operations::scale(e, in[0], factor)}; })[0];
           })
      .def("rms_norm",
           [](Engine& e, const X& x, const Row& gamma, float eps) {
             return apply(e, In{x}, {}, 1, [&e, gamma, eps](const Arrays& in) {
               return Arrays{operations::rms_norm(e, in[0], {gamma.data(), gamma.size()}, eps)};
             })[0];
           })
      .def("norm_runs",
           [](Engine& e, const X& x, const Row& gamma, float eps) {
             return apply(e, In{x}, {}, 1, [&e, gamma, eps](const Arrays& in) {
               return Arrays{operations::norm_runs(e, in[0], {gamma.data(), gamma.size()}, eps)};
             })[0];
           })
      .def("columns",
           [](Engine& e, const X& x, size_t first, size_t count) {
             return apply(e, In{x}, {}, 1, [&e, first, count](const Arrays& in) {
               return Arrays{operations::columns(e, in[0], first, count)};
             })[0];
           })
      .def("add_norm",
           [](Engine& e, const X& x, const X& delta, const Row& gamma, float eps) {
             return apply(e, In{x, delta}, {}, 2, [&e, gamma, eps](const Arrays& in) {
               const Activations total = operations::add(e, in[0], in[1]);
               return Arrays{total, operations::rms_norm(e, total, {gamma.data(), gamma.size()}, eps)};
             });
           })
      .def("layer_norm",
           [](Engine& e, const X& x, const Row& gamma, const Row& beta, float eps) {
             return apply(e, In{x}, {}, 1, [&e, gamma, beta, eps](const Arrays& in) {
               return Arrays{
                   operations::layer_norm(e, in[0], {gamma.data(), gamma.size()}, {beta.data(), beta.size()}, eps)};
             })[0];
           })
      .def("gelu",
           [](Engine& e, const X& x, bool exact) {
             return apply(e, In{x}, {}, 1,
                          [&e, exact](const Arrays& in) { return Arrays{operations::gelu(e, in[0], exact)}; })[0];
           })
      .def("gelu_gate",
           [](Engine& e, const X& gate, const X& x) {
             return apply(e, In{gate, x}, {}, 1,
                          [&e](const Arrays& in) { return Arrays{operations::gelu_gate(e, in[0], in[1])}; })[0];
           })
      .def("project",
           [](Engine& e, const X& x, const Stacks& weights, bool round) {
             std::vector<const Matrix*> matrices;
             for (const Stack* weight : present(weights)) matrices.push_back(&weight->only());
             return apply(e, In{x}, weights, weights.size(), [&e, matrices, round](const Arrays& in) {
               return operations::project(e, in[0], matrices, round);
             });
           })
      .def("mlp",
           [](Engine& e, const X& x, const Stacks& weights) {
             require(present(weights).size() == 3, "an MLP has three weights");
             return apply(e, In{x}, weights, 1, [&e, mlp = mlp_of(weights, 0)](const Arrays& in) {
               return Arrays{operations::mlp(e, in[0], mlp)};
             })[0];
           })
      // The router and the experts' gate, up and down; then for a shared expert, its share, gate, up and down.
      .def("moe", [](Engine& e, const X& x, const X& router_input, const Choosing& choosing, const Stacks& weights,
                     bool gelu, const Row& gains) {
        require(present(weights).size() == 4 || weights.size() == 8, "a MoE has four weights, or eight");
        Moe moe{weights[0]->only(), mlp_of(weights, 1), choosing, std::nullopt, gelu, copied(gains, gains.size())};
        if (weights.size() == 8) moe.shared.emplace(SharedExpert{weights[4]->only(), mlp_of(weights, 5)});
        return apply(e, In{x, router_input}, weights, 3,
                     [&e, moe](const Arrays& in) { return operations::moe(e, in[0], in[1], moe); });
      });
}

// A recorded mixer has its layer's number in place of a state, and takes each sequence's tree as it runs.
void bind_mixers(nb::class_<Engine>& engine) {
  using Given = const std::vector<int>&;
  using Place = std::optional<std::pair<int64_t, int64_t>>;
  engine
      .def("gated_delta",
           [](Engine& e, GatedDeltaState& state, const Rows& qkv, const Rows& z, const Rows& a, const Rows& b,
              bool speculative, Given parents) {
             return computed(e, [&] {
               return operations::gated_delta(e, state, view(qkv), view(z), view(a), view(b), speculative, parents);
             });
           })
      .def("gated_delta",
           [](Engine&, size_t layer, const Slot& qkv, const Slot& z, const Slot& a, const Slot& b, bool speculative,
              Given) {
             Engine& e = qkv.recording().engine;
             auto mix = [&e, layer, speculative](const Arrays& in, const Sequence& sequence) {
               return operations::gated_delta(e, sequence.state<GatedDeltaState>(layer), in[0], in[1], in[2], in[3],
                                              speculative, sequence.parents);
             };
             return Slot{qkv.owner, qkv.recording().add_mixer(numbers({qkv, z, a, b}), mix)};
           })
      .def(
          "attention",
          [](Engine& e, KvCache& cache, const std::optional<Rows>& q, const Rows& k, const Rows& v, Given parents) {
            return computed(e, [&] {
              return operations::attention(e, cache, q ? view(*q) : Activations{}, view(k), view(v), parents);
            });
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def(
          "recall",
          [](Engine& e, const Attention& reader, const KvCache& cache, const Rows& q, Given parents, Place place) {
            const auto vantage = place ? std::optional(Vantage{place->first, place->second}) : std::nullopt;
            return computed(e, [&] { return operations::recall(e, reader, cache, view(q), parents, vantage); });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "recall",
          [](Engine&, const Attention& reader, size_t layer, const Slot& q, Given, Place place) {
            require(!place, "a vantage cannot be recorded");
            Engine& e = q.recording().engine;
            auto mix = [&e, reader, layer](const Arrays& in, const Sequence& sequence) {
              return operations::recall(e, reader, sequence.state<KvCache>(layer), in[0], sequence.parents, {});
            };
            return Slot{q.owner, q.recording().add_mixer(numbers({q}), mix)};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("attention", [](Engine&, size_t layer, const Slot& q, const Slot& k, const Slot& v, Given) {
        Engine& e = q.recording().engine;
        auto mix = [&e, layer](const Arrays& in, const Sequence& sequence) {
          return operations::attention(e, sequence.state<KvCache>(layer), in[0], in[1], in[2], sequence.parents);
        };
        return Slot{q.owner, q.recording().add_mixer(numbers({q, k, v}), mix)};
      });
}

}  // namespace

void bind_operations(nb::module_& m, nb::class_<Engine>& engine) {
  using Given = std::tuple<decltype(Sequence::states), size_t, std::vector<int>>;
  nb::class_<Choosing>(m, "Choosing").def(nb::init<int, bool, decltype(Choosing::budgets), std::vector<int>>());
  nb::class_<Slot>(m, "Slot");
  nb::class_<Recording>(m, "Program")
      .def(nb::init<Engine&>(), nb::keep_alive<1, 2>())
      .def_prop_ro("input",
                   [](const Recording& self) {
                     return Slot{nb::find(self), 0};
                   })
      .def("finish", [](Recording& self, const std::vector<Slot>& outputs) { self.finish(numbers(outputs)); })
      .def("run", [](const Recording& self, const Rows& x, const std::vector<Given>& given) {
        std::vector<Sequence> sequences;
        for (const auto& [states, rows, parents] : given) sequences.push_back({states, rows, parents});
        return computed<Exclusive>(self.engine, [&] { return self.run(view(x), sequences); });
      });
  bind_stateless<Rows>(engine);
  bind_stateless<Slot>(engine);
  engine.def("add", [](Engine& e, const Slot& x, const Rows& bias) {
    return apply(e, std::vector{x}, {}, 1,
                 [&e, bias](const Arrays& in) { return Arrays{operations::add(e, in[0], view(bias))}; })[0];
  });
  bind_mixers(engine);
  engine.def("biased_linear", [](Engine& e, const Rows& x, const Stack& weight, const Rows& bias) {
    return computed(e, [&] { return operations::biased_linear(e, view(x), weight.only(), view(bias)); });
  });
  engine.def("grid_attention", [](Engine& e, const Attention& layer, size_t height, size_t width,
                                  const std::vector<int>& axes, const Rows& q, const Rows& k, const Rows& v) {
    return computed(
        e, [&] { return operations::grid_attention(e, layer, height, width, axes, view(q), view(k), view(v)); });
  });
}

}  // namespace mtp
