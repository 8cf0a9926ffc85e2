// Compares a kernel set with the portable one, so that a set that was never run on this kind of
// processor, or was miscompiled, is rejected before it serves a request.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "dispatch.h"
#include "pool.h"

namespace glisk {

extern const KernelSet kPortable;

namespace {

using Floats = std::vector<float>;

// The same seed gives the same problem to both sets.
struct Problem {
  const KernelSet& set;
  Pool& pool;
  std::mt19937 random;

  int between(int low, int high) { return low + int(random() % unsigned(high - low + 1)); }

  Floats noise(int count, float scale = 1) {
    Floats values(count);
    for (float& value : values) {
      value = scale * (between(-1000, 1000) / 600.f);
    }
    return values;
  }

  static Matrix matrix(Floats& values, int columns) {
    return {values.data(), int(values.size()) / columns, columns, columns};
  }

  bool coin() { return between(0, 1) == 1; }

  // Returns the rows of a layer, to be packed. As a file's codes, each ends with its factors.
  Floats weight_rows(const Weights& weights) {
    const float scale = 1 / std::sqrt(float(weights.inputs));
    if (weights.code_factors() == 0) {
      return noise(weights.rows() * weights.inputs, scale);
    }
    Floats rows;
    for (int row = 0; row < weights.rows(); row++) {
      for (int k = 0; k < weights.inputs; k++) {
        rows.push_back(between(0, 15));
      }
      for (float factor : noise(weights.code_factors() * weights.inputs / kBlock, scale / 4)) {
        rows.push_back(factor);
      }
    }
    return rows;
  }

  // A long layer has more inputs than some sets sum in one go, and is otherwise small.
  Floats linear(Recipe recipe, int tokens, bool is_long) {
    Weights weights{nullptr, 0, 0, coin(), recipe};
    weights.inputs = is_long ? between(2100, 2300) : between(24, 200);
    weights.outputs = is_long ? between(17, 20) : between(17, 100);
    if (weights.code_factors() > 0) {
      weights.inputs = round_up(weights.inputs, kBlock);
    }
    Floats rows = weight_rows(weights);
    Floats bias = noise(weights.rows());
    Floats packed(set.packed_bytes(weights) / sizeof(float));
    weights.data = reinterpret_cast<char*>(packed.data());
    set.pack(pool, {weights, 0, matrix(rows, int(rows.size()) / weights.rows()), bias.data()});

    Floats x = noise(tokens * weights.inputs);
    Floats gain = noise(weights.inputs);
    Floats out = noise(tokens * weights.outputs);
    Norm norm{coin() ? gain.data() : nullptr, nullptr, 1e-5f, coin()};
    auto activation = Activation(between(0, kActivations - 1));
    set.linear(pool, {matrix(x, weights.inputs),
                      matrix(out, weights.outputs),
                      weights,
                      norm,
                      activation,
                      coin(),
                      {},
                      nullptr,
                      coin()});
    return out;
  }

  Floats norm() {
    const int rows = between(1, 5);
    const int width = between(3, 100);
    Floats x = noise(rows * width);
    Floats gain = noise(width);
    Floats bias = noise(width);
    Floats out = noise(rows * width);
    Norm norm{gain.data(), bias.data(), 1e-5f, coin()};
    set.norm(pool, matrix(x, width), norm, matrix(out, width), coin());
    return out;
  }

  // The delta rule, then an elementwise operation and an activation on its result.
  Floats delta_rule() {
    const int tokens = between(2, 9);
    const int key_heads = between(1, 2);
    DeltaLayer layer{key_heads, key_heads * between(1, 2), 16 * between(1, 2), 16 * between(1, 3),
                     4};
    Floats convolution = noise(layer.kernel_size * layer.channels());
    Floats rates(layer.value_heads, 0.3f);
    Floats gain = noise(layer.value_size);
    layer.convolution = convolution.data();
    layer.rates = rates.data();
    layer.biases = rates.data();
    layer.norm = {gain.data(), nullptr, 1e-5f, false};

    const int values = layer.value_heads * layer.value_size;
    const int width = layer.channels() + values + 2 * layer.value_heads;
    Floats x = noise(tokens * width);
    Floats states = noise(3 * layer.state_values());
    Floats gates = noise(tokens * values);
    Floats out(tokens * values);
    StateRun runs[] = {{0, 1, -1, 2}, {1, tokens - 1, 0, 1}};
    set.delta_rule(pool, {matrix(x, width), matrix(out, values),
                          matrix(states, layer.state_values()), layer, runs, 2});
    set.elementwise(pool, {Elementwise(between(0, int(Elementwise::Clamp))), matrix(out, values),
                           matrix(gates, values), matrix(out, values), -0.5f, 0.5f});
    set.activate(pool, matrix(out, values), Activation(between(0, kActivations - 1)),
                 matrix(out, values));
    return out;
  }

  // Attention with relative positions over two sequences, and then a depthwise convolution.
  Floats conformer() {
    const int heads = between(1, 3);
    const int width = heads * between(5, 40);
    const int longest = between(2, 70);
    const int32_t starts[] = {0, longest, longest + between(1, longest)};
    const int rows = starts[2];
    Floats qkv = noise(rows * 3 * width);
    Floats positions = noise((2 * longest - 1) * width);
    const Floats biases = noise(width);
    Floats mixed(rows * width);
    set.attend_relative(pool, {matrix(qkv, 3 * width), matrix(mixed, width),
                               matrix(positions, width), biases.data(), starts, 2, heads});

    const int taps = between(1, 9);
    Floats weights = noise((taps + 1) * width);
    std::vector<int32_t> sources(rows * taps);
    for (int32_t& source : sources) {
      source = between(-1, rows - 1);
    }
    Floats out(rows * width);
    set.depthwise(pool, {matrix(mixed, width), matrix(out, width), matrix(weights, width),
                         sources.data(), Activation(between(0, kActivations - 1))});
    return out;
  }

