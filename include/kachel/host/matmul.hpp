// Products of operands that are not packed.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "kachel/core/activation.hpp"
#include "kachel/host/elementwise.hpp"
#include "kachel/host/tensor.hpp"

namespace kachel {

/// Products of one shape, whose matrices lie these many elements apart. A stride of 0 shares an input among them all.
struct Batch {
  std::int64_t count = 1;
  std::int64_t a_stride = 0;
  std::int64_t b_stride = 0;
  std::int64_t out_stride = 0;
};

struct MatmulOptions {
  /// [N] of fp32, fp16 or bf16, the same for a whole batch.
  std::optional<ConstVector> bias = {};
  Activation activation = Activation::none;
  float alpha = 1;
  float beta = 0;  ///< with 0, out is not read
  /// Allows tf32 for fp32, and sums of fp8 products in the tensor cores' own, shorter format.
  bool fast_math = false;
  Batch batch = {};
  /// The product is of these functions of a and of b, each rounded to its operand's type.
  Elementwise prologue_a = {};
  Elementwise prologue_b = {};
  /// Applied last, after the activation.
  Elementwise epilogue = {};
  /// As in LinearOptions.
  std::string config = {};
  Stream stream = nullptr;
  /// Scratch on the arrays' device, aligned to 16 bytes, which the call uses in its stream's order. With less than
  /// matmul_workspace_bytes asks for, or none, the call takes a slower way.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  /// As in PackOptions.
  std::string target = {};
};

/// out[M, N] = activation(alpha * a[M, K] * b[K, N] + beta * out + bias), for any strides. a and b are both bf16, fp16,
/// fp32 or int8; or each is fp8 or bf8; or one is bf16 or fp16, and the other fp8, bf8 or int8. out is bf16, fp16 or
/// fp32; or for int8 by int8 also int32, which is exact (modulo 2^32) and takes no alpha, beta, bias, activation or
/// epilogue. It never waits for the GPU, and may be captured.
void matmul(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, const MatmulOptions& options = {});

/// The same with the shapes and the broadcasting of numpy.matmul, in as few launches as the strides allow. The options
/// have no batch, prologue or epilogue.
void matmul(const ConstTensor& a, const ConstTensor& b, const Tensor& out, const MatmulOptions& options = {});

/// How much scratch makes that call fastest: room for aligned copies of large, unaligned inputs, and for the
/// parts of a K that is cut across blocks. It is 0 for most calls.
std::size_t matmul_workspace_bytes(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out,
                                   const MatmulOptions& options = {});
std::size_t matmul_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& out,
                                   const MatmulOptions& options = {});

struct EinsumOptions {
  bool fast_math = false;  ///< This and the rest are as in MatmulOptions.
  std::string config = {};
  Stream stream = nullptr;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  std::string target = {};
};

/// The contraction of two tensors that an equation such as "gmk,gnk->gmn" describes, with the meaning of numpy.einsum
/// and the types of matmul. It takes any strides, never waits for the GPU, and may be captured.
void einsum(std::string_view equation, const ConstTensor& a, const ConstTensor& b, const Tensor& out,
            const EinsumOptions& options = {});
std::size_t einsum_workspace_bytes(std::string_view equation, const ConstTensor& a, const ConstTensor& b,
                                   const Tensor& out, const EinsumOptions& options = {});

/// One product of grouped_matmul.
struct Group {
  ConstMatrix a = {};
  ConstMatrix b = {};
  Matrix out = {};
  std::optional<ConstVector> bias = {};
};

/// matmul for each group, with sizes of its own that may be zero. Groups of one type, layout and alignment share a
/// launch, up to 20 of them. No out may overlap another group's arrays. The options have no bias, batch, prologue or
/// epilogue, and their workspace is not used. On a GPU it needs CUDA 12.1 or later.
void grouped_matmul(std::span<const Group> groups, const MatmulOptions& options = {});

}  // namespace kachel
