#include "program.h"

namespace mtp {

size_t Program::add(std::vector<size_t> inputs, size_t results, Body body) {
  require(outputs_.empty(), "the program is finished");
  for (size_t input : inputs) last_reader_.at(input) = steps_.size();
  steps_.push_back({std::move(inputs), engine.phase, std::move(body)});
  last_reader_.resize(last_reader_.size() + results);
  return last_reader_.size() - results;
}

size_t Program::add_mixer(std::vector<size_t> inputs, std::function<Activations(const Arrays&, const Sequence&)> mix) {
  return add(std::move(inputs), 1, [mix](const Arrays& all, std::span<const Sequence> sequences) -> Arrays {
    if (sequences.size() == 1) return {mix(all, sequences[0])};
    Activations out;
    size_t first = 0;
    for (const Sequence& sequence : sequences) {
      Arrays own;
      for (const Activations& x : all) own.push_back(x.some(first, sequence.rows));
      const Activations mixed = mix(own, sequence);
      if (!first) out = Activations::make(all[0].rows, mixed.columns);
      std::copy_n(mixed.shaped(sequence.rows, out.columns), mixed.rows * mixed.columns, out.some(first, 0).data);
      first += sequence.rows;
    }
    return {out};
  });
}

void Program::finish(std::vector<size_t> outputs) {
  for (size_t output : outputs) {
    require(output, "a program cannot return its input");
    last_reader_.at(output) = steps_.size();
  }
  outputs_ = std::move(outputs);
}

Program::Arrays Program::run(const Activations& x, std::span<const Sequence> sequences) const {
  size_t rows = 0;
  for (const Sequence& sequence : sequences) rows += checked(sequence.rows);
  require(rows && rows == x.rows, "the sequences' rows are not the input's");
  Arrays arrays = {x}, inputs;
  arrays.reserve(last_reader_.size());
  for (size_t at = 0; at < steps_.size(); ++at) {
    const Step& step = steps_[at];
    engine.phase = step.phase;
    Timed timed(engine);
    for (size_t input : step.inputs) inputs.push_back(arrays[input]);
    for (Activations& result : step.body(inputs, sequences)) arrays.push_back(std::move(result));
    inputs.clear();
    for (size_t input : step.inputs) {
      if (last_reader_[input] == at) arrays[input] = {};
    }
  }
  for (size_t output : outputs_) inputs.push_back(arrays[output]);
  return inputs;
}

}  // namespace mtp
