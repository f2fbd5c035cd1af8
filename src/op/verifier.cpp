#include "op/verifier.hpp"

#include <fmt/format.h>

#include <deque>

#include "base/parallel.hpp"

namespace kachel::detail::op {
namespace {

/// The reference may cost about this many operations.
constexpr double kBudget = 0x1p29;
constexpr double kCostOfAByte = 16;
constexpr std::int64_t kFewestRows = 8;

/// Keeps copies of device memory on the host.
class HostCopies {
 public:
  explicit HostCopies(Target& target) : target_(target) { target.synchronize(); }

  /// Points the tensor at a copy of its memory.
  void fetch(Tensor& tensor) {
    const Region region = region_of(tensor);
    if (region.bytes == 0) return;
    std::vector<char>& copy = copies_.emplace_back(region.bytes);
    target_.download(copy.data(), region.begin, region.bytes, nullptr);
    tensor.data = copy.data() + (static_cast<const char*>(tensor.data) - static_cast<const char*>(region.begin));
  }

  void fetch(WeightArgument& weight) {
    const std::int64_t rows = weight.info.experts.value_or(1) * weight.info.n;
    const std::size_t bytes = sizeof(float) * rows * weight.info.k + 1;
    const std::shared_ptr<void> memory = target_.allocate(bytes);
    // If no kernel ran at all, a leftover NaN here would make the reference agree with an unwritten result.
    target_.fill(memory.get(), 0, bytes, nullptr);
    weight.packed->unpack({memory.get(), Type::fp32, target_.device(), rows, weight.info.k});
    Tensor values(memory.get(), Type::fp32, target_.device(), weight.shape());
    fetch(values);
    weight.values = values;
  }

