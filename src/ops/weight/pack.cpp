// Implements pack() and PackedWeight::update().
#include <fmt/format.h>

#include <array>

#include "op/check.hpp"
#include "ops/weight/weight.hpp"

namespace kachel {
namespace detail {
namespace {

using Phase = PackArguments::Phase;

void check_not_capturing(Target& target, Stream stream) {
  if (!target.is_capturing(stream)) return;
  throw BadCall(
      "stream is being captured, but this weight's values must be checked on the host. Pack or update it "
      "outside the capture: replays will see the new values");
}

std::vector<std::int32_t> fetch_group_index(Target& target, const PackOptions& options, std::int64_t k) {
  if (!options.group_index) return {};
  const ConstMatrix row = as_row(*options.group_index);
  check_type("group_index", row.type, {Type::int32});
  if (row.cols != k && (!options.experts || k == 0 || row.cols % k != 0 || row.cols / k != *options.experts)) {
    throw BadCall(fmt::format("group_index has {} elements, but it must have K, {}{}", row.cols, k,
                              options.experts ? ", or that many for each expert" : ""));
  }
  check_array("group_index", row, target.device());
  check_not_capturing(target, options.stream);
  const Region region = region_of(row);
  std::vector<std::int32_t> spanned(region.bytes / sizeof(std::int32_t));
  target.download(spanned.data(), region.begin, region.bytes, options.stream);
  const std::int64_t first = row.col_stride < 0 ? std::ssize(spanned) - 1 : 0;
  std::vector<std::int32_t> index(row.cols);
  for (std::int64_t col = 0; col < row.cols; ++col) index[col] = spanned[first + col * row.col_stride];
  // Experts that share one order need less work in a product.
  if (std::equal(index.begin() + k, index.end(), index.begin())) index.resize(k);
  return index;
}

void check_values(const WeightPlan& plan, const ConstMatrix& plain, const UpdateOptions& options) {
  const Type codes = plan.packing.codes;
  if (options.zeros || options.global_scale) {
    throw BadCall(fmt::format("{} is given without scales. Give codes and scales too, or leave it out",
                              options.zeros ? "zeros" : "global_scale"));
  }
  if (bits_of(plain.type) == 8 && is_narrow(codes)) {
    throw BadCall(fmt::format("weight has type {}, so it holds codes. Give their scales too", name_of(plain.type)));
  }
  check_type("weight", plain.type, {Type::fp32, Type::fp16, Type::bf16});
  if (plan.packing.scale == Type::fp16) {
    throw BadCall(
        "scales are not given, but this weight keeps them in fp16, which may not hold those that quantising "
        "finds. Give codes and scales, or pack anew");
  }
}

void check_codes(const WeightPlan& plan, const ConstMatrix& plain, const ConstMatrix& scales,
                 const UpdateOptions& options, Device device) {
  const WeightInfo& info = plan.info;
  const Type codes = plan.packing.codes;
  const auto check_like_scales = [&](std::string_view name, const ConstMatrix& array, Type type) {
    if (bits_of(type) > 8 || array.type != Type::uint8) check_type(name, array.type, {type});
    check_array(name, array, device);
    check_shape(name, array, plan.shape.experts * info.scale_rows, info.scale_cols, "one for each row and group");
  };
  if (!is_narrow(codes)) {
    throw BadCall(fmt::format("scales are given, but format {} has none. Leave them out", name_of(info.format)));
  }
  if (!is_fp8(codes) || plain.type != codes) {
    check_type("weight, which holds codes when scales are given,", plain.type,
               {codes == Type::int8 ? codes : Type::uint8});
  }
  check_like_scales("scales", scales, info.scale_type);
  if (options.zeros && !info.has_zeros) throw BadCall("zeros are given, but this weight was packed without. Pack anew");
  if (options.zeros) check_like_scales("zeros", *options.zeros, Type::uint8);
  if (!options.global_scale) return;
  const ConstVector& global = *options.global_scale;
  if (!plan.has_global_scales()) {
    throw BadCall(fmt::format("global_scale is given, but format {} has none. Leave it out", name_of(info.format)));
  }
  check_type("global_scale", global.type, {Type::fp32});
  check_array("global_scale", as_row(global), device);
  if (global.size != 1 && global.size != plan.shape.experts * plan.global_scales() &&
      global.size != plan.shape.experts * info.n) {
    throw BadCall(fmt::format("global_scale has {} elements. Give one, or one for each {}", global.size,
                              info.two_level ? "row" : "expert or row"));
  }
}

void check_source(const WeightPlan& plan, const ConstMatrix& plain, const UpdateOptions& options, Device device) {
  if (options.scales) {
    check_codes(plan, plain, *options.scales, options, device);
  } else {
    check_values(plan, plain, options);
  }
  check_array("weight", plain, device);
  check_shape("weight", plain, plan.shape.experts * plan.info.n, plan.info.k, "like the weight that it replaces");
}

void upload_tables(const Weight& weight, Stream stream) {
  const auto upload = [&](const std::vector<std::int32_t>& table, std::size_t offset) {
    if (!table.empty()) weight.target->upload(weight.at(offset), table.data(), std::span(table).size_bytes(), stream);
  };
  upload(weight.tables.column_of, weight.offsets.column_of);
  upload(weight.tables.group_of, weight.offsets.group_of);
  upload(weight.tables.first_chunk, weight.offsets.first_chunk);
}

/// Takes one plain weight into a packed one. Nothing is written until all values are known to be good.
class Writer {
 public:
  Writer(Weight& weight, const ConstMatrix& plain, const UpdateOptions& options)
      : weight_(weight),
        options_(options),
        source_(pack_source(weight.packing, options.scales ? Type::uint8 : plain.type)),
        looks_at_values_(options.scales || plain.type != weight.packing.codes || weight.packing.sparse),
        arguments_(weight.pack_arguments()),
        regions_{weight.region(true)} {
    arguments_.values = input(plain);
    if (options.scales) arguments_.scales = input(*options.scales);
    if (options.zeros) arguments_.zeros = input(*options.zeros);
    if (const auto& global = options.global_scale) {
      const std::int64_t count = std::max<std::int64_t>(global->size, global_scale_count());
      arguments_.global_scales = input({global->data, global->type, global->device, global->size == 0 ? 0 : count, 1,
                                        global->size == 1 ? 0 : global->stride});
    }
  }

