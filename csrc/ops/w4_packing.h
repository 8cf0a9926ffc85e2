// Quantises and packs four-bit weights.
//
// A weight is scale * (code - 8), or with minimums scale * code - minimum, for each block of 32
// inputs. A panel is a run of groups of two blocks. A group holds each block's codes as four steps,
// in which a byte has input k in its low half and k + 16 in its high half. Then comes a word per
// column with both blocks' scales as int16, in units of the column's own scale, and then the
// minimums likewise.
#pragma once

#include "packing.h"

namespace glisk {
namespace {

// Replaces a block's values by their codes, and returns its scale. The extreme value takes the end
// of the range that reaches -8. Trying nearby scales lowers the squared error by about a tenth.
float quantise_w4_block(float* x) {
  float extreme = 0;
  for (int i = 0; i < kBlock; i++) {
    if (__builtin_fabsf(x[i]) > __builtin_fabsf(extreme)) {
      extreme = x[i];
    }
  }
  if (__builtin_fabsf(extreme) < kTiny) {
    extreme = kTiny;
  }
  // Scales a vector of the values, rounds them, and clamps them to [-8, 7].
  auto levels = [&](int i, float inverse) {
    vf negated = kRounder - (load(x + i) * inverse + kRounder);
    return vmax(-vmax(negated, splat(-7)), splat(-8));
  };
  float best = -1;
  float best_inverse = 0;
  float scale = 0;
  for (float reach = 7; reach < 9.1f; reach += 0.25f) {
    float inverse = -reach / extreme;
    vf products{};
    vf squares{};
    for (int i = 0; i < kBlock; i += kLanes) {
      vf level = levels(i, inverse);
      products = fmadd(level, load(x + i), products);
      squares = fmadd(level, level, squares);
    }
    float product = sum_lanes(products);
    float fitted = product / max(sum_lanes(squares), 1.f);
    if (product * fitted > best) {
      best = product * fitted;
      best_inverse = inverse;
      scale = fitted;
    }
  }
  for (int i = 0; i < kBlock; i += kLanes) {
    store(x + i, levels(i, best_inverse) + 8.f);
  }
  return scale;
}

// Packs one row as column `column`, and returns its scale. `balance` is the weights' side of it.
// `scratch` has room for 2 * depth floats.
float pack_w4_column(const Weights& w, const Packing& layout, int column, const float* row,
                     const float* balance, float* scratch) {
  const float* codes = row;
  const float* factors = row + w.inputs;
  int blocks = w.inputs / kBlock;
  const int kinds = w.recipe == Recipe::CodesWithMinimums ? 2 : 1;
  if (w.recipe == Recipe::W4A8) {
    row = padded(row, w.inputs, layout.depth, Norm{}, scratch);
    rotate_groups(balanced(row, balance, layout.depth, scratch), layout.depth, scratch);
    codes = scratch;
    factors = scratch + layout.depth;
    blocks = layout.depth / kBlock;
    for (int block = 0; block < blocks; block++) {
      scratch[layout.depth + block] = quantise_w4_block(scratch + block * kBlock);
    }
  }
  float unit = kTiny;
  for (int i = 0; i < kinds * blocks; i++) {
    unit = max(unit, __builtin_fabsf(factors[i]) / 32767);
  }
  char* panel = w.data + column / kPanel * layout.panel_bytes + column % kPanel * kWordBytes;
  for (int block = 0; block < blocks; block++, codes += kBlock) {
    char* group = panel + block / 2 * layout.group_bytes;
    for (int k = 0; k < kBlock / 2; k++) {
      group[block % 2 * kBlockCodeBytes + k / kWordBytes * kStepBytes + k % kWordBytes] =
          char((int(codes[k]) & 15) | int(codes[k + 16]) << 4);
    }
    for (int kind = 0; kind < kinds; kind++) {
      store(group + 2 * kBlockCodeBytes + kind * kStepBytes + block % 2 * 2,
            int16_t(factors[kind * blocks + block] / unit + kRounder - kRounder));
    }
  }
  return unit / 65536;  // The product reads each int16 as the upper half of a word.
}

}  // namespace
}  // namespace glisk
