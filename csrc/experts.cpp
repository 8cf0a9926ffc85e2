#include "experts.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

namespace glisk {
namespace {

constexpr int kRowsATask = 4;

struct Choice {
  int expert, row;
  float weight;
};

template <class Body>
void for_rows(Pool& pool, int rows, const Body& body) {
  const auto task = [&](int index) {
    for (int row = index * kRowsATask; row < std::min(rows, (index + 1) * kRowsATask); row++) {
      body(row);
    }
  };
  const auto run = [](const void* context, int index, int) {
    (*static_cast<decltype(task)*>(context))(index);
  };
  run_tasks(pool, ceil_div(rows, kRowsATask), run, &task);
}

// Writes a row's `top_k` choices. Of equals, the first is chosen.
void route(const Mixture& mixture, const float* logits, int row, Choice* choices) {
  const int count = int(mixture.experts.size());
  const double largest = *std::max_element(logits, logits + count);
  std::vector<double> chances(count), scores(count);
  for (int i = 0; i < count; i++) {
    chances[i] = std::exp(logits[i] - largest);
  }
  const double total = std::accumulate(chances.begin(), chances.end(), 0.0);
  for (int i = 0; i < count; i++) {
    const double score = chances[i] / total + mixture.experts[i].bias;
    scores[i] = std::isnan(score) ? 0 : score;
  }
  double chosen_total = 0;
  for (int k = 0; k < mixture.top_k; k++) {
    const int best = int(std::max_element(scores.begin(), scores.end()) - scores.begin());
    scores[best] = -HUGE_VAL;
    choices[k] = {best, row, 0};
    chosen_total += chances[best];
  }
  for (int k = 0; k < mixture.top_k; k++) {
    const int expert = choices[k].expert;
    const double weight = chances[expert] / std::max(chosen_total, 1e-12 * total);
    choices[k].weight = float(weight) * mixture.experts[expert].gain;
  }
}

// Returns every row's choices, by expert. So a row's sum has one order, whatever its batch.
std::vector<Choice> route_all(Pool& pool, const Mixture& mixture, const Matrix& logits) {
  std::vector<Choice> choices(size_t(logits.rows) * mixture.top_k);
  for_rows(pool, logits.rows, [&](int row) {
    route(mixture, logits.row(row), row, &choices[size_t(row) * mixture.top_k]);
  });
  std::stable_sort(choices.begin(), choices.end(),
                   [](const Choice& a, const Choice& b) { return a.expert < b.expert; });
  return choices;
}

}  // namespace

void add_experts(Pool& pool, const KernelSet& set, const Mixture& mixture, const Matrix& x,
                 const Matrix& logits, const Matrix& out) {
  const std::vector<Choice> choices = route_all(pool, mixture, logits);
  const int width = x.columns;
  const int inner = mixture.experts[0].down.inputs;
  const std::unique_ptr<float[]> memory(new float[size_t(x.rows) * (width + inner)]);
  for (auto first = choices.begin(); first != choices.end();) {
    const auto end = std::find_if(
        first, choices.end(), [&](const Choice& choice) { return choice.expert != first->expert; });
    const Expert& expert = mixture.experts[first->expert];
    const Weights next = end == choices.end() ? Weights{} : mixture.experts[end->expert].gate_up;
    const int count = int(end - first);
    const Matrix rows{memory.get(), count, width, width};
    const Matrix hidden{rows.row(count), count, inner, inner};
    for_rows(pool, count, [&](int i) { std::copy_n(x.row(first[i].row), width, rows.row(i)); });
    set.linear(pool, {rows, hidden, expert.gate_up, {}, mixture.activation, false, expert.down});
    set.linear(pool, {hidden, rows, expert.down, {}, Activation::Identity, false, next});
    for_rows(pool, count, [&](int i) {
      const float weight = first[i].weight;
      const float* __restrict result = rows.row(i);
      float* __restrict sum = out.row(first[i].row);
      for (int column = 0; column < width; column++) {
        sum[column] += result[column] * weight;
      }
    });
    first = end;
  }
}

}  // namespace glisk
