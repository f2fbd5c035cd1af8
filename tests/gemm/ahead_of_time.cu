// The headers that NVRTC compiles at run time must also compile ahead of time, beside the toolkit's own.
#include <cuda_runtime.h>

#include "kachel/gemm/kernel.hpp"
#include "kachel/kachel.hpp"

namespace kachel {

constexpr Config kPrefill{.a = Type::bf16,
                          .b = Type::int4,
                          .tile = {128, 128, 128},
                          .stages = 4,
                          .wave_groups = 2,
                          .unstable = {.loop = detail::Loop::specialised}};
constexpr Config kDecode{.a = Type::bf16, .b = Type::int4, .tile = {16, 128, 256}, .stages = 4};

using Prefill = detail::GemmKernel<kPrefill>;
using Decode = detail::GemmKernel<kDecode>;

KACHEL_EXPORT_KERNEL(prefill_gemm, Prefill)
KACHEL_EXPORT_KERNEL(decode_gemm, Decode)

cudaError_t launch_decode(Decode::Arguments arguments) {
  void* parameters[] = {&arguments};
  return cudaLaunchKernel(decode_gemm, dim3(1), dim3(Decode::kThreads), parameters,
                          detail::shared_plan_of(kDecode).bytes);
}

void activated_linear(const Matrix& x, const PackedWeight& weight, const Matrix& out) {
  linear(x, weight, out, {.epilogue = {KACHEL_FUNCTION([](float c) {
                            return activate<Activation::gelu>(c) + activate<Activation::silu>(c);
                          })}});
}

}  // namespace kachel
