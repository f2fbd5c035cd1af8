// Plans and launches the brick kernel.
#pragma once

#include "kachel/ops/elementwise/brick_arguments.hpp"
#include "ops/elementwise/map_call.hpp"

namespace kachel::detail::op {

/// Holds all that follows from the arrays' types, shapes, strides and alignments.
struct BrickMap {
  /// `walks` are as for TileMap. There is no result where runs are too short, lie too far apart or meet in the banks.
  static std::optional<BrickMap> arrange(const Walks& walks, const Array& out, MapInputs inputs, bool copies);

  void launch(Launcher& launcher, const MapCall& call);

  BrickConfig config;
  BrickArguments<> arguments;
  LaunchShape shape;
  double passes = 0;  ///< The gather takes shared memory so many passes for 128 bytes of the result.
};

}  // namespace kachel::detail::op
