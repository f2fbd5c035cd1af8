// The array library of a call: how its arrays are read and made, and which stream its work goes to.
#pragma once

#include <memory>

#include "op/parameter.hpp"
#include "python/view.hpp"

namespace kachel::detail::python {

/// Calls the methods of an object from python/kachel/_frameworks. All of it needs the GIL.
class Framework {
 public:
  explicit Framework(nb::object python) : python_(std::move(python)) {}
  Framework(const Framework&) = delete;
  Framework& operator=(const Framework&) = delete;
  virtual ~Framework() = default;

  const nb::object& python() const { return python_; }

  /// Points `tensor` at the array's memory, and returns what must stay alive besides the array, if anything.
  virtual nb::object read(ArgumentName name, nb::handle array, Tensor& tensor);

  /// Makes an array with the tensor's type, device and shape, and with its strides if the framework has such arrays.
  /// Points the tensor at that, and returns it.
  virtual nb::object allocate(Tensor& tensor);

  virtual Stream stream(Device device);

  /// Makes the work on that stream precede whatever the framework does next.
  virtual void finish(Device device);

  virtual void refuse_read_only(nb::handle out);

  /// Tells the framework that the array has changed behind its back.
  virtual void mark_written(nb::handle out);

 private:
  nb::object python_;
};

/// Raises TypeError if the argument is no array. A framework lives as long as the process.
Framework& framework_of(ArgumentName name, nb::handle array);

/// Whether framework_of has found a framework for the object's class before.
bool is_known_array(nb::handle object);

/// Does the common cases of PyTorch without running any Python code, and leaves all others to its base.
std::unique_ptr<Framework> make_torch_framework(nb::object python);

}  // namespace kachel::detail::python
