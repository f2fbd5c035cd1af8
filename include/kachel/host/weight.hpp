// Packed weights.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "kachel/host/types.hpp"

namespace kachel {

/// How a packed weight stores its values.
enum class Format : std::uint8_t { bf16, fp16, int4 };

/// Returns memory on the weight's device, aligned to 16 bytes or more. The weight holds it for as long as it lives.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes)>;

struct PackOptions {
  /// How many values along K share a scale: a multiple of 16, or -1 for one scale a row. int4 only; 128 if not given.
  std::optional<std::int64_t> group_size = {};
  /// [N, ceil(K / group_size)] of fp32, fp16 or bf16. With scales, the weight is given as uint8 codes from 0 to 15.
  std::optional<ConstMatrix> scales = {};
  Stream stream = nullptr;
  /// If empty, the memory comes from the CUDA driver or the heap.
  Allocator allocator = {};
  /// What the simulator models for a weight in CPU memory, such as "sim:sm80". If empty: KACHEL_TARGET, or "sim:sm90".
  std::string target = {};
};

namespace detail {
struct Weight;
}

/// An [N, K] weight in the order that its target's tensor cores read. Copies of this handle share one weight.
class PackedWeight {
 public:
  explicit PackedWeight(std::shared_ptr<detail::Weight> weight);

  std::int64_t n() const;
  std::int64_t k() const;
  Format format() const;
  /// As given to pack, or its default. 0 for a format without scales.
  std::int64_t group_size() const;
  Device device() const;
  /// Such as "cuda:0" or "sim:sm90".
  std::string target() const;
  std::size_t bytes() const;

  /// Writes the weight's values into an fp32 [N, K] matrix on its device.
  void unpack(const Matrix& out, Stream stream = nullptr) const;

  /// Replaces the values in place, so that a captured graph sees the new ones. `weight` and `scales` are as in pack.
  /// If it throws BadCall, the old values are still there.
  void update(const ConstMatrix& weight, const std::optional<ConstMatrix>& scales = {}, Stream stream = nullptr);

  /// A copy on another device, or on this one. Waits for the work on this weight's device, and for the copy.
  PackedWeight to(Device device, const Allocator& allocator = {}) const;

  /// Not part of the public interface.
  detail::Weight& internals() const { return *weight_; }

 private:
  std::shared_ptr<detail::Weight> weight_;
};

/// Packs an [N, K] weight of fp32, fp16 or bf16, rounding to nearest, on the device where it lies. It waits for the
/// stream when it has to look at the values, which is unless the weight already has the format's type.
PackedWeight pack(const ConstMatrix& weight, Format format, const PackOptions& options = {});

}  // namespace kachel
