// These are the further arguments of a product on views.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/gemm/layer_arguments.hpp"

namespace kachel::detail {

/// Where an operand has a descriptor, its StridedArray gives only its shape.
struct DescribedArguments : LayerArguments {
  Descriptor a_descriptor = {};
  Descriptor b_descriptor = {};
  Descriptor c_descriptor = {};
};

}  // namespace kachel::detail
