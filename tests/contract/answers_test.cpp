// Every operator gives the right answer for any shape, strides and values, and touches nothing else.
//
// A workbench has NaN around and between the elements of each array, and in every result that Kachel allocates. So a
// run that agrees with the reference has read nothing outside, and has written every element.
#include <fmt/format.h>

#include <set>

#include "base/parallel.hpp"
#include "exceptions.hpp"
#include "op/verifier.hpp"
#include "ops/table.hpp"
#include "support/matrix.hpp"
#include "trial.hpp"

namespace kachel::detail::op::contract {
namespace {

/// Lets `change` write to a copy of the array in host memory, and keeps that in the array while this object lives.
class ChangedInput {
 public:
  ChangedInput(Target& target, const Array& array, const std::function<void(const Tensor&)>& change)
      : target_(&target), region_(region_of(array)), original_(region_.bytes) {
    target.download(original_.data(), region_.begin, region_.bytes, nullptr);
    std::vector<char> changed = original_;
    Tensor on_host = array;
    on_host.data = changed.data() + (static_cast<const char*>(array.data) - static_cast<const char*>(region_.begin));
    change(on_host);
    upload(changed);
  }
  ChangedInput(const ChangedInput&) = delete;
  ChangedInput& operator=(const ChangedInput&) = delete;
  ~ChangedInput() { upload(original_); }

 private:
  void upload(const std::vector<char>& bytes) const {
    target_->upload(const_cast<void*>(region_.begin), bytes.data(), bytes.size(), nullptr);
  }

