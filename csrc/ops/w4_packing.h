// Packs a file's 4-bit codes.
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

// Packs one row as column `column`, and returns its scale.
float pack_w4_column(const Weights& w, const Packing& layout, int column, const float* row) {
  const float* codes = row;
  const float* factors = row + w.inputs;
  const int blocks = w.inputs / kBlock;
  const int kinds = w.code_factors();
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
