// ck_shuffle() and ck_unshuffle().
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "kachel/ops/ck_shuffle_arguments.hpp"
#include "ops/gemm/check.hpp"

namespace kachel {
namespace detail {
namespace {

using Arguments = CkShuffleArguments;

void check_call(const ConstMatrix& x, const Matrix& out) {
  if (bits_of(x.type) < 8)
    throw BadCall(fmt::format("x has type {}. Give two codes a byte, as uint8", name_of(x.type)));
  check_type("out", out.type, {x.type});
  check_array("x", x, x.device);
  check_array("out", out, x.device, "x");
  check_shape("out", out, x.rows, x.cols, "like x");
  const int run = Arguments::kRunBytes / bytes_of(x.type);
  if (x.rows % Arguments::kRows != 0 || x.cols % run != 0) {
    throw BadCall(fmt::format("x is [{}, {}], but CK's shuffle is of blocks of [{}, {}]. Pad it to whole ones", x.rows,
                              x.cols, Arguments::kRows, run));
  }
  check_writable("out", ConstMatrix(out));
  check_apart("out", ConstMatrix(out), "x", x);
}

KernelSource source_for(int element_bytes) {
  const Type type = element_bytes == 1 ? Type::uint8 : element_bytes == 2 ? Type::bf16 : Type::fp32;
  return {"kachel_ck_shuffle", fmt::format("#include \"kachel/ops/ck_shuffle.hpp\"\n"
                                           "using Kernel = kachel::detail::CkShuffleKernel<kachel::Type::{}>;\n"
                                           "KACHEL_EXPORT_KERNEL(kachel_ck_shuffle, Kernel)\n",
                                           name_of(type))};
}

void convert(const ConstMatrix& x, const Matrix& out, bool shuffles, const CkShuffleOptions& options) {
  check_call(x, out);
  Target& target = target_named(options.target, x.device);
  if (x.rows == 0 || x.cols == 0) return;
  const Arguments arguments{strided(x), strided(out), shuffles};
  const std::array regions{region_of(out, true), region_of(x)};
  const std::int64_t enough = target.device() == Device::cpu() ? 1 : std::int64_t{target.hardware().sm_count} * 16;
  target.kernel(source_for(bytes_of(x.type)))
      .launch({.blocks = std::min(ceil_div<std::int64_t>(x.rows * x.cols, Arguments::kThreads), enough),
               .threads = Arguments::kThreads,
               .stream = options.stream,
               .arguments = &arguments,
               .regions = regions});
}

}  // namespace
}  // namespace detail

void ck_shuffle(const ConstMatrix& x, const Matrix& out, const CkShuffleOptions& options) {
  detail::convert(x, out, true, options);
}

void ck_unshuffle(const ConstMatrix& x, const Matrix& out, const CkShuffleOptions& options) {
  detail::convert(x, out, false, options);
}

}  // namespace kachel
