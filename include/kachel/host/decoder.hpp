// Products that also do the small steps between them, so that a decoder's layer takes five launches. They are made for
// the few rows of a decoding step, up to about 64. More rows are right, but faster through linear, rms_norm, rope and
// append_kv. Of LinearOptions none takes the epilogue, and only linear the activation.
#pragma once

#include "kachel/host/linear.hpp"

namespace kachel {

/// An RMS norm that is half done. A row stands for values / sqrt(the sum of its squares / N + eps).
struct Normalized {
  /// Without a constructor, a matrix in braces could initialise this too, and a call of linear would be ambiguous.
  Normalized(const Matrix& its_values, const Matrix& its_squares, float its_eps = 1e-5F, int its_span = 16)
      : values(its_values), squares(its_squares), eps(its_eps), span(its_span) {}

  Matrix values;  ///< It is bf16 [M, N], and has been multiplied by the norm's weight.
  /// It is fp32 [M, ceil(N / span)]. A span of 16 is the faster one for up to 8 rows, and one of 64 for more.
  Matrix squares;
  float eps;
  int span;
};

/// sum = residual + x * weight^T + bias, rounded once, and `normalized` = rms_norm(sum, norm_weight). The residual and
/// the sum are bf16 [M, N], and may be the same.
void linear_add_norm(const ConstMatrix& x, const PackedWeight& weight, const ConstMatrix& residual,
                     const ConstVector& norm_weight, const Matrix& sum, const Normalized& normalized,
                     const LinearOptions& options = {});

void linear(const Normalized& x, const PackedWeight& weight, const Matrix& out, const LinearOptions& options = {});

/// Says what happens to the heads of a QKV product. A head has 16, 32, 64 or 128 values.
struct QkvSteps {
  ConstMatrix cos;  ///< It is [positions, D / 2], as for rope, and so is the next.
  ConstMatrix sin;
  ConstVector positions;  ///< It is int32 [T].
  Tensor k_cache;         ///< It is [pages, page size, Hk, D] of q's type, and so is the next.
  Tensor v_cache;
  ConstVector slots;  ///< It is int32 [T], as for append_kv.
  /// With these weights [D], each head of Q and of K goes through an RMS norm before it turns.
  std::optional<ConstVector> q_norm = {};
  std::optional<ConstVector> k_norm = {};
  float eps = 1e-5F;
};

/// The weight's rows are those of Q, K and V in turn. It writes q [T, H, D] of bf16 or fp16, and the caches.
void linear_qkv(const ConstMatrix& x, const PackedWeight& weight, const QkvSteps& steps, const Tensor& q,
                const LinearOptions& options = {});
void linear_qkv(const Normalized& x, const PackedWeight& weight, const QkvSteps& steps, const Tensor& q,
                const LinearOptions& options = {});

}  // namespace kachel
