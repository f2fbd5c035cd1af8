// Describes an unpacked operand's path from global memory to the matrix instruction. It needs an oriented() Config.
#pragma once

#include "kachel/gemm/geometry.hpp"

namespace kachel::detail {

enum class LoadPath : u8 {
  staged,                   ///< It is copied into a stage. If it is not K-major, it is transposed as it is read.
  transposed_in_registers,  ///< It is transposed in registers on its way to a stage.
  direct,                   ///< Each warp loads its own fragments, by transposing loads from global memory.
};

struct Operand {
  Arch arch = Arch::sm90;
  Type type = Type::bf16;
  Coord shape = {};  ///< One step has this many rows by this much of K.
  Axis contiguous = Axis::col;
  LoadPath path = LoadPath::staged;
  bool guard_rows = true;

  /// Returns the number of contiguous lines, which is the height of TMA's box.
  KACHEL_CONSTEXPR int lines() const { return shape.along(other(contiguous)); }
  /// Returns the size of one stage.
  KACHEL_CONSTEXPR int bytes() const {
    return path == LoadPath::direct ? 0 : shape.row * shape.col * bits_of(type) / 8;
  }

  KACHEL_CONSTEXPR Layout stage_layout() const {
    return operand_layout(arch, type, shape, path == LoadPath::transposed_in_registers ? Axis::col : contiguous);
  }
};

KACHEL_CONSTEXPR LoadPath path_across_k(const Config& c, Side side) {
  const int bits = bits_of(type_of(c, side));
  if (side == Side::b && picks_out_b(c)) return LoadPath::staged;
  if (!c.unstable.transposing_loads || bits == 32 || c.arch == Arch::gfx942) return LoadPath::transposed_in_registers;
  if (c.arch != Arch::gfx1201)
    return bits == 16 || c.arch == Arch::gfx950 ? LoadPath::staged : LoadPath::transposed_in_registers;
  const bool has_prologue = (side == Side::a ? c.traits.a_inputs : c.traits.b_inputs) > 0;
  return c.vector_bytes >= bits && !has_prologue && !has_descriptor(c, side)
             ? LoadPath::direct
             : LoadPath::transposed_in_registers;  // A lane addresses 8 elements.
}

KACHEL_CONSTEXPR Operand operand_of(const Config& c, Side side) {
  const bool k_major = side == Side::a ? c.traits.a_k_major : c.traits.b_k_major;
  return {c.arch,
          type_of(c, side),
          {is_packed(c, side) ? 0 : rows_of(c, side), c.tile.k},
          k_major ? Axis::col : Axis::row,
          k_major ? LoadPath::staged : path_across_k(c, side),
          side == Side::a ? c.pad_m : c.pad_n};
}

KACHEL_CONSTEXPR bool has_load_path(const Config& c, LoadPath path) {
  return operand_of(c, Side::a).path == path || operand_of(c, Side::b).path == path;
}

/// TMA takes ten times as long to fill a line with zeros as to load one, so a tile that hangs over the last row loads
/// only the rows that exist. The rest of the stage reaches only elements of C that are never written.
KACHEL_CONSTEXPR bool has_edge_map(const Config& c, Side side) {
  const Operand operand = operand_of(c, side);
  return by_tma(c, side) && !is_packed(c, side) && operand.contiguous == Axis::col && operand.guard_rows &&
         !c.traits.experts && image_dims(c, side) == 0 && (side == Side::b || c.unstable.multicast == 1);
}

/// AMD's waits count loads, so a main loop there makes the same ones in every step: also in its last, where they bring
/// zeros or what is not needed.
KACHEL_CONSTEXPR bool loads_in_every_step(const Config& c) { return is_amd(c.arch); }

/// Whether AMD's compiler is asked to interleave a step's loads with its matrix instructions. A small tile has too few
/// of those.
KACHEL_CONSTEXPR bool interleaves(const Config& c) { return is_amd(c.arch) && c.tile.m >= 64; }

KACHEL_CONSTEXPR bool guards_k(const Config& c) { return c.pad_k || loads_in_every_step(c); }

/// Returns how threads share the loads of a stage, or with `storing` its stores. The two differ where the operand is
/// transposed in registers.
KACHEL_CONSTEXPR Distribution copy_distribution(const Config& c, Side side, int threads, bool storing) {
  const Operand operand = operand_of(c, side);
  const int bits = bits_of(operand.type);
  if (operand.path == LoadPath::transposed_in_registers) {
    return transposing_blocks(operand.shape, 128 / bits, threads, storing ? Axis::col : Axis::row);
  }
  const Coord in_memory{operand.lines(), operand.shape.along(operand.contiguous)};
  const int async_bytes = c.vector_bytes == traits_of(c.arch).async_bytes ? c.vector_bytes : 4;
  const Distribution copy = is_amd(c.arch) && c.async
                                ? line_after_line(operand.type, in_memory, async_bytes, threads)
                                : coalesced(in_memory, greater(c.vector_bytes, 4) * 8 / bits, threads);
  return operand.contiguous == Axis::col ? copy : copy.transposed();
}

/// Returns how many steps of an operand a thread holds in registers, which is also the main loop's unroll factor. The
/// specialised loop needs an even number of slices in all, because it double-buffers wgmma's register operand.
KACHEL_CONSTEXPR int register_stages(const Config& c) {
  const bool direct = c.preshuffle && !stages_weights(c);
  if (!is_specialised(c)) return direct || has_load_path(c, LoadPath::direct) ? c.stages : 1;
  const bool odd_slices = group_k(c) / slice_k(c) % 2 == 1;
  return odd_slices && !finishes_each_step(c) && !defers_partial_sum(c) && (c.sparse || !b_stays_in_stage(c)) ? 2 : 1;
}

}  // namespace kachel::detail
