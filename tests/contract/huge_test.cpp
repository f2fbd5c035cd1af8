// Every operator is right on arrays of over 2^31 elements that end in a ragged edge.
//
// Filling and checking so many on the host would take minutes. So the large inputs repeat one stretch of random values,
// and only some rows of the results come back.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <deque>

#include "base/file_descriptor.hpp"
#include "exceptions.hpp"
#include "op/verifier.hpp"
#include "ops/table.hpp"
#include "support/target.hpp"
#include "trial.hpp"

namespace kachel::detail::op::contract {
namespace {

struct Scale {
  std::int64_t elements;      ///< The large arrays have at least so many.
  std::int64_t least_extent;  ///< Shorter extents would leave most of each tile empty, and the call would be slow.
  std::size_t period_pages;   ///< It is a prime, so an offset that wraps at a power of two finds other values.
  std::int64_t other_elements = 1 << 20;  ///< The host fills inputs that are not bf16, which may have so many.
  std::int64_t widening = 0;              ///< One more extent grows by this.

  /// Suits a call with ids, factors or blocks for each row. It needs long rows, and little work in each.
  Scale with_long_rows() const {
    return {elements, 2, period_pages, std::max(other_elements, elements / 8), 32 * least_extent};
  }
  std::size_t pool_bytes() const { return static_cast<std::size_t>(elements) * 8 / 3; }
};

/// The inputs then take 6 GiB, and the results and the scratch at most 16 GiB.
constexpr Scale kHuge{(std::int64_t{1} << 31) / 8 * 9, 33, 1021};
constexpr Scale kMiniature{1 << 14, 2, 3};
constexpr double kMostOtherBytes = 0x1p34;
constexpr std::size_t kBetweenInputs = 512;

/// Random bf16 values that repeat. The host sees the same values through many mappings of one period.
class Pool {
 public:
  Pool(Target& target, const Scale& scale)
      : period_(scale.period_pages * sysconf(_SC_PAGESIZE)),
        bytes_(round_up(scale.pool_bytes() + 64 * kBetweenInputs, period_)),
        on_device_(target.allocate(bytes_)),
        on_host_(map(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1)) {
    const FileDescriptor file(memfd_create("period", MFD_CLOEXEC));
    if (ftruncate(file.number(), static_cast<off_t>(period_)) != 0) throw Error("cannot make a file in memory");
    for (std::size_t first = 0; first < bytes_; first += period_) {
      map(on_host(first), period_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.number());
    }
    const Tensor period(on_host_, Type::bf16, Device::cpu(), {static_cast<std::int64_t>(period_ / 2)});
    for (std::int64_t i = 0; i < period.shape[0]; ++i) {
      set_element(period, {i}, static_cast<double>(random_bits(1, i) >> 40) * 0x1p-23 - 1);
    }
    for (std::size_t first = 0; first < bytes_; first += period_) {
      target.upload(on_device(first), on_host_, period_, nullptr);
    }
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { munmap(on_host_, bytes_); }

  void* on_host(std::size_t byte) const { return static_cast<char*>(on_host_) + byte; }
  void* on_device(std::size_t byte) const { return static_cast<char*>(on_device_.get()) + byte; }

 private:
  static void* map(void* address, std::size_t bytes, int protection, int flags, int file) {
    void* const mapped = mmap(address, bytes, protection, flags, file, 0);
    if (mapped == MAP_FAILED) throw Error(fmt::format("cannot map {} bytes", bytes));
    return mapped;
  }

  std::size_t period_;
  std::size_t bytes_;
  std::shared_ptr<void> on_device_;
  void* on_host_;
};

Extents rows_of(const Array& array) { return array.shape.first(array.rank() == 0 ? 0 : array.rank() - 1); }

struct Footprint {
  explicit Footprint(const CallRef& call) {
    call.for_each_array([&](const Parameter& parameter, const Array& array) {
      const std::int64_t elements = count_elements(array.shape);
      if (!parameter.is_written()) {
        std::int64_t& largest = array.type == Type::bf16 ? pooled_input : other_input;
        largest = std::max(largest, elements);
        return;
      }
      result_bytes += static_cast<double>(elements) * bytes_of(array.type);
      if (elements > result) std::tie(result, result_rows) = std::pair(elements, count_elements(rows_of(array)));
    });
    call.for_each_array([&](const Parameter& parameter, const Array& array) {
      if (!parameter.is_written() || array.rank() == 0 || count_elements(array.shape) == result) return;
      longest_other_row = std::max(longest_other_row, array.shape.back());
    });
    work = call.entry().operations(call.arguments()) + bytes_moved(call);
  }

