#include "op/declared_array.hpp"

#include <fmt/format.h>

#include <cstring>

#include "kachel/host/launch.hpp"

namespace kachel::detail {
namespace {

constexpr int kTmaBytes = 16;

std::size_t contiguous_dim(const Declared& declared) {
  return static_cast<std::size_t>(declared.rank - (declared.contiguous == Axis::row && declared.rank > 1 ? 2 : 1));
}

/// A dimension of one element may have any stride, so it gets one that keeps the declaration's promises.
ConstTensor with_plain_strides(ConstTensor tensor, const Declared& declared) {
  for (std::size_t dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.shape[dim] > 1 && !has_no_elements(tensor.shape)) continue;
    tensor.strides[dim] = dim == contiguous_dim(declared) ? 1 : kTmaBytes;
  }
  return tensor;
}

[[noreturn]] void refuse_layout(ArgumentName name, const ConstTensor& tensor, std::string_view need) {
  throw BadCall(fmt::format("{} has shape {}, strides {} and the address {}, but the kernel needs {}", name.text(),
                            shape_text(tensor.shape), shape_text(tensor.strides), tensor.data, need));
}

/// With `whole_lines`, each line along the contiguous dimension must also end at a multiple of `bytes`.
void check_vectors(ArgumentName name, const ConstTensor& tensor, const Declared& declared, int bytes,
                   bool whole_lines) {
  const std::size_t along = contiguous_dim(declared);
  ConstTensor lines = tensor;
  std::swap(lines.shape[along], lines.shape.back());
  std::swap(lines.strides[along], lines.strides.back());
  if (lines.strides.back() != 1) {
    refuse_layout(name, tensor, fmt::format("a stride of 1 in dimension {}. Pass a copy that has it", along));
  }
  if (line_alignment(lines) < bytes) {
    refuse_layout(name, tensor,
                  fmt::format("the address and the other strides at multiples of {} bytes. Pass such a copy", bytes));
  }
  if (whole_lines && widest_access(lines) < bytes) {
    refuse_layout(
        name, tensor,
        fmt::format("a multiple of {} elements in dimension {}. Pad it", bytes / bytes_of(tensor.type), along));
  }
}

ArrayFields array_fields(ArgumentName name, const ConstTensor& tensor, const Declared& declared) {
  if (declared.vector_bytes > bytes_of(tensor.type) && !has_no_elements(tensor.shape)) {
    check_vectors(name, tensor, declared, declared.vector_bytes, /*whole_lines=*/true);
  }
  if (declared.buffered && std::ranges::min(tensor.strides) < 0) {
    refuse_layout(name, tensor, "strides that are not negative, as its view is buffered. Pass a contiguous copy");
  }
  ArrayFields fields{.data = const_cast<void*>(tensor.data)};
  std::ranges::copy(tensor.strides, fields.strides);
  std::ranges::copy(tensor.shape, fields.extents);
  return fields;
}

MapFields map_fields(ArgumentName name, const ConstTensor& tensor, const Declared& declared) {
  if (has_no_elements(tensor.shape)) refuse_layout(name, tensor, "an element for TMA. Skip the call");
  // TMA stores whole pieces of 16 bytes, and would write past the end of any other line.
  check_vectors(name, tensor, declared, kTmaBytes, /*whole_lines=*/declared.written);
  if (std::ranges::min(tensor.strides) < 0) {
    refuse_layout(name, tensor, "strides that are not negative, for TMA. Pass a contiguous copy");
  }
  MapFields fields{.map = make_tensor_map(tensor, declared.box, declared.contiguous, declared.swizzle_bytes)};
  std::ranges::copy(tensor.shape, fields.extents);
  return fields;
}

}  // namespace

void check_declared_form(ArgumentName name, const ConstTensor& tensor, const Declared& declared) {
  check_type(name, tensor.type, {declared.type});
  check_rank(name, tensor, static_cast<std::size_t>(declared.rank));
}

void write_declared_array(ArgumentName name, const ConstTensor& tensor, const Declared& declared, void* member) {
  const auto write = [member](const auto& fields) { std::memcpy(member, &fields, sizeof fields); };
  const ConstTensor plain = with_plain_strides(tensor, declared);
  if (declared.kind == Declared::Kind::map) return write(map_fields(name, plain, declared));
  write(array_fields(name, plain, declared));
}

void ArrayArgument::write(const Declared& declared, void* member) const {
  check_array(name_, tensor_, tensor_.device);
  check_declared_form(name_, tensor_, declared);
  if (declared.written) check_writable(name_, tensor_);
  write_declared_array(name_, tensor_, declared, member);
}

}  // namespace kachel::detail
