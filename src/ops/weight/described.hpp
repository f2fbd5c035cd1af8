// Makes weights from a description alone: with no memory for planning, or with random codes and scales for running.
#pragma once

#include "ops/weight/weight.hpp"

namespace kachel::detail {

/// These properties of a checkpoint's scales decide which kernels can take its weights.
struct ScaleTraits {
  std::optional<Type> type = {};  ///< Without one, the scales have the type that pack gives them.
  bool late = false;              ///< They are too large or too small to be applied before the product.
};

/// Of the info, it reads all but the shape and the type of the scales. Throws BadCall as pack would.
WeightPlan plan_described_weight(const WeightInfo& info, const ScaleTraits& scales);

/// Nothing may read or write the address.
PackedWeight imagined_weight(const WeightInfo& info, const ScaleTraits& scales, Target& target, void* address);

/// Packs random codes and scales. Each value is exact in bf16 and fp16, and so small that no sum overflows fp16.
PackedWeight random_checkpoint_weight(const WeightInfo& info, const ScaleTraits& scales, Target& target,
                                      std::uint64_t seed);

}  // namespace kachel::detail
