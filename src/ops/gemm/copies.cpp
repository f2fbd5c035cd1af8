#include "ops/gemm/copies.hpp"

#include "kachel/ops/align_arguments.hpp"
#include "ops/gemm/plan.hpp"
#include "ops/permute/transpose.hpp"

namespace kachel::detail {
namespace op {

KACHEL_FIELDS(AlignConfig, KACHEL_FACT(type), KACHEL_FACT(gathers), KACHEL_FACT(staged), KACHEL_FACT(vectors))

}  // namespace op

namespace {

bool gathers(const Call& call) { return call.weight != nullptr && call.weight->is_permuted(); }

bool has_experts(const Call& call) { return call.weight != nullptr && call.weight->info.experts; }

bool may_copy(const Call& call, const Matrices& input) {
  if ((&input == &call.a ? call.views.a : call.views.b) != nullptr) return false;
  if (&input == &call.a && call.views.patches != nullptr) return false;
  // The rows past the experts' last must not be read, and a prologue would make something of the padding.
  if (has_experts(call) || !call.of_a.source.empty() || !call.of_b.source.empty()) return false;
  const auto elements = static_cast<double>(input.rows * input.cols) * static_cast<double>(input.count);
  return elements < 0x1p36 && std::max(input.rows, input.cols) < kLargestDimension - 16;
}

bool copy_pays(const Call& call, const Matrices& input, std::int64_t across) {
  // A packed weight's plans, which warm_up foresees, are for a few sizes of M.
  const std::int64_t rows = call.weight != nullptr ? coarse_m(input.rows) : input.rows;
  return aligning_pays(static_cast<double>(rows * input.cols) * static_cast<double>(call.batches), across) &&
         may_copy(call, input) && !contiguity_in(call, input).fits_tma;
}

/// TMA loads lines that straddle those of the L2 at half its rate. A multicast makes up for that in one operand, if the
/// tiles are large. Otherwise the smaller one is worth a copy, which takes under a tenth of the product's time.
bool straightening_pays(const Call& call, const Matrices& input, const Matrices& other, Arch arch) {
  constexpr std::int64_t kFewestAcross = 3072;
  constexpr std::int64_t kFewRows = 512;
  constexpr double kFewestProducts = 0x1p28;
  if (!traits_of(arch).warpgroups || other.rows < std::max(kFewestAcross, input.rows)) return false;
  const double elements = static_cast<double>(input.rows * input.cols) * static_cast<double>(input.count);
  const bool is_scalar = input.type == Type::fp32 && !call.fast_math;
  return !is_scalar && may_copy(call, input) && contiguity_of(input).straddles &&
         (input.rows <= kFewRows || contiguity_of(other).straddles) &&
         elements * static_cast<double>(other.rows) >= kFewestProducts &&
         2 * elements * bytes_of(input.type) <= kMostScratch;
}

/// NVIDIA's loads can transpose only 16-bit types. Any other that is not K-major passes through the registers of the
/// threads that copy it, at a quarter of wgmma's speed, and does so again for each tile across.
bool transposing_pays(const Call& call, const Matrices& input, const Matrices& other, Arch arch) {
  constexpr std::int64_t kShortestSide = 64;
  const std::int64_t across = other.rows;
  const std::int64_t fewest_across = input.type == Type::fp32 && !call.fast_math ? 1024 : 256;
  if (is_amd(arch) || is_half(input.type) || !may_copy(call, input) || contiguity_of(input).along_rows) return false;
  // wgmma's lanes can pick out one operand of tf32, so only the smaller of two needs a copy.
  if (input.type == Type::fp32 && call.fast_math && traits_of(arch).warpgroups) {
    const bool is_smaller = input.rows < across || (input.rows == across && &input == &call.a);
    if (!is_smaller || contiguity_of(other).along_rows) return false;
  }
  // The transposing kernel writes no padding.
  return across >= fewest_across && std::min(input.rows, input.cols) >= kShortestSide &&
         input.cols * bytes_of(input.type) % 16 == 0 &&
         aligning_pays(static_cast<double>(input.rows * input.cols) * static_cast<double>(call.batches), across);
}

bool launch_transposing(op::Launcher& launcher, const Matrices& from, const Matrices& to) {
  op::Walks walks{op::Walk{from.rows, {to.row_stride, from.row_stride}}, op::Walk{from.cols, {1, from.col_stride}}};
  if (from.count > 1) walks.push_back({from.count, {to.stride, from.stride}});
  return op::launch_if_transpose(launcher, walks, ConstTensor(ConstMatrix(to)), ConstTensor(ConstMatrix(from)));
}

Matrices destination(const Call& call, const InputCopy& copy, void* workspace) {
  const Matrices& from = copy.from;
  const std::int64_t length =
      gathers(call) ? call.weight->shape.packed_k : round_up<std::int64_t>(from.cols, 16 / bytes_of(from.type));
  // Lines that start at a whole line of the L2 are quicker to fetch.
  const std::int64_t pitch =
      round_up<std::int64_t>(length, length < (gathers(call) ? 512 : 64) ? 1 : 128 / bytes_of(from.type));
  const ConstMatrix first{
      static_cast<char*>(workspace) + copy.offset, from.type, from.device, from.rows, length, pitch};
  return {first, from.count, from.rows * pitch};
}

struct AlignKernels {
  using Config = AlignConfig;

