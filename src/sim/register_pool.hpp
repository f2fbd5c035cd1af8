// The registers of one block, which setmaxnreg moves between its warps. All counts are for one lane.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace kachel::detail::sim {

inline constexpr int kWarpgroupWarps = 4;

/// The most registers that the threads of a kernel with these launch bounds start with.
int registers_at_launch(int threads, int blocks_per_sm);

class RegisterPool {
 public:
  struct Request {
    int registers = 0;
    bool grows = false;

    bool operator==(const Request&) const = default;
  };

  RegisterPool(int warps, int at_launch);

  /// Fails for a request whose effect the PTX manual leaves undefined.
  void ask(int warp, const Request& request);
  /// Carries out the warp's last request. Returns false if the pool has too few registers for now.
  bool grant(int warp);
  /// Fails if a warp has left out a request that the others of its warpgroup made.
  void end_block() const;

  /// Why the warp's last request is not granted.
  std::string describe(int warp) const;

 private:
  struct Share {
    int registers = 0;
    std::size_t requests = 0;
  };

  void check_direction(const Share& share, const Request& request);
  const Request& last_request(int warp) const;

  int at_launch_;
  int free_ = 0;
  int largest_request_ = 0;
  int smallest_first_growth_;
  std::vector<Share> warps_;
  std::vector<std::vector<Request>> warpgroups_;
};

}  // namespace kachel::detail::sim
