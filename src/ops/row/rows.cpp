#include "ops/row/rows.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

#include "ops/gemm/check.hpp"
#include "ops/tuning.hpp"

namespace kachel::detail {
namespace {

constexpr int kFewestLanes = 4;
/// The longest group that lies across one warp's lanes in every type and on every target.
constexpr int kLongestGroupInLanes = 128;

int power_of_two_from(std::int64_t value) { return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(value))); }

ConstMatrix row_or_none(const std::optional<ConstVector>& vector) { return vector ? as_row(*vector) : ConstMatrix{}; }

/// Counted in elements.
std::int64_t address_of(const ConstMatrix& matrix) {
  return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(matrix.data) / bytes_of(matrix.type));
}

bool has_whole_vectors(const ConstMatrix& matrix, int run) {
  if (matrix.rows == 0) return true;
  const int vector = std::min(run, kRowVectorBytes / bytes_of(matrix.type));
  return matrix.col_stride == 1 && matrix.cols % run == 0 && address_of(matrix) % vector == 0 &&
         (matrix.rows == 1 || matrix.row_stride % vector == 0);
}

/// Whether each row of both reaches a whole vector at the same column.
bool in_step(const ConstMatrix& x, const ConstMatrix& other, int run) {
  if (other.rows == 0) return true;
  return (address_of(x) - address_of(other)) % run == 0 &&
         (x.rows == 1 || x.row_stride % run == other.row_stride % run);
}

bool writes_rows(RowOp op) {
  return op != RowOp::sum && op != RowOp::mean && op != RowOp::max && op != RowOp::min && op != RowOp::topk_softmax;
}

int group_of(const RowCall& call) {
  if (call.group_size == kWholeRow || call.group_size >= call.x.cols) return 0;
  if (call.group_size <= kLongestGroupInLanes && is_power_of_two(call.group_size)) {
    return static_cast<int>(call.group_size);
  }
  return call.op == RowOp::quantize ? 0 : kGroupsInTurn;  // quantize makes each group a segment of its own
}

RowFit fit_of(const RowCall& call, int run) {
  const ConstMatrix out = writes_rows(call.op) ? ConstMatrix(call.out) : call.x;
  const std::array<ConstMatrix, 6> arrays{
      call.x, out, call.residual, call.new_residual, row_or_none(call.weight), row_or_none(call.bias)};
  if (std::ranges::all_of(arrays, [&](const auto& each) { return has_whole_vectors(each, run); })) {
    return RowFit::aligned;
  }
  // Groups that lie across lanes are tied to the columns, and cannot follow each row's own alignment.
  const bool is_ragged =
      group_of(call) <= 0 &&
      std::ranges::all_of(arrays, [](const auto& each) { return each.rows == 0 || each.col_stride == 1; }) &&
      in_step(call.x, out, run) && in_step(call.x, call.residual, run) && in_step(call.x, call.new_residual, run);
  return is_ragged ? RowFit::ragged : RowFit::strided;
}

/// Halved where the weights would not fit in the registers beside x.
int most_vectors(const RowConfig& c, std::int64_t vectors, const ArchTraits& arch) {
  const RowTuning tuning = row_tuning(c.op, c.x);
  const bool wider = (c.weighted && bits_of(c.weight) > bits_of(c.x)) || (c.biased && bits_of(c.bias) > bits_of(c.x));
  const int usual = c.fit == RowFit::ragged ? tuning.ragged_vectors : tuning.vectors;
  if (wider) return std::max(usual / 2, 1);
  const std::int64_t threads = arch.max_cluster * kWarpsOfOneBlock * c.lanes;
  const bool is_long = vectors > threads * usual && vectors <= 2 * threads * tuning.long_vectors;
  return is_long && c.fit == RowFit::aligned ? tuning.long_vectors : usual;
}

