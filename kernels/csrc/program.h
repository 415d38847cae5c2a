// A forward pass, recorded once as a list of operations, and then run with no Python between them.
#pragma once

#include <functional>
#include <variant>

#include "operations.h"

namespace mtp {

// One sequence's part in a pass.
struct Sequence {
  std::vector<std::variant<KvCache*, GatedDeltaState*>> states;  // by layer
  size_t rows;
  std::vector<int> parents;

  template <class State>
  State& state(size_t layer) const {
    State* const* found = layer < states.size() ? std::get_if<State*>(&states[layer]) : nullptr;
    require(found && *found, "a sequence lacks the state of a layer");
    return **found;
  }
};

// Arrays are known by number. The input is 0, and each step's results take the next numbers.
class Program {
 public:
  using Arrays = std::vector<Activations>;
  using Body = std::function<Arrays(const Arrays& inputs, std::span<const Sequence> sequences)>;

  explicit Program(Engine& engine) : engine(engine) {}
  // Records a step in the engine's present phase. Returns the number of its first result.
  size_t add(std::vector<size_t> inputs, size_t results, Body body);
  // The same for a token mixer, which takes each sequence's rows in turn.
  size_t add_mixer(std::vector<size_t> inputs, std::function<Activations(const Arrays&, const Sequence&)> mix);
  void finish(std::vector<size_t> outputs);
  Arrays run(const Activations& x, std::span<const Sequence> sequences) const;

  Engine& engine;

 private:
  struct Step {
    std::vector<size_t> inputs;
    size_t phase;
    Body body;
  };
  std::vector<Step> steps_;
  std::vector<size_t> last_reader_ = {0};  // by array: the step after which its memory is free for the next
  std::vector<size_t> outputs_;
};

}  // namespace mtp
