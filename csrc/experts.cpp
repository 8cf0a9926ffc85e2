#include "experts.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
#include <memory>
#include <numeric>

namespace glisk {
namespace {

constexpr int kRowsPerTask = 4;

struct Choice {
  int expert, row;
  float weight;
};

template <class Body>
void for_rows(Pool& pool, int rows, const Body& body) {
  const auto task = [&](int index) {
    for (int row = index * kRowsPerTask; row < std::min(rows, (index + 1) * kRowsPerTask); row++) {
      body(row);
    }
  };
  const auto run = [](const void* context, int index, int) {
    (*static_cast<decltype(task)*>(context))(index);
  };
  run_tasks(pool, ceil_div(rows, kRowsPerTask), run, &task);
}

// Returns the index of the best score, the first of equals, and masks that score out.
int take_best(std::vector<double>& scores) {
  const auto best = std::max_element(scores.begin(), scores.end());
  *best = -HUGE_VAL;
  return int(best - scores.begin());
}

// Masks the experts outside the best groups. A group's score is the sum of its two best.
void keep_best_groups(const Routing& routing, std::vector<double>& scores) {
  const int size = int(scores.size()) / routing.groups;
  std::vector<double> group_scores;
  for (auto first = scores.begin(); first != scores.end(); first += size) {
    double best[2] = {};
    std::partial_sort_copy(first, first + size, best, best + 2, std::greater<>());
    group_scores.push_back(best[0] + best[1]);
  }
  std::vector<double> kept(scores.size(), -DBL_MAX);
  for (int k = 0; k < routing.top_groups; k++) {
    const int first = take_best(group_scores) * size;
    std::copy_n(&scores[first], size, &kept[first]);
  }
  scores = std::move(kept);
}

// Writes a row's `top_k` choices.
void route(const MoeLayer& moe, const float* logits, int row, Choice* choices) {
  const Routing& routing = moe.routing;
  const int count = int(moe.experts.size());
  const double max_logit = *std::max_element(logits, logits + count);
  std::vector<double> probs(count), scores(count);
  for (int i = 0; i < count; i++) {
    const double logit = logits[i];
    probs[i] = routing.sigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit - max_logit);
  }
  const double total = routing.sigmoid ? 1 : std::accumulate(probs.begin(), probs.end(), 0.0);
  for (int i = 0; i < count; i++) {
    const double score = probs[i] / total + moe.experts[i].bias;
    scores[i] = std::isnan(score) ? 0 : score;
  }
  if (routing.top_groups < routing.groups) {
    keep_best_groups(routing, scores);
  }
  double chosen_total = 0;
  for (int k = 0; k < moe.top_k; k++) {
    const int best = take_best(scores);
    choices[k] = {best, row, 0};
    chosen_total += probs[best];
  }
  const double divisor = routing.normalises ? std::max(chosen_total, 1e-12 * total) : total;
  for (int k = 0; k < moe.top_k; k++) {
    const int expert = choices[k].expert;
    choices[k].weight = float(probs[expert] / divisor) * moe.experts[expert].gain;
  }
}

// Returns all choices sorted by expert, so that a row's sum has one order in any batch.
std::vector<Choice> route_all(Pool& pool, const MoeLayer& moe, const Matrix& logits) {
  std::vector<Choice> choices(size_t(logits.rows) * moe.top_k);
  for_rows(pool, logits.rows,
           [&](int row) { route(moe, logits.row(row), row, &choices[size_t(row) * moe.top_k]); });
  std::stable_sort(choices.begin(), choices.end(),
                   [](const Choice& a, const Choice& b) { return a.expert < b.expert; });
  return choices;
}

}  // namespace

void add_experts(Pool& pool, const KernelSet& set, const MoeLayer& moe, const Matrix& x,
                 const Matrix& logits, const Matrix& out) {
  const std::vector<Choice> choices = route_all(pool, moe, logits);
  const bool scales_input = moe.routing.scales_input;
  const int width = x.columns;
  const int inner = moe.experts[0].down.inputs;
  const std::unique_ptr<float[]> memory(new float[size_t(x.rows) * (width + inner)]);
  for (auto first = choices.begin(); first != choices.end();) {
    const auto end = std::find_if(
        first, choices.end(), [&](const Choice& choice) { return choice.expert != first->expert; });
    const Expert& expert = moe.experts[first->expert];
    const Weights next = end == choices.end() ? Weights{} : moe.experts[end->expert].gate_up;
    const int count = int(end - first);
    const Matrix rows{memory.get(), count, width, width};
    const Matrix hidden{rows.row(count), count, inner, inner};
    for_rows(pool, count, [&](int i) {
      const float weight = scales_input ? first[i].weight : 1;
      const float* input = x.row(first[i].row);
      std::transform(input, input + width, rows.row(i), [weight](float v) { return v * weight; });
    });
    set.linear(pool, {rows, hidden, expert.gate_up, {}, moe.activation, false, expert.down});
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
