// The views of an attention kernel's stages in shared memory.
#pragma once

#include "kachel/ops/attention/config.hpp"
#include "kachel/pipeline/stages.hpp"

namespace kachel::detail {

/// Lines that are shorter than the widest swizzle get their own.
KACHEL_CONSTEXPR Layout stage_layout(const AttentionConfig& config, Type type, Coord shape,
                                     Axis contiguous = Axis::col) {
  if (is_amd(kArch)) return operand_layout(kArch, type, shape, contiguous);
  const int line_bytes = shape.along(contiguous) * bits_of(type) / 8;
  return swizzled_layout(type, shape, contiguous, common_divisor(line_bytes, config.swizzle_bytes));
}

template <AttentionConfig C>
struct AttentionStages {
  static constexpr AttentionResources kResources{C, kArch};
  static constexpr Type kType = kResources.stage_type;

  using Queries = SharedView<C.type, stage_layout(C, C.type, {C.rows, kResources.key_width})>;
  using Seconds = SharedView<C.type, stage_layout(C, C.type, {C.rows, kResources.value_width})>;

  /// gfx1201 reads a transpose value by value, and under a swizzle their addresses would take more registers than it
  /// has.
  template <int Width, bool ReadTransposed>
  using Step = SharedView<kType, kArch == Arch::gfx1201 && ReadTransposed ? Layout::strided(C.keys, Width, Width)
                                                                          : stage_layout(C, kType, {C.keys, Width})>;
  using Keys = Step<kResources.key_width, C.is_backward()>;
  using Values = Step<kResources.value_width, true>;

  /// wgmma reads a step's stage through this view where it sums over the keys.
  template <int Width>
  using Transposed = SharedView<C.type, stage_layout(C, C.type, {Width, C.keys}, Axis::row)>;
};

}  // namespace kachel::detail