  // Stores one sequence's keys, and attends from its last few tokens.
  Floats attention(bool exact) {
    const int keys = between(20, 300);
    const int heads = between(1, 2);
    const int query_heads = heads * between(1, 3);
    const int size = 8 * between(2, 10);
    const int width = (query_heads + 2 * heads) * size;
    KvCache cache{nullptr, heads, size, ceil_div(keys, kPanel), exact};
    Floats memory(heads * cache.pages * cache.page_bytes() / sizeof(float));
    cache.data = reinterpret_cast<char*>(memory.data());
    std::vector<int32_t> indices(keys);  // The slots, and the page table too.
    std::iota(indices.begin(), indices.end(), 0);
    Floats qkv = noise(keys * width);
    Floats gain = noise(size);
    Floats rotation = noise(keys * size, 0.7f);
    Norm norm{gain.data(), nullptr, 1e-5f, false};
    set.norm_heads(pool, {matrix(qkv, width), matrix(rotation, size), coin(), norm, size});
    set.store(pool, {matrix(qkv, width), matrix(rotation, size), coin(), norm, norm, indices.data(),
                     query_heads, cache});

    const int tokens = between(1, 9);
    const int window = between(1, 400);
    std::vector<KeyRange> key_ranges;
    for (int end = keys - tokens + 1; end <= keys; end++) {
      key_ranges.push_back({0, std::max(0, end - window), end});
    }
    Matrix queries{qkv.data() + (keys - tokens) * width, tokens, width, width};
    Floats out(tokens * query_heads * size);
    const Floats sinks = noise(query_heads);
    const Floats slopes = noise(query_heads, 0.01f);
    set.attend(pool, {queries, matrix(out, query_heads * size), key_ranges.data(), indices.data(),
                      query_heads, 0.2f, cache, coin() ? sinks.data() : nullptr,
                      coin() ? slopes.data() : nullptr});
    return out;
  }

  // Quantises one sequence's keys, and attends from its first few tokens.
  Floats int8_attention() {
    const int keys = between(20, 300);
    const int size = 8 * between(2, 10);
    Int8KvCache cache{nullptr, 1, size, keys};
    Floats memory(cache.head_bytes() / sizeof(float));
    cache.data = reinterpret_cast<char*>(memory.data());
    Floats qkv = noise(keys * 3 * size);
    std::vector<const float*> rows;
    for (int key = 0; key < keys; key++) {
      rows.push_back(qkv.data() + key * 3 * size);
    }
    const QuantiseKvCall quantise{rows.data(), cache};
    set.quantise_kv(pool, &quantise, 1);

    const int tokens = between(1, 19);
    Floats out(tokens * size);
    const Int8AttendCall attend{
        {qkv.data(), tokens, size, 3 * size}, matrix(out, size), 0.2f, cache};
    set.attend_int8(pool, &attend, 1);
    return out;
  }
};

bool close(const Floats& got, const Floats& wanted, double tolerance) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); i++) {
    error += std::pow(got[i] - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return error <= tolerance * tolerance * size;
}

struct Check {
  const char* name;
  double tolerance;
  std::function<Floats(Problem&)> solve;
};

// Any three rounds in a row have a layer with a token or two, one with many, and a long one.
std::vector<Check> checks(const KernelSet& set, int round) {
  auto linear = [round](Recipe recipe) {
    return [round, recipe](Problem& p) {
      constexpr int kMinTokens[] = {1, 17, 7};
      constexpr int kMaxTokens[] = {2, 38, 15};
      const int tokens = p.between(kMinTokens[round % 3], kMaxTokens[round % 3]);
      return p.linear(recipe, tokens, round % 3 == 2);
    };
  };
  const bool differs = set.has_short_sums;  // Then its bytes are not those of the portable set.
  return {
      {"float32 linear", 1e-4, linear(Recipe::Float)},
      {"W8A14 linear", 3e-3, linear(Recipe::W8A14)},
      {"W8A8 linear", differs ? 0.06 : 5e-3, linear(Recipe::W8A8)},
      {"W6A8 linear", differs ? 0.06 : 0.02, linear(Recipe::W6A8)},
      {"W5A8 linear", differs ? 0.06 : 0.03, linear(Recipe::W5A8)},
      {"linear on codes", 5e-3, linear(Recipe::Codes)},
      {"linear on codes with minimums", 5e-3, linear(Recipe::CodesWithMinimums)},
      {"the delta rule", 1e-4, [](Problem& p) { return p.delta_rule(); }},
      {"the conformer's kernels", 1e-4, [](Problem& p) { return p.conformer(); }},
      {"norm", 1e-5, [](Problem& p) { return p.norm(); }},
      {"float32 attention", 1e-4, [](Problem& p) { return p.attention(true); }},
      {"int16 attention", 1e-3, [](Problem& p) { return p.attention(false); }},
      {"int8 attention", differs ? 0.08 : 0.01, [](Problem& p) { return p.int8_attention(); }},
  };
}

}  // namespace

std::string check_against_portable(const KernelSet& set, int rounds) {
  Pool pool(1);
  for (int round = 0; round < rounds; round++) {
    for (const Check& check : checks(set, round)) {
      Problem ours{set, pool, std::mt19937(round)};
      Problem portable{kPortable, pool, std::mt19937(round)};
      if (!close(check.solve(ours), check.solve(portable), check.tolerance)) {
        return std::string(check.name) + " differs from the portable kernel in round " +
               std::to_string(round);
      }
    }
  }
  return "";
}

}  // namespace glisk
