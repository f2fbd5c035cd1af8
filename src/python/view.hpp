// A framework's array of any rank, and its reading as one of the host interface's matrices.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kachel/kachel.hpp"

namespace kachel::detail::python {

namespace nb = nanobind;

using Extents = std::vector<std::int64_t>;

/// Python names a device by one integer, as PyTorch's get_device() does: a GPU's index, or -1 for the CPU.
Device device_at(int index);
int index_of(Device device);

/// An index does not say whose GPU it counts, so a process keeps to one vendor: the first that an array or a framework
/// names here, or else NVIDIA, unless the machine has only AMD's. Throws BadCall for the other.
void use_gpus_of(Device::Kind kind);

/// Keeps its array alive. Making, copying and destroying one need the GIL; reading one does not.
class View {
 public:
  /// Strides count elements. Without them the array is dense, in row-major order.
  View(nb::object array, std::uintptr_t address, Type type, int device, Extents shape, std::optional<Extents> strides);

  /// The capsule may hold a bit view of the array, so its own element type is ignored.
  static View from_dlpack(nb::object array, const nb::ndarray<nb::ro>& capsule, Type type);

  const nb::object& array() const { return array_; }
  void* data() const { return data_; }
  Type type() const { return type_; }
  Device device() const { return device_; }
  const Extents& shape() const { return shape_; }
  const Extents& strides() const { return strides_; }
  bool empty() const;

  /// The product of all dimensions but the last, or the largest int64 if that overflows.
  std::int64_t rows() const;
  /// Whether one stride walks through all dimensions but the last.
  bool collapses() const { return row_stride().has_value(); }

  /// These throw BadCall, which calls the array `name`, if it has another form.
  Matrix as_rows(std::string_view name) const;
  Matrix as_matrix(std::string_view name) const;
  ConstVector as_vector(std::string_view name) const;

 private:
  std::optional<std::int64_t> row_stride() const;

  nb::object array_;
  nb::ndarray<nb::ro> capsule_;
  void* data_;
  Type type_;
  Device device_;
  Extents shape_;
  Extents strides_;
};

/// As Python prints a tuple.
std::string to_string(const Extents& shape);
nb::tuple to_tuple(const Extents& extents);

}  // namespace kachel::detail::python
