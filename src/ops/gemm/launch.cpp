#include "ops/gemm/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "base/once.hpp"
#include "kachel/gemm/resources.hpp"
#include "ops/gemm/arguments.hpp"
#include "ops/gemm/copies.hpp"
#include "ops/gemm/function.hpp"
#include "ops/gemm/plan.hpp"
#include "ops/gemm/tuned.hpp"

namespace kachel::detail {
namespace {

/// A Config with the figures of its geometry that each launch needs.
struct Plan {
  explicit Plan(const Config& chosen)
      : config(chosen),
        threads(threads_of(chosen).all),
        shared_bytes(shared_plan_of(chosen).bytes),
        boxes(packed_boxes(chosen)) {}

  /// Only the kernel without callers' functions is remembered here.
  const Kernel& kernel(Target& target, const std::string& fusion) const {
    if (!fusion.empty()) return target.kernel(gemm_source(config, fusion));
    if (plain.load() == nullptr) plain = &target.kernel(gemm_source(config));
    return *plain.load();
  }

  Config config;
  int threads;
  int shared_bytes;
  PackedBoxes boxes;
  mutable std::atomic<const Kernel*> plain = nullptr;
};

/// Remembers the plan for each problem, as planning takes far longer than a launch.
class Plans {
 public:
  const Plan& get(Target& target, const Problem& exact, const std::string& config) {
    // A guard along M can only be left out for the very M that was checked.
    const Problem problem = config.find("pad_m") == std::string::npos ? as_planned(exact) : exact;
    return known_.get(std::forward_as_tuple(&target, problem, config),
                      [&] { return Plan(config_for(exact, target.hardware(), Constraints(config))); });
  }

 private:
  Memo<std::tuple<Target*, Problem, std::string>, Plan> known_;
};

Plans& plans() {
  static Plans instance;
  return instance;
}

/// A call's copies and its problem after them.
struct Route {
  Route(const Call& call, bool has_workspace) : copies(has_workspace ? InputCopies(call) : InputCopies()) {
    alignas(16) static char somewhere = 0;
    if (!has_workspace && call.weight != nullptr && call.weight->is_permuted()) {
      throw BadCall(
          "workspace is missing or too small, but this weight's group_index needs x's columns gathered. Give as much "
          "as linear_workspace_bytes asks for");
    }
    problem = copies.count() == 0 ? problem_of(call) : problem_of(copies.redirected(call, &somewhere));
    problem.has_workspace = has_workspace;
  }

  InputCopies copies;
  Problem problem;
};

/// That, planned for a target.
struct PlannedRoute : Route {
  PlannedRoute(Target& target, const Call& call, const std::string& constraints, bool has_workspace)
      : Route(call, has_workspace),
        plan(&plans().get(target, problem, constraints)),
        grid(grid_of(plan->config, problem, target.hardware())) {}

  std::size_t bytes() const { return copies.bytes() + grid.part_bytes; }

  const Plan* plan;
  Grid grid;
};

/// Only the simulator looks at them.
void add_regions(std::vector<Region>& regions, const Target& target, const Call& call) {
  if (target.device() != Device::cpu()) return;
  for_each_input(call, [&](std::string_view /*name*/, const Matrices& input) { regions.push_back(region_of(input)); });
  regions.push_back(region_of(call.c, true));
  if (call.weight != nullptr) regions.push_back(call.weight->region(false));
}

void check_tiles(std::int64_t tiles) {
  if (tiles > std::numeric_limits<int>::max()) throw BadCall("out has over 2^31 tiles. Split the problem");
}

Launch launch_of(const Plan& plan, const Grid& grid, const void* arguments, std::span<const Region> regions,
                 Stream stream) {
  return {.blocks = grid.blocks,
          .threads = plan.threads,
          .cluster = grid.launched_cluster(),
          .shared_bytes = plan.shared_bytes,
          .overlap = plan.config.unstable.overlap,
          .stream = stream,
          .arguments = arguments,
          .regions = regions};
}

/// `call` is the original, redirected to the copies. The workspace has them, and then stream-K's parts.
void run_route(Target& target, const PlannedRoute& route, const Call& original, const Call& call, void* workspace) {
  const Plan& plan = *route.plan;
  check_tiles(route.grid.tiles);
  const Kernel& kernel = plan.kernel(target, fusion_source(call, plan.config.transpose_c));
  FusedArguments arguments;
  fill_arguments(arguments, target, plan.config, plan.boxes, call);
  fill_function_inputs(arguments, plan.config, call);
  arguments.schedule = route.grid.schedule;
  arguments.stream = route.grid.stream;
  std::vector<Region> regions;
  add_regions(regions, target, call);
  if (route.grid.part_bytes > 0) {
    arguments.stream.parts = static_cast<char*>(workspace) + route.copies.bytes();
    regions.push_back({arguments.stream.parts, route.grid.part_bytes, true});
  }
  route.copies.launch(target, original, workspace);
  Launch launch = launch_of(plan, route.grid, &arguments, regions, call.stream);
  kernel.launch(launch);
  if (route.grid.finishing_blocks == 0) return;
  arguments.stream.finishing = true;
  launch.blocks = route.grid.finishing_blocks;
  kernel.launch(launch);
}

struct GroupedLaunch {
  const Plan* plan;
  const Kernel* kernel;
  Grid all = {};
  std::vector<Region> regions = {};
  GroupedArguments arguments = {};