  Target* target_;
  Region region_;
  std::vector<char> original_;
};

void expect_right_results(Workbench& workbench, bool exact = false) {
  const Verifier verifier(workbench.call(), workbench.target());
  workbench.run();
  EXPECT_EQ(verifier.verify(workbench.call(), exact).failure, "");
}

void expect_right_and_contained(const Trial& trial, Target& target, bool small_integers) {
  SCOPED_TRACE(trial.text());
  const bool exact = small_integers && applies(Line::exact_small_integers, trial.described());
  const auto workbench = trial.set_up(target, exact);
  expect_right_results(*workbench, exact);
  EXPECT_EQ(workbench->find_stray_write(), std::nullopt);
}

void put_wild_indices(const Tensor& indices, Sampler& draw) {
  for (std::int64_t i = 0; i < count_elements(indices.shape); ++i) {
    const std::int64_t near = draw.between(-3, 50);
    const auto wild = draw.pick({near, near, near, std::int64_t{65536}, kLargestDimension, -kLargestDimension - 1});
    set_element(indices, index_at(indices.shape, i), static_cast<double>(wild));
  }
}

/// As offsets, these leave all rows but the first to no expert.
void put_low_indices(const Tensor& indices, Sampler& draw) {
  for (std::int64_t i = 0; i < count_elements(indices.shape); ++i) {
    set_element(indices, index_at(indices.shape, i), static_cast<double>(draw.between(-1, 1)));
  }
}

void put_one_nan(const Tensor& values, Sampler& draw) {
  set_element(values, index_at(values.shape, draw.between(0, count_elements(values.shape) - 1)), std::nan(""));
}

/// A NaN spoils only the results that depend on it, and indices that fall or lie out of range stay harmless.
void expect_bad_values_to_be_contained(Workbench& workbench, Sampler& draw) {
  bool is_first = applies(Line::contains_a_nan, workbench.call());
  workbench.call().for_each_array([&](const Parameter& parameter, const Array& array) {
    const bool holds_indices = array.type == Type::int32;
    const bool takes_a_nan = std::exchange(is_first, false) && !is_integer(array.type);
    if (parameter.is_written() || (!holds_indices && !takes_a_nan)) return;
    SCOPED_TRACE(fmt::format("with {} in {}", holds_indices ? "wild indices" : "a NaN", array.name.text()));
    for (const auto put : holds_indices ? std::vector{&put_low_indices, &put_wild_indices, &put_wild_indices}
                                        : std::vector{&put_one_nan}) {
      workbench.reset_results();
      const ChangedInput changed(workbench.target(), array, [&](const Tensor& on_host) { put(on_host, draw); });
      expect_right_results(workbench);
    }
  });
}

/// Two threads make the first calls at once, so they also race for the plan and the kernel.
void expect_the_whole_contract(const Trial& trial, Target& target, Sampler& draw) {
  SCOPED_TRACE(trial.text());
  const std::array workbenches{trial.set_up(target), trial.set_up(target)};
  Workbench& first = *workbenches[0];
  const Verifier verifier(first.call(), target);
  in_parallel(workbenches.size(), [&](std::size_t i) { workbenches.at(i)->run(); });
  EXPECT_EQ(verifier.verify(first.call()).failure, "");
  EXPECT_TRUE(bytes_of_results(first) == bytes_of_results(*workbenches[1])) << "two threads got different bits";
  expect_bad_values_to_be_contained(first, draw);
  EXPECT_EQ(first.find_stray_write(), std::nullopt);
}

/// Nothing, one element, primes, and the sides of tiles and vectors with their neighbours.
Trial with_edges(Trial trial, Sampler& draw) {
  trial.layout_seed = draw.between(1, 1 << 30);
  if (draw.one_in(2)) trial.layout = static_cast<Layout>(draw.between(0, kLayoutNames.size() - 1));
  for (std::int64_t& extent : trial.extents) {
    const std::int64_t side = std::int64_t{1} << draw.between(3, 8);
    const std::int64_t prime = draw.pick({2, 3, 5, 13, 37, 101, 251});
    extent = draw.pick({extent, extent, extent, std::int64_t{1}, prime, side - 1, side, side + 1});
    if (draw.one_in(24)) extent = 0;
  }
  return trial;
}

/// Compiling takes far longer than running, so the other trials are those that need only the leading ones' kernels.
std::vector<Trial> trials_on_the_kernels_of(const Trial& leading, Target& target, int count, Sampler& draw) {
  std::set<std::string> kernels;
  for (const KernelSource& source : leading.rehearsed(target).kernels()) kernels.insert(source.text);
  const auto is_known = [&](const KernelSource& source) { return kernels.contains(source.text); };
  std::vector<Trial> trials;
  const auto consider = [&](const Trial& trial, bool may_be_empty) {
    SCOPED_TRACE(trial.text());
    const Rehearsal rehearsal = trial.rehearsed(target);
    if (rehearsal.steps.empty() && !may_be_empty) return;
    if (is_quick(trial, rehearsal, target) && std::ranges::all_of(rehearsal.kernels(), is_known)) {
      trials.push_back(trial);
    }
  };
  for (int tries = 0; tries < 30 * count && std::ssize(trials) < count; ++tries) {
    consider(with_edges(leading, draw), false);
  }
  for (std::size_t i = 0; i < leading.extents.size(); ++i) {
    Trial empty = leading;
    empty.extents[i] = 0;
    consider(empty, true);
  }
  return trials;
}

void compile_for(const std::vector<Trial>& trials, Target& target) {
  std::vector<KernelSource> sources;
  for (const Trial& trial : trials) std::ranges::move(trial.rehearsed(target).kernels(), std::back_inserter(sources));
  compile_all(target, std::move(sources));
}

class Answers : public testing::TestWithParam<Subject> {};

TEST_P(Answers, AreRightForAnyShapeStridesAndValues) {
  Target& target = *GetParam().target;
  Sampler draw(GetParam().seed(), SampleSize::small);
  const bool is_thorough = test::is_thorough(target);
  std::vector<Trial> leading;
  while (leading.size() < (is_thorough ? kLayoutNames.size() : 1)) {
    leading.push_back(leading_trial(GetParam(), static_cast<int>(leading.size())));
  }
  if (is_thorough) compile_for(leading, target);
  for (const Trial& trial : leading) {
    set_sim_completion(Completion::late);
    expect_the_whole_contract(trial, target, draw);
    set_sim_completion(Completion::early);
    expect_right_and_contained(trial, target, /*small_integers=*/true);
    for (const Trial& other : trials_on_the_kernels_of(trial, target, is_thorough ? 16 : 5, draw)) {
      set_sim_completion(draw.pick({Completion::early, Completion::late}));
      expect_right_and_contained(other, target, draw.one_in(2));
    }
  }
  set_sim_completion(Completion::late);
}

INSTANTIATE_TEST_SUITE_P(Each, Answers, testing::ValuesIn(every_subject()), name_of_subject);

/// Makes each extent in turn longer than a grid's second or third dimension can be, and keeps the others short.
std::vector<Trial> long_trials(const Subject& subject) {
  constexpr double kMostBytes = 1e8;
  std::vector<Trial> samples;
  while (samples.size() < 16) samples.emplace_back(*subject.entry, random_bits(subject.seed(), std::ssize(samples)));
  const Trial richest = std::ranges::max(samples, {}, [](const Trial& each) { return each.extents.size(); });
  std::vector<Trial> trials;
  for (std::size_t i = 0; i < std::min<std::size_t>(richest.extents.size(), 5); ++i) {
    Trial& trial = trials.emplace_back(richest);
    for (const int others : {3, 1}) {
      std::ranges::fill(trial.extents, others);
      trial.extents[i] = 65537;
      if (bytes_moved(trial.described()) <= kMostBytes) break;
    }
  }
  return trials;
}

class ManyBatches : public testing::TestWithParam<Subject> {};

/// A simulator would take minutes for so many blocks, so there the calls are only planned.
TEST_P(ManyBatches, TakeFewLaunchesAndAreRight) {
  for (Target* target : is_gpu(*GetParam().target) ? std::vector{GetParam().target} : contract_targets()) {
    for (const Trial& trial : long_trials({target, GetParam().entry})) {
      SCOPED_TRACE(target->name() + ": " + trial.text());
      EXPECT_THAT(std::ssize(trial.rehearsed(*target).steps),
                  testing::AllOf(testing::Ge(1), testing::Le(most_launches(trial.described()))));
    }
  }
  if (!is_gpu(*GetParam().target)) return;
  const std::vector<Trial> trials = long_trials(GetParam());
  compile_for(trials, *GetParam().target);
  for (const Trial& trial : trials) expect_right_and_contained(trial, *GetParam().target, /*small_integers=*/true);
}

INSTANTIATE_TEST_SUITE_P(Each, ManyBatches, testing::ValuesIn(sampled_subjects()), name_of_subject);

TEST(Exceptions, NameOperatorsOfTheTable) {
  for (const Exception& exception : exceptions()) {
    for (const std::string_view name : exception.operators) EXPECT_NO_THROW(find_operator(name)) << exception.reason;
  }
}

}  // namespace
}  // namespace kachel::detail::op::contract