/// Sets lanes, run and elements for spans of `length`. Short ones get few lanes, with two vectors each to keep enough
/// bytes in flight.
void share_out(RowConfig& c, std::int64_t length, const ArchTraits& arch) {
  const int run = kRowVectorBytes / bytes_of(c.x);
  const std::int64_t vectors = ceil_div<std::int64_t>(length, run);
  const bool whole_warps = c.fit != RowFit::aligned || c.group != 0;
  c.lanes = whole_warps ? arch.lanes : std::clamp(power_of_two_from(vectors) / 2, kFewestLanes, arch.lanes);
  if (c.fit == RowFit::strided) {
    c.run = c.group > 0 ? run : 1;
    c.elements = kStridedElements;
  } else {
    c.run = run;
    c.elements =
        run * std::min(power_of_two_from(ceil_div<std::int64_t>(vectors, c.lanes)), most_vectors(c, vectors, arch));
  }
}

/// Gives a team the warps that hold `length` columns, or else as many as it can have, to stream them.
void size_team(RowPlan& plan, std::int64_t length, int warps_of_one_block, const ArchTraits& arch) {
  RowConfig& c = plan.config;
  const auto warps = static_cast<int>(std::max<std::int64_t>(ceil_div<std::int64_t>(length, c.lanes * c.elements), 1));
  const int most_warps = kRowMaxThreads / arch.lanes;
  const int wanted = warps <= warps_of_one_block ? 1 : power_of_two_from(ceil_div(warps, kWarpsInACluster));
  const int blocks = std::min(wanted, arch.max_cluster);
  c.streamed = warps > blocks * most_warps || c.group == kGroupsInTurn;
  // The loop's addresses need registers too.
  if (c.streamed && c.weighted && c.fit != RowFit::aligned && c.run > 1) {
    c.elements = std::min(c.elements, (c.op == RowOp::add_norm_quantize ? 1 : 2) * c.run);
  }
  plan.arguments.blocks = blocks;
  plan.arguments.warps = std::min(ceil_div(warps, blocks), most_warps);
  plan.arguments.threads = (warps == 1 ? kWarpsOfShortRows : plan.arguments.warps) * arch.lanes;
}

int rows_to_prefetch(const RowCall& call, const Hardware& hardware) {
  const std::int64_t row_bytes = call.x.cols * bytes_of(call.x.type) * (call.residual.rows > 0 ? 2 : 1);
  const auto bytes = static_cast<std::int64_t>(kPrefetchedSeconds * hardware.bytes_per_second);
  return static_cast<int>(ceil_div(bytes, std::max<std::int64_t>(row_bytes, 1)));
}

RowConfig config_of(const RowCall& call) {
  return {.op = call.op,
          .x = call.x.type,
          .out = call.out.type,
          .weight = call.weight ? call.weight->type : call.x.type,
          .bias = call.bias ? call.bias->type : call.x.type,
          .weighted = call.weight.has_value(),
          .biased = call.bias.has_value(),
          .fit = fit_of(call, kRowVectorBytes / bytes_of(call.x.type)),
          .group = group_of(call)};
}

RowArguments arguments_of(const RowCall& call) {
  const auto for_every_row = [](const std::optional<ConstVector>& vector) {
    StridedArray array = strided(row_or_none(vector));
    array.row_stride = 0;
    return array;
  };
  return {.x = strided(call.x),
          .residual = strided(call.residual),
          .weight = for_every_row(call.weight),
          .bias = for_every_row(call.bias),
          .out = strided(call.out),
          .new_residual = strided(call.new_residual),
          .notes = strided(call.notes),
          .segment_cols = static_cast<int>(call.x.cols),
          .group_size = static_cast<int>(call.group_size == kWholeRow ? call.x.cols  //
                                                                      : std::min(call.group_size, call.x.cols)),
          .epsilon = call.epsilon,
          .renormalize = call.renormalize};
}

}  // namespace

