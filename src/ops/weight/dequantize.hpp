// Some columns of a packed weight in 16 bits, for a product along N.
#pragma once

#include "ops/weight/weight.hpp"

namespace kachel::detail {

/// Fills `out`, of bf16 or fp16 and with the weight's rows, from the packed columns that start at `first_col`. Both
/// that and the width are multiples of kSliceK. Columns of padding get any finite values.
void dequantize(const Weight& weight, const Matrix& out, std::int64_t first_col, Stream stream);

KernelSource dequantize_source(const Packing& packing, Type to);

}  // namespace kachel::detail
