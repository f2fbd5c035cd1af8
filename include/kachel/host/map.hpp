// The operators that make each element of a result from the same element of their inputs. Each is one kernel that takes
// any strides, never waits for the GPU and may be captured in a graph.
#pragma once

#include <string_view>
#include <vector>

#include "kachel/host/tensor.hpp"

namespace kachel {

struct MapOptions {
  std::string config = {};  ///< It constrains the plan, as in "threads=256".
  Stream stream = nullptr;
  std::string target = {};  ///< It is as in PackOptions.
};

/// Copies x, bit for bit, so that dimension i of out is dimension dims[i] of x. A negative one counts from the end.
void permute(const ConstTensor& x, const Extents& dims, const Tensor& out, const MapOptions& options = {});

struct NamedTensor {
  std::string_view name;
  ConstTensor tensor;
};

/// Sets out to a C++ expression of floats, in which each name stands for an element of that array. There are up to
/// eight arrays, and they broadcast to the shape of out, which may be one of them. The expression is compiled as
/// source.
void elementwise(std::string_view expression, const std::vector<NamedTensor>& arrays, const Tensor& out,
                 const MapOptions& options = {});

struct NamedNumber {
  std::string_view name;
  float value = 0;
};

/// The same with up to eight numbers as well. They are run-time arguments, so a new value needs no new kernel.
void elementwise(std::string_view expression, const std::vector<NamedTensor>& arrays,
                 const std::vector<NamedNumber>& numbers, const Tensor& out, const MapOptions& options = {});

}  // namespace kachel
