#include "sim/descriptor.hpp"

#include <cstddef>
#include <cstring>

#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

constexpr u32 kChunkBytes = 16;
constexpr u32 kChunks = sizeof(EightRows) / kChunkBytes;

u32 field(u64 bits, int position) { return static_cast<u32>((bits >> position) & 0x3fffU) * kChunkBytes; }
u32 swizzle_width(u64 bits) { return bits >> 62 == 0 ? 0 : 256U >> (bits >> 62); }

void spread_over_rows(EightRows& rows, std::size_t k, const u8* chunk) {
  for (std::size_t row = 0; row < rows.size(); ++row) std::memcpy(&rows[row][2 * k], chunk + (2 * row), 2);
}

}  // namespace

Descriptor::Descriptor(u64 bits, bool mn_major)
    : start_(field(bits, 0)),
      leading_(field(bits, 16)),
      stride_(field(bits, 32)),
      width_(swizzle_width(bits)),
      mn_major_(mn_major) {
  if (((bits >> 49) & 7) != 0) {
    fail("wgmma descriptor {:#x} has a base offset, which the simulator does not model", bits);
  }
}

Descriptor Descriptor::second_run() const {
  if (width_ == sizeof(BytesAlongK))
    fail("the simulator does not model a sparse wgmma's B under a swizzle of 32 bytes");
  Descriptor next = *this;
  next.start_ += 2 * (width_ == 0 ? leading_ : kChunkBytes);
  return next;
}

inline u32 Descriptor::k_major_offset(u32 row, u32 half) const {
  if (width_ == 0) return (row / 8 * stride_) + (row % 8 * kChunkBytes) + (half * leading_);
  return (row / 8 * stride_) + (row % 8 * width_) + (half * kChunkBytes);
}

inline u32 Descriptor::mn_major_offset(u32 first_row, u32 k) const {
  if (width_ == 0) return (first_row / 8 * stride_) + (k / 8 * leading_) + (k % 8 * kChunkBytes);
  const u32 along_mn = 2 * first_row;
  return (along_mn / width_ * leading_) + (along_mn % width_) + (k / 8 * stride_) + (k % 8 * width_);
}

inline u32 Descriptor::chunk_address(u32 first_row, u32 index) const {
  const u32 offset = mn_major_ ? mn_major_offset(first_row, index) : k_major_offset(first_row + (index / 2), index % 2);
  return swizzle(start_ + offset, width_);
}

inline const u8* Descriptor::chunk(SharedMemory& shared, u32 first_row, u32 index) const {
  return shared.at(chunk_address(first_row, index), kChunkBytes, kChunkBytes, "wgmma's read");
}

void Descriptor::read_rows(SharedMemory& shared, u32 first, EightRows& rows) const {
  const Descriptor own = *this;  // the stores of bytes below could alias the members, which would be read again
  if (own.mn_major_) {
    for (u32 k = 0; k < kChunks; ++k) spread_over_rows(rows, k, own.chunk(shared, first, k));
    return;
  }
  for (u32 row = 0; row < rows.size(); ++row) {
    std::memcpy(rows[row].data(), own.chunk(shared, first, 2 * row), kChunkBytes);
    std::memcpy(&rows[row][kChunkBytes], own.chunk(shared, first, (2 * row) + 1), kChunkBytes);
  }
}

void Descriptor::check_rows(SharedMemory& shared, u32 first, u32 count) const {
  // Addresses grow from one group of eight rows to the next, so the outer groups tell.
  for (const u32 group : {first, first + count - 8}) {
    for (u32 index = 0; index < kChunks; ++index) chunk(shared, group, index);
  }
}

void Descriptor::list_chunks(u32 first, u32 count, std::vector<u32>& addresses) const {
  const Descriptor own = *this;  // as in read_rows
  std::size_t next = addresses.size();
  addresses.resize(next + (count / 8 * kChunks));
  for (u32 group = first; group < first + count; group += 8) {
    for (u32 index = 0; index < kChunks; ++index) addresses[next++] = own.chunk_address(group, index);
  }
}

}  // namespace kachel::detail::sim