  /// The kernel writes nothing into an empty array, so the zeros and the global scale that codes come without stay.
  void keep_what_is_left_out() {
    if (!options_.scales) return;
    if (weight_.info.two_level && weight_.info.has_zeros && !options_.zeros) {
      throw BadCall("zeros are left out, but this weight's two-level scales are checked against them. Give them too");
    }
    if (weight_.info.has_zeros && !options_.zeros) arguments_.packed[static_cast<int>(Part::annex)] = {};
    if (weight_.has_global_scales() && !options_.global_scale) arguments_.row_scales = {};
  }

  void write() {
    if (looks_at_values_) {
      const PackFindings found = survey();
      refuse_faults(found);
      choose_ways(found);
    }
    run(Phase::write);
    if (arguments_.row_scales.data != nullptr)
      weight_.has_global_scale_by_row = arguments_.global_scales.rows > weight_.shape.experts;
    // A programmatic dependent launch may read the weight before the writes of the kernel ahead of it can be seen. So
    // that kernel is an empty one, which itself starts only when the weight is complete.
    run(Phase::nothing);
    if (reaches_) read_findings();  // This waits, as the allocator may hand the scratch to another stream next.
  }

 private:
  StridedArray input(const ConstMatrix& matrix) {
    regions_.push_back(region_of(matrix));
    return strided(matrix);
  }

  int global_scale_count() const { return static_cast<int>(weight_.shape.experts * weight_.global_scales()); }

  void run(Phase phase) {
    arguments_.phase = phase;
    weight_.launch(source_, arguments_, regions_, options_.stream);
  }

  void make_reaches() {
    const WeightShape& shape = weight_.shape;
    const int rows = shape.experts * shape.scale_rows;
    const std::size_t groups = std::size_t{1} * rows * shape.scale_cols;
    const int globals = std::max(global_scale_count(), 1);
    const std::size_t bytes = sizeof(u64) * (globals + groups * (weight_.info.has_zeros ? 2 : 1));
    reaches_ = allocate(*weight_.target, options_.allocator, bytes);
    weight_.target->fill(reaches_.get(), 0xff, bytes, options_.stream);
    regions_.push_back({reaches_.get(), bytes, true});
    const auto for_groups = [&](std::size_t first) {
      return StridedArray{static_cast<u64*>(reaches_.get()) + first, rows, shape.scale_cols, i64{2} * shape.scale_cols,
                          2};
    };
    arguments_.global_reach = {reaches_.get(), globals, 1, 2, 2};
    arguments_.reach = for_groups(globals);
    if (weight_.info.has_zeros) arguments_.depth = for_groups(globals + groups);
  }

  PackFindings survey() {
    Target& target = *weight_.target;
    const bool narrow = is_narrow(weight_.packing.codes);
    check_not_capturing(target, options_.stream);
    // Every weight with tables is surveyed. An update uploads them too, since the caller may have wiped the memory.
    upload_tables(weight_, options_.stream);
    if (narrow && !options_.scales) make_reaches();
    target.fill(arguments_.findings, 0xff, sizeof(PackFindings), options_.stream);
    run(Phase::survey_values);
    if (narrow) run(Phase::survey_scales);
    return read_findings();
  }

  PackFindings read_findings() const {
    PackFindings findings;
    weight_.target->download(&findings, arguments_.findings, sizeof(findings), options_.stream);
    return findings;
  }

  /// Names an element for a message, with its expert first if there are any.
  std::string element(std::string_view name, u64 index, std::int64_t rows, std::int64_t cols) const {
    const u64 row = index / cols;
    const std::string expert = weight_.info.experts ? fmt::format("{}, ", row / rows) : "";
    return fmt::format("{}[{}{}, {}]", name, expert, row % rows, index % cols);
  }

