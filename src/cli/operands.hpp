// A problem's arrays in a target's memory, and the call that multiplies them.
#pragma once

#include <memory>
#include <variant>

#include "cli/options.hpp"
#include "cli/storage.hpp"
#include "ops/gemm/launch.hpp"
#include "runtime/target.hpp"

namespace kachel::detail::cli {

using Memory = std::shared_ptr<void>;

/// B as the call takes it: plain for matmul, or packed for linear.
using Weight = std::variant<Memory, PackedWeight>;

class Operands {
 public:
  /// At most, and without the call's scratch.
  static double needed_bytes(const ProblemOptions& problem);

  /// Holds the values of Inputs. Gaps are blank, and so is C unless there is a beta. Throws OutOfMemory.
  Operands(Target& target, const ProblemOptions& problem);

  Target& target() const { return *target_; }
  const ProblemOptions& problem() const { return problem_; }
  const Weight& weight() const { return weight_; }
  /// The same values in memory of their own.
  Weight another_weight() const;
  void multiply(const Weight& weight, Stream stream = nullptr) const;
  /// What multiply does.
  CallPlan plan() const;
  /// Puts these constraints in place of the problem's, and C back as it was at first.
  void start_over(const std::string& constraints);

  const void* c() const { return c_.get(); }
  std::size_t weight_bytes() const;
  /// Of A and its scales, the weight, the bias and C, each counted once, and C again if it is read.
  double bytes_moved() const;

 private:
  Matrix view(const Storage& storage, const Memory& memory) const;
  Memory make_plain_b() const;
  Memory make_c() const;
  PackedWeight pack_weight() const;
  void provide_workspace();

  Target* target_;
  ProblemOptions problem_;
  Memory a_;
  Memory plain_b_;
  Memory a_scales_;
  Memory scales_;
  Memory zeros_;
  Memory global_scale_;
  Memory bias_;
  Memory c_;
  Memory workspace_;
  MatmulOptions options_;
  LinearOptions linear_options_;
  Weight weight_;
};

}  // namespace kachel::detail::cli
