// Runs the engine on each SIMD target against the portable one, with no Python, so that a cross
// build can test NEON under qemu. The Python tests check the portable target against NumPy.
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>

#include "attention.h"
#include "dispatch.h"
#include "encodings.h"
#include "gated_delta.h"
#include "shortlist.h"

using namespace mtp;
using Values = std::vector<float>;

namespace {

std::mt19937 generator;

Values noise(size_t count, float centre = 0) {
  std::normal_distribution<float> normal(centre, 0.5f);
  Values values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

// Any bits will do, except that the high byte of a float must keep it finite and moderate.
std::vector<uint8_t> bytes(size_t count) {
  std::vector<uint8_t> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = i % 2 ? (generator() & 0x87) | 0x38 : generator();
  return values;
}

Values products(Engine& engine, const EncodingInfo& info) {
  const int rows = 37, columns = info.block_weights == 256 ? 768 : info.block_weights == 32 ? 576 : 101, inputs = 19;
  const int64_t row_bytes = columns / info.block_weights * info.block_bytes;
  auto data = bytes(rows * row_bytes), scales = bytes(rows * columns / 32), biases = bytes(scales.size());
  std::vector<uint8_t> grid = bytes(info.grid_bytes);
  for (size_t i = 0; i < grid.size(); ++i) grid[i] = generator() & (i + 16 < grid.size() ? 0x77 : 127);
  for (size_t at = 0; info.encoding == Encoding::MXFP4 && at < data.size(); at += 17) data[at] = 125;
  const Matrix w{info.encoding, rows,          columns,       data.data(), row_bytes,
                 scales.data(), biases.data(), Encoding::F16, 64,          grid.data()};
  Values x = noise(inputs * columns);
  engine.round(x.data(), x.size());
  Values out(inputs * rows + columns);
  Input input{x.data(), inputs, columns};
  engine.run({engine.product(w, input, out.data(), inputs)});
  engine.kernels.decode_row(w, rows - 1, &out[inputs * rows]);
  auto is_invariant = [&](int count) {
    Values fewer(count * rows);
    engine.run({engine.product(w, input, fewer.data(), count)});
    return std::equal(fewer.begin(), fewer.end(), out.begin());
  };
  if (!is_invariant(1) || !is_invariant(3) || !is_invariant(8) || !is_invariant(10)) out[0] = NAN;
  out.push_back(float(engine.kernels.argmax(x.data(), columns)));
  std::vector<float> direction(columns), centre(columns);
  direction[0] = 1;
  const Input row{&out[inputs * rows], 1, columns};  // the last weight row, which should find itself
  auto best_of = [&](int candidates) {
    const auto [ids, scores] = Shortlist(engine, w, candidates, centre.data(), direction).scores(engine, row);
    return ids[std::max_element(scores.begin(), scores.end()) - scores.begin()];
  };
  out.push_back(best_of(8) == best_of(rows) ? 0 : NAN);
  return out;
}

Values gated_delta(Engine& engine) {
  const int rows = 5, width = 6 * 40, channels = 4 * 24 + width;
  GatedDeltaState state(std::make_shared<GatedDelta>(
      GatedDelta{2, 6, 24, 40, 4, false, 1e-6f, noise(4 * channels), noise(6, -2), noise(6, -2), noise(40, 1)}));
  Values out(rows * width);
  for (int kept : {2, 0, 5}) {
    const Values qkv = noise(rows * channels), z = noise(rows * width), a = noise(rows * 6), b = noise(rows * 6);
    state.forward(engine, rows, qkv.data(), z.data(), a.data(), b.data(), true, out.data());
    state.commit(kept);
  }
  return out;
}

Values attention(Engine& engine, std::string_view type, int size) {
  const int rows = 261, queries = 9;
  KvCache cache(
      std::make_shared<Attention>(Attention{10, 2, size, true, false, 1e-6f, noise(size, 1), noise(size, 1), noise(8)}),
      type, type);
  const Values k = noise(rows * 2 * size), v = noise(k.size()), q = noise(queries * 20 * size);
  Values out(queries * 10 * size);
  cache.forward(engine, rows, k.data(), v.data(), queries, q.data(), out.data());
  return out;
}

Values norm_and_gelus(Engine& engine) {
  const int count = 101;
  const Values x = noise(count, 3), gamma = noise(count, 2), beta = noise(count);
  Values out = noise(4 * count);
  engine.kernels.layer_norm(x.data(), gamma.data(), beta.data(), 1e-6f, out.data(), count);
  engine.kernels.gelu(out.data(), false, &out[count], count);
  engine.kernels.gelu(out.data(), true, &out[2 * count], count);
  engine.kernels.gelu_gate(out.data(), &out[3 * count], count);
  return out;
}

Values draws(Engine& engine) {
  const int count = 1001;
  Values out(2 * count);
  std::vector<int32_t> ids(count);
  for (int i = 0; i < count; ++i) ids[i] = 97 * i;
  engine.kernels.softmax_weights(noise(count).data(), count, 0.5f, out.data());
  engine.kernels.hashed_uniforms(ids.data(), count, 1, 2, out.data() + count);
  out.push_back(100 * engine.kernels.nucleus_floor(out.data(), count, 0.7));
  return out;
}

bool agrees(const Kernels& kernels, Encoding type, bool quantize, const std::function<Values(Engine&)>& scenario) {
  Values results[2];
  for (int i : {0, 1}) {
    Engine engine(i ? kernels : *usable_kernels().back(), 2, type, quantize);
    generator.seed(1);
    results[i] = scenario(engine);
  }
  double error = 0, size = 0;
  for (size_t i = 0; i < results[0].size(); ++i) {
    error += std::pow(double(results[0][i]) - results[1][i], 2);
    size += std::pow(double(results[0][i]), 2);
  }
  return std::sqrt(error / size) < (type == Encoding::F32 ? 1e-5 : 2e-3);
}

}  // namespace

int main() {
  int failures = 0;
  for (const Kernels* kernels : usable_kernels()) {
    auto check = [&](std::string_view name, Encoding type, bool quantize,
                     const std::function<Values(Engine&)>& scenario) {
      if (agrees(*kernels, type, quantize, scenario)) return;
      std::printf("%s differs from portable in %s\n", kernels->name, name.data());
      ++failures;
    };
    for (const EncodingInfo& info : kEncodings) {
      for (bool quantize : {false, true})
        check(info.name, Encoding::F32, quantize, [&](Engine& e) { return products(e, info); });
    }
    for (Encoding type : {Encoding::F32, Encoding::F16, Encoding::BF16}) {
      check("floats", type, false, [&](Engine& e) { return products(e, kEncodings[int(type)]); });
      check("gated delta", type, false, gated_delta);
      check("attention", type, false, [&](Engine& e) { return attention(e, kEncodings[int(type)].name, 40); });
    }
    for (std::string_view packed : {"q8_0", "q4_0", "q4_0r", "turbo4", "turbo3"}) {
      for (bool quantize : {false, true})
        check(packed, Encoding::F16, quantize, [&](Engine& e) { return attention(e, packed, 96); });
    }
    check("LayerNorm and GELU", Encoding::F32, false, norm_and_gelus);
    check("draws", Encoding::F32, false, draws);
    if (kernels->multiply_bf16 && !bf16_products_agree(*kernels)) {
      std::printf("%s fails its start-up check\n", kernels->name);
      ++failures;
    }
    std::printf("checked %s\n", kernels->name);
  }
  return failures != 0;
}
