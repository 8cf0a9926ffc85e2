// Attention with relative positions, as in Transformer-XL and conformers, in floats.
//
// A score is query . key + (query + bias) . position[the query's index less the key's]. A task is
// one head of one sequence. It packs the three operands into panels, and takes its queries through
// them a register tile at a time.
#pragma once

#include "functions.h"
#include "tile.h"

namespace glisk {
namespace {

struct RelativeAttention {
  static constexpr int kTileColumns = kTilePanels * kPanel;

  const RelativeAttendCall& call;
  const int size;       // Of a head.
  const int tokens;     // Of the sequence.
  const int distances;  // From tokens - 1 down to its negative.
  float *keys, *positions, *values;
  float *queries, *scores, *by_distance, *results;  // kTileRows rows of each.
  size_t floats = 0;                                // That all of these take.

  RelativeAttention(const RelativeAttendCall& c, int count, float* memory)
      : call(c), size(c.out.columns / c.heads), tokens(count), distances(2 * count - 1) {
    auto take = [&](size_t wanted) {
      floats += round_up(wanted, kPanel);
      return memory + floats - round_up(wanted, kPanel);
    };
    keys = take(size_t(padded(tokens)) * size);
    positions = take(size_t(padded(distances)) * size);
    values = take(size_t(padded(size)) * tokens);
    queries = take(kTileRows * size);
    scores = take(kTileRows * padded(tokens));
    by_distance = take(kTileRows * padded(distances));
    results = take(kTileRows * padded(size));
  }

  static int padded(int columns) { return round_up(columns, kTileColumns); }

  // Writes value(column, step) as panels, with zeros after the last column.
  template <class Value>
  static void pack(float* to, int columns, int steps, const Value& value) {
    for (int first = 0; first < padded(columns); first += kPanel) {
      const int count = min(kPanel, columns - first);
      for (int step = 0; step < steps; step++, to += kPanel) {
        for (int c = 0; c < kPanel; c++) {
          to[c] = c < count ? value(first + c, step) : 0;
        }
      }
    }
  }

  // Multiplies kTileRows rows by the panels that have columns [begin, end) of `columns`.
  static void multiply(const float* rows, int stride, const float* packed, int steps, int begin,
                       int end, float* out, int columns) {
    for (int first = begin / kTileColumns * kTileColumns; first < end; first += kTileColumns) {
      const char* panels[kTilePanels];
      for (int p = 0; p < kTilePanels; p++) {
        panels[p] = reinterpret_cast<const char*>(packed + size_t(first + p * kPanel) * steps);
      }
      Tile<kTileRows, kTilePanels> tile{};
      tile.add_steps<FloatOp>(reinterpret_cast<const char*>(rows), kWordBytes * stride, panels,
                              steps);
      tile.each([&](vi sum, int r, int c) { store(out + r * padded(columns) + first + c, sum); });
    }
  }

  // Turns a row's scores into weights, and returns their sum.
  float softmax(float* row, const float* position_scores) const {
    for (int i = 0; i < tokens; i++) {
      row[i] += position_scores[i];
    }
    for (int i = tokens; i < padded(tokens); i++) {
      row[i] = -kInfinity;
    }
    vf largest = splat(-kInfinity);
    for (int i = 0; i < tokens; i += kLanes) {
      largest = vmax(largest, load(row + i));
    }
    const float most = max_lanes(largest);
    const float gain = kLog2E / __builtin_sqrtf(size);
    vf total{};
    for (int i = 0; i < tokens; i += kLanes) {
      const vf weights = vexp2((load(row + i) - most) * gain);
      store(row + i, weights);
      total += weights;
    }
    return sum_lanes(total);
  }

  // Attends from the queries of one register tile. `qkv` and `out` have the head's first column.
  void attend_rows(int first, const Matrix& qkv, const float* bias, const Matrix& out) const {
    const int count = min(kTileRows, tokens - first);
    for (int r = 0; r < kTileRows; r++) {
      copy_floats(queries + r * size, qkv.row(first + min(r, count - 1)), size);
    }
    multiply(queries, size, keys, size, 0, tokens, scores, tokens);
    for (int r = 0; r < kTileRows; r++) {
      for (int i = 0; i < size; i++) {
        queries[r * size + i] += bias[i];
      }
    }
    // Query i has its first key at distance i, which is column tokens - 1 - i.
    multiply(queries, size, positions, size, tokens - first - count, distances - first, by_distance,
             distances);
    float totals[kTileRows];
    for (int r = 0; r < count; r++) {
      const float* own = by_distance + r * padded(distances) + tokens - 1 - first - r;
      totals[r] = softmax(scores + r * padded(tokens), own);
    }
    multiply(scores, padded(tokens), values, tokens, 0, size, results, size);
    for (int r = 0; r < count; r++) {
      for (int i = 0; i < size; i++) {
        out.row(first + r)[i] = results[r * padded(size) + i] / totals[r];
      }
    }
  }

  void run(int first_row, int head) const {
    const int width = call.out.columns;
    Matrix qkv = call.qkv.rows_from(first_row, tokens);
    Matrix out = call.out.rows_from(first_row, tokens);
    Matrix table = call.positions.rows_from(call.positions.rows / 2 + 1 - tokens, distances);
    qkv.data += head * size;
    out.data += head * size;
    table.data += head * size;
    pack(keys, tokens, size, [&](int token, int i) { return qkv.row(token)[width + i]; });
    pack(values, size, tokens, [&](int i, int token) { return qkv.row(token)[2 * width + i]; });
    pack(positions, distances, size, [&](int distance, int i) { return table.row(distance)[i]; });
    for (int first = 0; first < tokens; first += kTileRows) {
      attend_rows(first, qkv, call.biases + head * size, out);
    }
  }
};

void attend_relative(Pool& pool, const RelativeAttendCall& call) {
  const size_t floats = RelativeAttention(call, call.positions.rows / 2 + 1, nullptr).floats;
  float* scratch = thread_floats(pool, floats);
  parallel_for(pool, call.sequences * call.heads, [&](int task, int thread) {
    const int32_t* start = call.starts + task % call.sequences;
    RelativeAttention(call, start[1] - start[0], scratch + thread * floats)
        .run(start[0], task / call.sequences);
  });
}

}  // namespace
}  // namespace glisk
