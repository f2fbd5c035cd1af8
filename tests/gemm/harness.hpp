// Runs one call of linear inside poisoned buffers, and compares it with the fp64 reference.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "kachel/core/instruction.hpp"
#include "kachel/kachel.hpp"
#include "ops/gemm/problem.hpp"
#include "support/matrix.hpp"

namespace kachel::detail::test {

/// Which group_index a weight has.
enum class Grouping : std::uint8_t {
  plain,     ///< none
  shifted,   ///< the first group is 32 values short
  shuffled,  ///< the columns are in random groups, of uneven sizes
};

struct Case {
  std::int64_t m = 5;
  std::int64_t n = 40;
  std::int64_t k = 136;
  Format format = Format::int4;
  Type a = Type::bf16;
  Type c = Type::bf16;
  std::int64_t group_size = 128;  ///< this and the scale's type are the format's own where it has them
  std::int64_t group_rows = 1;
  Grouping grouping = Grouping::plain;
  Type scale = Type::bf16;  ///< uint8 makes two-level scales
  int scale_exponent = 0;   ///< the scales are near two to this power
  bool zeros = false;
  bool sparse = false;
  bool gated = false;
  bool swiglu = false;
  std::int64_t x_group_size = -1;  ///< for an 8-bit x. 0 gives it a single scale
  bool fast_math = false;
  std::vector<std::int32_t> offsets = {};  ///< of experts
  std::optional<Type> bias = {};
  bool workspace = false;  ///< as much as the call asks for, up to most_workspace
  std::size_t most_workspace = std::numeric_limits<std::size_t>::max();
  Data data = Data::exact;
  Placement x = {};
  Placement out = {};
  Placement others = {};  ///< of the plain weight, the scales and the bias
  std::string config = {};
  std::optional<std::size_t> candidate = {};  ///< see candidate_of
};

/// The planner's candidates for small problems include what it would choose for large ones, and what tuning may store.
/// Returns the one with this number, counted round and round.
std::string candidate_of(const Problem& problem, const Target& target, std::size_t number);

/// For planning as if there were any amount of scratch.
template <class Options>
Options with_endless_workspace(Options options) {
  alignas(16) static char somewhere = 0;
  options.workspace = &somewhere;
  options.workspace_bytes = std::numeric_limits<std::size_t>::max();
  return options;
}

std::string describe(const Case& c);

/// The weight's values are worked out here from its codes and scales, and owe nothing to unpack().
struct TestWeight {
  PackedWeight packed;
  std::vector<float> values;
  std::vector<float> codes = {};  ///< each the value of its bits as uint8, or for int8 its own
  std::vector<float> scales = {};
  std::vector<float> zeros = {};
};

TestWeight make_weight(Target& target, const Case& c, std::mt19937& random);
std::vector<float> make_scales(std::int64_t count, Data data, Type type, int exponent, std::mt19937& random);
PackOptions options_for(const Target& target);

/// Fails the current test unless the result is right under each completion, and nothing else was written.
void check(Target& target, const Case& c);
void check_on_all_targets(const Case& c);

}  // namespace kachel::detail::test
