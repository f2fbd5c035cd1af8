#include "cli/operands.hpp"

#include <algorithm>
#include <functional>
#include <mutex>
#include <vector>

#include "base/parallel.hpp"
#include "cli/inputs.hpp"
#include "cli/memory.hpp"
#include "cli/plan.hpp"
#include "cli/problem.hpp"
#include "ops/gemm/linear.hpp"
#include "ops/gemm/matmul.hpp"
#include "ops/weight/weight.hpp"

namespace kachel::detail::cli {
namespace {

/// The bits of the element with this row-major index.
using BitsAt = std::function<u32(std::int64_t)>;

Storage storage_of_bias(const ProblemOptions& problem) {
  return {bias_type_of(problem), problem.bias ? 1 : 0, problem.n};
}

double packed_bytes(const ProblemOptions& problem) { return static_cast<double>(weight_plan_of(problem).offsets.end); }

/// All cores make pieces. Their copies take turns, as they share one stream anyway.
template <class Element>
void upload(Target& target, const Storage& storage, void* data, const BitsAt& bits_at) {
  constexpr std::int64_t kPiece = 1 << 20;
  const u32 blank = blank_bits(storage.type);
  std::mutex copying;
  in_parallel(ceil_div(storage.elements(), kPiece), [&](std::size_t index) {
    const std::int64_t first = static_cast<std::int64_t>(index) * kPiece;
    const std::int64_t count = std::min(kPiece, storage.elements() - first);
    std::vector<Element> piece(count);
    for (std::int64_t i = 0; i < count; ++i) {
      piece[i] = static_cast<Element>(storage.is_gap(first + i) ? blank : bits_at(storage.index_at(first + i)));
    }
    const std::scoped_lock lock(copying);
    target.upload(static_cast<Element*>(data) + first, piece.data(), count * sizeof(Element), nullptr);
  });
}

Memory make_array(Target& target, const Storage& storage, const BitsAt& bits_at) {
  Memory memory = allocate(target, static_cast<std::size_t>(storage.bytes()));
  switch (bits_of(storage.type)) {
    case 8: upload<std::uint8_t>(target, storage, memory.get(), bits_at); break;
    case 16: upload<std::uint16_t>(target, storage, memory.get(), bits_at); break;
    default: upload<std::uint32_t>(target, storage, memory.get(), bits_at);
  }
  return memory;
}

}  // namespace

double Operands::needed_bytes(const ProblemOptions& problem) {
  return storage_of_a(problem).bytes() + storage_of_b(problem).bytes() + storage_of_a_scales(problem).bytes() +
         storage_of_scales(problem).bytes() + storage_of_zeros(problem).bytes() + storage_of_bias(problem).bytes() +
         storage_of_c(problem).bytes() + (problem.preshuffle ? packed_bytes(problem) : 0);
}

Operands::Operands(Target& target, const ProblemOptions& problem)
    : target_(&target),
      problem_(problem),
      a_(make_array(target, storage_of_a(problem), std::bind_front(&Inputs::activation, Inputs(problem)))),
      plain_b_(make_plain_b()),
      a_scales_(make_array(target, storage_of_a_scales(problem), std::bind_front(&Inputs::a_scale, Inputs(problem)))),
      scales_(make_array(target, storage_of_scales(problem), std::bind_front(&Inputs::scale, Inputs(problem)))),
      zeros_(make_array(target, storage_of_zeros(problem), Inputs::zero)),
      global_scale_(
          make_array(target, {Type::fp32, 1, 1}, [](std::int64_t) { return bit_cast<u32>(Inputs::kGlobalScale); })),
      bias_(make_array(target, storage_of_bias(problem), std::bind_front(&Inputs::bias, Inputs(problem)))),
      c_(make_c()),
      options_(matmul_options(problem, bias_.get(), target.device())),
      linear_options_(linear_options(problem, bias_.get(), a_scales_.get(), target.device())) {
  if (target.device() == Device::cpu()) options_.target = target.name();
  weight_ = problem.preshuffle ? Weight(pack_weight()) : Weight(plain_b_);
  provide_workspace();
}

Matrix Operands::view(const Storage& storage, const Memory& memory) const {
  return storage.first_matrix(memory.get(), target_->device());
}

Memory Operands::make_plain_b() const {
  return make_array(*target_, storage_of_b(problem_).transposed(), std::bind_front(&Inputs::weight, Inputs(problem_)));
}

Memory Operands::make_c() const {
  const Storage storage = storage_of_c(problem_);
  if (problem_.beta != 0) return make_array(*target_, storage, std::bind_front(&Inputs::old_c, Inputs(problem_)));
  const auto bytes = static_cast<std::size_t>(storage.bytes());
  Memory memory = allocate(*target_, bytes);
  target_->fill(memory.get(), static_cast<std::uint8_t>(blank_bits(storage.type)), bytes, nullptr);
  return memory;
}

PackedWeight Operands::pack_weight() const {
  const Device device = target_->device();
  const Format format = format_of_b(problem_).format;
  PackOptions options = pack_options(problem_, scales_.get(), zeros_.get(), device);
  if (format == Format::nvfp4) options.global_scale = ConstVector{global_scale_.get(), Type::fp32, device, 1};
  options.allocator = [this](std::size_t bytes) { return allocate(*target_, bytes); };
  options.target = options_.target;
  PackedWeight weight = pack(view(storage_of_b(problem_).transposed(), plain_b_), format, options);
  rule_out_early_scaling_if_asked(weight.internals(), problem_);
  return weight;
}

void Operands::provide_workspace() {
  const Matrix a = view(storage_of_a(problem_), a_);
  const Matrix c = view(storage_of_c(problem_), c_);
  const auto* packed = std::get_if<PackedWeight>(&weight_);
  const std::size_t bytes = packed != nullptr
                                ? linear_workspace_bytes(a, *packed, c, linear_options_)
                                : matmul_workspace_bytes(a, view(storage_of_b(problem_), plain_b_), c, options_);
  if (bytes <= options_.workspace_bytes) return;
  check_memory(*target_, static_cast<double>(bytes));
  workspace_ = allocate(*target_, bytes);
  options_.workspace = linear_options_.workspace = workspace_.get();
  options_.workspace_bytes = linear_options_.workspace_bytes = bytes;
}

Weight Operands::another_weight() const { return problem_.preshuffle ? Weight(pack_weight()) : Weight(make_plain_b()); }

void Operands::multiply(const Weight& weight, Stream stream) const {
  const Matrix a = view(storage_of_a(problem_), a_);
  const Matrix c = view(storage_of_c(problem_), c_);
  if (const auto* packed = std::get_if<PackedWeight>(&weight)) {
    LinearOptions options = linear_options_;
    options.stream = stream;
    linear(a, *packed, c, options);
    return;
  }
  MatmulOptions options = options_;
  options.stream = stream;
  matmul(a, view(storage_of_b(problem_), std::get<Memory>(weight)), c, options);
}

CallPlan Operands::plan() const {
  const Matrix a = view(storage_of_a(problem_), a_);
  const Matrix c = view(storage_of_c(problem_), c_);
  if (const auto* packed = std::get_if<PackedWeight>(&weight_)) {
    return plan_linear(a, *packed, c, linear_options_);
  }
  return plan_matmul(a, view(storage_of_b(problem_), plain_b_), c, options_, target_->hardware());
}

void Operands::start_over(const std::string& constraints) {
  problem_.constraints = options_.config = linear_options_.config = constraints;
  c_.reset();  // first, so that there need be no room for two
  c_ = make_c();
  provide_workspace();
}

std::size_t Operands::weight_bytes() const {
  const auto* packed = std::get_if<PackedWeight>(&weight_);
  return packed != nullptr ? packed->bytes() : storage_of_b(problem_).value_bytes();
}

double Operands::bytes_moved() const {
  const std::int64_t passes_over_c = problem_.beta == 0 ? 1 : 2;
  return static_cast<double>(storage_of_a(problem_).value_bytes() + storage_of_a_scales(problem_).value_bytes() +
                             weight_bytes() + storage_of_bias(problem_).value_bytes() +
                             passes_over_c * storage_of_c(problem_).value_bytes());
}

}  // namespace kachel::detail::cli
