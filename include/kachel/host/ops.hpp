// The operators around a product. Each takes any strides, computes in fp32, never waits for the GPU
// and may be captured in a graph. A "float" array is bf16, fp16 or fp32. No output may overlap another array.
//
// The operators on rows also take tensors, with any leading dimensions in the place of M. Those are merged into one
// where the strides of all arrays allow it, and otherwise the call makes a launch for each step of the shorter ones.
#pragma once

#include <optional>
#include <string>

#include "kachel/host/tensor.hpp"

namespace kachel {

struct QuantizeOptions {
  /// The columns that share a scale: a multiple of 32, or -1 for a whole row. The last group may be short.
  std::int64_t group_size = -1;
  Stream stream = nullptr;
  /// As in PackOptions.
  std::string target = {};
  std::string config = {};  ///< It is as in RowOptions.
  /// For smoothquant, x is first multiplied by a float factor for each column: [K], or with `ids` [experts, K].
  std::optional<ConstTensor> smooth = {};
  /// It is int32 [M], with each row's expert. With [M, slots], codes and scales are [M, slots, ...]. An id that is no
  /// expert's gives a row of zeros.
  std::optional<ConstTensor> ids = {};
};

/// Float x[M, K] as codes[M, K] of fp8, bf8 or int8, times fp32 scales[M, ceil(K / group_size)] or [M, 1]. A scale is
/// its group's largest magnitude over 448, 57344 or 127, and at least 2^-126. A NaN or an infinity makes it NaN.
void quantize(const ConstTensor& x, const Tensor& codes, const Tensor& scales, const QuantizeOptions& options = {});
inline void quantize(const ConstMatrix& x, const Matrix& codes, const Matrix& scales,
                     const QuantizeOptions& options = {}) {
  quantize(ConstTensor(x), Tensor(codes), Tensor(scales), options);
}

struct TransposeOptions {
  /// How many matrices there are, and how many elements apart they lie.
  std::int64_t count = 1;
  std::int64_t x_stride = 0;
  std::int64_t out_stride = 0;
  Stream stream = nullptr;
  std::string target = {};
};

/// out[N, M] = x[M, N] transposed, bit for bit. Both have one type, of 8, 16 or 32 bits.
void transpose(const ConstMatrix& x, const Matrix& out, const TransposeOptions& options = {});

struct RowOptions {
  Stream stream = nullptr;
  std::string target = {};
  /// It constrains the plan. With "batch_invariant=1" a row's bits do not depend on its place or its neighbours.
  std::string config = {};
  /// Only reduce and topk use this memory, which is aligned to 16 bytes and need not be cleared. With less than
  /// reduce_workspace_bytes asks for, reduce takes a slower way, whose sums have another order.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

enum class Reduction : std::uint8_t { sum, mean, max, min };

/// Float out[M, 1] from each row of float x[M, N]. A NaN is passed on. max and min need N > 0.
void reduce(const ConstMatrix& x, Reduction reduction, const Matrix& out, const RowOptions& options = {});
/// The same for tensors, where out has the shape of x without its last dimension.
void reduce(const ConstTensor& x, Reduction reduction, const Tensor& out, const RowOptions& options = {});
/// The same over any dimensions, which out lacks. A negative one counts from the end, and an empty list means all.
void reduce_dims(const ConstTensor& x, Reduction reduction, const Extents& dims, const Tensor& out,
                 const RowOptions& options = {});
/// It is 0 unless each result has very many elements or x is transposed, which take a second launch. x needs no
/// address.
std::size_t reduce_workspace_bytes(const ConstTensor& x, const RowOptions& options = {}, const Extents& dims = {-1});

/// The k largest of each row of float x[..., N], in falling order, as values[..., k] of x's type and int32
/// indices[..., k], for k <= N. NaN is the largest, and among equal elements the first comes first.
void topk(const ConstTensor& x, const Tensor& values, const Tensor& indices, const RowOptions& options = {});
/// It is 0 unless k is in the hundreds. Without that workspace the results are the same, and the time grows with k.
std::size_t topk_workspace_bytes(const ConstTensor& x, std::int64_t k, const RowOptions& options = {});

/// Float out[M, N] = the softmax of each row of float x[M, N].
void softmax(const ConstTensor& x, const Tensor& out, const RowOptions& options = {});
inline void softmax(const ConstMatrix& x, const Matrix& out, const RowOptions& options = {}) {
  softmax(ConstTensor(x), Tensor(out), options);
}

enum class Scoring : std::uint8_t { softmax, sigmoid };

struct TopkSoftmaxOptions {
  bool renormalize = false;  ///< divides the k values by their sum
  Stream stream = nullptr;
  std::string target = {};
  std::string config = {};  ///< It is as in RowOptions.
  /// These four make DeepSeek's router, for up to 1024 experts, 32 groups and a k of 32. The float bias [N] is added to
  /// the scores for the choice alone. The experts form equal groups, and only those of the top groups can be chosen. A
  /// group counts by its two best experts with a bias, and by its best without.
  Scoring scoring = Scoring::softmax;
  std::optional<ConstVector> bias = {};
  std::int64_t groups = 1;
  std::int64_t top_groups = 1;
};

/// The k largest of each row's softmax, in falling order, as fp32 values[M, k] and int32 indices[M, k], for k <= N.
/// Among equal elements of float x[M, N] the first comes first.
void topk_softmax(const ConstTensor& x, const Tensor& values, const Tensor& indices,
                  const TopkSoftmaxOptions& options = {});
inline void topk_softmax(const ConstMatrix& x, const Matrix& values, const Matrix& indices,
                         const TopkSoftmaxOptions& options = {}) {
  topk_softmax(ConstTensor(x), Tensor(values), Tensor(indices), options);
}

struct NormOptions {
  /// Float [N] each. Only layer_norm takes a bias.
  std::optional<ConstVector> weight = {};
  std::optional<ConstVector> bias = {};
  float eps = 1e-5F;
  Stream stream = nullptr;
  std::string target = {};
  std::string config = {};  ///< It is as in RowOptions.
};

/// Float out[M, N] = (x - mean) / sqrt(variance + eps) * weight + bias, for each row of float x[M, N].
void layer_norm(const ConstTensor& x, const Tensor& out, const NormOptions& options = {});
inline void layer_norm(const ConstMatrix& x, const Matrix& out, const NormOptions& options = {}) {
  layer_norm(ConstTensor(x), Tensor(out), options);
}

/// Float out[M, N] = x / sqrt(mean(x^2) + eps) * weight, for each row of float x[M, N].
void rms_norm(const ConstTensor& x, const Tensor& out, const NormOptions& options = {});
inline void rms_norm(const ConstMatrix& x, const Matrix& out, const NormOptions& options = {}) {
  rms_norm(ConstTensor(x), Tensor(out), options);
}

struct AddRmsNormQuantizeOptions {
  std::optional<ConstVector> weight = {};
  float eps = 1e-5F;
  /// As in QuantizeOptions. -1, 32, 64 and 128 are the fast ones.
  std::int64_t group_size = -1;
  Stream stream = nullptr;
  std::string target = {};
  std::string config = {};  ///< It is as in RowOptions.
};

/// new_residual = x + residual, and codes and scales = quantize(rms_norm(new_residual)), with the norm kept in fp32.
/// x and both residuals are [M, K] of one float type. new_residual may be the very same matrix as residual.
void add_rms_norm_quantize(const ConstTensor& x, const ConstTensor& residual, const Tensor& new_residual,
                           const Tensor& codes, const Tensor& scales, const AddRmsNormQuantizeOptions& options = {});
inline void add_rms_norm_quantize(const ConstMatrix& x, const ConstMatrix& residual, const Matrix& new_residual,
                                  const Matrix& codes, const Matrix& scales,
                                  const AddRmsNormQuantizeOptions& options = {}) {
  add_rms_norm_quantize(ConstTensor(x), ConstTensor(residual), Tensor(new_residual), Tensor(codes), Tensor(scales),
                        options);
}

struct CkShuffleOptions {
  Stream stream = nullptr;
  std::string target = {};
};

/// out[N, K] = the weight x[N, K] in the (16, 16) shuffle of CK and AITER. N is a multiple of 16, and K of 16 bytes.
void ck_shuffle(const ConstTensor& x, const Tensor& out, const CkShuffleOptions& options = {});
inline void ck_shuffle(const ConstMatrix& x, const Matrix& out, const CkShuffleOptions& options = {}) {
  ck_shuffle(ConstTensor(x), Tensor(out), options);
}

/// The other way, which gives a weight that pack takes.
void ck_unshuffle(const ConstTensor& x, const Tensor& out, const CkShuffleOptions& options = {});
inline void ck_unshuffle(const ConstMatrix& x, const Matrix& out, const CkShuffleOptions& options = {}) {
  ck_unshuffle(ConstTensor(x), Tensor(out), options);
}

}  // namespace kachel