RowPlan plan_rows(const RowCall& call, const Hardware& hardware) {
  const ArchTraits arch = traits_of(hardware.arch);
  RowPlan plan{config_of(call), arguments_of(call)};
  RowConfig& c = plan.config;
  RowArguments& arguments = plan.arguments;

  int length = c.group > 0 ? arguments.x.cols : arguments.group_size;
  share_out(c, length, arch);
  int warps_of_one_block = kWarpsOfOneBlock;
  if (c.op == RowOp::quantize && length > 0) {
    // Groups are independent of each other, so no warp needs to wait for another's.
    if (c.group > 0) length = c.lanes * c.elements;
    arguments.segment_cols = length;
    arguments.segments = ceil_div(arguments.x.cols, length);
    // Few rows would leave most SMs idle. The other operators keep their split, as it decides the order of their sums.
    if (call.x.rows * arguments.segments * 4 <= hardware.sm_count) warps_of_one_block = kWarpsInACluster;
  }
  size_team(plan, length, warps_of_one_block, arch);
  if (arguments.blocks > 1) arguments.rows_ahead = rows_to_prefetch(call, hardware);

  const std::int64_t teams = call.x.rows * arguments.segments;
  const int teams_in_block = arguments.threads / (arguments.warps * c.lanes);
  plan.blocks = ceil_div<std::int64_t>(teams, teams_in_block) * arguments.blocks;
  if (std::max(teams, plan.blocks) > kLargestDimension) {
    throw BadCall(fmt::format("x is [{}, {}], which is too much for one launch. Split its rows over several calls",
                              call.x.rows, call.x.cols));
  }
  return plan;
}

KernelSource source_of(const RowConfig& c) {
  // In the order of the enums.
  static constexpr std::array kOps{"quantize", "sum",          "mean",       "max",      "min",
                                   "softmax",  "topk_softmax", "layer_norm", "rms_norm", "add_norm_quantize"};
  static constexpr std::array kFits{"aligned", "ragged", "strided"};
  const char* op = kOps.at(static_cast<std::size_t>(c.op));
  return {fmt::format("kachel_{}", op),
          fmt::format("#include \"kachel/ops/row_kernel.hpp\"\n"
                      "using namespace kachel;\n"
                      "using namespace kachel::detail;\n"
                      "using Kernel = RowKernel<RowConfig{{.op = RowOp::{0}, .x = Type::{1}, .out = Type::{2}, "
                      ".weight = Type::{3}, .bias = Type::{4}, .weighted = {5}, .biased = {6}, .fit = RowFit::{7}, "
                      ".lanes = {8}, .run = {9}, .elements = {10}, .streamed = {11}, .group = {12}}}>;\n"
                      "KACHEL_EXPORT_KERNEL(kachel_{0}, Kernel)\n",
                      op, name_of(c.x), name_of(c.out), name_of(c.weight), name_of(c.bias), c.weighted, c.biased,
                      kFits.at(static_cast<std::size_t>(c.fit)), c.lanes, c.run, c.elements, c.streamed, c.group)};
}

void run_rows(const RowCall& call, const std::string& target_name, Stream stream) {
  Target& target = target_named(target_name, call.x.device);
  if (call.x.rows == 0 || (call.out.cols == 0 && call.notes.cols == 0)) return;
  const RowPlan plan = plan_rows(call, target.hardware());
  const std::array regions{region_of(call.out, true),        region_of(call.new_residual, true),
                           region_of(call.notes, true),      region_of(call.x),
                           region_of(call.residual),         region_of(row_or_none(call.weight)),
                           region_of(row_or_none(call.bias))};
  kernel_for(target, plan.config)
      .launch({.blocks = plan.blocks,
               .threads = plan.arguments.threads,
               .cluster = plan.arguments.blocks,
               .shared_bytes = kRowSharedBytes,
               .overlap = true,
               .stream = stream,
               .arguments = &plan.arguments,
               .regions = regions});
}

}  // namespace kachel::detail
