#include "cli/loader_report.hpp"

#include <fmt/format.h>

#include <bit>

#include "cli/argument_fields.hpp"
#include "cli/launch_recorder.hpp"
#include "ops/gemm/copies.hpp"
#include "ops/gemm/linear_entry.hpp"
#include "ops/gemm/matmul_entry.hpp"

namespace kachel::detail::cli {
namespace {

/// The loader provides this memory.
struct Buffer {
  const char* role;
  std::uintptr_t address;
  std::size_t bytes;
};

Buffer buffer_of(const char* role, const Matrices& matrices) {
  return {role, std::bit_cast<std::uintptr_t>(matrices.data), region_of(matrices).bytes};
}

/// Where the library would first copy an input, the loader gives the copy in its place.
std::vector<Buffer> buffers_of(const Call& call, Arch arch, void* workspace, std::size_t workspace_bytes) {
  const InputCopies copies(call, arch);
  const Call seen = copies.redirected(call, workspace);
  const char* copy_of_a = copies.transposes(Side::a) ? "k_major_a" : "padded_a";
  const char* copy_of_b = copies.transposes(Side::b) ? "k_major_b" : "padded_b";
  std::vector<Buffer> buffers = {buffer_of(seen.a.data == call.a.data ? "a" : copy_of_a, seen.a)};
  if (call.weight != nullptr) {
    buffers.push_back({"packed_b", std::bit_cast<std::uintptr_t>(call.weight->at(0)), call.weight->offsets.end});
  } else {
    buffers.push_back(buffer_of(seen.b.data == call.b.data ? "b" : copy_of_b, seen.b));
  }
  buffers.push_back(buffer_of("c", call.c));
  if (call.bias) buffers.push_back(buffer_of("bias", as_row(*call.bias)));
  if (call.a_scales) buffers.push_back(buffer_of("a_scales", *call.a_scales));
  if (workspace_bytes > copies.bytes()) {
    const std::uintptr_t after_copies = std::bit_cast<std::uintptr_t>(workspace) + copies.bytes();
    buffers.push_back({"workspace", after_copies, workspace_bytes - copies.bytes()});
  }
  return buffers;
}

/// The checked call is one of linear or matmul, and makes a single product.
Call single_product(const op::CallRef& call) {
  if (&call.entry() == &op::operator_of<op::Matmul>()) {
    op::Walks no_loops;
    return static_cast<const op::Matmul*>(call.arguments())->merged_product(no_loops);
  }
  const auto& linear = *static_cast<const op::Linear<false>*>(call.arguments());
  const auto matrix = [](const Tensor& tensor) { return op::as_one_matrix(tensor).value(); };
  return linear.product_of(linear.w.packed->internals(), matrix(linear.x), matrix(linear.out),
                           linear.x_scales ? matrix(linear.scales_of_rows()) : Matrix{});
}

class LoaderReport {
 public:
  LoaderReport(Report& report, const Recording& recording, std::vector<Buffer> buffers)
      : report_(report), recording_(recording), buffers_(std::move(buffers)) {}

  void write() {
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      report_.set(fmt::format("/buffers/{}/role", i), buffers_[i].role);
      report_.set(fmt::format("/buffers/{}/bytes", i), static_cast<std::int64_t>(buffers_[i].bytes));
    }
    const std::vector<ArgumentField> fields = fields_of(recording_.launches.at(0).arguments);
    for (std::size_t i = 0; i < fields.size(); ++i) set_field(fmt::format("/arguments/fields/{}", i), fields[i]);
    for (std::size_t i = 0; i < recording_.launches.size(); ++i) {
      set_launch(fmt::format("/launches/{}", i), recording_.launches[i], fields);
    }
  }

