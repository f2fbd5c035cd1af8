// These are the further arguments of a product on views.
#pragma once

#include "kachel/core/im2col.hpp"
#include "kachel/gemm/layer_arguments.hpp"

namespace kachel::detail {

/// Where an operand has a descriptor, its StridedArray gives only its shape.
struct DescribedArguments : LayerArguments {
  Descriptor a_descriptor = {};
  Descriptor b_descriptor = {};
  Descriptor c_descriptor = {};
  Im2colGeometry patches = {};
};

/// Only a kernel that has descriptors or patches may call this.
KACHEL_CONSTEXPR const DescribedArguments& described(const GemmArguments& arguments) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast)
  return static_cast<const DescribedArguments&>(arguments);
}

}  // namespace kachel::detail
