// A Weight is the state behind a PackedWeight.
#pragma once

#include <atomic>
#include <memory>

#include "ops/gemm/weight_plan.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// Says which Scaling modes a weight allows, and must go on allowing, with one type of activations.
struct ScalingWays {
  Scaling earliest = Scaling::early;
  /// This is the earliest mode of any captured launch. A graph keeps it, whatever values update() brings.
  std::atomic<Scaling> in_a_graph = Scaling::late;
};

struct Weight : WeightPlan {
  /// Allocates the memory, and leaves it as it comes.
  Weight(WeightPlan plan, Target& where, const Allocator& allocator);

  Target* target;
  std::shared_ptr<void> memory;
  ScalingWays for_bf16;
  ScalingWays for_fp16;
  ScalingWays for_fp8;  ///< Only mxfp4 has an early way, with either 8-bit float.
  /// Whether nvfp4's global scales were given for each row, so that one for each expert would not describe them.
  bool has_global_scale_by_row = false;
  /// Whether a launch on this weight has ever been captured, so that a graph may still use its memory.
  mutable std::atomic<bool> captured = false;

  /// No values rule out a way with int8 activations, so those have none.
  ScalingWays& ways_for(Type activations) {
    return is_fp8(activations) ? for_fp8 : activations == Type::fp16 ? for_fp16 : for_bf16;
  }

  /// The type of the problem's activations must be set.
  void describe_in(Problem& problem) {
    WeightPlan::describe_in(problem);
    if (problem.a != Type::int8) problem.earliest_scaling = ways_for(problem.a).earliest;
  }

  void* at(std::size_t offset) const { return static_cast<char*>(memory.get()) + offset; }
  PackedArray part(int index) const {
    return {at(offsets.parts.at(index)), parts.at(index).slabs, parts.at(index).units};
  }
  StridedArray row_scales() const {
    return {at(offsets.row_scales), stores_row_scales() ? shape.experts * shape.n : 0, 1, 1, 0};
  }
  /// Only column_of can have a row for each expert.
  StridedArray table(const std::vector<std::int32_t>& entries, std::size_t offset) const {
    const std::int64_t rows = &entries == &tables.column_of ? index_rows() : 1;
    const std::int64_t cols = std::ssize(entries) / rows;
    return {entries.empty() ? nullptr : at(offset), static_cast<int>(rows), static_cast<int>(cols), cols};
  }
  Region region(bool writable) const { return {memory.get(), offsets.end, writable, true}; }

  /// Fills in everything but the plain arrays. The phase starts as `write`.
  PackArguments pack_arguments() const;
  /// Launches a pack or unpack kernel.
  void launch(const KernelSource& source, const PackArguments& arguments, std::span<const Region> regions,
              Stream stream) const;
};

/// Takes the memory from the caller's allocator, if there is one.
std::shared_ptr<void> allocate(Target& target, const Allocator& allocator, std::size_t bytes);

/// `source` is the plain weight's type: uint8 where codes are given.
KernelSource pack_source(const Packing& packing, Type source);
KernelSource unpack_source(const Packing& packing);

}  // namespace kachel::detail