  void add(Target& target, const Call& call) {
    const Grid grid = grid_of(plan->config, problem_of(call), target.hardware());
    check_tiles(all.blocks + grid.blocks);
    GemmArguments& group = arguments.groups[arguments.count++];
    fill_arguments(group, target, plan->config, plan->boxes, call);
    group.schedule = grid.schedule;
    group.schedule.first_block = static_cast<int>(all.blocks);
    all.blocks += grid.blocks;
    all.cluster = grid.cluster;
    add_regions(regions, target, call);
  }
};

/// The mean sizes, coarsely, so that groups which change from call to call share a few plans.
Problem typical_problem(Problem kind, const std::vector<const Call*>& members) {
  for (const Call* call : members) {
    kind.m += call->c.rows;
    kind.n += call->c.cols;
    kind.k += call->k;
  }
  for (std::int64_t* size : {&kind.m, &kind.n, &kind.k}) *size = planned_m(*size / std::ssize(members));
  kind.batches = std::min<std::int64_t>(std::ssize(members), GroupedArguments::kMost);
  kind.traits.grouped = true;
  return kind;
}

}  // namespace

Workspace workspace_at(void* memory, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(memory) % 16 != 0) {
    throw BadCall(fmt::format("workspace is at {}. Align it to 16 bytes", memory));
  }
  return [=](std::size_t wanted) { return wanted <= bytes ? memory : nullptr; };
}

CallPlan plan_call(const Call& call, const Hardware& hardware, const std::string& constraints,
                   std::size_t workspace_bytes) {
  const auto plan_with = [&](bool has_workspace) {
    const Route route(call, has_workspace);
    const Constraints pinned(constraints);
    const Config config = config_for(route.problem, hardware, pinned);
    return CallPlan{route.problem, config, static_cast<int>(route.copies.count()),
                    route.copies.bytes() + grid_of(config, route.problem, hardware).part_bytes,
                    pinned.empty() && tuned_config(as_planned(route.problem), hardware)};
  };
  const CallPlan best = plan_with(true);
  return best.workspace_bytes <= workspace_bytes ? best : plan_with(false);
}

std::size_t workspace_bytes(Target& target, const Call& call, const std::string& constraints) {
  return PlannedRoute(target, call, constraints, true).bytes();
}

const Config& run(Target& target, const Call& call, const std::string& constraints, const Workspace& workspace) {
  PlannedRoute route(target, call, constraints, true);
  void* scratch = route.bytes() > 0 ? workspace(route.bytes()) : nullptr;
  if (scratch != nullptr) {
    check_workspace(call, scratch, route.bytes());
    run_route(target, route, call, route.copies.redirected(call, scratch), scratch);
  } else {
    if (route.bytes() > 0) route = PlannedRoute(target, call, constraints, false);
    run_route(target, route, call, call, nullptr);
  }
  return route.plan->config;
}

void run_grouped(Target& target, std::span<const Call> calls, const std::string& constraints) {
  std::map<Problem, std::vector<const Call*>> by_kind;
  for (const Call& call : calls) {
    Problem kind = problem_of(call);
    kind.m = kind.n = kind.k = 0;
    by_kind[kind].push_back(&call);
  }
  std::vector<GroupedLaunch> launches;
  for (auto& [kind, members] : by_kind) {
    // The longest blocks start first, so that the launch does not end on them.
    std::ranges::sort(members, std::greater{}, &Call::k);
    const Plan& plan = plans().get(target, typical_problem(kind, members), constraints);
    for (std::size_t i = 0; i < members.size(); ++i) {
      if (i % GroupedArguments::kMost == 0) launches.push_back({&plan, &plan.kernel(target, {})});
      launches.back().add(target, *members[i]);
    }
  }
  for (const GroupedLaunch& each : launches) {
    each.kernel->launch(launch_of(*each.plan, each.all, &each.arguments, each.regions, calls.front().stream));
  }
}

}  // namespace kachel::detail
