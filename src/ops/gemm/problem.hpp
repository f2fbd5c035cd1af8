// A Problem is all that the planner knows of a call.
#pragma once

#include <array>
#include <bit>
#include <compare>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kachel/gemm/config.hpp"

namespace kachel::detail {

static_assert(std::has_unique_object_representations_v<ProblemTraits>);

inline auto bytes_in(const ProblemTraits& traits) {
  return std::bit_cast<std::array<unsigned char, sizeof(ProblemTraits)>>(traits);
}
inline auto operator<=>(const ProblemTraits& a, const ProblemTraits& b) { return bytes_in(a) <=> bytes_in(b); }
inline bool operator==(const ProblemTraits& a, const ProblemTraits& b) { return bytes_in(a) == bytes_in(b); }

/// With strides of up to this many bytes, a tile whose sides are up to 1024 spans less than a buffer's reach.
inline constexpr std::int64_t kLongestBufferStride = 1 << 20;

struct Problem {
  std::int64_t m = 0;
  std::int64_t n = 0;  ///< With experts, this is the N of one.
  std::int64_t k = 0;
  Type a = Type::bf16;
  Type b = Type::bf16;
  Type c = Type::bf16;
  ProblemTraits traits = {};  ///< If `grouped` is set, the sizes are typical ones.
  bool packed = true;         ///< B is a packed weight.
  bool sparse = false;
  Scaling earliest_scaling = Scaling::early;  ///< The weight's values allow this mode and the later ones.
  int vector_bytes = 16;  ///< The unpacked inputs' addresses, strides and extents allow accesses this wide.
  bool inputs_fit_tma = true;
  bool c_fits_tma = true;    ///< TMA can write C, and nothing reads it.
  bool fits_buffers = true;  ///< No stride is negative or over kLongestBufferStride.
  bool has_workspace = true;
  bool a_straddles =
      false;  ///< Most of the 128 bytes that TMA loads at a time of an unpacked A lie in two lines of the L2.
  bool b_straddles = false;
  int a_repeats = 1;  ///< A is a view in which each element of memory stands about this often.
  int b_repeats = 1;
  std::int64_t batches = 1;  ///< A grouped launch counts its products here.
  std::int64_t experts = 1;  ///< The experts share the M rows.

  auto operator<=>(const Problem&) const = default;
};

/// Returns the problem C^T = B * A^T.
inline Problem transposed(Problem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  std::swap(problem.a_straddles, problem.b_straddles);
  std::swap(problem.a_repeats, problem.b_repeats);
  problem.traits = transposed(problem.traits);
  return problem;
}

}  // namespace kachel::detail
