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
  using Keys = SharedView<kType, stage_layout(C, kType, {C.keys, kResources.key_width})>;
  /// gfx1201 reads values one by one, and under a swizzle their addresses would take more registers than it has.
  using Values =
      SharedView<kType, kArch == Arch::gfx1201 ? Layout::strided(C.keys, kResources.value_width, kResources.value_width)
                                               : stage_layout(C, kType, {C.keys, kResources.value_width})>;
};

}  // namespace kachel::detail
