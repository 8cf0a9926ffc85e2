// Gated DeltaNet (arXiv 2412.06464).
//
// Tokens go through the recurrence one at a time. At a 2B model's size that is under a tenth of
// prefill, and unlike the chunked form it gives the same bits however a sequence is cut.
#pragma once

#include "norm.h"

namespace glisk {
namespace {

struct Delta {
  const DeltaCall& call;
  const DeltaLayer& layer = call.layer;
  const int channels = layer.channels();
  const int past = layer.kernel_size - 1;  // Earlier tokens that the convolution reads.

  float* state(int slot) const { return call.states.row(slot); }

  // Returns the convolution's input at token t of a run. A negative t reads the state's history,
  // which is null if the run has no source.
  const float* input(const StateRun& run, int t) const {
    if (t >= 0) {
      return call.x.row(run.first + t);
    }
    return run.source < 0 ? nullptr : state(run.source) + (past + t) * channels;
  }

  // Writes a token's queries, keys and values. Each query and key head is L2-normalised.
  void convolve(const StateRun& run, int t, float* to) const {
    zero_floats(to, channels);
    for (int tap = 0; tap <= past; tap++) {
      if (const float* x = input(run, t - past + tap)) {
        for (int i = 0; i < channels; i += kLanes) {
          store(to + i,
                fmadd(load(x + i), load(layer.convolution + tap * channels + i), load(to + i)));
        }
      }
    }
    for (int i = 0; i < channels; i += kLanes) {
      store(to + i, activate<Activation::Silu>(load(to + i)));
    }
    for (int head = 0; head < 2 * layer.key_heads; head++, to += layer.key_size) {
      float squares = sum_over(to, layer.key_size, [](auto v) { return v * v; }) + 1e-6f;
      float scale =
          1 / __builtin_sqrtf(head < layer.key_heads ? squares * layer.key_size : squares);
      for (int i = 0; i < layer.key_size; i += kLanes) {
        store(to + i, load(to + i) * scale);
      }
    }
  }

  // Copies the run's last inputs into its new state.
  void save_history(const StateRun& run) const {
    for (int i = 0; i < past; i++) {
      float* to = state(run.target) + i * channels;
      if (const float* x = input(run, run.tokens - past + i)) {
        copy_floats(to, x, channels);
      } else {
        zero_floats(to, channels);
      }
    }
  }

  // Runs one token of one head, on one panel of its state: [key_size][kPanel]. `to` may be `from`.
  void step(const float* from, float* to, const float* q, const float* k, const float* v,
            float decay, float beta, float* out) const {
    constexpr int kSums = 4;  // Independent sums, which hide the latency of fmadd.
    vf recalled[kSums][kPanelVectors] = {};
    vf read[kSums][kPanelVectors] = {};
    vf change[kPanelVectors];
    for (int i = 0; i < layer.key_size; i += kSums) {
      GLISK_UNROLL
      for (int j = 0; j < kSums; j++) {
        GLISK_UNROLL
        for (int c = 0; c < kPanelVectors; c++) {
          recalled[j][c] =
              fmadd(load(from + (i + j) * kPanel + c * kLanes), splat(k[i + j]), recalled[j][c]);
        }
      }
    }
    for (int c = 0; c < kPanelVectors; c++) {
      vf total = recalled[0][c] + recalled[1][c] + recalled[2][c] + recalled[3][c];
      change[c] = (load(v + c * kLanes) - total * decay) * beta;
    }
    for (int i = 0; i < layer.key_size; i += kSums) {
      GLISK_UNROLL
      for (int j = 0; j < kSums; j++) {
        GLISK_UNROLL
        for (int c = 0; c < kPanelVectors; c++) {
          vf next =
              fmadd(splat(k[i + j]), change[c], load(from + (i + j) * kPanel + c * kLanes) * decay);
          store(to + (i + j) * kPanel + c * kLanes, next);
          read[j][c] = fmadd(next, splat(q[i + j]), read[j][c]);
        }
      }
    }
    for (int c = 0; c < kPanelVectors; c++) {
      store(out + c * kLanes, read[0][c] + read[1][c] + read[2][c] + read[3][c]);
    }
  }

  // Takes one value head through a run's tokens. `mixed` is what `convolve` wrote.
  void recur(const StateRun& run, int head, const float* mixed) const {
    const int size = layer.value_size;
    const int keys = layer.key_heads * layer.key_size;
    const int values = layer.value_heads * size;
    const int key_head = head / (layer.value_heads / layer.key_heads);
    const int offset = past * channels + head * layer.key_size * size;
    float* to = state(run.target) + offset;
    if (run.source < 0) {
      zero_floats(to, layer.key_size * size);
    }
    const float* before = run.source < 0 ? to : state(run.source) + offset;
    for (int token = run.first; token < run.first + run.tokens; token++) {
      const float* from = token == run.first ? before : to;
      const float* row = mixed + size_t(token) * channels;
      const float* gates = call.x.row(token) + channels;
      const float* q = row + key_head * layer.key_size;
      const float* v = row + 2 * keys + head * size;
      const float beta = 1 / (1 + __builtin_expf(-gates[values + head]));
      const float dt = gates[values + layer.value_heads + head] + layer.biases[head];
      const float softplus = dt > 20 ? dt : __builtin_log1pf(__builtin_expf(dt));
      const float decay = __builtin_expf(-layer.rates[head] * softplus);
      float* out = call.out.row(token) + head * size;
      for (int c = 0; c < size; c += kPanel) {
        step(from + c * layer.key_size, to + c * layer.key_size, q, q + keys, v + c, decay, beta,
             out + c);
      }
      normalise(out, size, layer.norm, out);
      for (int c = 0; c < size; c += kLanes) {
        store(out + c, load(out + c) * activate<Activation::Silu>(load(gates + head * size + c)));
      }
    }
  }
};

void delta_rule(Pool& pool, const DeltaCall& call) {
  const Delta delta{call};
  auto* mixed = reinterpret_cast<float*>(
      shared_scratch(pool, kWordBytes * size_t(call.x.rows) * delta.channels));
  parallel_rows(pool, call.x.rows, delta.channels, [&](int token, int) {
    const StateRun* run = call.runs;
    while (token >= run->first + run->tokens) {
      run++;
    }
    delta.convolve(*run, token - run->first, mixed + size_t(token) * delta.channels);
    if (token == run->first) {
      delta.save_history(*run);
    }
  });
  const int heads = call.layer.value_heads;
  parallel_for(pool, call.run_count * heads, [&](int task, int) {
    delta.recur(call.runs[task % call.run_count], task / call.run_count, mixed);
  });
}

}  // namespace
}  // namespace glisk
