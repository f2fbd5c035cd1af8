// What the launches of attention's two passes share: the facts of a problem, and most of a kernel's arguments.
#pragma once

#include "ops/attention/inputs.hpp"

namespace kachel::detail::op {

/// Says whether its heads are whole, aligned vectors.
bool has_aligned_heads(const ConstTensor& array);

/// Says whether TMA can load it, with rows that start at multiples of `alignment` bytes.
bool is_mappable(const ConstTensor& array, int alignment);

/// Has what the types and the options say, and whether q, k and v are aligned.
AttentionProblem facts_of(const AttentionInputs& call);

StridedArray row_of(const Array& vector);

/// A stride of a dimension of one element may be anything, and a sequence that has no such dimension must add nothing.
HeadArray heads_in(const ConstTensor& tensor);

/// Has all but the results and the tiles.
AttentionArguments arguments_of(const AttentionInputs& call);

/// Gives a job `chunk_heads` heads or fewer, of which a tile of `rows` has all or one. Returns the most tiles that the
/// call can have.
std::int64_t set_tiles(AttentionArguments& a, std::int64_t kv_heads, int rows, int chunk_heads, bool side_by_side);

/// Also decides whether a persistent grid takes its tiles in pairs. `keys` is the mean length of a sequence.
LaunchShape shape_for_jobs(const Launcher& launcher, const AttentionConfig& config, AttentionArguments& a,
                           std::int64_t jobs, std::int64_t keys);

/// With `has_starts` it is the map of keys or values that MappedAttentionArguments describes.
TensorMap map_of(const Launcher& launcher, const ConstTensor& array, int lines, int swizzle_bytes, bool has_starts);

}  // namespace kachel::detail::op
