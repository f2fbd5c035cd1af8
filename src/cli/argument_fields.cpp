#include "cli/argument_fields.hpp"

#include <array>
#include <utility>

namespace kachel::detail::cli {
namespace {

constexpr std::array<const char*, kPartCount> kPartNames = {"codes", "scales", "annex"};

/// Each struct is taken apart by a structured binding, so that a new member cannot be left out: it stops the build.
class FieldList {
 public:
  explicit FieldList(const GemmArguments& arguments) : start_(reinterpret_cast<const char*>(&arguments)) {
    const auto& [a, b, c, packed_maps, packed, n, a_group_size, weight_is_read_once, packed_rows, row_scales,
                 col_scales, a_scales, offsets, clears_rest, bias, bias_type, alpha, beta, schedule, stream] =
        arguments;
    add("a", a);
    add("b", b);
    add("c", c);
    for (int part = 0; part < kPartCount; ++part) add(std::string(kPartNames.at(part)) + ".map", packed_maps[part]);
    for (int part = 0; part < kPartCount; ++part) add(kPartNames.at(part), packed[part]);
    add("n", n);
    add("a_group_size", a_group_size);
    add("weight_is_read_once", weight_is_read_once);
    add("packed_rows", packed_rows);
    add("row_scales", row_scales);
    add("col_scales", col_scales);
    add("a_scales", a_scales);
    add("offsets", offsets);
    add("clears_rest", clears_rest);
    add("bias", bias);
    add("bias_type", bias_type);
    add("alpha", alpha);
    add("beta", beta);
    add("schedule", schedule);
    add("stream", stream);
  }

  std::vector<ArgumentField> take() { return std::move(fields_); }

 private:
  void add(const std::string& name, const Schedule& schedule) {
    const auto& [jobs_along, jobs_across, along_n, batches, band, first_block, split, steps_each, longer_parts,
                 missing_steps, segment_steps, prefetched_steps] = schedule;
    add(name + ".jobs_along", jobs_along);
    add(name + ".jobs_across", jobs_across);
    add(name + ".along_n", along_n);
    add(name + ".batches", batches);
    add(name + ".band", band);
    add(name + ".first_block", first_block);
    add(name + ".split", split);
    add(name + ".steps_each", steps_each);
    add(name + ".longer_parts", longer_parts);
    add(name + ".missing_steps", missing_steps);
    add(name + ".segment_steps", segment_steps);
    add(name + ".prefetched_steps", prefetched_steps);
  }

  void add(const std::string& name, const StreamSchedule& stream) {
    const auto& [whole_jobs, pitch, share, finishing, parts] = stream;
    add(name + ".whole_jobs", whole_jobs);
    add(name + ".pitch", pitch);
    add(name + ".share", share);
    add(name + ".finishing", finishing);
    add(name + ".parts", parts);
  }

  void add(const std::string& name, const StridedArray& array) {
    const auto& [data, rows, cols, row_stride, col_stride] = array;
    if (data == nullptr) return;
    add(name + ".data", data);
    add(name + ".rows", rows);
    add(name + ".cols", cols);
    add(name + ".row_stride", row_stride);
    add(name + ".col_stride", col_stride);
  }

  void add(const std::string& name, const PackedArray& array) {
    const auto& [data, slabs, units] = array;
    if (slabs == 0) return;
    add(name + ".data", data);
    add(name + ".slabs", slabs);
    add(name + ".units", units);
  }

  void add(const std::string& name, const StridedBatch& batch) {
    const auto& [array, batch_stride] = batch;
    add(name, array);
    if (array.data != nullptr) add(name + ".batch_stride", batch_stride);
  }

  void add(const std::string& name, const MatrixArguments& matrix) {
    add(name, static_cast<const StridedBatch&>(matrix));
    add(name + ".map", matrix.map);
  }

  void add(const std::string& name, const InputArguments& input) {
    add(name, static_cast<const MatrixArguments&>(input));
    add(name + ".edge_map", input.edge_map);
  }

  void add(const std::string& name, const TensorMap& map) {
    if (map.opaque[0] != 0) put(name, &map, "tensor_map", &map);
  }

  void add(const std::string& name, void* const& pointer) {
    if (pointer != nullptr) put(name, &pointer, "pointer", pointer);
  }

  void add(const std::string& name, const bool& flag) { put(name, &flag, "u8", std::int64_t{flag ? 1 : 0}); }
  void add(const std::string& name, const Type& type) { put(name, &type, "u8", static_cast<std::int64_t>(type)); }
  void add(const std::string& name, const int& number) { put(name, &number, "i32", std::int64_t{number}); }
  void add(const std::string& name, const i64& number) { put(name, &number, "i64", std::int64_t{number}); }
  void add(const std::string& name, const float& number) { put(name, &number, "f32", double{number}); }

  template <class Member>
  void put(const std::string& name, const Member* member, const char* type, decltype(ArgumentField::value) value) {
    fields_.push_back({name, reinterpret_cast<const char*>(member) - start_, type, value});
  }

  const char* start_;
  std::vector<ArgumentField> fields_;
};

}  // namespace

std::vector<ArgumentField> fields_of(const GemmArguments& arguments) { return FieldList(arguments).take(); }

}  // namespace kachel::detail::cli
