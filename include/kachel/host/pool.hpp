// The operators that slide a window over x [N, C, ...], with one to three spatial dimensions and any strides. Shapes
// and meanings are PyTorch's. Each list has a number for each spatial dimension, or one for all. Neither call waits for
// the GPU, and both may be captured in a graph.
#pragma once

#include <optional>
#include <string>

#include "kachel/host/tensor.hpp"

namespace kachel {

enum class Pooling : std::uint8_t { max, mean, sum, absmax };

struct PoolOptions {
  Extents stride = {};  ///< If it is empty, it is the window's size.
  Extents padding = {0};
  Extents padding_after = {};  ///< If it is empty, `padding` holds for both sides.
  Extents dilation = {1};
  bool ceil_mode = false;         ///< A last window may hang over the end, if it starts before the padding there.
  bool count_include_pad = true;  ///< A mean counts the padding.
  /// It is int32 in the shape of out, and gets each maximum's place among the spatial elements, in row-major order.
  std::optional<Tensor> indices = {};
  std::string config = {};  ///< It constrains the plan, as in "threads=256".
  Stream stream = nullptr;
  std::string target = {};  ///< It is as in PackOptions.
};

/// Reduces each window of x to one element of out [N, C, windows...]. Both are bf16, fp16 or fp32, of one type.
void pool(const ConstTensor& x, Pooling reduction, const Extents& size, const Tensor& out,
          const PoolOptions& options = {});

/// Its members are as in PoolOptions.
struct Im2colOptions {
  Extents stride = {1};
  Extents padding = {0};
  Extents padding_after = {};
  Extents dilation = {1};
  std::string config = {};
  Stream stream = nullptr;
  std::string target = {};
};

/// Copies each window of x, bit for bit and with zeros for padding, to a column of out [N, C * taps, windows].
void im2col(const ConstTensor& x, const Extents& size, const Tensor& out, const Im2colOptions& options = {});

}  // namespace kachel
