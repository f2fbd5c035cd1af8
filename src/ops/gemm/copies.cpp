#include "ops/gemm/copies.hpp"

#include "kachel/ops/align_arguments.hpp"
#include "ops/gemm/plan.hpp"

namespace kachel::detail {
namespace op {

KACHEL_FIELDS(AlignConfig, KACHEL_FACT(type), KACHEL_FACT(gathers))

}  // namespace op

namespace {

bool gathers(const Call& call) { return call.weight != nullptr && call.weight->is_permuted(); }

bool copy_pays(const Call& call, const Matrices& input, std::int64_t across) {
  // The rows past the experts' last must not be read, and a prologue would make something of the padding.
  if (call.offsets || !call.of_a.source.empty() || !call.of_b.source.empty()) return false;
  // A packed weight's plans, which warm_up foresees, are for a few sizes of M.
  const std::int64_t rows = call.weight != nullptr ? coarse_m(input.rows) : input.rows;
  const auto elements = static_cast<double>(input.rows * input.cols) * static_cast<double>(input.count);
  return aligning_pays(static_cast<double>(rows * input.cols) * static_cast<double>(call.batches), across) &&
         !contiguity_in(call, input).fits_tma && elements < 0x1p36 &&
         std::max(input.rows, input.cols) < kLargestDimension - 16;
}

Matrices destination(const Call& call, const InputCopy& copy, void* workspace) {
  const Matrices& from = copy.from;
  const std::int64_t length =
      gathers(call) ? call.weight->shape.packed_k : round_up<std::int64_t>(from.cols, 16 / bytes_of(from.type));
  // Lines that start at a whole line of the L2 are quicker to fetch.
  const std::int64_t pitch = round_up<std::int64_t>(length, length < 512 ? 1 : 128 / bytes_of(from.type));
  const ConstMatrix first{
      static_cast<char*>(workspace) + copy.offset, from.type, from.device, from.rows, length, pitch};
  return {first, from.count, from.rows * pitch};
}

struct AlignKernels {
  using Config = AlignConfig;

  static KernelSource source(const Config& config) {
    return op::kernel_source({"align", "ops/align.hpp", "AlignKernel<chosen().type, chosen().gathers>"}, config);
  }
};

}  // namespace

bool aligning_pays(double elements, std::int64_t across) {
  constexpr std::int64_t kFewestAcross = 128;
  constexpr double kFewestProducts = 0x1p24;  // below this, a second launch costs more than it saves
  return across >= kFewestAcross && elements * static_cast<double>(across) >= kFewestProducts;
}

InputCopies::InputCopies(const Call& call) {
  const auto add = [&](Side side, const Matrices& input) {
    copies_.push_back({side, contiguity_in(call, input).along_rows ? input : transposed(input), 0});
    const std::size_t bytes = region_of(destination(call, copies_.back(), this)).bytes;
    copies_.back().offset = std::exchange(bytes_, bytes_ + round_up<std::size_t>(bytes, 256));
  };
  if (gathers(call) || copy_pays(call, call.a, call.c.cols)) add(Side::a, call.a);
  if (call.weight == nullptr && copy_pays(call, call.b, call.c.rows)) add(Side::b, call.b);
}

Call InputCopies::redirected(Call call, void* workspace) const {
  for (const InputCopy& copy : copies_) {
    Matrices& input = copy.side == Side::a ? call.a : call.b;
    const Matrices to = destination(call, copy, workspace);
    input = contiguity_in(call, input).along_rows ? to : transposed(to);
  }
  return call;
}

void InputCopies::launch(op::Launcher& launcher, const Call& call, void* workspace) const {
  for (const InputCopy& copy : copies_) {
    const Matrices to = destination(call, copy, workspace);
    AlignArguments arguments{strided(copy.from), strided(to), {}, {}, copy.from.stride, to.stride};
    if (gathers(call)) {
      arguments.columns = call.weight->table(call.weight->tables.column_of, call.weight->offsets.column_of);
    }
    if (call.offsets) arguments.offsets = strided(as_row(*call.offsets));
    const std::int64_t blocks = ceil_div(arguments.to.rows, AlignArguments::kTile.row) * to.count *
                                ceil_div(arguments.to.cols, AlignArguments::kTile.col);
    launcher.launch(launcher.plan<AlignKernels>({type_of_size(bytes_of(to.type)), gathers(call)}),
                    {blocks, AlignArguments::kThreads}, arguments);
  }
}

void refuse_without_room_to_gather() {
  throw BadCall(
      "workspace is missing or too small, but this weight's group_index needs x's columns gathered. Give as much as "
      "linear_workspace_bytes asks for");
}

}  // namespace kachel::detail