 private:
  void set_launch(const std::string& at, const RecordedLaunch& launch, const std::vector<ArgumentField>& first) {
    set_numbers(at + "/grid", std::array<std::int64_t, 3>{launch.blocks, 1, 1});
    set_numbers(at + "/block", std::array{launch.threads, 1, 1});
    set_numbers(at + "/cluster", std::array{launch.cluster, 1, 1});
    report_.set(at + "/shared_bytes", launch.shared_bytes);
    report_.set(at + "/changed_fields", Report::List());
    int changes = 0;
    const std::vector<ArgumentField> fields = fields_of(launch.arguments);
    for (std::size_t i = 0; i < fields.size(); ++i) {
      if (std::holds_alternative<const TensorMap*>(fields[i].value) || fields[i].value == first.at(i).value) continue;
      set_field(fmt::format("{}/changed_fields/{}", at, changes++), fields[i]);
    }
  }

  void set_field(const std::string& at, const ArgumentField& field) {
    report_.set(at + "/name", field.name);
    report_.set(at + "/offset", field.offset);
    report_.set(at + "/type", field.type);
    std::visit([&](auto value) { set_value(at + "/value", value); }, field.value);
  }

  void set_value(const std::string& at, std::int64_t number) { report_.set(at, number); }
  void set_value(const std::string& at, double number) { report_.set(at, number); }

  /// An empty array may lie at its buffer's very end, so the buffer is the last one that starts at or before it.
  void set_value(const std::string& at, const void* pointer) {
    const auto address = std::bit_cast<std::uintptr_t>(pointer);
    const Buffer* holder = nullptr;
    for (const Buffer& buffer : buffers_) {
      if (buffer.address <= address && (holder == nullptr || buffer.address > holder->address)) holder = &buffer;
    }
    if (holder == nullptr || address - holder->address > holder->bytes) throw Error(at + " lies in no known buffer");
    report_.set(at + "/buffer", holder->role);
    report_.set(at + "/offset", static_cast<std::int64_t>(address - holder->address));
  }

  void set_value(const std::string& at, const TensorMap* map) {
    const TensorMapSpec& spec = recording_.spec_of(*map);
    set_value(at, spec.data);
    report_.set(at + "/element_bytes", spec.element_bytes);
    set_numbers(at + "/extents", std::span(spec.extents).first(spec.rank));
    set_numbers(at + "/stride_bytes", std::span(spec.stride_bytes).first(spec.rank - 1));
    set_numbers(at + "/box", std::span(spec.box).first(spec.rank));
    report_.set(at + "/swizzle_bytes", spec.swizzle_bytes);
  }

  void set_numbers(const std::string& at, const auto& numbers) {
    report_.set(at, Report::Numbers(numbers.begin(), numbers.end()));
  }

  Report& report_;
  const Recording& recording_;
  std::vector<Buffer> buffers_;
};

}  // namespace

void report_for_loader(Report& report, const Description& description, const Hardware& hardware,
                       const std::string& kernel_name) {
  report.set("/buffers", Report::List());
  report.set("/arguments/bytes", std::int64_t{sizeof(GemmArguments)});
  report.set("/arguments/alignment", std::int64_t{alignof(GemmArguments)});
  report.set("/arguments/fields", Report::List());
  report.set("/launches", Report::List());

  Recording recording;
  Target& recorder = launch_recorder(hardware, kernel_name, recording);
  ImaginedCall imagined(description, recorder);
  if (has_no_elements(std::get<op::Array*>(imagined.call()["out"])->shape)) return;
  imagined.call().for_each_array([&](const op::Parameter&, op::Array& array) { array.data = imagined.next_address(); });
  const Call product = single_product(imagined.call());
  void* const workspace = imagined.next_address();
  std::size_t workspace_bytes = 0;
  const auto lend = [&](std::size_t bytes) {
    workspace_bytes = bytes;
    return workspace;
  };
  op::Launcher launcher(recorder, description.constraints, nullptr, {lend});
  launch_gemm(launcher, product);
  LoaderReport(report, recording, buffers_of(product, hardware.arch, workspace, workspace_bytes)).write();
}

}  // namespace kachel::detail::cli
