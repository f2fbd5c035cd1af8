#include "trial.hpp"

#include <fmt/format.h>

#include <numeric>

#include "ops/table.hpp"
#include "ops/weight/format.hpp"
#include "support/target.hpp"

namespace kachel::detail::op::contract {
namespace {

/// Lists the dimensions from the fastest to the slowest.
std::vector<std::size_t> order_in_memory(std::size_t rank, Layout layout, Sampler& draw) {
  std::vector<std::size_t> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  if (layout == Layout::transposed) std::ranges::reverse(order);
  if (layout != Layout::scattered || draw.one_in(2)) return order;
  for (std::int64_t i = 1; i < std::ssize(order); ++i) std::swap(order[i], order[draw.between(0, i)]);
  return order;
}

void choose_strides(Array& array, bool is_input, Layout layout, Sampler& draw) {
  const bool is_scattered = layout == Layout::scattered;
  std::int64_t stride = is_scattered && draw.one_in(4) ? 2 : 1;
  for (const std::size_t dim : order_in_memory(array.rank(), layout, draw)) {
    array.strides[dim] = stride;
    if (is_scattered && draw.one_in(5)) array.strides[dim] = is_input && draw.one_in(2) ? 0 : -stride;
    stride *= std::max<std::int64_t>(array.shape[dim], 1);
    if (is_scattered) stride += draw.between(0, 3);
    if (layout == Layout::sliced) stride = round_up<std::int64_t>(stride + 1, 16);
  }
}

std::size_t place_in_table(const Operator* entry) {
  return std::ranges::find(all_operators(), entry) - all_operators().begin();
}

bool has_several_of_each(const CallRef& call) {
  bool has_several = true;
  call.for_each_array([&](const Parameter& parameter, const Array& array) {
    const bool is_unwanted = parameter.role == Parameter::Role::result && array.shape == Extents{0};
    has_several &= is_unwanted || count_elements(array.shape) > 1;
  });
  return has_several;
}

}  // namespace

Trial::Trial(const Operator& of, std::uint64_t sample_seed, Layout arrays)
    : entry(&of), seed(sample_seed), layout(arrays) {
  Sampler sampler(seed, SampleSize::small, [this](std::int64_t drawn) { return extents.emplace_back(drawn); });
  entry->sample(sampler);
}

OwnedCall Trial::sample() const {
  std::size_t next = 0;
  Sampler sampler(seed, SampleSize::small,
                  [&](std::int64_t drawn) { return next < extents.size() ? extents[next++] : drawn; });
  return OwnedCall(CallRef(*entry, entry->sample(sampler).get()));
}

std::int64_t Trial::place(int number, const Parameter& parameter, Array& array) const {
  Sampler draw(random_bits(seed + layout_seed, number), SampleSize::small);
  if (layout == Layout::dense || (layout == Layout::scattered && draw.one_in(4))) return 0;
  array.state = Array::State::given;
  if (layout == Layout::shifted) return 1;
  choose_strides(array, !parameter.is_written(), layout, draw);
  return layout == Layout::scattered ? draw.between(0, 3) : 0;
}

OwnedCall Trial::described() const {
  OwnedCall call = sample();
  check_arguments(call);
  int number = 0;
  call.for_each_array([&](const Parameter& parameter, Array& array) {
    const std::int64_t offset = place(number++, parameter, array);
    array.data = advanced(imagined_address(number), offset, array.type);
  });
  return call;
}

Rehearsal Trial::rehearsed(const Target& target) const { return rehearse(described(), target.hardware(), ""); }

std::unique_ptr<Workbench> Trial::set_up(Target& target, bool small_integers) const {
  const auto in_turn = [trial = *this, number = 0](const Parameter& parameter, Array& array) mutable {
    return trial.place(number++, parameter, array);
  };
  return std::make_unique<Workbench>(target, sample(), WorkbenchOptions{seed + layout_seed, small_integers, in_turn});
}

std::string Trial::text() const {
  std::string text = fmt::format("{} with the sample's seed {}, {}", entry->name(), seed,
                                 kLayoutNames.at(static_cast<std::size_t>(layout)));
  const OwnedCall call = sample();
  call.for_each_weight([&](const Parameter& parameter, const WeightArgument& weight) {
    text += fmt::format("\n  {}: {} {}", parameter.name, name_of(weight.info.format), shape_text(weight.shape()));
  });
  described().for_each_array([&](const Parameter&, const Array& array) {
    text += fmt::format("\n  {}: {} {} with strides {}", array.name.text(), name_of(array.type),
                        shape_text(array.shape), shape_text(array.strides));
  });
  return text;
}

std::uint64_t Subject::seed() const {
  const auto arch = static_cast<std::size_t>(target->hardware().arch);
  return random_bits(test::test_seed(), static_cast<std::int64_t>(place_in_table(entry) * std::size(kAllArchs) + arch));
}

std::vector<Target*> contract_targets() {
  std::vector<Target*> targets = test::test_targets();
  for (Target* target : test::amd_targets()) {
    if (std::ranges::count(targets, target) == 0) targets.push_back(target);
  }
  return targets;
}

// The operators of one target follow each other, so that their kernels meet in the compilers' queue.
std::vector<Subject> every_subject() {
  std::vector<Subject> subjects;
  for (Target* target : contract_targets()) {
    for (const Operator* entry : all_operators()) subjects.push_back({target, entry});
  }
  return subjects;
}

std::vector<Subject> sampled_subjects() {
  const std::vector<Target*> targets = contract_targets();
  std::vector<Subject> subjects = every_subject();
  std::erase_if(subjects, [&](const Subject& each) {
    return !is_gpu(*each.target) &&
           each.target != targets[(test::test_seed() + place_in_table(each.entry)) % targets.size()];
  });
  return subjects;
}

std::string name_of_subject(const testing::TestParamInfo<Subject>& info) {
  std::string name = fmt::format("{}_{}", info.param.target->name(), info.param.entry->name());
  std::ranges::replace(name, ':', '_');
  return name;
}

bool is_quick(const Trial& trial, const Rehearsal& rehearsal, const Target& target) {
  const OwnedCall call = trial.described();
  double threads = 0;
  for (const Rehearsal::Step& step : rehearsal.steps) {
    threads += static_cast<double>(step.shape.blocks) * step.shape.threads;
  }
  const double work = 16 * bytes_moved(call) + trial.entry->operations(call.arguments());
  return is_gpu(target) ? work <= 0x1p26 : work <= 0x1p22 && threads <= 0x1p12;
}

Trial leading_trial(const Subject& subject, int number) {
  constexpr int kMostTries = 1000;
  const std::size_t turn = test::test_seed() + place_in_table(subject.entry) +
                           static_cast<std::size_t>(subject.target->hardware().arch) + number;
  for (int tries = 0; tries < kMostTries; ++tries) {
    const Trial trial(*subject.entry, random_bits(subject.seed() + number, tries),
                      static_cast<Layout>(turn % kLayoutNames.size()));
    if (!has_several_of_each(trial.described())) continue;
    const Rehearsal rehearsal = trial.rehearsed(*subject.target);
    // Each kernel costs the simulator a run of g++, so the usual run takes calls that need the fewest.
    const bool is_affordable = test::test_all() || is_gpu(*subject.target) ||
                               (!rehearsal.steps.empty() && std::ssize(rehearsal.kernels()) <= 1 + tries / 64);
    if (is_affordable && is_quick(trial, rehearsal, *subject.target)) return trial;
  }
  throw Error(fmt::format("none of {} small samples of {} is quick", kMostTries, subject.entry->name()));
}

std::vector<std::vector<char>> bytes_of_results(const Workbench& workbench) {
  workbench.target().synchronize();
  std::vector<std::vector<char>> all;
  workbench.call().for_each_array([&](const Parameter& parameter, const Array& array) {
    const Region region = region_of(array);
    if (!parameter.is_written() || region.bytes == 0) return;
    workbench.target().download(all.emplace_back(region.bytes).data(), region.begin, region.bytes, nullptr);
  });
  return all;
}

}  // namespace kachel::detail::op::contract
