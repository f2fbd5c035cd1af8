#include "ops/gemm/launch.hpp"

#include <algorithm>
#include <map>

#include "ops/gemm/copies.hpp"
#include "ops/gemm/function.hpp"
#include "ops/gemm/kernels.hpp"
#include "ops/gemm/views.hpp"

namespace kachel::detail {
namespace {

const GemmPlan& plan_for(op::Launcher& launcher, const Problem& exact) {
  // A guard along M can only be left out for the very M that was checked.
  const bool pins_guard = launcher.constraints().find("pad_m") != std::string_view::npos;
  return launcher.plan<GemmKernels>(pins_guard ? exact : as_planned(exact));
}

/// Says what a route may put into the workspace.
enum class Scratch : std::uint8_t { nothing, copies, copies_and_parts };

/// A product's input copies, with the problem that remains after them, its plan and its grid.
struct Route {
  Route(op::Launcher& launcher, const Call& call, Scratch scratch)
      : copies(scratch != Scratch::nothing ? InputCopies(call, launcher.hardware().arch) : InputCopies()) {
    if (scratch == Scratch::nothing && call.weight != nullptr && call.weight->is_permuted())
      refuse_without_room_to_gather();
    problem = copies.count() == 0 ? problem_of(call) : problem_of(copies.redirected(call, op::imagined_address(0)));
    problem.has_workspace = scratch == Scratch::copies_and_parts;
    plan = &plan_for(launcher, problem);
    grid = grid_of(plan->config(), problem, launcher.hardware());
  }

  /// The scratch holds the copies, and then stream-K's parts.
  std::size_t bytes() const { return copies.bytes() + grid.part_bytes; }

  InputCopies copies;
  Problem problem;
  const GemmPlan* plan;
  Grid grid;
};

/// The fastest route for which the call has enough scratch.
Route affordable_route(op::Launcher& launcher, const Call& call) {
  for (const Scratch scratch : {Scratch::copies_and_parts, Scratch::copies}) {
    Route route(launcher, call, scratch);
    if (route.bytes() == 0 || launcher.scratch(route.bytes()) != nullptr) return route;
  }
  return {launcher, call, Scratch::nothing};
}

void check_tiles(std::int64_t tiles) {
  if (tiles > kLargestDimension) throw BadCall("out has over 2^31 tiles. Split the problem");
}

op::LaunchShape shape_of(const GemmPlan& plan, const Grid& grid) {
  return {.blocks = grid.blocks,
          .threads = plan.geometry().threads,
          .cluster = grid.launched_cluster(),
          .shared_bytes = plan.geometry().shared_bytes,
          .overlap = plan.config().unstable.overlap};
}

/// `call` reads the route's copies, which have been launched.
void launch_kernel(op::Launcher& launcher, const Route& route, const Call& call, char* scratch) {
  const GemmPlan& plan = *route.plan;
  DescribedArguments arguments;
  const std::string fusion =
      add_views(arguments, call, plan.config().transpose_c, fusion_source(call, plan.config().transpose_c));
  if (call.layered != nullptr) arguments.layer = call.layered->parts;
  if (Target* target = launcher.target())
    fill_arguments(arguments, *target, plan.config(), plan.geometry().boxes, call);
  fill_function_inputs(arguments, plan.config(), call);
  arguments.schedule = route.grid.schedule;
  arguments.stream = route.grid.stream;
  if (route.grid.part_bytes > 0) arguments.stream.parts = scratch + route.copies.bytes();
  op::LaunchShape shape = shape_of(plan, route.grid);
  launcher.launch(plan, shape, arguments, fusion);
  arguments.stream.finishing = true;
  arguments.schedule.split = route.grid.finishing_split;
  shape.blocks = route.grid.finishing_blocks;
  shape.cluster *= route.grid.finishing_split;
  launcher.launch(plan, shape, arguments, fusion);
}

struct GroupedLaunch {
  const GemmPlan* plan;
  Grid all = {};
  GroupedArguments arguments = {};

  void add(const op::Launcher& launcher, const Call& call) {
    const Grid grid = grid_of(plan->config(), problem_of(call), launcher.hardware());
    check_tiles(all.blocks + grid.blocks);
    GemmArguments& group = arguments.groups[arguments.count++];
    if (Target* target = launcher.target())
      fill_arguments(group, *target, plan->config(), plan->geometry().boxes, call);
    group.schedule = grid.schedule;
    group.schedule.first_block = static_cast<int>(all.blocks);
    all.blocks += grid.blocks;
    all.cluster = grid.cluster;
  }
};

/// Takes the mean sizes, coarsely, so that groups which change from call to call share a few plans.
Problem typical_problem(Problem kind, const std::vector<const Call*>& members) {
  for (const Call* call : members) {
    kind.m += call->c.rows;
    kind.n += call->c.cols;
    kind.k += call->k;
  }
  for (std::int64_t* size : {&kind.m, &kind.n, &kind.k}) *size = coarse_m(*size / std::ssize(members));
  kind.batches = std::min<std::int64_t>(std::ssize(members), GroupedArguments::kMost);
  kind.traits.grouped = true;
  return kind;
}

}  // namespace

CallPlan plan_call(const Call& call, const Hardware& hardware, std::string_view constraints,
                   std::size_t workspace_bytes) {
  op::Rehearsal rehearsal;
  op::Launcher launcher(rehearsal, hardware, nullptr, constraints, workspace_bytes);
  const Route route = affordable_route(launcher, call);
  return {route.problem, route.plan->config(), static_cast<int>(route.copies.count()), route.bytes(),
          route.plan->is_tuned()};
}

std::size_t wanted_scratch(op::Launcher& launcher, const Call& call) {
  return Route(launcher, call, Scratch::copies_and_parts).bytes();
}

const Config& launch_gemm(op::Launcher& launcher, const Call& call) {
  const Route route = affordable_route(launcher, call);
  check_tiles(route.grid.tiles);
  auto* const scratch = static_cast<char*>(launcher.scratch(route.bytes()));
  if (route.copies.count() == 0) {
    launch_kernel(launcher, route, call, scratch);
  } else {
    route.copies.launch(launcher, call, scratch, route.plan->config().unstable.overlap);
    launch_kernel(launcher, route, route.copies.redirected(call, scratch), scratch);
  }
  return route.plan->config();
}

void launch_grouped(op::Launcher& launcher, std::span<const Call> calls) {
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
    const GemmPlan& plan = plan_for(launcher, typical_problem(kind, members));
    for (std::size_t i = 0; i < members.size(); ++i) {
      if (i % GroupedArguments::kMost == 0) launches.emplace_back(&plan);
      launches.back().add(launcher, *members[i]);
    }
  }
  for (const GroupedLaunch& each : launches)
    launcher.launch(*each.plan, shape_of(*each.plan, each.all), each.arguments);
}

}  // namespace kachel::detail
