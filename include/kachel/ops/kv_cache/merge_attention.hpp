// Merges results of attention over parts of the keys. A thread takes one run of one row through all parts, in order.
#pragma once

#include "kachel/ops/kv_cache/arithmetic.hpp"
#include "kachel/ops/kv_cache/heads.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

template <MergeConfig C>
struct MergeAttentionKernel {
  using Arguments = MergeArguments<C.arrays>;
  static constexpr int kThreads = C.threads;
  static constexpr int kBlocksPerSm = 256 / C.threads;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const TokenWork work = work_of_thread(arguments.grid, kThreads);
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (!work.exists) return;

    MergedParts<kOneRun> merged;
    if constexpr (C.arrays > 1 && C.arrays <= C.in_flight) {
      add_parts(merged, arguments, work, 0);
    } else {
      KACHEL_NO_UNROLL
      for (int first = 0; first < arguments.count; first += C.in_flight) add_parts(merged, arguments, work, first);
    }
    const int heads = arguments.grid.groups.value;
    store_run(heads_of<C.out, C.vector>(arguments.merged.out, work.token, {heads, arguments.cols}),
              {work.group, work.run * kHeadRun}, merged.result());
    Tile<Type::fp32, Distribution{}> lse;
    lse.set(0, merged.lse());
    store_element(heads_of<Type::fp32, 1>(arguments.merged.lse, work.token, {heads, 1}), {work.group, work.run}, lse);
  }

 private:
  static KACHEL_DEVICE AttentionPart part_at(const Arguments& arguments, int index) {
    if constexpr (C.arrays > 1) return arguments.parts[lesser(index, C.arrays - 1)];
    AttentionPart part = arguments.parts[0];
    part.out.data = static_cast<char*>(part.out.data) + bytes_for<C.type>(index * arguments.out_step);
    part.lse.data = static_cast<char*>(part.lse.data) + bytes_for<Type::fp32>(index * arguments.lse_step);
    return part;
  }

  static KACHEL_DEVICE void add_parts(MergedParts<kOneRun>& merged, const Arguments& arguments, const TokenWork& work,
                                      int first) {
    Tile<C.type, kOneRun> values[C.in_flight];
    float lses[C.in_flight];
    KACHEL_UNROLL
    for (int i = 0; i < C.in_flight; ++i) {
      const bool exists = i < arguments.count - first;
      const AttentionPart part = part_at(arguments, exists ? first + i : 0);
      const int heads = exists ? arguments.grid.groups.value : 0;
      lses[i] = load_element(heads_of<Type::fp32, 1>(part.lse, work.token, {heads, 1}), {work.group, 0}).get(0);
      values[i] = load_run(heads_of<C.type, C.vector>(part.out, work.token, {heads, arguments.cols}),
                           {work.group, work.run * kHeadRun});
    }
    KACHEL_UNROLL
    for (int i = 0; i < C.in_flight; ++i) merged.add(values[i], i < arguments.count - first ? lses[i] : -kInfinity);
  }
};

}  // namespace kachel::detail
