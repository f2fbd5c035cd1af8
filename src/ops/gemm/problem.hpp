// All that the planner knows of a call.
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

/// In bytes. A tile whose sides are up to 1024 then spans less than a buffer's reach.
inline constexpr std::int64_t kLongestBufferStride = 1 << 20;

struct Problem {
  std::int64_t m = 0;
  std::int64_t n = 0;  ///< of one expert
  std::int64_t k = 0;
  Type a = Type::bf16;
  Type b = Type::bf16;
  Type c = Type::bf16;
  ProblemTraits traits = {};  ///< if `grouped`, the sizes are typical ones
  bool packed = true;         ///< b is
  bool sparse = false;
  Scaling earliest_scaling = Scaling::early;  ///< that the weight's values allow
  int vector_bytes = 16;  ///< the widest access that the addresses, strides and extents of the unpacked inputs allow
  bool inputs_fit_tma = true;
  bool c_fits_tma = true;    ///< and is not read
  bool fits_buffers = true;  ///< no stride is negative or over kLongestBufferStride
  bool has_workspace = true;
  std::int64_t batches = 1;  ///< or the products of a grouped launch
  std::int64_t experts = 1;  ///< which share the M rows

  auto operator<=>(const Problem&) const = default;
};

/// C^T = B * A^T.
inline Problem transposed(Problem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  problem.traits = transposed(problem.traits);
  return problem;
}

}  // namespace kachel::detail
