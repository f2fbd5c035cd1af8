// Implements Weight, and the members of PackedWeight that only read it.
#include "ops/weight/weight.hpp"

#include <fmt/format.h>

#include "kachel/ops/dequantize_arguments.hpp"
#include "op/check.hpp"
#include "op/fields.hpp"
#include "ops/weight/dequantize.hpp"
#include "ops/weight/reorder.hpp"

namespace kachel {
namespace detail {
namespace op {

KACHEL_FIELDS(Packing, KACHEL_FACT(codes), KACHEL_FACT(scale), KACHEL_FACT(zeros), KACHEL_FACT(sparse),
              KACHEL_FACT(arch), KACHEL_FACT(scale_group), KACHEL_FACT(scale_rows))

}  // namespace op

namespace {

/// Collects the arrays that one launch of the unpack kernel writes.
class Reader {
 public:
  explicit Reader(const Weight& weight) : weight_(weight), regions_{weight.region(false)} {}

  /// `rows` is for one expert. 8-bit types may come as uint8.
  StridedArray take(std::string_view name, const std::optional<Matrix>& out, bool exists, Type type, std::int64_t rows,
                    std::int64_t cols) {
    if (!out) return {};
    if (!exists) throw BadCall(fmt::format("{} is asked for, but this weight has none. Leave it out", name));
    if (bits_of(type) > 8 || out->type != Type::uint8)
      check_type(name, out->type, {bits_of(type) < 8 ? Type::uint8 : type});
    check_array(name, *out, weight_.target->device());
    check_shape(name, *out, weight_.shape.experts * rows, cols, "like the weight's");
    check_writable(name, ConstMatrix(*out));
    for (const auto& [other_name, other] : taken_) check_apart(name, ConstMatrix(*out), other_name, other);
    taken_.emplace_back(name, *out);
    regions_.push_back(region_of(*out, true));
    return strided(*out);
  }

  void run(const PackArguments& arguments, Stream stream) const {
    weight_.launch(unpack_source(weight_.packing), arguments, regions_, stream);
  }

