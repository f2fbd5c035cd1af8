#include "ops/gemm/config_text.hpp"

#include "kachel/gemm/geometry.hpp"

namespace kachel::detail {
namespace op {

KACHEL_VALUE_NAMES(Loop, "warp", "specialised")
KACHEL_VALUE_NAMES(Scaling, "early", "fine", "late")
KACHEL_VALUE_NAMES(Routing, "by_offsets", "by_order", "by_id")
KACHEL_VALUE_NAMES(Tail, "none", "add_norm", "qkv")

// The names and the order of these, and of Problem's, are part of the names of users' tuned choices.
KACHEL_FIELDS(ProblemTraits, KACHEL_FACT(scale), KACHEL_FACT(scale_group), KACHEL_FACT(scale_rows), KACHEL_FACT(zeros),
              KACHEL_FACT(row_scales), KACHEL_FACT(gated), KACHEL_FACT(experts), KACHEL_FACT(a_scale_group),
              KACHEL_FACT(a_row_scales), KACHEL_FACT(a_is_packed), KACHEL_FACT(a_k_major), KACHEL_FACT(b_k_major),
              KACHEL_FACT(c_row_major), KACHEL_FACT(c_in_fours), KACHEL_FACT(bias_along_m), KACHEL_FACT(fast_math),
              KACHEL_FACT(grouped), KACHEL_FACT(activation), KACHEL_FACT(a_inputs), KACHEL_FACT(b_inputs),
              KACHEL_FACT(c_inputs), KACHEL_FACT(a_has_descriptor), KACHEL_FACT(b_has_descriptor),
              KACHEL_FACT(c_has_descriptor), KACHEL_FACT(routing), KACHEL_FACT(a_has_squares), KACHEL_FACT(tail),
              KACHEL_FACT(tail_span), KACHEL_FACT(a_image_dims), KACHEL_FACT(b_image_dims))

// Those names have the scaling as a number.
KACHEL_FIELDS(Problem, KACHEL_FACT(m), KACHEL_FACT(n), KACHEL_FACT(k), KACHEL_FACT(a), KACHEL_FACT(b), KACHEL_FACT(c),
              KACHEL_FACT(packed), KACHEL_FACT(sparse),
              FieldOf<u8>{"earliest_scaling", offsetof(Problem, earliest_scaling), FieldRole::fact},
              KACHEL_FACT(vector_bytes), KACHEL_FACT(inputs_fit_tma), KACHEL_FACT(c_fits_tma),
              KACHEL_FACT(fits_buffers), KACHEL_FACT(has_workspace), KACHEL_FACT(batches), KACHEL_FACT(experts),
              KACHEL_FACT(traits), KACHEL_FACT(a_straddles), KACHEL_FACT(b_straddles), KACHEL_FACT(a_repeats),
              KACHEL_FACT(b_repeats))

KACHEL_FIELDS(Shape, KACHEL_CHOICE(m), KACHEL_CHOICE(n), KACHEL_CHOICE(k))

KACHEL_FIELDS(Config::Unstable, KACHEL_CHOICE(loop), KACHEL_CHOICE(k_groups), KACHEL_CHOICE(ping_pong),
              KACHEL_CHOICE(multicast), KACHEL_CHOICE(store_buffers), KACHEL_CHOICE(blocks_per_sm),
              KACHEL_CHOICE(stream_k), KACHEL_LAUNCH_CHOICE(overlap), KACHEL_CHOICE(transposing_loads),
              KACHEL_CHOICE(wave_tile), KACHEL_CHOICE(buffers), KACHEL_CHOICE(scaling), KACHEL_CHOICE(may_spill),
              KACHEL_CHOICE(serial_segments), KACHEL_LAUNCH_CHOICE(segments))

KACHEL_FIELDS(Config, KACHEL_FACT(arch), KACHEL_FACT(a), KACHEL_FACT(b), KACHEL_FACT(c), KACHEL_FACT(traits),
              KACHEL_TUPLE_CHOICE(tile), KACHEL_LAUNCH_CHOICE(split_k), KACHEL_CHOICE(pad_m), KACHEL_CHOICE(pad_n),
              KACHEL_CHOICE(pad_k), KACHEL_CHOICE(stages), KACHEL_CHOICE(transpose_c), KACHEL_CHOICE(persistent),
              KACHEL_CHOICE(wave_groups), KACHEL_CHOICE(async), KACHEL_CHOICE(preshuffle), KACHEL_CHOICE(vector_bytes),
              KACHEL_CHOICE(sparse), KACHEL_CHOICE(unstable))

}  // namespace op

Constraints transposed(Constraints constraints) {
  constraints.negate("transpose_c");
  constraints.exchange("tile.m", "tile.n");
  constraints.exchange("pad_m", "pad_n");
  return constraints;
}

std::string value_text(std::string_view subject, int value) {
  const op::Field* field = op::fields_of<Config>().find(subject);
  return field == nullptr ? std::to_string(value) : field->text_of(value);
}

KernelSource gemm_source(const Config& config, std::string_view fusion) {
  const char* instance = has_descriptors(config) ? "GemmKernel<chosen(), Functions, kForms>"
                         : fusion.empty()        ? "GemmKernel<chosen()>"
                                                 : "GemmKernel<chosen(), Functions>";
  return op::kernel_source({"gemm", "gemm/kernel.hpp", instance, fusion}, config);
}

}  // namespace kachel::detail
