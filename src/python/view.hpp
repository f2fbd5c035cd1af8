// A framework's array of any rank, and its reading as one of the host interface's matrices.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/typing.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kachel/kachel.hpp"

namespace kachel::detail::python {

namespace nb = nanobind;

using Integers = std::vector<std::int64_t>;
using IntTuple = nb::typed<nb::tuple, int, nb::ellipsis>;

/// Python names a device by one integer, as PyTorch's get_device() does: a GPU's index, or -1 for the CPU.
Device device_at(int index);
int index_of(Device device);

/// An index does not say whose GPU it counts, so a process keeps to one vendor: the first that an array or a framework
/// names here, or else NVIDIA, unless the machine has only AMD's. Throws BadCall for the other.
void use_gpus_of(Device::Kind kind);

/// Gives nothing for a kind of device that Kachel does not know.
std::optional<Device> device_of(nb::dlpack::device device);

/// Keeps its array alive. Making, copying and destroying one need the GIL; reading one does not.
class View {
 public:
  /// Strides count elements. Without them the array is dense, in row-major order.
  View(nb::object array, std::uintptr_t address, Type type, int device, const Integers& shape,
       const std::optional<Integers>& strides);

  /// The capsule may hold a bit view of the array, so its own element type is ignored.
  static View from_dlpack(nb::object array, const nb::ndarray<nb::ro>& capsule, Type type);

  const nb::object& array() const { return array_; }
  const Tensor& tensor() const { return tensor_; }
  void* data() const { return tensor_.data; }
  Type type() const { return tensor_.type; }
  Device device() const { return tensor_.device; }
  const Extents& shape() const { return tensor_.shape; }
  const Extents& strides() const { return tensor_.strides; }

  /// Whether one stride walks through all dimensions but the last.
  bool collapses() const;

  /// These throw BadCall, which calls the array `name`, if it has another form.
  Matrix as_rows(std::string_view name) const;
  ConstVector as_vector(std::string_view name) const;

 private:
  nb::object array_;
  nb::ndarray<nb::ro> capsule_;
  Tensor tensor_;
};

IntTuple to_tuple(const Extents& extents);

}  // namespace kachel::detail::python
