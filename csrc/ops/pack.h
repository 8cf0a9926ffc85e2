// Quantises and packs a layer's weights.
#pragma once

#include "narrow_weights.h"
#include "operands.h"
#include "w4_packing.h"

namespace glisk {
namespace {

// Returns x / scale, rounded to the values that a byte's high bits can hold.
GLISK_INLINE vf round_weights(vf x, float scale, int bits) {
  const float step = 256 >> bits;
  const vf levels = fmadd(x, splat(1 / (scale * step)), splat(kRounder)) - kRounder;
  return vmin(vmax(levels * step, splat(-128)), splat(128 - step));
}

// Returns the scale, at least `smallest` in size, with which few bits lose least of a rotated row.
// It clips the largest values. Its sign chooses the side that gets the level -128.
float fit_scale(const float* x, int depth, int bits, float smallest) {
  const float unclipped = abs_max(x, depth) / (128 - (256 >> bits));
  float best_scale = unclipped;
  float best_error = kInfinity;
  for (float share = 1; share > 0.55f; share *= 0.95f) {
    const float size = max(share * unclipped, smallest);
    const float scales[] = {size, -size};
    for (float scale : scales) {
      vf squares{};
      for (int i = 0; i < depth; i += kLanes) {
        const vf error = load(x + i) * (1 / scale) - round_weights(load(x + i), scale, bits);
        squares = fmadd(error, error, squares);
      }
      const float error = __builtin_sqrtf(sum_lanes(squares)) * size;
      if (error < best_error) {
        best_error = error;
        best_scale = scale;
      }
    }
  }
  return best_scale;
}

// Writes a row's values into its column of a panel, in runs of RunBytes.
template <int RunBytes>
void write_column(const Weights& w, const Packing& layout, int column, const void* values) {
  char* to = w.data + column / kPanel * layout.panel_bytes + column % kPanel * RunBytes;
  for (size_t at = 0; at < layout.panel_bytes / kPanel; at += RunBytes) {
    __builtin_memcpy(to + at * kPanel, static_cast<const char*>(values) + at, RunBytes);
  }
}

// Packs a rotated row as column `column`, and returns its scale. The row is overwritten.
template <class Operands, int RunBytes>
float pack_bytes(const Weights& w, const Packing& layout, int column, float* row) {
  const int depth = layout.depth;
  const float smallest = Operands::min_weight_scale(row, depth, layout.bits);
  const float scale = layout.bits == 8 ? max(smallest, abs_max(row, depth) / 127)
                                       : fit_scale(row, depth, layout.bits, smallest);
  for (int i = 0; i < depth; i += kLanes) {
    store(row + i, round_weights(load(row + i), scale, layout.bits));
  }
  auto* bytes = reinterpret_cast<char*>(row);  // Each byte lands on floats already read.
  const int32_t compensation = Operands::write_weights(row, depth, bytes);
  store(w.data + layout.compensation + kWordBytes * size_t(column), compensation);
  if (layout.bits < 8) {
    (layout.bits == 5 ? narrow_column<5> : narrow_column<6>)(bytes, depth);
  }
  write_column<RunBytes>(w, layout, column, bytes);
  return scale;
}

// Packs one output's weights as column `column`, and returns its scale. `factors` are the weights'
// side of the balance. `scratch` has room for 2 * depth floats.
template <class ByteOperands>
float pack_column(const Weights& w, const Packing& layout, int column, const float* row,
                  const float* factors, float* scratch) {
  if (layout.group_bytes) {
    return pack_w4_column(w, layout, column, row);
  }
  const int depth = layout.depth;
  row = padded(row, w.inputs, depth, Norm{}, scratch);
  if (w.recipe == Recipe::Float) {
    write_column<kWordBytes>(w, layout, column, row);
    return 1;
  }
  float* rotated = rotate_row(row, depth, factors, floats_at(w, layout.hartley_entries), scratch);
  if (w.recipe == Recipe::W8A14) {
    return pack_bytes<A8Operands, 2>(w, layout, column, rotated);
  }
  if (w.recipe == Recipe::W8A8) {
    return pack_bytes<ByteOperands, kInterleave>(w, layout, column, rotated);
  }
  return pack_bytes<ByteOperands, kWordBytes>(w, layout, column, rotated);
}

// Stores the activations' input factors in the packed layer, and writes the weights' own to `own`.
void write_factors(const Weights& w, const Packing& layout, const float* balance, float* own) {
  for (int i = 0; i < layout.depth; i++) {
    const float factor = balance && i < w.inputs ? balance[i] : 1;
    const float sign = input_sign(i);
    floats_at(w, layout.factors)[i] = sign * factor;
    own[i] = sign / factor;
  }
}

template <class ByteOperands>
void pack_rows(Pool& pool, const PackCall& call) {
  const Weights& w = call.weights;
  const Packing layout(w);
  float* scratch = thread_floats(pool, 2 * size_t(layout.depth));
  auto* factors = reinterpret_cast<float*>(shared_scratch(pool, kWordBytes * size_t(layout.depth)));
  if (layout.bits) {
    write_factors(w, layout, call.balance, factors);
    write_hartley_entries(hartley_order(layout.depth), floats_at(w, layout.hartley_entries));
  }
  parallel_rows(pool, call.rows.rows, w.inputs, [&](int row, int thread) {
    const int output = (call.first + row) % w.outputs;
    const int up = (call.first + row) / w.outputs;  // 0 for a gate's row, and 1 in the up half.
    // Gate and up panels alternate, so that one tile holds both factors of its outputs.
    const int column = w.gated ? (output / kPanel * 2 + up) * kPanel + output % kPanel : output;
    const float* values = call.rows.row(row);
    float* own = scratch + size_t(thread) * 2 * layout.depth;
    floats_at(w, layout.scales)[column] =
        pack_column<ByteOperands>(w, layout, column, values, factors, own);
    if (call.bias) {
      floats_at(w, layout.biases)[column] = call.bias[row];
    }
  });
}

size_t packed_bytes(const Weights& w) { return Packing(w).bytes; }

}  // namespace
}  // namespace glisk
