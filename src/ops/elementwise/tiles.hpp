// Plans and launches the map kernel, which takes any arrays, in tiles of merged dimensions.
#pragma once

#include "kachel/ops/elementwise/arguments.hpp"
#include "ops/elementwise/map_call.hpp"

namespace kachel::detail::op {

/// Holds all that follows from the arrays' types, shapes, strides and alignments.
class TileMap {
 public:
  /// `walks` are the result's dimensions, with the strides of `out` first and then those of each input.
  TileMap(Walks walks, const Array& out, MapInputs inputs, bool copies);

  /// Whether the kernel's accesses are wide enough for it to keep up with the memory.
  bool is_fast() const { return is_fast_; }

  void launch(Launcher& launcher, const MapCall& call);

 private:
  void* descriptor_of(std::size_t array) { return arguments_.descriptors + offsets_[array]; }

  MapConfig problem_;
  MapArguments<> arguments_;
  std::array<int, 1 + kMostMapInputs> offsets_ = {};
  const Target* planned_for_ = nullptr;
  const AnyPlan* plan_ = nullptr;
  LaunchShape shape_;
  bool is_fast_ = true;
};

}  // namespace kachel::detail::op