 private:
  const Weight& weight_;
  std::vector<Region> regions_;
  std::vector<std::pair<std::string_view, ConstMatrix>> taken_;
};

void check_dequantized(const Weight& weight, const Matrix& out, std::int64_t first_col) {
  check_type("out", out.type, {Type::bf16, Type::fp16});
  if (is_half(weight.packing.codes)) check_type("out", out.type, {weight.packing.codes});
  check_array("out", out, weight.target->device());
  check_shape("out", out, weight.shape.experts * weight.info.n, out.cols, "with the weight's rows");
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(out.data) % 16 == 0 && out.col_stride == 1 &&
                          out.row_stride % 8 == 0 && (out.rows < 2 || out.row_stride >= out.cols);
  const bool is_inside = first_col >= 0 && first_col + out.cols <= weight.shape.packed_k;
  if (is_aligned && is_inside && first_col % kSliceK == 0 && out.cols % kSliceK == 0) return;
  throw BadCall(fmt::format("out has {} columns from {} on. Give aligned rows, and multiples of {} up to {}", out.cols,
                            first_col, kSliceK, weight.shape.packed_k));
}

}  // namespace

std::shared_ptr<void> allocate(Target& target, const Allocator& allocator, std::size_t bytes) {
  std::shared_ptr<void> memory = allocator ? allocator(bytes) : target.allocate(bytes);
  if (!memory || reinterpret_cast<std::uintptr_t>(memory.get()) % 16 != 0) {
    throw BadCall(fmt::format("allocator returned {} for {} bytes. It must return memory that is aligned to 16 bytes",
                              memory.get(), bytes));
  }
  return memory;
}

Weight::Weight(WeightPlan plan, Target& where, const Allocator& allocator)
    : WeightPlan(laid_out_for(where.hardware().arch, std::move(plan))),
      target(&where),
      memory(allocate(where, allocator, offsets.end)) {}

PackArguments Weight::pack_arguments() const {
  PackArguments arguments{.phase = PackArguments::Phase::write,
                          .shape = shape,
                          .packed = {part(0), part(1), part(2)},
                          .row_scales = row_scales(),
                          .findings = static_cast<PackFindings*>(at(0))};
  arguments.shape.column_of = table(tables.column_of, offsets.column_of);
  arguments.shape.group_of = table(tables.group_of, offsets.group_of);
  arguments.shape.first_chunk = table(tables.first_chunk, offsets.first_chunk);
  return arguments;
}

void Weight::launch(const KernelSource& source, const PackArguments& arguments, std::span<const Region> regions,
                    Stream stream) const {
  if (target->is_capturing(stream)) captured = true;
  // The grid just fills the GPU, and its threads loop over the rest. On the simulator a block takes long to start,
  // but the checker's memory grows with what one block touches.
  const bool one_block = arguments.phase == PackArguments::Phase::nothing;
  const std::size_t thread_bytes = target->device() == Device::cpu() ? 256 : 4;
  const auto wanted = static_cast<std::int64_t>(offsets.end / thread_bytes / kPackThreads);
  const std::int64_t blocks =
      one_block ? 1 : std::clamp<std::int64_t>(wanted, 1, std::int64_t{target->hardware().sm_count} * 16);
  target->kernel(source).launch(
      {.blocks = blocks, .threads = kPackThreads, .stream = stream, .arguments = &arguments, .regions = regions});
}

KernelSource pack_source(const Packing& packing, Type source) {
  const std::string instance = fmt::format("PackKernel<chosen(), Type::{}>", name_of(source));
  return op::kernel_source({"pack", "ops/pack.hpp", instance}, packing);
}

KernelSource unpack_source(const Packing& packing) {
  return op::kernel_source({"unpack", "ops/unpack.hpp", "UnpackKernel<chosen()>"}, packing);
}

KernelSource dequantize_source(const Packing& packing, Type to) {
  const std::string instance = fmt::format("DequantizeKernel<chosen(), Type::{}>", name_of(to));
  return op::kernel_source({"dequantize", "ops/dequantize.hpp", instance}, packing);
}

void dequantize(const Weight& weight, const Matrix& out, std::int64_t first_col, Stream stream) {
  check_dequantized(weight, out, first_col);
  Target& target = *weight.target;
  DequantizeArguments arguments{weight.pack_arguments(), static_cast<int>(first_col)};
  arguments.weight.values = strided(out);
  const int warps = kPackThreads / traits_of(target.hardware().arch).lanes;
  const std::int64_t slices = out.cols / kSliceK * (weight.shape.experts * weight.shape.packed_rows / kSlabRows);
  if (slices == 0) return;
  if (target.is_capturing(stream)) weight.captured = true;
  // On the simulator a block takes long to start, so each warp has more slices.
  const std::int64_t blocks = ceil_div<std::int64_t>(slices, target.device() == Device::cpu() ? 16 * warps : warps);
  const std::array regions{weight.region(false), region_of(out, true)};
  target.kernel(dequantize_source(weight.packing, out.type))
      .launch({.blocks = std::min(blocks, std::int64_t{target.hardware().sm_count} * 64),
               .threads = kPackThreads,
               .shared_bytes = warps * DequantizeArguments::kStageBytes,
               .overlap = true,
               .stream = stream,
               .arguments = &arguments,
               .regions = regions});
}

}  // namespace detail

PackedWeight::PackedWeight(std::shared_ptr<detail::Weight> weight) : weight_(std::move(weight)) {}

const WeightInfo& PackedWeight::info() const { return weight_->info; }
std::span<const std::int32_t> PackedWeight::group_index() const { return weight_->group_index; }
Device PackedWeight::device() const { return weight_->target->device(); }
std::string PackedWeight::target() const { return weight_->target->name(); }
std::size_t PackedWeight::bytes() const { return weight_->offsets.end; }

void PackedWeight::unpack(const Matrix& out, Stream stream) const {
  detail::Reader reader(*weight_);
  detail::PackArguments arguments = weight_->pack_arguments();
  arguments.values = reader.take("out", out, true, Type::fp32, info().n, info().k);
  reader.run(arguments, stream);
}

void PackedWeight::unpack_parts(const PlainParts& out, Stream stream) const {
  const WeightInfo& is = info();
  detail::Reader reader(*weight_);
  detail::PackArguments arguments = weight_->pack_arguments();
  arguments.codes = reader.take("codes", out.codes, true, weight_->packing.codes, is.n, is.k);
  arguments.scales = reader.take("scales", out.scales, is.group_size != 0, is.scale_type, is.scale_rows, is.scale_cols);
  arguments.zeros = reader.take("zeros", out.zeros, is.has_zeros, Type::uint8, is.scale_rows, is.scale_cols);
  const bool by_row =
      weight_->has_global_scale_by_row || (out.global_scale && out.global_scale->rows == weight_->shape.experts * is.n);
  arguments.global_scales = reader.take("global_scale", out.global_scale, weight_->has_global_scales(), Type::fp32,
                                        by_row ? is.n : weight_->global_scales(), 1);
  reader.run(arguments, stream);
}

PackedWeight PackedWeight::to(Device device, const Allocator& allocator) const {
  const detail::WeightPlan& plan = *weight_;
  auto copy = std::make_shared<detail::Weight>(plan, detail::target_for(device), allocator);
  copy->for_bf16.earliest = weight_->for_bf16.earliest;
  copy->for_fp16.earliest = weight_->for_fp16.earliest;
  copy->for_fp8.earliest = weight_->for_fp8.earliest;
  copy->has_global_scale_by_row = weight_->has_global_scale_by_row;
  std::vector<char> staged(bytes());
  weight_->target->synchronize();
  weight_->target->download(staged.data(), weight_->memory.get(), staged.size(), nullptr);
  if (copy->packing.arch != plan.packing.arch) staged = detail::reordered(std::move(staged), plan, *copy);
  copy->target->synchronize();  // A caching allocator's memory may still be in use on the stream that it came from.
  copy->target->upload(copy->memory.get(), staged.data(), staged.size(), nullptr);
  return PackedWeight(copy);
}

}  // namespace kachel
