#include "cli/plan.hpp"

#include <fmt/format.h>

#include "cli/imagined_call.hpp"
#include "cli/problem.hpp"
#include "cli/storage.hpp"
#include "kachel/gemm/resources.hpp"
#include "ops/gemm/grid.hpp"
#include "runtime/sim_target.hpp"

namespace kachel::detail::cli {
namespace {

Plan plan_unpacked(const ProblemOptions& problem, const Hardware& hardware) {
  const Device device = Device::cpu();
  MatmulOptions options = matmul_options(problem, imagined_address(Array::bias), device);
  options.workspace = imagined_address(Array::workspace);
  options.workspace_bytes = kRoomForAnArray;
  return plan_matmul(storage_of_a(problem).first_matrix(imagined_address(Array::a), device),
                     storage_of_b(problem).first_matrix(imagined_address(Array::b), device),
                     storage_of_c(problem).first_matrix(imagined_address(Array::c), device), options, hardware);
}

Plan plan_packed(const ProblemOptions& problem, const Hardware& hardware) {
  const ImaginedCall imagined = imagine_call(problem, sim_target(hardware.arch));
  return plan_call(imagined.call, hardware, problem.constraints, kRoomForAnArray);
}

/// The library speaks of a config, which someone who typed -persistent=1 has never written.
template <class Step>
auto naming_ck_flags(const ProblemOptions& problem, const Step& step) {
  try {
    return step();
  } catch (const BadCall& error) {
    if (problem.ck_constraints.empty()) throw;
    throw BadCall(fmt::format("with {}: {}", problem.ck_constraints, error.what()));
  }
}

}  // namespace

WeightPlan weight_plan_of(const ProblemOptions& problem) {
  return plan_weight(format_of_b(problem).format, problem.n, problem.k,
                     pack_options(problem, nullptr, nullptr, Device::cpu()));
}

void check_constraints(const ProblemOptions& problem) {
  naming_ck_flags(problem, [&] { return Constraints(problem.constraints); });
}

Plan plan_for(const ProblemOptions& problem, const Hardware& hardware) {
  return naming_ck_flags(
      problem, [&] { return problem.preshuffle ? plan_packed(problem, hardware) : plan_unpacked(problem, hardware); });
}

void report_target(Report& report, const Target& target) {
  const std::string& gpu = target.hardware().name;
  report.say("target", fmt::format("{} ({}{})", target.name(), is_simulator(target) ? "simulated " : "", gpu));
  report.set("/target/name", target.name());
  report.set("/target/gpu", gpu);
  report.set("/target/simulated", is_simulator(target));
}

void report_plan(Report& report, const Plan& plan, const Hardware& hardware) {
  const Grid grid = grid_of(plan.config, plan.problem, hardware);
  const int threads = threads_of(plan.config).all;
  const int shared_bytes = shared_plan_of(plan.config).bytes;
  const std::string clusters =
      grid.launched_cluster() > 1 ? fmt::format(" in clusters of {}", grid.launched_cluster()) : "";
  const std::string copies =
      plan.copies > 0 ? ", after " + count_text(plan.copies, "aligning copy", "aligning copies") : "";
  const std::string finish = grid.finishing_blocks > 0
                                 ? ", then " + count_text(grid.finishing_blocks, "block", "blocks") + " to add up K"
                                 : "";
  report.say("plan", to_string(plan.config));
  if (plan.tuned) report.say("chosen", "by kachel tune");
  report.say("launch",
             fmt::format("{}{}, with {} threads and {} bytes of shared memory a block{}{}",
                         count_text(grid.blocks, "block", "blocks"), clusters, threads, shared_bytes, copies, finish));
  report.set("/plan/config", to_string(plan.config));
  report.set("/plan/tuned", plan.tuned);
  report.set("/plan/blocks", grid.blocks);
  report.set("/plan/cluster", grid.launched_cluster());
  report.set("/plan/threads", threads);
  report.set("/plan/shared_bytes", shared_bytes);
  report.set("/plan/aligning_copies", plan.copies);
  report.set("/plan/workspace_bytes", static_cast<std::int64_t>(plan.workspace_bytes));
}

}  // namespace kachel::detail::cli
