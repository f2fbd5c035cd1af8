#include "ops/gemm/arguments.hpp"

#include "gpu/swizzled_map.hpp"
#include "kachel/gemm/resources.hpp"

namespace kachel::detail {
namespace {

/// The stride of a dimension of one can be anything, so it gets the value that allows the widest access.
StridedArray strided_along(const Matrices& matrices, bool along_rows) {
  if (!along_rows) {
    const StridedArray other = strided_along(transposed(matrices), true);
    return {other.data, other.cols, other.rows, other.col_stride, other.row_stride};
  }
  StridedArray array = strided(matrices);
  if (matrices.rows == 0 || matrices.cols == 0) array.col_stride = 1;  // frameworks give an empty array any strides
  return array;
}

/// The kernel always sees a batch. TMA wants valid strides also for a dimension of one.
TensorMapSpec map_of_lines(const Matrices& lines, int box_lines) {
  ConstMatrix first = lines;
  first.row_stride = strided(lines).row_stride;
  return swizzled_map(as_batch(first, lines.count, lines.count > 1 ? lines.stride : first.row_stride), box_lines);
}

/// `box` is what one TMA copy moves, or empty where TMA does not move these.
MatrixArguments arguments_for(Target& target, const Matrices& matrices, Axis contiguous, std::optional<Coord> box) {
  const bool along_rows = contiguous == Axis::col;
  MatrixArguments arguments{{strided_along(matrices, along_rows), matrices.stride}};
  if (box && matrices.rows > 0 && matrices.cols > 0) {
    arguments.map = target.make_tensor_map(
        map_of_lines(along_rows ? matrices : transposed(matrices), box->along(other(contiguous))));
  }
  return arguments;
}

InputArguments input_arguments(Target& target, const Config& c, Side side, const Matrices& matrices,
                               const Patches* patches) {
  const Operand operand = operand_of(c, side);
  const int sharers = side == Side::a ? c.unstable.multicast : 1;
  const Coord share{operand.shape.row / sharers, operand.shape.col / sharers};
  if (image_dims(c, side) > 0) {
    TensorMapSpec map = patches->map;
    map.box[1] = share.along(other(operand.contiguous));
    return {{{strided(matrices)}, target.make_tensor_map(map)}};
  }
  const auto edge_rows = static_cast<int>(has_edge_map(c, side) ? matrices.rows % operand.shape.row : 0);
  const bool has_whole_boxes = by_tma(c, side) && (edge_rows != matrices.rows || c.unstable.multicast > 1);
  InputArguments arguments{
      arguments_for(target, matrices, operand.contiguous, has_whole_boxes ? std::optional(share) : std::nullopt)};
  if (edge_rows > 0 && matrices.cols > 0)
    arguments.edge_map = target.make_tensor_map(map_of_lines(matrices, edge_rows));
  return arguments;
}

TensorMapSpec packed_map(const PackedArray& array, const std::array<std::uint32_t, 3>& box) {
  const auto units = static_cast<std::uint64_t>(array.units);
  const std::uint64_t unit_bytes = std::uint64_t{4} * box[0];
  return {.data = array.data,
          .element_bytes = 4,
          .rank = 3,
          .extents = {box[0], units, static_cast<std::uint64_t>(array.slabs)},
          .stride_bytes = {unit_bytes, unit_bytes * units},
          .box = {box[0], box[1], box[2]}};
}

void add_weight(GemmArguments& arguments, const PackedBoxes& boxes, const Weight& weight) {
  for (int part = 0; part < kPartCount; ++part) {
    arguments.packed[part] = weight.part(part);
    if (boxes.at(part)[0] == 0 || weight.info.k == 0) continue;
    arguments.packed_maps[part] = weight.target->make_tensor_map(packed_map(arguments.packed[part], boxes.at(part)));
  }
  arguments.n = weight.shape.n;
  arguments.packed_rows = weight.shape.packed_rows;
}

void add_scales(GemmArguments& arguments, const Call& call, bool exchanged) {
  const auto turned = [](const StridedArray& a) {
    return StridedArray{a.data, a.cols, a.rows, a.col_stride, a.row_stride};
  };
  StridedArray of_weight = call.weight->row_scales();
  of_weight.rows /= call.weight->shape.experts;
  const StridedArray of_tokens = call.a_scales ? strided(*call.a_scales) : StridedArray{};
  arguments.row_scales = exchanged ? of_tokens : of_weight;
  arguments.col_scales = turned(exchanged ? of_weight : of_tokens);
  arguments.a_scales = turned(of_tokens);
  arguments.a_group_size = static_cast<int>(call.a_group_size);
}

void add_bias(GemmArguments& arguments, const Call& call, const ConstVector& bias, bool exchanged) {
  arguments.bias.batch_stride = call.bias_expert_stride;
  const Matrices row = as_row(bias);
  arguments.bias.array = strided(exchanged ? row : transposed(row));
  arguments.bias_type = bias.type;
}

}  // namespace

PackedBoxes packed_boxes(const Config& config) {
  PackedBoxes boxes{};
  if (!config.preshuffle || !is_specialised(config)) return boxes;
  for (int part = 0; part < kPartCount; ++part) {
    const PackedForm form = packing_of(oriented(config)).form(static_cast<Part>(part));
    if (!form.exists) continue;
    boxes.at(part) = {static_cast<std::uint32_t>(form.bytes() / 4),
                      static_cast<std::uint32_t>(form.units(config.tile.k)),
                      static_cast<std::uint32_t>(form.slabs(config.tile.n))};
  }
  return boxes;
}

void fill_arguments(GemmArguments& arguments, Target& target, const Config& config, const PackedBoxes& boxes,
                    const Call& call) {
  const Config c = oriented(config);
  const bool exchanged = !config.transpose_c;
  arguments.alpha = call.alpha;
  arguments.beta = call.beta;
  if (!is_packed(c, Side::a))
    arguments.a = input_arguments(target, c, Side::a, exchanged ? call.b : call.a, call.views.patches);
  if (!is_packed(c, Side::b))
    arguments.b = input_arguments(target, c, Side::b, exchanged ? call.a : call.b, call.views.patches);
  if (call.weight != nullptr) {
    add_weight(arguments, boxes, *call.weight);
    add_scales(arguments, call, exchanged);
    // Two blocks that want the same weights start together, and stay close enough.
    const std::int64_t rows = ceil_div<std::int64_t>(call.c.rows, call.weight->shape.experts);
    arguments.weight_is_read_once = rows <= 2 * config.tile.m;
  }
  arguments.c = arguments_for(target, exchanged ? call.c : transposed(call.c), c_axis(c),
                              stores_by_tma(c) ? std::optional(store_piece(c)) : std::nullopt);
  if (call.bias) add_bias(arguments, call, *call.bias, exchanged);
  if (call.offsets) arguments.offsets = strided(as_row(*call.offsets));
  arguments.clears_rest = call.clears_rest;
}

void fill_function_inputs(FusedArguments& arguments, const Config& config, const Call& call) {
  const auto fill = [](std::span<StridedBatch> to, const Function& function, bool turned) {
    for (std::size_t i = 0; i < function.inputs.size(); ++i) {
      const Matrices& input = function.inputs[i];
      to[i] = {strided_along(turned ? transposed(input) : input, contiguity_of(input).along_rows != turned),
               input.stride};
    }
  };
  fill(arguments.of_a, config.transpose_c ? call.of_a : call.of_b, false);
  fill(arguments.of_b, config.transpose_c ? call.of_b : call.of_a, false);
  fill(arguments.of_c, call.of_c, config.transpose_c);
}

}  // namespace kachel::detail
