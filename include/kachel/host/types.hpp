// Errors, devices and views of the caller's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "kachel/core/number.hpp"

namespace kachel {

/// The base of all that Kachel throws. Thrown itself when a compiler, the driver or a simulated kernel fails.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A wrong argument. The message names it, its value and the fix. Nothing has been written.
class BadCall : public Error {
 public:
  using Error::Error;
};

/// The call needs a GPU, NVRTC or a C++ compiler that this machine lacks. The message says how to get it.
class Unavailable : public Error {
 public:
  using Error::Error;
};

/// Where an array lies. Work on arrays in CPU memory runs on the simulator.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, hip };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  static constexpr Device hip(int index = 0) { return {Kind::hip, index}; }
  bool operator==(const Device&) const = default;
};

/// A cudaStream_t, CUstream or hipStream_t. Null is the default stream. The simulator ignores it and finishes before
/// it returns.
using Stream = void*;

/// A view of the caller's memory. Strides count elements, and may be zero (in an input) or negative.
template <class Void>
struct BasicMatrix {
  Void* data = nullptr;
  Type type = Type::fp32;
  Device device = {};
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t row_stride = cols;
  std::int64_t col_stride = 1;

  /// A template, or nvcc would warn of ConstMatrix's conversion to itself.
  template <class To>
    requires(std::is_same_v<To, const void> && !std::is_const_v<Void>)
  operator BasicMatrix<To>() const {  // NOLINT(google-explicit-constructor): as from T* to const T*
    return {data, type, device, rows, cols, row_stride, col_stride};
  }
};

using Matrix = BasicMatrix<void>;
using ConstMatrix = BasicMatrix<const void>;

struct ConstVector {
  const void* data = nullptr;
  Type type = Type::fp32;
  Device device = {};
  std::int64_t size = 0;
  std::int64_t stride = 1;
};

}  // namespace kachel