  /// These three count the elements of the largest array of their kind.
  std::int64_t pooled_input = 0;
  std::int64_t other_input = 0;
  std::int64_t result = 0;
  std::int64_t result_rows = 0;
  /// A row of a smaller result, such as a log-sum-exp, can take as much work as many rows of the largest.
  std::int64_t longest_other_row = 0;
  double result_bytes = 0;
  double work = 0;
};

/// Stretches one extent to an odd length at which an input, and if asked a result too, is large. Gives nothing if the
/// call would then be too large, too slow, or too costly to check.
std::optional<Trial> stretched(Trial trial, std::size_t which, bool with_result, const Scale& scale, Target& target) {
  constexpr std::int64_t kProbe = 6;
  const auto size_at = [&](std::int64_t extent) {
    trial.extents[which] = extent;
    const Footprint footprint(trial.described());
    return with_result ? std::min(footprint.pooled_input, footprint.result) : footprint.pooled_input;
  };
  for (std::int64_t& extent : trial.extents) extent += extent < scale.least_extent ? scale.least_extent - 1 : 0;
  const std::int64_t size = size_at(kProbe << 10) >> 10;
  if (size == 0) return std::nullopt;
  const std::int64_t length = (scale.elements * kProbe / size + 1) | 1;
  if (length > kLargestDimension >> 5 || size_at(length) < scale.elements) return std::nullopt;

  const Footprint footprint(trial.described());
  if (2 * footprint.pooled_input > static_cast<std::int64_t>(scale.pool_bytes()) ||
      footprint.other_input > scale.other_elements || footprint.longest_other_row > 1 << 12 ||
      footprint.work > 0x1p18 * static_cast<double>(footprint.result_rows)) {
    return std::nullopt;
  }
  if (footprint.result_bytes > kMostOtherBytes) return std::nullopt;
  const Rehearsal rehearsal = trial.rehearsed(target);
  std::int64_t blocks = 0;
  for (const Rehearsal::Step& step : rehearsal.steps) blocks += step.shape.blocks;
  const double bytes = footprint.result_bytes + static_cast<double>(rehearsal.scratch_bytes);
  return blocks <= std::max<std::int64_t>(scale.elements >> 7, 64) && bytes <= kMostOtherBytes ? std::optional(trial)
                                                                                               : std::nullopt;
}

/// A reduction's result cannot be as large as its input, so calls with only a large input come second. Those that take
/// long to set up come last.
std::vector<Trial> large_trials(const Subject& subject, const Scale& scale, std::size_t count) {
  std::vector<Trial> trials;
  if (!applies(Line::takes_2_to_31_elements, OwnedCall(*subject.entry))) return trials;
  for (const auto& [limits, with_result] : {std::pair{scale, true}, {scale, false}, {scale.with_long_rows(), true}}) {
    for (int tries = 0; tries < 2000 && trials.size() < count; ++tries) {
      Trial sample(*subject.entry, random_bits(subject.seed(), tries));
      if (sample.extents.empty()) continue;
      sample.extents[tries / sample.extents.size() % sample.extents.size()] += limits.widening;
      try {
        const auto trial = stretched(sample, tries % sample.extents.size(), with_result, limits, *subject.target);
        if (trial) trials.push_back(*trial);
      } catch (const BadCall& refusal) {
        // Dimensions that an operator takes as one, such as those of a reduction, share the limit of one. A
        // filter's taps and channels, and attention's tokens, have a quarter of that.
        if (!testing::Value(refusal.what(), testing::ContainsRegex("2\\^(29|31) or more|has room for"))) throw;
      }
    }
  }
  EXPECT_EQ(trials.size(), count) << subject.entry->name() << " has too few samples that can be stretched";
  return trials;
}

/// One call twice over: with its memory on the device, and with its inputs on the host for the reference.
class LargeCall {
 public:
  LargeCall(const Trial& trial, Target& target, const Pool& pool)
      : target_(&target), call_(trial.described()), on_host_(call_) {
    std::size_t next_in_pool = 0;
    for (const Parameter& parameter : call_.entry().parameters()) {
      if (parameter.is_weight) set_up_weight(parameter, trial.seed);
      for (std::size_t i = 0; i < call_.arrays_of(parameter).size(); ++i) {
        Array& array = call_.arrays_of(parameter)[i];
        Array& twin = on_host_.arrays_of(parameter)[i];
        if (!array) continue;
        array.device = target.device();
        if (parameter.is_written()) {
          array.data = poisoned(region_of(array).bytes + kMargin);
          // The reference reads the old values of an array that is updated, which are all the same.
          twin.data = host_memory_.emplace_back(bytes_of(twin.type), '\xff').data();
          std::ranges::fill(twin.strides, 0);
        } else if (array.type == Type::bf16) {
          array.data = pool.on_device(next_in_pool);
          twin.data = pool.on_host(std::exchange(next_in_pool, next_in_pool + kBetweenInputs));
        } else {
          set_up_small_input(array, twin, trial.seed + i);
        }
      }
    }
  }

