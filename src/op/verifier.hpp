// Compares a call's results with its entry's fp64 reference.
#pragma once

#include "op/call.hpp"

namespace kachel::detail::op {

/// An int32 result has no NaN, so each of its bytes is this until it is written. No sum of random inputs comes near.
inline constexpr std::uint8_t kUnwrittenInt32Byte = 0x7f;

struct Verdict {
  std::int64_t compared = 0;  ///< So many of the results' elements were held against the reference.
  std::int64_t elements = 0;
  double relative_error = 0;      ///< It is the largest of any result, in the Euclidean norm over what was compared.
  std::string failure = {};       ///< It names the first wrong element, and is empty if there is none.
  std::int64_t not_finite = 0;    ///< So many of all the results' elements are unwritten, NaN or infinite.
  std::int64_t stray_writes = 0;  ///< A Workbench counts the changed elements around and between a result's own.
  std::optional<double> error_bound = {};  ///< A product has this bound on relative_error. 0 asks for equality.

  bool passed() const { return failure.empty(); }
  /// Also holds a product to its bound, which finds a small error in all elements. That needs random data whose results
  /// are finite. It is empty if the result is right.
  std::string strict_failure() const;
};

/// Works out the reference once, for any number of runs. It takes every row if that is cheap, and otherwise a seeded
/// sample with the first and the last. In the other rows of a fresh result it looks for NaN, which an unwritten one
/// has.
class Verifier {
 public:
  /// The call has passed check_arguments, has its memory, and has not run yet. This waits for the device.
  Verifier(const CallRef& call, Target& target);

  /// `call` has run, with the same values. With `exact`, the reference's slack is ignored, so each element must be the
  /// exact value rounded once.
  Verdict verify(const CallRef& call, bool exact = false) const;

 private:
  struct Row {
    std::int64_t number;  ///< It counts the rows in row-major order.
    ExpectedRow expected;
  };

  static void compare(const Array& result, const std::vector<Row>& rows, bool exact, Verdict& verdict);

  Target* target_;
  std::vector<std::vector<Row>> results_;
};

/// Gives `count` rising indices below `extent`, one from each even stretch. The first and the last are among them, as
/// faults gather at the edges.
std::vector<std::int64_t> spread_over(std::int64_t extent, std::int64_t count);

}  // namespace kachel::detail::op
