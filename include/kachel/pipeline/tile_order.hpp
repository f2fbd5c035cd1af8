// Rasterisation orders the tiles among the blocks, and stream-K shares the steps of one. The host uses both too.
#pragma once

#include "kachel/core/distribution.hpp"

namespace kachel {

/// Returns the row and column of a tile in a grid. Tiles are numbered down the columns of a band of rows, and then band
/// after band, so that those which run together cover a rectangle and find each other's data in the L2.
KACHEL_CONSTEXPR Coord rasterise(u32 index, u32 rows, u32 cols, u32 band) {
  const u32 in_a_band = band * cols;
  const u32 first_row = index / in_a_band * band;
  const u32 height = detail::lesser(band, rows - first_row);
  const u32 in_band = index % in_a_band;
  return {static_cast<int>(first_row + in_band % height), static_cast<int>(in_band / height)};
}

namespace detail {

/// Stream-K lays the jobs that are left after the whole ones end to end, `pitch` steps each, and cuts that line into
/// one share for each cluster. Cluster c's sums for the line's job j go into the workspace as partial tile c + j.
struct StreamSchedule {
  int whole_jobs = 0;  ///< This many jobs are not split. It is a multiple of the number of clusters.
  int pitch = 0;
  int share = 0;           ///< Each cluster takes this many steps of the line, at most `pitch`.
  bool finishing = false;  ///< This is the second (fix-up) launch, which has a cluster for each job of the line.
  void* parts = nullptr;
};

/// A piece is a range of one job's steps or, in the finishing launch, the partial tiles to add up for that job.
struct StreamPiece {
  u32 job = 0;
  int first_step = 0;
  int steps = 0;
  int first_partial = 0;
  int partials = 0;
};

/// Cuts one cluster's share of the line into pieces. There are `jobs` jobs in all, of `steps` steps each.
struct StreamShare {
  const StreamSchedule& line;
  u32 cluster;
  u32 jobs;
  int steps;

  KACHEL_CONSTEXPR int pieces() const {
    if (line.finishing) return 1;
    if (begin() >= end()) return 0;
    return static_cast<int>((end() - 1) / line.pitch - begin() / line.pitch) + 1;
  }

  /// The pieces go backwards along the line. Then the clusters all start a job together, and all end one together, so
  /// they are at only two places along K and find each other's operands in the L2.
  KACHEL_CONSTEXPR StreamPiece piece(int index) const {
    const u32 job = line.finishing ? cluster : (end() - 1) / line.pitch - index;
    const u32 job_begin = job * line.pitch;
    StreamPiece piece{.job = line.whole_jobs + job};
    if (line.finishing) {
      const u32 first_cluster = job_begin / line.share;
      piece.first_partial = static_cast<int>(first_cluster + job);
      piece.partials = static_cast<int>((job_begin + line.pitch - 1) / line.share - first_cluster) + 1;
    } else {
      piece.first_step = lesser(static_cast<int>(greater(begin(), job_begin) - job_begin), steps);
      piece.steps = lesser(static_cast<int>(end() - job_begin), steps) - piece.first_step;
      piece.first_partial = static_cast<int>(cluster + job);
    }
    return piece;
  }

  KACHEL_CONSTEXPR u32 begin() const { return cluster * line.share; }
  KACHEL_CONSTEXPR u32 end() const { return lesser(begin() + line.share, (jobs - line.whole_jobs) * line.pitch); }
};

}  // namespace detail
}  // namespace kachel
