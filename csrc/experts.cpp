#include "experts.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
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

// Returns the index of the best score, and takes it out of the running. Of equals it is the first.
int take_best(std::vector<double>& scores) {
  const auto best = std::max_element(scores.begin(), scores.end());
  *best = -HUGE_VAL;
  return int(best - scores.begin());
}

// Puts the experts outside the best groups last. A group counts for the sum of its two best.
void keep_best_groups(const Routing& routing, std::vector<double>& scores) {
  const int size = int(scores.size()) / routing.groups;
  std::vector<double> merits;
  for (auto first = scores.begin(); first != scores.end(); first += size) {
    double best[2] = {};
    std::partial_sort_copy(first, first + size, best, best + 2, std::greater<>());
    merits.push_back(best[0] + best[1]);
  }
  std::vector<double> kept(scores.size(), -DBL_MAX);
  for (int k = 0; k < routing.top_groups; k++) {
    const int first = take_best(merits) * size;
    std::copy_n(&scores[first], size, &kept[first]);
  }
  scores = std::move(kept);
}

// Writes a row's `top_k` choices.
void route(const Mixture& mixture, const float* logits, int row, Choice* choices) {
  const Routing& routing = mixture.routing;
  const int count = int(mixture.experts.size());
  const double largest = *std::max_element(logits, logits + count);
  std::vector<double> chances(count), scores(count);
  for (int i = 0; i < count; i++) {
    const double logit = logits[i];
    chances[i] = routing.sigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit - largest);
  }
  const double total = routing.sigmoid ? 1 : std::accumulate(chances.begin(), chances.end(), 0.0);
  for (int i = 0; i < count; i++) {
    const double score = chances[i] / total + mixture.experts[i].bias;
    scores[i] = std::isnan(score) ? 0 : score;
  }
  if (routing.top_groups < routing.groups) {
    keep_best_groups(routing, scores);
  }
  double chosen_total = 0;
  for (int k = 0; k < mixture.top_k; k++) {
    const int best = take_best(scores);
    choices[k] = {best, row, 0};
    chosen_total += chances[best];
  }
  const double divisor = routing.normalises ? std::max(chosen_total, 1e-12 * total) : total;
  for (int k = 0; k < mixture.top_k; k++) {
    const int expert = choices[k].expert;
    choices[k].weight = float(chances[expert] / divisor) * mixture.experts[expert].gain;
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
  const bool scales_input = mixture.routing.scales_input;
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
    for_rows(pool, count, [&](int i) {
      const float weight = scales_input ? first[i].weight : 1;
      const float* input = x.row(first[i].row);
      std::transform(input, input + width, rows.row(i), [weight](float v) { return v * weight; });
    });
    set.linear(pool, {rows, hidden, expert.gate_up, {}, mixture.activation, false, expert.down});
    set.linear(pool, {hidden, rows, expert.down, {}, Activation::Identity, false, next});
    for_rows(pool, count, [&](int i) {
      const float weight = scales_input ? 1 : first[i].weight;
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
