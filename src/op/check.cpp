#include "op/check.hpp"

#include <fmt/format.h>

#include <cmath>

#include "op/overlap.hpp"

namespace kachel::detail {
namespace {

std::string with_shape(ArgumentName name, const ConstTensor& tensor) {
  return fmt::format("{} has shape {}", name.text(), shape_text(tensor.shape));
}

/// How many elements lie between the tensor's first and its last. A double cannot overflow here.
double reach_of(const ConstTensor& tensor) {
  double reach = 0;
  for (std::size_t dim = 0; dim < tensor.rank(); ++dim) {
    reach += static_cast<double>(tensor.shape[dim] - 1) * std::abs(static_cast<double>(tensor.strides[dim]));
  }
  return reach;
}

}  // namespace

std::string ArgumentName::text() const { return index < 0 ? std::string(base) : fmt::format("{}[{}]", base, index); }

void check_type(ArgumentName name, Type type, std::initializer_list<Type> allowed) {
  if (std::ranges::find(allowed, type) != allowed.end()) return;
  std::string names;
  for (const Type each : allowed) names += fmt::format("{}{}", names.empty() ? "" : " or ", name_of(each));
  throw BadCall(fmt::format("{} has type {}. Convert it to {}", name.text(), name_of(type), names));
}

void check_layout(ArgumentName name, const ConstTensor& tensor, Device device, ArgumentName owner) {
  if (bits_of(tensor.type) < 8) {
    throw BadCall(fmt::format("{} has type {}, but an element must have whole bytes. Give its codes as uint8",
                              name.text(), name_of(tensor.type)));
  }
  if (std::ranges::any_of(tensor.shape, [](std::int64_t extent) { return extent < 0 || extent > kLargestDimension; })) {
    throw BadCall(with_shape(name, tensor) + ", but each dimension must be from 0 to 2^31 - 1. Split a larger problem");
  }
  if (tensor.strides.size() != tensor.rank()) {
    throw BadCall(fmt::format("{} and strides {}. Give a stride for each dimension", with_shape(name, tensor),
                              shape_text(tensor.strides)));
  }
  if (tensor.device != device) {
    throw BadCall(fmt::format("{} is on {}, but {} is on {}. Move one of them", name.text(), to_string(tensor.device),
                              owner.text(), to_string(device)));
  }
  if (reach_of(tensor) > 0x1p56 && !has_no_elements(tensor.shape)) {
    throw BadCall(fmt::format("{} has strides {}, which reach beyond any memory. Give them in elements", name.text(),
                              shape_text(tensor.strides)));
  }
}

void check_address(ArgumentName name, const ConstTensor& tensor) {
  if (has_no_elements(tensor.shape)) return;
  if (tensor.data == nullptr) {
    throw BadCall(fmt::format("{} has a null address. Point it at its elements", name.text()));
  }
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (bytes_of(tensor.type) - 1)) != 0) {
    throw BadCall(fmt::format("{} starts at {}, in the middle of a {} element. Copy it to aligned memory", name.text(),
                              tensor.data, name_of(tensor.type)));
  }
}

void check_shape(ArgumentName name, const ConstTensor& tensor, const Extents& shape, std::string_view because) {
  if (tensor.shape == shape) return;
  throw BadCall(fmt::format("{}, but it must be {}, {}", with_shape(name, tensor), shape_text(shape), because));
}

void check_rank(ArgumentName name, const ConstTensor& tensor, std::size_t rank) {
  if (tensor.rank() == rank) return;
  throw BadCall(
      fmt::format("{}, but it must have {} dimension{}", with_shape(name, tensor), rank, rank == 1 ? "" : "s"));
}

void check_leading(ArgumentName name, const ConstTensor& tensor, std::size_t kept) {
  if (tensor.rank() < kept) {
    throw BadCall(fmt::format("{}, but it must have {} or more dimensions", with_shape(name, tensor), kept));
  }
  if (count_elements(tensor.shape.first(tensor.rank() - kept)) <= kLargestDimension) return;
  throw BadCall(
      fmt::format("{}, which is 2^31 {} or more. Split it", with_shape(name, tensor), kept == 1 ? "rows" : "matrices"));
}

void check_writable(ArgumentName name, const ConstTensor& out) {
  if (!may_repeat_elements(out)) return;
  throw BadCall(fmt::format("{} and strides {}, so its elements overlap. Give each its own memory",
                            with_shape(name, out), shape_text(out.strides)));
}

void check_apart(ArgumentName out_name, const ConstTensor& out, ArgumentName other_name, const ConstTensor& other) {
  if (!may_overlap(out, other)) return;
  throw BadCall(fmt::format("{0} (at {1}) overlaps {2} (at {3}). Give {0} memory of its own", out_name.text(), out.data,
                            other_name.text(), other.data));
}

Target& target_named(std::string_view name, Device device) {
  if (name.empty()) return target_for(device);
  Target& target = find_target(name);
  if (target.device() == device) return target;
  throw BadCall(fmt::format("target is '{}', but the arrays are on {}. Leave the target out, or move them", name,
                            to_string(device)));
}

}  // namespace kachel::detail
