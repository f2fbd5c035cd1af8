// Compares a result with the fp64 reference.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/options.hpp"
#include "runtime/target.hpp"

namespace kachel::detail::cli {

/// The elements of C that are compared: where these rows and columns cross, in these matrices of the batch. All three
/// ascend, and end with the last one.
struct Sample {
  std::vector<std::int64_t> matrices;
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> cols;
};

/// All of C if its reference is cheap. The same problem always has the same sample.
Sample choose_sample(const ProblemOptions& problem);

/// The relative error that a right result stays under. 0 asks for equality.
double error_bound(const ProblemOptions& problem);

struct Verdict {
  std::int64_t matrices = 0;  ///< of the sample
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  double error = 0;
  double bound = 0;
  std::int64_t not_finite = 0;    ///< in all of C. An element that is still blank counts, in int32 too
  std::int64_t stray_writes = 0;  ///< elements in the gaps of C's stride that are no longer blank

  bool passed() const { return (error == 0 || error < bound) && not_finite == 0 && stray_writes == 0; }
};

/// Why it has not passed.
std::string failure_text(const Verdict& verdict, const ProblemOptions& problem);

/// Works out the reference once, for any number of results.
class Verifier {
 public:
  explicit Verifier(const ProblemOptions& problem);

  /// `c` lies as storage_of_c says, and should hold the result for the problem's Inputs.
  Verdict verify(Target& target, const void* c) const;

 private:
  ProblemOptions problem_;
  Sample sample_;
  std::vector<double> expected_;
};

}  // namespace kachel::detail::cli
