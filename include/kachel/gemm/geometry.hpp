// Derives the types, the matrix instruction and the operands' shapes from an oriented() Config. The host and the kernel
// both use it.
#pragma once

#include "kachel/gemm/config.hpp"
#include "kachel/gemm/packing.hpp"

namespace kachel::detail {

KACHEL_CONSTEXPR bool is_specialised(const Config& c) { return c.unstable.loop == Loop::specialised; }

/// Whether the products are made outside the matrix cores. Only gfx9's have true fp32, and only NVIDIA's tf32.
KACHEL_CONSTEXPR bool is_scalar(const Config& c) {
  return c.a == Type::fp32 && (is_amd(c.arch) ? !is_gfx9(c.arch) : !c.traits.fast_math);
}

KACHEL_CONSTEXPR Type type_of(const Config& c, Side side) { return side == Side::a ? c.a : c.b; }

KACHEL_CONSTEXPR int rows_of(const Config& c, Side side) { return side == Side::a ? c.tile.m : c.tile.n; }

KACHEL_CONSTEXPR bool has_descriptor(const Config& c, Side side) {
  return side == Side::a ? c.traits.a_has_descriptor : c.traits.b_has_descriptor;
}

KACHEL_CONSTEXPR bool has_descriptors(const Config& c) {
  return c.traits.a_has_descriptor || c.traits.b_has_descriptor || c.traits.c_has_descriptor;
}

KACHEL_CONSTEXPR int image_dims(const Config& c, Side side) {
  return side == Side::a ? c.traits.a_image_dims : c.traits.b_image_dims;
}

KACHEL_CONSTEXPR bool has_patches(const Config& c) { return c.traits.a_image_dims + c.traits.b_image_dims > 0; }

/// Whether the rows of A are looked up in a table.
KACHEL_CONSTEXPR bool gathers_rows(const Config& c) { return c.traits.routing != Routing::by_offsets; }

/// Whether the product also does some of a decoder's small steps.
KACHEL_CONSTEXPR bool has_small_steps(const ProblemTraits& traits) {
  return traits.a_has_squares || traits.tail != Tail::none;
}

KACHEL_CONSTEXPR bool has_layer_arguments(const Config& c) { return gathers_rows(c) || has_small_steps(c.traits); }

/// Whether strides alone do not give an operand's addresses, so that the threads must work them out.
KACHEL_CONSTEXPR bool is_indirect(const Config& c, Side side) {
  return has_descriptor(c, side) || (side == Side::a && gathers_rows(c));
}

/// These two name the sides of the packed weight and of the activations, where there is a packed weight.
KACHEL_CONSTEXPR Side weight_side(const Config& c) { return c.traits.a_is_packed ? Side::a : Side::b; }
KACHEL_CONSTEXPR Side token_side(const Config& c) { return c.traits.a_is_packed ? Side::b : Side::a; }
KACHEL_CONSTEXPR bool is_packed(const Config& c, Side side) { return c.preshuffle && side == weight_side(c); }

/// Whether TMA loads the operand. In the specialised loop, the producers' threads copy one that it cannot.
KACHEL_CONSTEXPR bool by_tma(const Config& c, Side side) {
  return is_specialised(c) && (is_packed(c, side) || (c.async && c.vector_bytes == 16 && !is_indirect(c, side)));
}

KACHEL_CONSTEXPR bool all_by_tma(const Config& c) { return by_tma(c, Side::a) && by_tma(c, Side::b); }

KACHEL_CONSTEXPR Packing packing_of(const Config& c) {
  const ProblemTraits& traits = c.traits;
  return {type_of(c, weight_side(c)),
          traits.scale,
          traits.zeros,
          c.sparse,
          c.arch,
          traits.scale_group,
          lesser<int>(traits.scale_rows, kSlabRows)};
}

/// Whether a product with fp8 or bf8 activations goes through fp16.
KACHEL_CONSTEXPR bool widens_fp8(const Config& c) {
  if (!is_fp8(c.a)) return false;
  if (!is_amd(c.arch)) return c.preshuffle && !is_specialised(c);    // mma.sync has no fp8.
  const bool has_infinities = c.a == Type::bf8 || c.b == Type::bf8;  // FNUZ has no infinities.
  const ProblemTraits& traits = c.traits;
  const bool has_short_groups = c.preshuffle && (traits.scale_group == 16 || (c.sparse && traits.a_scale_group == 32));
  return bits_of(c.b) == 4 || has_short_groups || (c.arch == Arch::gfx942 && has_infinities);
}

/// Whether mxfp4's scales, over the largest of their row, are multiplied into its codes for fp8 activations.
KACHEL_CONSTEXPR bool folds_exponents(const Config& c) {
  return is_fp8(c.a) && c.traits.scale == Type::e8m0 && c.unstable.scaling == Scaling::early && !is_amd(c.arch);
}

/// Whether the integers of two-level scales are multiplied into the codes for int8 activations.
KACHEL_CONSTEXPR bool folds_integers(const Config& c) {
  return c.a == Type::int8 && packing_of(c).is_two_level() && c.unstable.scaling == Scaling::early;
}

/// Returns the type in which an operand enters the matrix instruction.
KACHEL_CONSTEXPR Type multiplied_type(const Config& c, Side side) {
  if (is_half(c.a)) return c.a;
  if (is_half(c.b)) return c.b;
  if (widens_fp8(c)) return Type::fp16;
  if (bits_of(type_of(c, side)) != 4) return type_of(c, side);
  return c.a == Type::int8 ? Type::int8 : folds_exponents(c) ? Type::bf8 : Type::fp8;
}

/// Whether 4-bit codes enter the matrix instruction as 8-bit ones.
KACHEL_CONSTEXPR bool expands_to_bytes(const Config& c) {
  return bits_of(c.b) == 4 && bits_of(multiplied_type(c, Side::b)) == 8;
}

KACHEL_CONSTEXPR bool is_converted(const Config& c, Side side) { return multiplied_type(c, side) != type_of(c, side); }

/// Whether both operands go through halved_into_fnuz, so that the sums are a quarter of the product.
KACHEL_CONSTEXPR bool halves_fp8(const Config& c) {
  return c.arch == Arch::gfx942 && multiplied_type(c, Side::a) == Type::fp8;
}

/// Whether a packed weight passes through shared memory, and not straight into registers. NVIDIA's 8-bit codes lie in
/// the order of shared memory, and the specialised loop's producers can fill nothing else.
KACHEL_CONSTEXPR bool stages_weights(const Config& c) {
  return c.preshuffle && !is_amd(c.arch) && (is_specialised(c) || bits_of(c.b) == 8);
}

/// wgmma cannot transpose tf32. But a register holds only one such element, so the lanes can pick B's fragments out of
/// a stage that is not K-major.
KACHEL_CONSTEXPR bool picks_out_b(const Config& c) {
  return is_specialised(c) && c.b == Type::fp32 && !c.traits.b_k_major && c.unstable.transposing_loads;
}

/// Whether wgmma reads B where it lies in its stage.
KACHEL_CONSTEXPR bool b_stays_in_stage(const Config& c) {
  const bool in_registers = (c.sparse && is_half(c.b)) || picks_out_b(c);
  return is_specialised(c) && !is_converted(c, Side::b) && !in_registers;
}

KACHEL_CONSTEXPR bool has_groups(const Config& c) { return c.preshuffle && packing_of(c).has_groups(); }

/// Whether B's codes go through dequantize_tile or dequantize_tile_finely, with their groups' scales if they have any.
KACHEL_CONSTEXPR bool dequantizes(const Config& c) {
  return c.preshuffle && is_narrow(c.b) && is_half(c.a) && c.unstable.scaling != Scaling::late;
}

KACHEL_CONSTEXPR bool scales_late(const Config& c) {
  return has_groups(c) && !dequantizes(c) && !folds_exponents(c) && !folds_integers(c);
}

/// Whether the epilogue multiplies each of B's rows by a scale.
KACHEL_CONSTEXPR bool scales_rows(const Config& c) { return c.traits.row_scales || folds_exponents(c); }

/// Returns how much of a stage's K one k group multiplies.
KACHEL_CONSTEXPR int group_k(const Config& c) { return c.tile.k / c.unstable.k_groups; }

/// Whether the four lanes that hold a row each load and widen a quarter of a step's scales, and exchange them by
/// shuffles. nvfp4 has so many scales that they would otherwise take the registers of a step in flight. The quarter
/// must be a power of two, so that it has the same layout in the packed units for every lane.
KACHEL_CONSTEXPR bool shares_scales(const Config& c) {
  const bool is_nvfp4 = c.b == Type::fp4 && has_groups(c) && c.traits.scale == Type::fp8;
  return is_nvfp4 && !is_amd(c.arch) && c.a == Type::bf16 && c.unstable.scaling == Scaling::early &&
         is_power_of_two(group_k(c));
}

/// Returns the K of one call of mma. Without tensor cores each lane holds whole rows, so a slice must be short.
KACHEL_CONSTEXPR int slice_k(const Config& c) { return is_scalar(c) ? 4 : swizzle_width(multiplied_type(c, Side::a)); }

/// Returns how much of K goes into one partial sum, or 0 if there are none. A partial sum is a second accumulator,
/// which is needed to apply scales, or to promote fp8 sums, of which wgmma keeps only about 14 bits.
KACHEL_CONSTEXPR int partial_k(const Config& c) {
  const ProblemTraits& traits = c.traits;
  constexpr int kLongest = 128;
  const bool promotes = is_fp8(multiplied_type(c, Side::a)) && is_specialised(c) && !traits.fast_math;
  if (!promotes && !scales_late(c) && traits.a_scale_group == 0) return 0;
  const int of_b = scales_late(c) ? traits.scale_group : kLongest;
  return lesser(lesser(of_b, traits.a_scale_group > 0 ? traits.a_scale_group : kLongest), group_k(c));
}

/// A partial sum that is complete within a slice can cover a piece of the tile at a time, which saves registers.
KACHEL_CONSTEXPR bool sums_in_pieces(const Config& c) { return partial_k(c) > 0 && partial_k(c) <= slice_k(c); }

KACHEL_CONSTEXPR Instruction instruction_of(const Config& c) {
  const int widest_partial_sum = expands_to_bytes(c) ? 176 : 192;
  if (is_scalar(c)) return scalar_fma();
  const Type first = halves_fp8(c) ? Type::fp8_fnuz : multiplied_type(c, Side::b);
  const Type second = halves_fp8(c) ? Type::fp8_fnuz : multiplied_type(c, Side::a);
  const int width = sums_in_pieces(c) && c.tile.m > widest_partial_sum ? c.tile.m / 2 : c.tile.m;
  const Instruction dense = is_specialised(c) ? wgmma(first, second, width)
                            : is_gfx9(c.arch) ? mfma(first, second, c.unstable.wave_tile)
                                              : warp_instruction(c.arch, first, second);
  return c.sparse ? sparse(dense) : dense;
}

/// Returns how many wave groups share a tile.
KACHEL_CONSTEXPR int sharing_groups(const Config& c) { return c.unstable.ping_pong ? 1 : c.wave_groups; }

/// Returns the TiledMma for one slice of the transposed product, B's rows by A's. Every k group runs its own.
KACHEL_CONSTEXPR TiledMma mma_of(const Config& c) {
  const Instruction instruction = instruction_of(c);
  const Shape one = instruction.shape;
  const int groups = sharing_groups(c);
  return {instruction, {c.tile.n / (groups * one.m), c.tile.m / one.n, slice_k(c) / one.k}, groups};
}

/// Returns how many of a wave group's rows of the weight are known to have the same scales.
KACHEL_CONSTEXPR int rows_with_one_scale(const Config& c) {
  const int own_rows = is_packed(c, Side::a) ? c.tile.m : c.tile.n / sharing_groups(c);
  return common_divisor<int>(c.traits.scale_rows, own_rows);
}

/// Returns how many of the TiledMma's repeats one call of mma adds to a partial sum.
KACHEL_CONSTEXPR Shape partial_repeats(const Config& c) {
  const TiledMma whole = mma_of(c);
  if (!sums_in_pieces(c)) return whole.repeats;
  return {1, is_specialised(c) ? 1 : whole.repeats.n, partial_k(c) / whole.instruction.shape.k};
}

/// Where TMA loads both operands, two producer warps of their own copy the activations' scales. Otherwise the threads
/// that copy the activations do.
KACHEL_CONSTEXPR bool scales_have_own_warps(const Config& c) { return c.traits.a_scale_group > 0 && all_by_tma(c); }

/// Whether a step's last partial sum is added in the next step, which hides the wait for that step's stage and its
/// address arithmetic behind wgmma. One of the two wave groups then adds while the other multiplies. It needs few
/// scales, and either both operands in shared memory, or 4-bit codes, which are then expanded beside the additions.
KACHEL_CONSTEXPR bool defers_partial_sum(const Config& c) {
  const ProblemTraits& traits = c.traits;
  const bool suits_b = b_stays_in_stage(c) || (is_specialised(c) && expands_to_bytes(c));
  return sums_in_pieces(c) && suits_b && !c.sparse && c.stages > 2 && sharing_groups(c) == 2 &&
         c.unstable.k_groups == 1 && (traits.a_scale_group == 0 || traits.a_is_packed);
}

/// Whether a step's last wgmma has ended when the step does.
KACHEL_CONSTEXPR bool finishes_each_step(const Config& c) {
  return (partial_k(c) > 0 && !defers_partial_sum(c)) || c.stages == 1;
}

/// Segments of K are multiples of this, whatever the tile.
inline constexpr int kSegmentUnit = 256;

/// Returns the K of each segment but the last, which may be shorter.
KACHEL_CONSTEXPR i64 segment_k(i64 k, int segments) {
  return round_up<i64>(greater<i64>(ceil_div<i64>(k, segments), 1), kSegmentUnit);
}

/// Whether the epilogue can add up the tiles of a cluster's blocks.
KACHEL_CONSTEXPR bool can_sum_in_cluster(const Config& c) {
  return traits_of(c.arch).max_cluster > 1 && !c.persistent && c.unstable.store_buffers == 0;
}

/// Returns the contiguous axis of the transposed C.
KACHEL_CONSTEXPR Axis c_axis(const Config& c) { return c.traits.c_row_major ? Axis::row : Axis::col; }

// Device code uses this variable, so that the compiler evaluates the function only once.
template <Config C>
inline constexpr TiledMma kMma = mma_of(C);

}  // namespace kachel::detail
