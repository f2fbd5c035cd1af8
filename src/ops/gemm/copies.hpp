// Copies of a call's inputs into its workspace: to align them, to make them K-major, or to gather x's columns for a
// permuted weight.
#pragma once

#include <algorithm>

#include "kachel/gemm/geometry.hpp"
#include "op/launcher.hpp"
#include "ops/gemm/call.hpp"

namespace kachel::detail {

struct InputCopy {
  Side side;
  Matrices from;  ///< has the input's lines as its rows
  std::size_t offset;
  bool transposes = false;  ///< The copy is K-major, and the input is not.
};

/// Whether to copy an unaligned input whose elements, a whole batch's, each meet `across` of the other input. The copy
/// reads and writes it once, and the product then reads it once for each tile across.
bool aligning_pays(double elements, std::int64_t across);

[[noreturn]] void refuse_without_room_to_gather();

/// The copies that pay, or that the call cannot do without.
class InputCopies {
 public:
  InputCopies() = default;
  InputCopies(const Call& call, Arch arch);

  std::size_t count() const { return copies_.size(); }
  std::size_t bytes() const { return bytes_; }
  bool transposes(Side side) const {
    return std::ranges::any_of(copies_, [side](const InputCopy& copy) { return copy.side == side && copy.transposes; });
  }

  /// The same call on the copies. To plan it, any aligned address will do.
  Call redirected(Call call, void* workspace) const;
  void launch(op::Launcher& launcher, const Call& call, void* workspace, bool overlap) const;

 private:
  std::vector<InputCopy> copies_;
  std::size_t bytes_ = 0;
};

}  // namespace kachel::detail