  static KernelSource source(const Config& config) {
    if (config.staged) {
      return op::kernel_source({"align", "ops/align_staged.hpp", "GatherColumnsKernel<chosen().type>"}, config);
    }
    return op::kernel_source(
        {"align", "ops/align.hpp", "AlignKernel<chosen().type, chosen().gathers, chosen().vectors>"}, config);
  }
};

/// Returns how many rows a block of the staged gather takes, or 0 if it cannot take these. The more it has, the fewer
/// times the columns' indices are read.
int rows_to_stage(const Call& call, const Hardware& hardware) {
  constexpr std::int64_t kUsualBytes = 32 * 1024;
  constexpr std::int64_t kBlocksPerSm = 4;
  const std::int64_t row_bytes = call.a.cols * bytes_of(call.a.type);
  if (!gathers(call) || contiguity_in(call, call.a).vector_bytes < 16) return 0;
  if (row_bytes == 0 || row_bytes > AlignArguments::kMostStagedBytes) return 0;
  const std::int64_t to_fill_the_sms = ceil_div(call.a.rows, kBlocksPerSm * hardware.sm_count);
  return static_cast<int>(std::max<std::int64_t>(std::min(kUsualBytes / row_bytes, to_fill_the_sms), 1));
}

void launch_aligning(op::Launcher& launcher, const Call& call, const Matrices& from, const Matrices& to, bool overlap) {
  AlignArguments arguments{strided(from), strided(to), {}, {}, from.stride, to.stride};
  if (gathers(call))
    arguments.columns = call.weight->table(call.weight->tables.column_of, call.weight->offsets.column_of);
  if (call.offsets && call.layered == nullptr) arguments.offsets = strided(as_row(*call.offsets));
  const int staged_rows = arguments.staged_rows = rows_to_stage(call, launcher.hardware());
  const Contiguity source = contiguity_of(from);
  const bool vectors = !gathers(call) && source.along_rows && source.vector_bytes == 16;
  const Coord tile = staged_rows > 0 ? Coord{staged_rows, arguments.to.cols} : AlignArguments::kTile;
  launcher.launch(
      launcher.plan<AlignKernels>({type_of_size(bytes_of(to.type)), gathers(call), staged_rows > 0, vectors}),
      {.blocks = ceil_div(arguments.to.rows, tile.row) * to.count * ceil_div(arguments.to.cols, tile.col),
       .threads = AlignArguments::kThreads,
       .shared_bytes = staged_rows * arguments.from.cols * bytes_of(to.type),
       .overlap = overlap},
      arguments);
}

}  // namespace

bool aligning_pays(double elements, std::int64_t across) {
  constexpr std::int64_t kFewestAcross = 128;
  constexpr double kFewestProducts = 0x1p24;  // below this, a second launch costs more than it saves
  return across >= kFewestAcross && elements * static_cast<double>(across) >= kFewestProducts;
}

InputCopies::InputCopies(const Call& call, Arch arch) {
  const bool is_packed = call.weight != nullptr;
  const auto add_if_it_pays = [&](Side side, const Matrices& input, const Matrices& other, std::int64_t across) {
    const bool transposes = !is_packed && transposing_pays(call, input, other, arch);
    const bool straightens = !is_packed && copies_.empty() && straightening_pays(call, input, other, arch);
    if (!transposes && !straightens && !gathers(call) && !copy_pays(call, input, across)) return;
    const bool by_rows = transposes || contiguity_in(call, input).along_rows;
    copies_.push_back({side, by_rows ? input : transposed(input), 0, transposes});
    const std::size_t bytes = region_of(destination(call, copies_.back(), this)).bytes;
    copies_.back().offset = std::exchange(bytes_, bytes_ + round_up<std::size_t>(bytes, 256));
  };
  add_if_it_pays(Side::a, call.a, call.b, call.c.cols);
  if (!is_packed) add_if_it_pays(Side::b, call.b, call.a, call.c.rows);
}

Call InputCopies::redirected(Call call, void* workspace) const {
  for (const InputCopy& copy : copies_) {
    Matrices& input = copy.side == Side::a ? call.a : call.b;
    const Matrices to = destination(call, copy, workspace);
    input = copy.transposes || contiguity_in(call, input).along_rows ? to : transposed(to);
  }
  return call;
}

void InputCopies::launch(op::Launcher& launcher, const Call& call, void* workspace, bool overlap) const {
  for (const InputCopy& copy : copies_) {
    const Matrices to = destination(call, copy, workspace);
    if (!copy.transposes || !launch_transposing(launcher, copy.from, to)) {
      launch_aligning(launcher, call, copy.from, to, overlap);
    }
  }
}

void refuse_without_room_to_gather() {
  throw BadCall(
      "workspace is missing or too small, but this weight's group_index needs x's columns gathered. Give as much as "
      "linear_workspace_bytes asks for");
}

}  // namespace kachel::detail
