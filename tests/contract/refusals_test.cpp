// Every operator refuses a bad call with the argument's name, its value and the fix, and changes nothing.
#include <fmt/format.h>

#include "exceptions.hpp"
#include "support/matrix.hpp"
#include "trial.hpp"

namespace kachel::detail::op::contract {
namespace {

constexpr std::string_view kAwkwardText = "a\"'<b>;{}%s\\";

class Refusals : public testing::TestWithParam<Subject> {
 protected:
  /// Only a result that is the caller's own can be wrong.
  Refusals() : workbench_(leading_trial(GetParam()).set_up(*GetParam().target)), call_(workbench_->call()) {
    call_.for_each_array([](const Parameter&, Array& array) { array.state = Array::State::given; });
  }

  RunOptions options(std::string_view config = {}) const {
    return {.config = config, .target = workbench_->target().name()};
  }

  /// The fix is a sentence of its own, follows a colon, or says what the argument must be.
  static void expect_refusal(const CallRef& call, const RunOptions& options, std::string_view name,
                             std::string_view value) {
    EXPECT_THAT([&] { run_call(call, options); },
                testing::ThrowsMessage<BadCall>(testing::AllOf(testing::HasSubstr(name), testing::HasSubstr(value),
                                                               testing::ContainsRegex("\\. [A-Z]|: | must "))));
  }

  void spoil_array(const Parameter& parameter, std::size_t index) {
    const Array& good = call_.arrays_of(parameter)[index];
    const auto spoil = [&](std::string_view value, const std::function<void(Array&)>& change) {
      const OwnedCall call(call_);
      change(call.arrays_of(parameter)[index]);
      expect_refusal(call, options(), good.name.text(), value);
    };
    // No memory lies behind these shapes, so the refusal comes before any work.
    for (std::size_t dim = 0; dim < good.rank(); ++dim) {
      spoil("2147483648", [&](Array& array) { array.shape[dim] = std::int64_t{1} << 31; });
      spoil("-1", [&](Array& array) { array.shape[dim] = -1; });
    }
    spoil("int4", [](Array& array) { array.type = Type::int4; });
    spoil("cuda:7", [](Array& array) { array.device = Device::cuda(7); });
    spoil("null", [](Array& array) { array.data = nullptr; });
    spoil("strides", [](Array& array) { array.strides.pop_back(); });
    spoil("1152921504606846976", [](Array& array) { std::ranges::fill(array.strides, std::int64_t{1} << 60); });
    if (void* const odd = static_cast<char*>(good.data) + 1; bytes_of(good.type) > 1) {
      spoil(fmt::to_string(odd), [&](Array& array) { array.data = odd; });
    }
    if (!parameter.is_returned() && !parameter.is_optional && !parameter.is_list) {
      spoil("missing", [](Array& array) { array = {}; });
    }
    if (!parameter.is_written()) return;
    spoil("shape", [](Array& array) { ++array.shape.back(); });
    spoil("overlap", [](Array& array) { std::ranges::fill(array.strides, 0); });
    call_.for_each_array([&](const Parameter& other_parameter, const Array& other) {
      const bool is_aligned = reinterpret_cast<std::uintptr_t>(other.data) % bytes_of(good.type) == 0;
      if (other_parameter.is_written() || other_parameter.name == parameter.shares_with || !is_aligned) return;
      spoil("overlaps", [&](Array& array) { array.data = other.data; });
    });
  }

  void spoil_value(const Parameter& parameter) {
    const OwnedCall call(call_);
    const Slot slot = call[parameter];
    if (const auto* number = std::get_if<float*>(&slot)) {
      **number = std::nanf("");
      expect_refusal(call, options(), parameter.name, "nan");
    } else if (const auto* choice = std::get_if<Choice>(&slot)) {
      *choice->value = 200;
      expect_refusal(call, options(), parameter.name, "200");
    } else if (const auto* integer = std::get_if<std::int64_t*>(&slot)) {
      **integer = std::numeric_limits<std::int64_t>::min();
      expect_refusal(call, options(), parameter.name, fmt::to_string(**integer));
    } else if (const auto* integers = std::get_if<Extents*>(&slot)) {
      **integers = {-77};
      expect_refusal(call, options(), parameter.name, "-77");
    }
  }

  /// A config and the name of an array end up in a kernel's source, unless they are refused.
  void spoil_texts() {
    if (applies(Line::refuses_a_bad_config, call_)) {
      expect_refusal(call_, options(fmt::format("{}=1", kAwkwardText)), "config", kAwkwardText);
    }
    for (const Parameter& parameter : call_.entry().parameters()) {
      if (!parameter.is_named) continue;
      const OwnedCall call(call_);
      call.arrays_of(parameter)[0].name = kAwkwardText;
      expect_refusal(call, options(), "array", kAwkwardText);
    }
  }

  std::unique_ptr<Workbench> workbench_;
  OwnedCall call_;
};

TEST_P(Refusals, NameTheArgumentAndChangeNothing) {
  const auto before = bytes_of_results(*workbench_);
  ASSERT_NO_THROW(check_arguments(call_));
  ASSERT_NO_THROW(check_addresses(call_));
  for (const Parameter& parameter : call_.entry().parameters()) {
    SCOPED_TRACE(parameter.name);
    spoil_value(parameter);
    for (std::size_t i = 0; i < call_.arrays_of(parameter).size(); ++i) {
      // A result that is not asked for has no elements, so its address means nothing.
      const Array& array = call_.arrays_of(parameter)[i];
      if (array && !has_no_elements(array.shape)) spoil_array(parameter, i);
    }
  }
  spoil_texts();
  EXPECT_TRUE(bytes_of_results(*workbench_) == before) << "a refused call wrote to a result";
  EXPECT_EQ(workbench_->find_stray_write(), std::nullopt);
}

INSTANTIATE_TEST_SUITE_P(Each, Refusals, testing::ValuesIn(sampled_subjects()), name_of_subject);

}  // namespace
}  // namespace kachel::detail::op::contract
