// A trial is one of an operator's sample calls, with extents and strides of the test's choice.
#pragma once

#include <gtest/gtest.h>

#include "op/workbench.hpp"

namespace kachel::detail::op::contract {

/// How the arrays lie in memory.
enum class Layout : std::uint8_t {
  dense,       ///< They lie as the sample has them, and Kachel allocates the results.
  shifted,     ///< Each starts one element past an aligned address.
  sliced,      ///< Each is an aligned slice of a larger array.
  transposed,  ///< The first dimension is the fastest.
  scattered,   ///< The dimensions come in any order and direction, with gaps, and an input's may have stride 0.
};
inline constexpr std::array kLayoutNames{"dense", "shifted", "sliced", "transposed", "scattered"};

struct Trial {
  /// Draws the sample's own extents.
  Trial(const Operator& of, std::uint64_t sample_seed, Layout arrays = Layout::dense);

  /// The call has passed check_arguments. Its arrays have their strides, and aligned addresses without memory.
  OwnedCall described() const;
  Rehearsal rehearsed(const Target& target) const;
  std::unique_ptr<Workbench> set_up(Target& target, bool small_integers = false) const;
  /// Says enough to find a failing call again.
  std::string text() const;

  const Operator* entry;
  std::uint64_t seed;
  std::vector<std::int64_t> extents;  ///< They take the places of those that the sample draws, in order.
  Layout layout;
  std::uint64_t layout_seed = 0;

 private:
  OwnedCall sample() const;
  std::int64_t place(int number, const Parameter& parameter, Array& array) const;
};

/// One operator on one target.
struct Subject {
  Target* target;
  const Operator* entry;

  /// It follows KACHEL_TEST_SEED, and differs from one subject to the next.
  std::uint64_t seed() const;
};

/// The five simulators and the GPU, if there is one, or else those that KACHEL_TEST_TARGETS names.
std::vector<Target*> contract_targets();
std::vector<Subject> every_subject();
/// Each operator comes on the GPU, and on one of the simulators.
std::vector<Subject> sampled_subjects();
std::string name_of_subject(const testing::TestParamInfo<Subject>& info);

inline bool is_gpu(const Target& target) { return target.device() != Device::cpu(); }

/// Whether the target runs the call, and the host works out all of its reference, in a moment.
bool is_quick(const Trial& trial, const Rehearsal& rehearsal, const Target& target);

/// A quick trial in which each array has several elements. The layouts take turns from one target and one `number` to
/// the next, so that an operator meets all five on the five simulators.
Trial leading_trial(const Subject& subject, int number = 0);

/// All the bytes from the first element of each result to its last.
std::vector<std::vector<char>> bytes_of_results(const Workbench& workbench);

}  // namespace kachel::detail::op::contract
