// Lists a GEMM kernel's one parameter, field by field.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "kachel/gemm/arguments.hpp"

namespace kachel::detail::cli {

struct ArgumentField {
  std::string name;  ///< An example is "a.row_stride".
  std::int64_t offset = 0;
  const char* type = "";  ///< It is u8, i32, i64, f32, pointer or tensor_map.
  std::variant<std::int64_t, double, const void*, const TensorMap*> value;
};

/// Lists them by rising offset, without the arrays that the problem lacks. The result points into `arguments`.
std::vector<ArgumentField> fields_of(const GemmArguments& arguments);

}  // namespace kachel::detail::cli
