#include "cli/verify.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "cli/inputs.hpp"
#include "cli/storage.hpp"
#include "op/verifier.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail::cli {
namespace {

/// The reference's cost, in multiply-adds. A short K counts for more, which bounds the sample's memory too.
bool is_cheap(std::int64_t matrices, std::int64_t rows, std::int64_t cols, std::int64_t k) {
  constexpr double kBudget = 0x1p29;
  constexpr std::int64_t kCostOfAnInput = 8;
  constexpr std::int64_t kShortestK = 64;
  const auto cost_of_a_step = static_cast<double>(rows * cols + kCostOfAnInput * (rows + cols));
  return static_cast<double>(matrices) * cost_of_a_step * static_cast<double>(std::max(k, kShortestK)) <= kBudget;
}

/// `count` values along K from `first` on, for each of these rows of the matrix that starts at `top_row`.
template <class ValueAt>
std::vector<float> gather(std::int64_t top_row, const std::vector<std::int64_t>& rows, std::int64_t first,
                          std::int64_t count, const ValueAt& value_at) {
  std::vector<float> values;
  values.reserve(rows.size() * count);
  for (const std::int64_t row : rows) {
    for (std::int64_t col = first; col < first + count; ++col) values.push_back(value_at(top_row + row, col));
  }
  return values;
}

/// K goes in pieces, as even one row of it may be too long for the host.
std::vector<double> sampled_product(const ProblemOptions& problem, const Sample& sample, std::int64_t matrix) {
  constexpr std::int64_t kPiece = 1 << 16;
  const Inputs inputs(problem);
  std::vector<double> sums(sample.rows.size() * sample.cols.size());
  for (std::int64_t first = 0; first < problem.k; first += kPiece) {
    const std::int64_t count = std::min(kPiece, problem.k - first);
    const std::vector<double> part = reference_linear(
        gather(matrix * problem.m, sample.rows, first, count, std::bind_front(&Inputs::activation_value, &inputs)),
        gather(matrix * problem.n, sample.cols, first, count, std::bind_front(&Inputs::weight_value, &inputs)), {},
        std::ssize(sample.rows), std::ssize(sample.cols), count);
    std::ranges::transform(sums, part, sums.begin(), std::plus());
  }
  return sums;
}

/// Before the activation.
std::vector<double> linear_values(const ProblemOptions& problem, const Sample& sample) {
  const Inputs inputs(problem);
  std::vector<double> values;
  for (const std::int64_t matrix : sample.matrices) {
    const std::vector<double> sums = sampled_product(problem, sample, matrix);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const std::int64_t row = matrix * problem.m + sample.rows[i / sample.cols.size()];
      const std::int64_t col = sample.cols[i % sample.cols.size()];
      const double old = problem.beta == 0 ? 0 : inputs.old_c_value(row * problem.n + col);
      const double bias = problem.bias ? inputs.bias_value(col) : 0;
      values.push_back(problem.alpha * sums[i] + problem.beta * old + bias);
    }
  }
  return values;
}

std::vector<double> expected_values(const ProblemOptions& problem, Sample sample) {
  std::vector<double> values = linear_values(problem, sample);
  for (double& value : values) value = op::activated(problem.activation, value);
  if (!is_gated(problem)) return values;
  for (std::int64_t& col : sample.cols) col += columns_of_c(problem);
  std::ranges::transform(values, linear_values(problem, sample), values.begin(), std::multiplies());
  return values;
}

struct SampledElement {
  std::int64_t offset = 0;  ///< in C's memory
  std::size_t index = 0;    ///< in expected_values
};

/// The sample's elements in the order of their addresses.
SampledElement nth_in_memory(const Storage& c, const Sample& sample, std::size_t nth) {
  const std::size_t height = sample.rows.size();
  const std::size_t width = sample.cols.size();
  const std::size_t matrix = nth / (height * width);
  const std::size_t row = c.column_major ? nth % height : nth / width % height;
  const std::size_t col = c.column_major ? nth / height % width : nth % width;
  return {c.offset_of(sample.matrices[matrix], sample.rows[row], sample.cols[col]),
          (matrix * height + row) * width + col};
}

