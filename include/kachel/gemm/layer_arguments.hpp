// These are the further arguments of the products in a model's layers.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/core/head_array.hpp"
#include "kachel/gemm/arguments.hpp"

namespace kachel::detail {

/// A *place* counts a router's ids in row-major order.
struct Routes {
  StridedArray table = {};  ///< It is the order of the places, as one row, or with Routing::by_id the ids themselves.
  Divisor slots = {};       ///< Each token has this many ids.
  Divisor sharers = {};     ///< This many neighbouring places have the same row of A.
  int experts = 0;
};

/// The next product will want the first `bytes` of each expert's share of one part of its weight.
struct NextPart {
  const char* data = nullptr;
  i64 expert_stride = 0;
  int bytes = 0;
};

struct SquaresOfA {
  StridedArray parts = {};  ///< It is [M, any number].
  float inverse_count = 0;
  float eps = 0;
};

/// Each array is transposed, as C is. C gets the sum.
struct AddNormArguments {
  StridedArray residual = {};
  FloatArray weight = {};
  StridedArray values = {};
  StridedArray squares = {};
};

struct QkvArguments {
  HeadArray arrays[3] = {};  ///< These are q, with its tokens as the outer dimension, and the two caches.
  FloatArray norms[2] = {};  ///< These are the weights of Q's and K's norms, as columns.
  FloatArray cos = {};       ///< It is [half a head, positions].
  FloatArray sin = {};
  StridedArray positions = {};  ///< It is one row, as the next is.
  StridedArray slots = {};
  Divisor page_size = {};
  int pages = 0;
  int heads = 0;
  int kv_heads = 0;
  float eps = 0;
};

struct LayerParts {
  Routes routes = {};
  NextPart next[kPartCount] = {};
  SquaresOfA squares = {};
  AddNormArguments add_norm = {};
  QkvArguments qkv = {};
};

struct LayerArguments : FusedArguments {
  LayerParts layer = {};
};

/// Only a kernel that has_layer_arguments may call this.
KACHEL_CONSTEXPR const LayerParts& of_layer(const GemmArguments& arguments) {
  return static_cast<const LayerArguments&>(arguments)
      .layer;  // NOLINT(cppcoreguidelines-pro-type-static-cast-downcast)
}

}  // namespace kachel::detail