  /// Returns the first fault, or nothing.
  std::string run_and_check() {
    launch_checked(call_, *target_, {.allocate = [this](std::size_t bytes) { return poisoned(bytes); }});
    target_->synchronize();
    std::string fault;
    for (const Parameter& parameter : call_.entry().parameters()) {
      for (std::size_t i = 0; parameter.is_written() && i < call_.arrays_of(parameter).size() && fault.empty(); ++i) {
        fault = find_fault(call_.arrays_of(parameter)[i], on_host_.arrays_of(parameter)[i]);
      }
    }
    return fault;
  }

 private:
  static constexpr std::size_t kMargin = 4096;

  void* poisoned(std::size_t bytes) {
    void* const data = memory_.emplace_back(target_->allocate(bytes)).get();
    target_->fill(data, 0xff, bytes, nullptr);
    target_->synchronize();
    return data;
  }

  std::vector<char> download(const void* data, std::size_t bytes) const {
    std::vector<char> copy(bytes);
    target_->download(copy.data(), data, bytes, nullptr);
    return copy;
  }

  void set_up_small_input(Array& array, Array& twin, std::uint64_t seed) {
    const std::size_t bytes = region_of(array).bytes;
    twin.data = host_memory_.emplace_back(bytes).data();
    fill_input(on_host_, twin, twin, seed, /*small_integers=*/false);
    array.data = poisoned(bytes);
    target_->upload(array.data, twin.data, bytes, nullptr);
  }

  void set_up_weight(const Parameter& parameter, std::uint64_t seed) {
    WeightArgument& weight = *std::get<WeightArgument*>(call_[parameter]);
    const PackedWeight& packed = weights_.emplace_back(random_weight(weight.info, *target_, seed, false));
    weight = {packed.info(), &packed, target_};
    const std::int64_t rows = weight.info.experts.value_or(1) * weight.info.n;
    const std::size_t bytes = sizeof(float) * rows * weight.info.k;
    void* const values = poisoned(bytes);
    packed.unpack({values, Type::fp32, target_->device(), rows, weight.info.k});
    target_->synchronize();
    weight.values = {host_memory_.emplace_back(download(values, bytes)).data(), Type::fp32, {}, weight.shape()};
    *std::get<WeightArgument*>(on_host_[parameter]) = weight;
  }

