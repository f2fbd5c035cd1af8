#include "ops/gemm/weight_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "kachel/gemm/config_error.hpp"
#include "op/check.hpp"
#include "ops/gemm/call.hpp"

namespace kachel::detail {
namespace {

constexpr std::int64_t kLongestStoredGroup = 128;
constexpr int kChunk = WeightShape::kChunk;

void choose_rows(WeightInfo& info, std::int64_t rows, const PackOptions& options) {
  const std::int64_t experts = options.experts.value_or(1);
  if (experts < 1 || experts > kLargestDimension / kSlabRows || rows % experts != 0) {
    throw BadCall(
        fmt::format("experts is {}, but it must be at least 1, and divide the weight's {} rows", experts, rows));
  }
  info.n = rows / experts;
  info.experts = options.experts;
  info.gated = options.gated;
  if (info.gated && info.n % 2 != 0) {
    throw BadCall(fmt::format("gated is set, but N is {}. A gate and what it gates need as many rows each", info.n));
  }
  const std::int64_t padded_rows = round_up<std::int64_t>(info.n, kSlabRows) * experts;
  if (padded_rows > kLargestDimension || static_cast<double>(rows) * static_cast<double>(info.k) > 0x1p48) {
    throw BadCall(fmt::format("weight is [{}, {}], more than can be packed. Split it", rows, info.k));
  }
}

void refuse_if(bool given, std::string_view name, const FormatTraits& format, std::string_view lacks) {
  if (given) throw BadCall(fmt::format("{} is given, but format {} has {}. Leave it out", name, format.name, lacks));
}

bool is_two_level(const FormatTraits& format, const PackOptions& options) {
  return format.codes == Type::int4 && options.activations == Type::int8;
}

/// The 8-bit matrix instructions take 32 of K at once.
int shortest_stored_group(const WeightInfo& info) { return info.two_level ? 32 : kChunk; }

void check_activations(const FormatTraits& format, const PackOptions& options) {
  if (!options.activations) return;
  const Type x = *options.activations;
  check_type("activations", x, {Type::fp8, Type::bf8, Type::int8});
  const bool two_level = is_two_level(format, options);
  if (!can_multiply_packed(x, format.codes, two_level)) {
    throw BadCall(fmt::format("activations is {}, but format {} cannot multiply those. Leave it out{}", name_of(x),
                              format.name,
                              is_half(format.codes) ? ""
                              : x == Type::int8     ? ", or use fp8"
                                                    : ", or use int8"));
  }
  if (!two_level) return;
  if (options.scales && options.scales->type != Type::uint8) {
    throw BadCall(
        fmt::format("scales has type {}, but int4 for int8 activations needs two-level scales. Give uint8 "
                    "scales and a global_scale for each row, or leave activations out and use fp8 ones",
                    name_of(options.scales->type)));
  }
  if (options.group_rows != 1) {
    throw BadCall(
        fmt::format("a group has {} rows, but two-level scales belong to one row each. Use 1, or leave "
                    "activations out",
                    options.group_rows));
  }
}

void check_suits_format(const FormatTraits& format, const PackOptions& options) {
  if (format.group_size == 0) {
    if (options.group_size) {
      throw BadCall(
          fmt::format("group_size is {}, but format {} has no scales. Leave it out", *options.group_size, format.name));
    }
    refuse_if(options.group_rows != 1, "group_rows", format, "no scales");
    refuse_if(options.group_index.has_value(), "group_index", format, "no scales");
  }
  if (format.scale &&
      (options.group_size.value_or(format.group_size) != format.group_size || options.group_rows != 1)) {
    throw BadCall(fmt::format("group_size is {} for {} rows, but format {} has groups of {} in one row. Leave it out",
                              options.group_size.value_or(format.group_size), options.group_rows, format.name,
                              format.group_size));
  }
  refuse_if(options.zeros && format.codes != Type::int4, "zeros", format, "no zero points");
  if (!options.symmetric && format.codes != Type::int4) {
    throw BadCall(fmt::format("symmetric is false, but format {} has no zero points. Use int4", format.name));
  }
  check_activations(format, options);
  if (options.sparse && !is_half(format.codes) && !is_fp8(format.codes)) {
    throw BadCall(
        fmt::format("sparse is set, but format {} has no sparse form. Use bf16, fp16, fp8 or bf8", format.name));
  }
  if (options.group_rows < 1 && options.group_rows != -1) {
    throw BadCall(fmt::format("group_rows is {}. Use 1 or more, or -1 for all rows", options.group_rows));
  }
}

/// How many groups a group_index speaks of.
std::int64_t count_groups(const std::vector<std::int32_t>& index, const PackOptions& options) {
  const std::int64_t limit = options.scales ? options.scales->cols : std::ssize(index);
  const auto outside = std::ranges::find_if(index, [&](std::int32_t group) { return group < 0 || group >= limit; });
  if (outside != index.end()) {
    throw BadCall(fmt::format("group_index[{}] is {}, but it must be from 0 to {}", outside - index.begin(), *outside,
                              limit - 1));
  }
  return options.scales || index.empty() ? limit : std::ranges::max(index) + 1;
}

/// The longest stored group that a group_index allows with the columns left where they are, or 0.
int stored_group_in_place(const std::vector<std::int32_t>& index, int shortest) {
  std::int64_t stored = kLongestStoredGroup;
  for (std::int64_t col = 1; col < std::ssize(index); ++col) {
    if (index[col] != index[col - 1]) stored = std::gcd(stored, col);
  }
  return stored >= shortest ? static_cast<int>(stored) : 0;
}

/// Returns how many columns each group has, in the expert where it has the most.
std::vector<std::size_t> group_widths(const WeightPlan& plan) {
  std::vector<std::size_t> widths(plan.info.scale_cols);
  for (std::int64_t row = 0; row < plan.index_rows(); ++row) {
    std::vector<std::size_t> counts(widths.size());
    for (std::int64_t col = 0; col < plan.info.k; ++col) {
      const std::int32_t group = plan.group_index[row * plan.info.k + col];
      widths[group] = std::max(widths[group], ++counts[group]);
    }
  }
  return widths;
}

/// Sorts the columns by group, and pads each group to whole stored ones: the longest that cost little. A group starts
/// at the same packed column in all experts.
int permute(WeightPlan& plan) {
  const std::vector<std::size_t> widths = group_widths(plan);
  const auto padded_k = [&](std::size_t stored) {
    return std::accumulate(widths.begin(), widths.end(), std::size_t{0},
                           [&](std::size_t sum, std::size_t width) { return sum + round_up(width, stored); });
  };
  std::size_t stored = kLongestStoredGroup;
  const std::size_t shortest = shortest_stored_group(plan.info);
  while (stored > shortest && padded_k(stored) > padded_k(shortest) + padded_k(shortest) / 16) stored /= 2;
  if (padded_k(stored) > kLargestDimension - kSliceK)
    throw BadCall("group_index has too many groups. Split the weight");
  GroupTables& tables = plan.tables;
  std::vector<std::size_t> starts;
  for (std::int32_t group = 0; group < std::ssize(widths); ++group) {
    starts.push_back(tables.group_of.size() * kChunk);
    tables.group_of.insert(tables.group_of.end(), round_up(widths[group], stored) / kChunk, group);
  }
  plan.shape.packed_k = round_up<std::int64_t>(std::ssize(tables.group_of) * kChunk, kSliceK);
  tables.column_of.assign(plan.index_rows() * plan.shape.packed_k, -1);
  for (std::int64_t row = 0; row < plan.index_rows(); ++row) {
    std::vector<std::size_t> next = starts;
    for (std::int32_t col = 0; col < plan.info.k; ++col)
      tables.column_of[row * plan.shape.packed_k + next[plan.group_index[row * plan.info.k + col]]++] = col;
  }
  return static_cast<int>(stored);
}

/// Returns the stored group.
int follow_group_index(WeightPlan& plan) {
  const int in_place =
      plan.index_rows() == 1 ? stored_group_in_place(plan.group_index, shortest_stored_group(plan.info)) : 0;
  const int stored = in_place > 0 ? in_place : permute(plan);
  GroupTables& tables = plan.tables;
  for (std::int64_t col = 0; in_place > 0 && col < plan.info.k; col += kChunk)
    tables.group_of.push_back(plan.group_index[col]);
  while (std::ssize(tables.group_of) < plan.shape.packed_k / kChunk) tables.group_of.push_back(tables.group_of.back());
  tables.first_chunk.assign(plan.info.scale_cols, -1);
  for (std::int32_t chunk = 0; chunk < std::ssize(tables.group_of); ++chunk) {
    if (std::int32_t& first = tables.first_chunk[tables.group_of[chunk]]; first < 0) first = chunk;
  }
  return stored;
}

void choose_groups(WeightPlan& plan, const FormatTraits& format, const PackOptions& options) {
  WeightInfo& info = plan.info;
  const auto within = [](std::int64_t size, std::int64_t all) {
    return static_cast<int>(std::clamp<std::int64_t>(size == -1 ? all : size, 1, std::max<std::int64_t>(all, 1)));
  };
  info.group_size = options.group_size.value_or(format.group_size);
  info.group_rows = options.group_rows;
  info.has_zeros = options.zeros.has_value() || !options.symmetric;
  info.two_level = is_two_level(format, options);
  const std::optional<Type> prescribed = info.two_level ? Type::uint8 : format.scale;
  int stored = stored_scale_group("group_size", info.group_size, format.scale ? kLargestDimension : info.k);
  plan.shape.group_size = within(info.group_size, info.k);
  plan.shape.group_rows = within(info.group_rows, info.n);
  info.scale_rows = info.group_rows == -1 ? 1 : ceil_div<std::int64_t>(info.n, plan.shape.group_rows);
  info.scale_cols = info.group_size == -1 ? 1 : ceil_div<std::int64_t>(info.k, plan.shape.group_size);
  if (options.group_index) {
    info.scale_cols = count_groups(plan.group_index, options);
    stored = follow_group_index(plan);
  }
  if (stored < shortest_stored_group(info)) {
    throw BadCall(fmt::format("group_size is {}, but int8 activations need a multiple of 32", info.group_size));
  }
  const bool by_rows = info.scale_cols == 1 && !info.has_zeros && !prescribed;
  const bool by_slabs =
      (plan.shape.group_rows % kSlabRows == 0 || info.scale_rows == 1) && !info.gated && !info.has_zeros;
  info.scale_type = prescribed.value_or(options.scales ? options.scales->type : by_rows ? Type::fp32 : Type::bf16);
  check_type("scales", info.scale_type, {prescribed.value_or(Type::fp32), Type::fp16, Type::bf16});
  plan.packing.scale = info.scale_type;
  plan.packing.scale_group = by_rows ? 0 : stored;
  plan.packing.scale_rows = !by_rows && by_slabs && plan.shape.group_rows > 1 ? kSlabRows : 1;
  plan.packing.zeros = info.has_zeros;
  plan.has_row_scales = by_rows || plan.has_global_scales();
  if (info.sparse && !by_rows && (stored < kSliceK || plan.is_permuted())) {
    throw BadCall(
        fmt::format("sparse is set, but a scale changes after {} values along K. Use groups that are multiples of {}",
                    plan.is_permuted() ? 1 : stored, kSliceK));
  }
}

void lay_out(WeightPlan& plan) {
  std::size_t& end = plan.offsets.end;
  end = 0;
  // Each array starts at a whole line of the L2.
  const auto take = [&end](std::size_t bytes) { return std::exchange(end, end + round_up<std::size_t>(bytes, 256)); };
  take(sizeof(PackFindings));
  for (int part = 0; part < kPartCount; ++part) {
    const PackedForm form = plan.packing.form(static_cast<Part>(part));
    const PackedArray array{nullptr, form.slabs(plan.shape.experts * plan.shape.packed_rows),
                            form.exists ? form.units(plan.shape.packed_k) : 0};
    plan.parts.at(part) = array;
    plan.offsets.parts.at(part) = take(std::size_t{1} * form.bytes() * array.slabs * array.units);
  }
  plan.offsets.row_scales = take(plan.stores_row_scales() ? sizeof(float) * plan.shape.experts * plan.shape.n : 0);
  plan.offsets.column_of = take(std::span(plan.tables.column_of).size_bytes());
  plan.offsets.group_of = take(std::span(plan.tables.group_of).size_bytes());
  plan.offsets.first_chunk = take(std::span(plan.tables.first_chunk).size_bytes());
}

}  // namespace

void WeightPlan::describe_in(Problem& problem) const {
  problem.n = info.n;
  problem.k = is_permuted() ? shape.packed_k : info.k;
  problem.b = packing.codes;
  problem.sparse = packing.sparse;
  problem.fits_buffers = problem.fits_buffers && 2 * shape.packed_k <= kLongestBufferStride;
  problem.experts = shape.experts;
  ProblemTraits& traits = problem.traits;
  traits.scale = packing.has_groups() ? packing.scale : ProblemTraits{}.scale;
  traits.scale_group = packing.scale_group;
  const std::int64_t sharing = info.scale_rows == 1 ? 0 : shape.group_rows;
  traits.scale_rows = packing.scale_rows == 1 ? 1 : std::gcd(sharing, kLongestStoredGroup);
  traits.zeros = packing.zeros;
  traits.row_scales = has_row_scales;
  traits.gated = info.gated;
  traits.experts = info.experts.has_value();
  // An int32 sum over all of this K could wrap, so each group's is scaled in fp32.
  if (info.two_level && problem.a == Type::int8 && info.k > kLongestInt8Sum) problem.earliest_scaling = Scaling::late;
}

WeightPlan plan_weight(Format format, std::int64_t rows, std::int64_t k, const PackOptions& options,
                       std::vector<std::int32_t> group_index) {
  const FormatTraits& traits = format_traits(format);
  check_suits_format(traits, options);
  WeightPlan plan;
  plan.info = {.format = format, .k = k, .sparse = options.sparse};
  choose_rows(plan.info, rows, options);
  plan.packing = {.codes = traits.codes, .sparse = options.sparse};
  plan.group_index = std::move(group_index);
  plan.shape = {.experts = static_cast<int>(options.experts.value_or(1)),
                .n = static_cast<int>(plan.info.n),
                .k = static_cast<int>(k),
                .packed_rows = static_cast<int>(round_up<std::int64_t>(plan.info.n, kSlabRows)),
                .packed_k = round_up<std::int64_t>(k, kSliceK),
                .gated = options.gated};
  if (traits.group_size != 0) choose_groups(plan, traits, options);
  plan.shape.scale_rows = static_cast<int>(plan.info.scale_rows);
  plan.shape.scale_cols = static_cast<int>(plan.info.scale_cols);
  lay_out(plan);
  return plan;
}

WeightPlan laid_out_for(Arch arch, WeightPlan plan) {
  plan.packing.arch = is_amd(arch) ? arch : Packing{}.arch;
  lay_out(plan);
  return plan;
}

int stored_scale_group(std::string_view name, std::int64_t group_size, std::int64_t k) {
  const bool whole_rows = group_size == -1 || (group_size > 0 && group_size >= k);
  if (!whole_rows && (group_size <= 0 || group_size % kChunk != 0)) {
    throw BadCall(fmt::format("{} is {}. Use a multiple of 16, or -1 for one scale a row", name, group_size));
  }
  return static_cast<int>(std::gcd(whole_rows ? 0 : group_size, kLongestStoredGroup));
}

}  // namespace kachel::detail
