// Launches step 7, whose kernel has a file of its own so that Python can take it too.
#include "7_attention.hpp"

#include <numbers>

#include "support.hpp"

using namespace tutorial;

constexpr int kHeads = 2;
constexpr int kTokens = 300;

/// Returns a function that gives the elements of the result, whose rows are head after head.
static auto causal_attention(const Array& q, const Array& k, const Array& v, double scale) {
  return [=, score = product(q, k), values = v.download(), weights = std::vector<double>()](int row, int col) mutable {
    const int first = row / kTokens * kTokens;
    if (col == 0) {
      weights.clear();
      for (int key = first; key <= row; ++key) weights.push_back(std::exp(scale * score(row, key)));
    }
    double sum = 0;
    double total = 0;
    for (int key = first; key <= row; ++key) {
      sum += weights[key - first] * values(key, col);
      total += weights[key - first];
    }
    return sum / total;
  };
}

int main() {
  return run_step([] {
    const Array q = random_array(kHeads * kTokens, 128);
    const Array k = random_array(q.rows, 128);
    const Array v = random_array(q.rows, 128);
    const Array out{q.rows, 128};
    // The second scale spreads the scores so far that the kernel has to raise its tops.
    for (const float scale : {0.125F, 8.0F}) {
      launch<CausalAttention>(kernel_device(), {.blocks = 3},
                              {q.argument(kHeads), k.argument(kHeads), v.argument(kHeads), out.argument(kHeads),
                               scale * std::numbers::log2e_v<float>});
      check(out, causal_attention(q, k, v, scale), kAsBf16Rounds);
    }
  });
}