  std::vector<double> download_row(const Array& result, const Extents& index) const {
    const char* first = static_cast<const char*>(result.data);
    const int bytes = bytes_of(result.type);
    for (std::size_t dim = 0; dim < index.size(); ++dim) first += index[dim] * result.strides[dim] * bytes;
    const std::int64_t length = result.shape.back();
    const std::int64_t piece = result.strides.back() == 1 ? length : 1;
    std::vector<char> row(length * bytes);
    for (std::int64_t col = 0; col < length; col += piece) {
      target_->download(&row[col * bytes], first + col * result.strides.back() * bytes, piece * bytes, nullptr);
    }
    return row_at({row.data(), result.type, Device::cpu(), {length}}, {});
  }

  std::string find_fault(const Array& result, const Array& twin) const {
    const std::int64_t rows = count_elements(rows_of(result));
    for (const std::int64_t row : spread_over(rows, std::min<std::int64_t>(rows, 64))) {
      const Extents index = index_at(rows_of(result), row);
      const ExpectedRow expected = on_host_.entry().reference(on_host_.arguments(), twin, index);
      const std::vector<double> found = download_row(result, index);
      for (std::size_t col = 0; col < found.size(); ++col) {
        if (expected.at(col).allows(found[col], result.type)) continue;
        return fmt::format("{} has {} in column {} of row {}, and must have {} +- {}", result.name.text(), found[col],
                           col, shape_text(index), expected[col].value, expected[col].slack);
      }
    }
    const std::vector<char> margin = download(static_cast<const char*>(result.data) + region_of(result).bytes, kMargin);
    return margin == std::vector(kMargin, '\xff') ? "" : result.name.text() + " was written past its end";
  }

  Target* target_;
  OwnedCall call_;
  OwnedCall on_host_;
  std::deque<PackedWeight> weights_;
  std::vector<std::shared_ptr<void>> memory_;
  std::deque<std::vector<char>> host_memory_;
};

/// All operators share one test, so that only one at a time takes the GPU's memory.
void expect_right_at(const Scale& scale, Target& target, const Operators& operators, std::size_t trials_of_each) {
  std::vector<Trial> trials;
  std::vector<KernelSource> sources;
  for (const Operator* entry : operators) {
    for (const Trial& trial : large_trials({&target, entry}, scale, trials_of_each)) {
      std::ranges::move(trials.emplace_back(trial).rehearsed(target).kernels(), std::back_inserter(sources));
    }
  }
  compile_all(target, std::move(sources));
  const Pool pool(target, scale);
  for (const Trial& trial : trials) {
    SCOPED_TRACE(trial.text());
    EXPECT_EQ(LargeCall(trial, target, pool).run_and_check(), "");
  }
}

TEST(Huge, EveryOperatorIsRightBeyond2To31Elements) {
  std::vector<Target*> gpus = contract_targets();
  std::erase_if(gpus, [](const Target* target) { return !is_gpu(*target); });
  if (gpus.empty()) GTEST_SKIP() << "there is no GPU here";
  for (Target* gpu : gpus) expect_right_at(kHuge, *gpu, all_operators(), test::test_all() ? 8 : 2);
}

/// Without a GPU, this shows that each operator has such calls and plans them, and that the test above works.
TEST(Huge, CallsArePlannedAndRunInMiniature) {
  const std::vector<Target*> targets = contract_targets();
  const Operators& all = all_operators();
  for (std::size_t i = 0; i < all.size(); ++i) {
    large_trials({targets[(test::test_seed() + i) % targets.size()], all[i]}, kHuge, 2);
  }
  const Operators chosen = test::test_all() ? all : Operators{all[test::test_seed() % all.size()]};
  expect_right_at(kMiniature, *targets.front(), chosen, 1);
}

}  // namespace
}  // namespace kachel::detail::op::contract
