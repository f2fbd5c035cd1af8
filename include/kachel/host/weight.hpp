// Packed weights.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kachel/host/types.hpp"

namespace kachel {

/// How a packed weight stores its values. A value is (code - zero) * scale. New formats go at the end.
enum class Format : std::uint8_t {
  bf16,
  fp16,
  int4,   ///< codes from 0 to 15. The zero is 8 unless zeros are given
  fp8,    ///< e4m3
  bf8,    ///< e5m2
  int8,   ///< signed codes
  mxfp4,  ///< e2m1 codes with e8m0 scales
  nvfp4,  ///< e2m1 codes with e4m3 scales, times a global scale
};

/// Returns memory on the weight's device, aligned to 16 bytes or more, and held for as long as it is needed.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes)>;

struct PackOptions {
  /// How many values along K share a scale: a multiple of 16, or -1 for a whole row. If not given: 128 for int4, 32 for
  /// mxfp4, 16 for nvfp4, and -1 for the 8-bit formats. The last group may be short.
  std::optional<std::int64_t> group_size = {};
  /// How many rows share a scale, or -1 for all (of one expert).
  std::int64_t group_rows = 1;
  /// [ceil(N / group_rows), groups] of fp32, fp16 or bf16; for mxfp4 of e8m0, for nvfp4 of fp8, or for both their bits
  /// as uint8. With scales, the weight holds codes, one an element: int8 for int8, and otherwise their bits as uint8,
  /// or for fp8 and bf8 that type. Two-level scales are uint8, and each (code - zero) * scale must fit int8.
  std::optional<ConstMatrix> scales = {};
  /// For int4 with scales: uint8 from 0 to 16, in the scales' shape.
  std::optional<ConstMatrix> zeros = {};
  /// With scales, for nvfp4 or two-level ones: one fp32, one for each row, or for nvfp4 each expert. 1 if not given.
  std::optional<ConstVector> global_scale = {};
  /// [K] of int32: each column's group, in place of column / group_size. There are as many groups as the scales have
  /// columns, or without scales as its highest entry calls for. Unless it changes only at multiples of 16, a product
  /// first gathers x's columns into its workspace. It may be [experts * K], with an order for each expert.
  std::optional<ConstVector> group_index = {};
  /// For grouped_linear: the weight is this many [N, K] matrices below each other, and so are its scales and zeros.
  std::optional<std::int64_t> experts = {};
  /// Each four neighbours along K hold at most two values that are not zero, and only those are kept. For bf16, fp16,
  /// fp8 and bf8, with groups that are multiples of 64.
  bool sparse = false;
  /// The first N / 2 rows are a gate for the others, so that Activation::swiglu can be used.
  bool gated = false;
  Stream stream = nullptr;
  /// If empty, the memory comes from the CUDA driver or the heap.
  Allocator allocator = {};
  /// What the simulator models for a weight in CPU memory, such as "sim:sm80". If empty: KACHEL_TARGET, or "sim:sm90".
  std::string target = {};
  /// If false, int4 is quantised from each group's least to its largest value, with an integer zero point.
  bool symmetric = true;
  /// The 8-bit type of x that the weight is meant for. With int8, int4 gets two-level scales: an integer for each
  /// group, times a global scale for each row. Such a weight takes int8 activations as well as the others.
  std::optional<Type> activations = {};
};

/// Each is as in PackOptions, except that with scales the weight keeps the zeros and the global scale that are left
/// out. Without scales the values are quantised afresh, and the old zeros and global scale play no part.
struct UpdateOptions {
  std::optional<ConstMatrix> scales = {};
  std::optional<ConstMatrix> zeros = {};
  std::optional<ConstVector> global_scale = {};
  Stream stream = nullptr;
  Allocator allocator = {};  ///< for scratch
};

/// What a packed weight is, apart from its values.
struct WeightInfo {
  Format format = Format::bf16;
  std::int64_t n = 0;  ///< of one expert
  std::int64_t k = 0;
  std::optional<std::int64_t> experts = {};
  std::int64_t group_size = 0;  ///< as given to pack, or its default. 0 for a format without scales
  std::int64_t group_rows = 1;
  std::int64_t scale_rows = 0;  ///< the shape of one expert's scales
  std::int64_t scale_cols = 0;
  Type scale_type = Type::fp32;
  bool has_zeros = false;
  bool sparse = false;
  bool gated = false;
  bool two_level = false;  ///< It is int4 that was packed for int8 activations.
};

/// Where to write what a weight is made of, in the forms that pack takes. Those that are left out are not written.
struct PlainParts {
  /// For bf16 and fp16 of that type, and otherwise uint8 or the codes' own 8-bit type. A sparse weight's have its
  /// zeros.
  std::optional<Matrix> codes = {};
  std::optional<Matrix> scales = {};  ///< of WeightInfo::scale_type, or uint8 if that has 8 bits
  std::optional<Matrix> zeros = {};
  std::optional<Matrix> global_scale = {};  ///< fp32 [experts * N, 1], or [experts or 1, 1] if it has only so many
};

namespace detail {
struct Weight;
}

/// An [N, K] weight in the order that its target's tensor cores read. Copies of this handle share one weight.
class PackedWeight {
 public:
  explicit PackedWeight(std::shared_ptr<detail::Weight> weight);

  const WeightInfo& info() const;
  /// As given to pack, in host memory, but only [K] where all experts have the same. Empty if there was none.
  std::span<const std::int32_t> group_index() const;
  Device device() const;
  /// Such as "cuda:0" or "sim:sm90".
  std::string target() const;
  std::size_t bytes() const;

  /// Writes the weight's values into an fp32 [N, K] matrix on its device, with the experts below each other.
  void unpack(const Matrix& out, Stream stream = nullptr) const;

  /// Packing these again gives the same weight.
  void unpack_parts(const PlainParts& out, Stream stream = nullptr) const;

  /// Replaces the values in place, so that a captured graph sees the new ones. If it throws BadCall, the old values are
  /// still there.
  void update(const ConstMatrix& weight, const UpdateOptions& options = {});

  /// A copy on another device, or on this one. Waits for the work on this weight's device, and for the copy.
  PackedWeight to(Device device, const Allocator& allocator = {}) const;

  /// Not part of the public interface.
  detail::Weight& internals() const { return *weight_; }

 private:
  std::shared_ptr<detail::Weight> weight_;
};

/// Packs an [N, K] weight on the device where it lies. Without scales it is of fp32, fp16 or bf16, and is rounded to
/// nearest. It waits for the stream when it has to look at the values, which is unless the weight is dense and already
/// has the format's type.
PackedWeight pack(const ConstMatrix& weight, Format format, const PackOptions& options = {});

}  // namespace kachel