 private:
  Target& target_;
  std::deque<std::vector<char>> copies_;
};

Extents leading_of(const Array& array) { return array.shape.first(array.rank() == 0 ? 0 : array.rank() - 1); }

std::int64_t count_rows(const Array& array) {
  return has_no_elements(array.shape) ? 0 : count_elements(leading_of(array));
}

std::string place_of(const Array& result, std::int64_t row, std::int64_t col) {
  Extents index = index_at(leading_of(result), row);
  if (result.rank() > 0) index.push_back(col);
  return fmt::format("{} at {}", result.name.text(), shape_text(index));
}

bool is_unwritten(double value, Type type) {
  return std::isnan(value) || (type == Type::int32 && value == 0x01010101 * kUnwrittenInt32Byte);
}

/// Counts the elements that are not finite. If `fails` is set, the first unwritten one is a failure.
void scan_all_rows(const Array& result, bool fails, Verdict& verdict) {
  const std::int64_t rows = count_rows(result);
  if (rows == 0) return;
  const std::int64_t rows_each = ceil_div<std::int64_t>(1 << 18, count_elements(result.shape) / rows);
  std::vector<Verdict> pieces(ceil_div(rows, rows_each));
  in_parallel(pieces.size(), [&](std::size_t number) {
    Verdict& piece = pieces[number];
    const std::int64_t first = static_cast<std::int64_t>(number) * rows_each;
    for (std::int64_t row = first; row < std::min(first + rows_each, rows); ++row) {
      const std::vector<double> values = row_at(result, index_at(leading_of(result), row));
      for (std::int64_t col = 0; col < std::ssize(values); ++col) {
        const bool unwritten = is_unwritten(values[col], result.type);
        if (unwritten || std::isinf(values[col])) ++piece.not_finite;
        if (unwritten && fails && piece.passed()) piece.failure = place_of(result, row, col) + " is unwritten or NaN";
      }
    }
  });
  for (const Verdict& piece : pieces) {
    verdict.not_finite += piece.not_finite;
    if (verdict.passed()) verdict.failure = piece.failure;
  }
}

}  // namespace

std::vector<std::int64_t> spread_over(std::int64_t extent, std::int64_t count) {
  constexpr std::uint64_t kSeed = 5;
  std::vector<std::int64_t> indices(count);
  for (std::int64_t i = 1; i < count; ++i) {
    const std::int64_t first = extent * i / count;
    const auto length = static_cast<std::uint64_t>(extent * (i + 1) / count - first);
    indices[i] = first + static_cast<std::int64_t>(random_bits(kSeed, i) % length);
  }
  if (count > 0) indices.back() = extent - 1;
  return indices;
}

std::string Verdict::strict_failure() const {
  if (!error_bound) return failure;
  if (not_finite > 0) {
    return fmt::format("{} of the {} elements of C are unwritten, NaN or infinite", not_finite, elements);
  }
  if (relative_error == 0 || relative_error < *error_bound) return failure;
  return fmt::format("the relative error is {:.2e}, and must be {}", relative_error,
                     *error_bound == 0 ? "0" : fmt::format("under {:.1e}", *error_bound));
}

Verifier::Verifier(const CallRef& call, Target& target) : target_(&target) {
  HostCopies copies(target);
  const OwnedCall on_host(call);
  on_host.for_each_weight([&](const Parameter&, WeightArgument& weight) { copies.fetch(weight); });
  on_host.for_each_array([&](const Parameter&, Array& array) {
    if (!array.is_fresh()) copies.fetch(array);
  });
  const double cost = call.entry().operations(call.arguments()) + kCostOfAByte * bytes_moved(call);
  const double share = std::min(kBudget / std::max(cost, 1.0), 1.0);
  on_host.for_each_array([&](const Parameter& parameter, const Array& result) {
    if (!parameter.is_written()) return;
    const std::int64_t all = count_rows(result);
    const auto affordable = static_cast<std::int64_t>(share * static_cast<double>(all));
    const std::vector<std::int64_t> numbers = spread_over(all, std::min(std::max(affordable, kFewestRows), all));
    std::vector<Row>& rows = results_.emplace_back(numbers.size());
    in_parallel(rows.size(), [&](std::size_t i) {
      const Extents index = index_at(leading_of(result), numbers[i]);
      rows[i] = {numbers[i], on_host.entry().reference(on_host.arguments(), result, index)};
    });
  });
}

void Verifier::compare(const Array& result, const std::vector<Row>& rows, bool exact, Verdict& verdict) {
  std::vector<double> found;
  std::vector<double> wanted;
  for (const Row& row : rows) {
    const std::vector<double> values = row_at(result, index_at(leading_of(result), row.number));
    for (std::int64_t col = 0; col < std::ssize(values); ++col) {
      const Expected expected{row.expected.at(col).value, exact ? 0 : row.expected[col].slack};
      if (verdict.passed() && !expected.allows(values[col], result.type)) {
        verdict.failure =
            fmt::format("{} is {}, and must be {:.9g} +- {:.2g}, rounded to {}", place_of(result, row.number, col),
                        std::isnan(values[col]) ? "unwritten or NaN" : fmt::to_string(values[col]), expected.value,
                        expected.slack, name_of(result.type));
      }
      if (!std::isfinite(expected.value)) continue;
      found.push_back(values[col]);
      wanted.push_back(expected.value);
    }
    verdict.compared += std::ssize(values);
  }
  if (const double error = relative_error(found, wanted); !(error <= verdict.relative_error)) {
    verdict.relative_error = error;
  }
}

Verdict Verifier::verify(const CallRef& call, bool exact) const {
  Verdict verdict{.error_bound = call.entry().error_bound(call.arguments())};
  auto rows = results_.begin();
  call.for_each_array([&](const Parameter& parameter, Array result) {
    if (!parameter.is_written()) return;
    HostCopies copies(*target_);
    copies.fetch(result);
    compare(result, *rows, exact, verdict);
    verdict.elements += count_elements(result.shape);
    scan_all_rows(result, result.is_fresh() && std::ssize(*rows) < count_rows(result), verdict);
    ++rows;
  });
  return verdict;
}

}  // namespace kachel::detail::op
