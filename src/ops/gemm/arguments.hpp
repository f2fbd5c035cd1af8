// Fills in a GEMM kernel's arguments.
#pragma once

#include "kachel/gemm/arguments.hpp"
#include "ops/gemm/call.hpp"

namespace kachel::detail {

/// What TMA moves at once of each part of a packed weight: words of a unit, units and slabs. All 0 if it moves none.
using PackedBoxes = std::array<std::array<std::uint32_t, 3>, kPartCount>;

PackedBoxes packed_boxes(const Config& config);

/// All but the schedules.
void fill_arguments(GemmArguments& arguments, Target& target, const Config& config, const PackedBoxes& boxes,
                    const Call& call);

void fill_function_inputs(FusedArguments& arguments, const Config& config, const Call& call);

}  // namespace kachel::detail
