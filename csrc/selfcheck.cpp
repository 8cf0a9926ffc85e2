// Compares a kernel set with the portable one, so that a set that was never run on this kind of
// processor, or was miscompiled, is found out before it answers anybody.
#include <algorithm>
#include <cmath>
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
    for (float& value : values) value = scale * (between(-1000, 1000) / 600.f);
    return values;
  }

  static Matrix matrix(Floats& values, int columns) { return {values.data(), int(values.size()) / columns, columns, columns}; }

  Floats linear(Recipe recipe, int most_inputs) {
    int tokens = between(1, 15), inputs = between(24, most_inputs), outputs = between(17, 100);
    Weights weights{nullptr, inputs, outputs, between(0, 1) == 1, recipe};
    int rows = weights.gated ? 2 * outputs : outputs;
    Floats w = noise(rows * inputs, 1 / std::sqrt(float(inputs))), bias = noise(rows), x = noise(tokens * inputs);
    Floats gain = noise(inputs), out = noise(tokens * outputs), packed(set.packed_bytes(weights) / 4);
    weights.data = reinterpret_cast<char*>(packed.data());
    set.pack(pool, weights, 0, matrix(w, inputs), bias.data());
    Norm norm{between(0, 1) ? gain.data() : nullptr, nullptr, 1e-5f, between(0, 1) == 1};
    set.linear(pool, {matrix(x, inputs), matrix(out, outputs), weights, norm, Activation(between(0, 4)), between(0, 1) == 1});
    return out;
  }

  Floats norm() {
    int rows = between(1, 5), width = between(3, 100);
    Floats x = noise(rows * width), gain = noise(width), bias = noise(width), out = noise(rows * width);
    set.norm(pool, matrix(x, width), {gain.data(), bias.data(), 1e-5f, between(0, 1) == 1}, matrix(out, width), between(0, 1));
    return out;
  }

  Floats delta_rule() {
    int tokens = between(2, 9), key_heads = between(1, 2);
    DeltaLayer layer{key_heads, key_heads * between(1, 2), 16 * between(1, 2), 16 * between(1, 3), 4};
    int values = layer.value_heads * layer.value_size, width = layer.channels() + values + 2 * layer.value_heads;
    Floats taps = noise(4 * layer.channels()), rates(layer.value_heads, 0.3f), gain = noise(layer.value_size);
    Floats x = noise(tokens * width), states = noise(3 * layer.state_values()), out(tokens * values), gates = noise(tokens * values);
    layer.convolution = taps.data(), layer.rates = layer.biases = rates.data(), layer.norm = {gain.data(), nullptr, 1e-5f, false};
    Run runs[] = {{0, 1, -1, 2}, {1, tokens - 1, 0, 1}};
    set.delta_rule(pool, {matrix(x, width), matrix(out, values), matrix(states, layer.state_values()), layer, runs, 2});
    set.gate(pool, matrix(out, values), matrix(gates, values));
    return out;
  }

  Floats attention(bool exact) {
    int keys = between(20, 300), tokens = between(1, 9), heads = between(1, 2), query_heads = heads * between(1, 3);
    int size = 8 * between(2, 10), width = (query_heads + 2 * heads) * size, window = between(1, 400);
    KvCache cache{nullptr, heads, size, ceil_div(keys, kPanel), exact};
    Floats memory(heads * cache.pages * cache.page_bytes() / 4), qkv = noise(keys * width), gain = noise(size);
    Floats rotation = noise(keys * size, 0.7f), out(tokens * query_heads * size);
    cache.data = reinterpret_cast<char*>(memory.data());
    std::vector<int32_t> slots(keys), table(cache.pages);
    std::iota(slots.begin(), slots.end(), 0);
    std::iota(table.begin(), table.end(), 0);
    Norm norm{gain.data(), nullptr, 1e-5f, false};
    set.store(pool, {matrix(qkv, width), matrix(rotation, size), between(0, 1) == 1, norm, norm, slots.data(), query_heads, cache});
    std::vector<Sight> key_ranges;
    for (int end = keys - tokens + 1; end <= keys; end++) key_ranges.push_back({0, std::max(0, end - window), end});
    Matrix queries{qkv.data() + (keys - tokens) * width, tokens, width, width};
    set.attend(pool, {queries, matrix(out, query_heads * size), key_ranges.data(), table.data(), query_heads, 0.2f, cache});
    return out;
  }
};

bool close(const Floats& got, const Floats& wanted, double tolerance) {
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); i++) error += std::pow(got[i] - wanted[i], 2), size += std::pow(wanted[i], 2);
  return error <= tolerance * tolerance * size;
}

}  // namespace

std::string check_against_portable(const KernelSet& set, int rounds) {
  Pool pool(1);
  for (int round = 0; round < rounds; round++) {
    auto agree = [&](double tolerance, auto solve) {
      Problem ours{set, pool, std::mt19937(round)}, portable{kPortable, pool, std::mt19937(round)};
      return close(solve(ours), solve(portable), tolerance);
    };
    int inputs = round % 8 == 7 ? 5000 : 200;
    const char* failed = nullptr;
    if (!agree(1e-4, [&](Problem& p) { return p.linear(Recipe::Float, inputs); })) failed = "float32 linear";
    if (!agree(3e-3, [&](Problem& p) { return p.linear(Recipe::Wide, inputs); })) failed = "wide linear";
    if (!agree(set.narrow_bits == 8 ? 5e-3 : 0.08, [&](Problem& p) { return p.linear(Recipe::Narrow, inputs); })) failed = "narrow linear";
    if (!agree(0.03, [&](Problem& p) { return p.linear(Recipe::Nibbles, inputs); })) failed = "four-bit linear";
    if (!agree(1e-4, [](Problem& p) { return p.delta_rule(); })) failed = "the delta rule";
    if (!agree(1e-5, [](Problem& p) { return p.norm(); })) failed = "norm";
    if (!agree(1e-4, [](Problem& p) { return p.attention(true); })) failed = "float32 attention";
    if (!agree(1e-3, [](Problem& p) { return p.attention(false); })) failed = "int16 attention";
    if (failed) return std::string(failed) + " differs from the portable kernel in round " + std::to_string(round);
  }
  return "";
}

}  // namespace glisk