  std::string value(u64 index) const { return element("weight", index, weight_.info.n, weight_.info.k); }
  std::string group(std::string_view name, u64 index) const {
    return element(name, index, weight_.info.scale_rows, weight_.info.scale_cols);
  }

  void refuse_faults(const PackFindings& found) const {
    constexpr u64 kNone = PackFindings::kNone;
    const char* format = name_of(weight_.info.format);
    if (found.bad_value != kNone && options_.scales) {
      throw BadCall(
          fmt::format("{} is over 15. Give {} codes from 0 to 15, one a byte", value(found.bad_value), format));
    }
    if (found.bad_value != kNone) {
      throw BadCall(fmt::format("{} is NaN, infinite or too large for {}. Replace it, or choose a wider format",
                                value(found.bad_value), format));
    }
    if (found.too_dense != kNone) {
      throw BadCall(
          fmt::format("of the four values from {} on, more than two are not zero. Prune the weight to 2:4, or "
                      "pack it without sparse",
                      value(found.too_dense)));
    }
    if (found.bad_scale != kNone) throw BadCall(group("scales", found.bad_scale) + " is NaN or infinite. Replace it");
    if (found.bad_global != kNone) throw BadCall("global_scale is NaN or infinite. Replace it");
    if (found.bad_zero != kNone) throw BadCall(group("zeros", found.bad_zero) + " is over 16. Give zeros from 0 to 16");
    if (found.beyond_int8 != kNone) {
      throw BadCall(value(found.beyond_int8) +
                    ", less its zero and times its scale, does not fit int8. Give smaller scales");
    }
  }

  void choose_ways(const PackFindings& found) {
    constexpr u64 kNone = PackFindings::kNone;
    const auto scale = [&](u64 index) { return group("the new scales", index); };
    Need bf16;
    Need fp16;
    Need fp8;
    if (found.scale_unfit_for_bf16 != kNone) bf16 = {Scaling::fine, scale(found.scale_unfit_for_bf16)};
    if (found.tiny_scale != kNone) bf16 = {Scaling::late, scale(found.tiny_scale)};
    if (found.wild_code != kNone) bf16 = {Scaling::late, value(found.wild_code)};
    if (found.scale_unfit_for_fp16 != kNone) fp16 = {Scaling::late, scale(found.scale_unfit_for_fp16)};
    if (found.unfoldable != kNone) fp8 = {Scaling::late, scale(found.unfoldable)};
    check_against_graphs(Type::bf16, bf16);
    check_against_graphs(Type::fp8, fp8);
    check_against_graphs(Type::fp16, fp16);
    weight_.for_bf16.earliest = bf16.earliest;
    weight_.for_fp16.earliest = fp16.earliest;
    weight_.for_fp8.earliest = fp8.earliest;
  }

  /// Holds the earliest Scaling that the new values allow, and the element that rules out those before it.
  struct Need {
    Scaling earliest = Scaling::early;
    std::string cause = {};
  };

  void check_against_graphs(Type activations, const Need& need) const {
    if (need.earliest <= weight_.ways_for(activations).in_a_graph) return;
    throw BadCall(
        fmt::format("{} needs another kernel than the one with which a captured graph dequantises this weight to {}. "
                    "Pack a new weight and capture again",
                    need.cause, name_of(activations)));
  }

  Weight& weight_;
  const UpdateOptions& options_;
  KernelSource source_;
  bool looks_at_values_;
  PackArguments arguments_;
  std::vector<Region> regions_;
  std::shared_ptr<void> reaches_;
};

}  // namespace
}  // namespace detail

PackedWeight pack(const ConstMatrix& weight, Format format, const PackOptions& options) {
  detail::Target& target = detail::target_named(options.target, weight.device);
  detail::check_array("weight", weight, weight.device);
  if (options.scales) detail::check_array("scales", *options.scales, weight.device);
  detail::WeightPlan plan = detail::plan_weight(format, weight.rows, weight.cols, options,
                                                detail::fetch_group_index(target, options, weight.cols));
  const UpdateOptions values{options.scales, options.zeros, options.global_scale, options.stream, options.allocator};
  detail::check_source(plan, weight, values, weight.device);
  if (options.scales && !options.zeros && !options.symmetric) {
    throw BadCall("symmetric is false, but scales are given without zeros. Give zeros too, or leave symmetric out");
  }
  const auto packed = std::make_shared<detail::Weight>(std::move(plan), target, options.allocator);
  detail::Writer(*packed, weight, values).write();
  return PackedWeight(packed);
}

void PackedWeight::update(const ConstMatrix& weight, const UpdateOptions& options) {
  detail::check_source(*weight_, weight, options, device());
  detail::Writer writer(*weight_, weight, options);
  writer.keep_what_is_left_out();
  writer.write();
}

}  // namespace kachel