/// Unlike decode, it keeps all of an int32.
double value_of(Type type, u32 bits) {
  return type == Type::int32 ? static_cast<double>(static_cast<std::int32_t>(bits)) : decode(type, bits);
}

struct Scan {
  std::vector<double> sampled;
  std::int64_t not_finite = 0;
  std::int64_t stray_writes = 0;
};

template <class Element>
void count_faults(const Storage& c, std::int64_t first, const std::vector<Element>& piece, Scan& found) {
  const auto blank = static_cast<Element>(blank_bits(c.type));
  const u32 infinity = encode(c.type, std::numeric_limits<float>::infinity());
  for (std::int64_t i = 0; i < std::ssize(piece); ++i) {
    const Element bits = piece[i];
    if (c.is_gap(first + i)) {
      found.stray_writes += bits != blank;
    } else {
      found.not_finite += c.type == Type::int32 ? bits == blank : (bits & infinity) == infinity;
    }
  }
}

/// Reads all of C, a piece at a time.
template <class Element>
Scan scan(Target& target, const Storage& c, const void* data, const Sample& sample) {
  constexpr std::int64_t kPiece = 1 << 22;
  Scan found{.sampled = std::vector<double>(sample.matrices.size() * sample.rows.size() * sample.cols.size())};
  std::vector<Element> piece;
  std::size_t next = 0;
  for (std::int64_t first = 0; first < c.elements(); first += kPiece) {
    piece.resize(std::min(kPiece, c.elements() - first));
    target.download(piece.data(), static_cast<const Element*>(data) + first, piece.size() * sizeof(Element), nullptr);
    count_faults(c, first, piece, found);
    for (; next < found.sampled.size(); ++next) {
      const SampledElement element = nth_in_memory(c, sample, next);
      if (element.offset >= first + std::ssize(piece)) break;
      found.sampled[element.index] = value_of(c.type, piece[element.offset - first]);
    }
  }
  return found;
}

}  // namespace

double error_bound(const ProblemOptions& problem) {
  return op::error_bound({is_half(problem.b) ? problem.b : problem.a, problem.c, problem.fast_math, problem.k});
}

Sample choose_sample(const ProblemOptions& problem) {
  if (is_empty(problem)) return {};
  std::int64_t matrices = problem.batch;
  std::int64_t rows = problem.m;
  std::int64_t cols = columns_of_c(problem);
  while (!is_cheap(matrices, rows, cols, problem.k) && std::max({matrices, rows, cols}) > 1) {
    std::int64_t& longer_side = rows > cols ? rows : cols;
    std::int64_t& longest = matrices > longer_side ? matrices : longer_side;
    longest = ceil_div<std::int64_t>(longest, 2);
  }
  return {op::spread_over(problem.batch, matrices), op::spread_over(problem.m, rows),
          op::spread_over(columns_of_c(problem), cols)};
}

std::string failure_text(const Verdict& verdict, const ProblemOptions& problem) {
  if (verdict.not_finite > 0) {
    return fmt::format("{} of the {} elements of C are unwritten, NaN or infinite", verdict.not_finite,
                       storage_of_c(problem).values());
  }
  if (verdict.stray_writes > 0) {
    return fmt::format("{} in the gaps of C's stride changed", count_text(verdict.stray_writes, "element", "elements"));
  }
  return fmt::format("the relative error is {:.2e}, and must be {}", verdict.error,
                     verdict.bound == 0 ? "0" : fmt::format("under {:.1e}", verdict.bound));
}

Verifier::Verifier(const ProblemOptions& problem)
    : problem_(problem), sample_(choose_sample(problem)), expected_(expected_values(problem, sample_)) {}

Verdict Verifier::verify(Target& target, const void* c) const {
  const Storage storage = storage_of_c(problem_);
  const Scan found = is_half(problem_.c) ? scan<std::uint16_t>(target, storage, c, sample_)
                                         : scan<std::uint32_t>(target, storage, c, sample_);
  return {.matrices = std::ssize(sample_.matrices),
          .rows = std::ssize(sample_.rows),
          .cols = std::ssize(sample_.cols),
          .error = op::relative_error(found.sampled, expected_),
          .bound = error_bound(problem_),
          .not_finite = found.not_finite,
          .stray_writes = found.stray_writes};
}

}  // namespace kachel::detail::cli
