// Plans and launches the direct kernels.
#include <numeric>

#include "kachel/ops/conv/arguments.hpp"
#include "ops/conv/correlation.hpp"
#include "ops/conv/views.hpp"
#include "ops/row/reduce.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(DirectConfig, KACHEL_FACT(type), KACHEL_FACT(activation), KACHEL_FACT(group), KACHEL_FACT(vector),
              KACHEL_FACT(aligned), KACHEL_FACT(strip), KACHEL_FACT(taps), KACHEL_FACT(stride), KACHEL_FACT(dilation))

namespace {

constexpr std::int64_t kThreadsOfAnSm = 3 * DirectArguments::kThreads;

template <bool OfWeights>
struct DirectKernels {
  using Config = DirectConfig;

  static KernelSource source(const Config& config) {
    return kernel_source({"conv_direct", "ops/conv/direct.hpp",
                          OfWeights ? "DirectWeightGradientKernel<chosen()>" : "DirectConvKernel<chosen()>"},
                         config);
  }
};

int narrow(std::int64_t value) { return static_cast<int>(value); }

/// Counts the registers for a strip's sums, a chunk's weights and its pixels.
int registers_for(const DirectConfig& c) {
  return c.vector * (c.strip + c.taps * c.group) +
         c.pixels_of_a_chunk() * ceil_div(c.vector * bytes_of(c.type), c.aligned ? 4 : bytes_of(c.type));
}

/// Chooses the strip and the chunk that take the fewest instructions, or where threads are few, the fewest for each.
class Design {
 public:
  /// `lines` counts those of y that go to threads of their own, or is 0 if their number does not matter.
  Design(const DirectConfig& facts, const Slide& slide, double lines_of_vectors, const Hardware& hardware) {
    const int most_registers = hardware.arch == Arch::gfx1201 ? 88 : 132;
    double least = std::numeric_limits<double>::infinity();
    for (const u8 strip : {14, 8, 4, 2}) {
      for (u8 taps = 1; taps <= 15; ++taps) {
        const std::int64_t unit = taps == 1 ? slide.stride : std::gcd(slide.stride, slide.dilation);
        if (slide.size % taps != 0 || slide.stride > 4 * unit || (taps > 1 && slide.dilation > 4 * unit)) continue;
        DirectConfig c = facts;
        c.strip = strip;
        c.taps = taps;
        c.stride = static_cast<u8>(slide.stride / unit);
        c.dilation = static_cast<u8>(taps == 1 ? 1 : slide.dilation / unit);
        const auto strips = static_cast<double>(ceil_div<std::int64_t>(slide.windows(), strip));
        const double idle = lines_of_vectors == 0
                                ? 1
                                : static_cast<double>(hardware.sm_count * kThreadsOfAnSm) / (lines_of_vectors * strips);
        const double cost = strips * instructions_of(c) / taps * std::max(idle, 1.0);
        if (cost >= least || (registers_for(c) > most_registers && strip + taps > 3)) continue;
        least = cost;
        config_ = c;
        unit_ = narrow(unit);
      }
    }
  }

  const DirectConfig& config() const { return config_; }
  int unit() const { return unit_; }

 private:
  static double instructions_of(const DirectConfig& c) {
    constexpr int kOfAChunk = 40;
    constexpr int kOfALoad = 4;
    return kOfAChunk + c.taps * c.group * (kOfALoad + c.strip * c.vector) +
           c.pixels_of_a_chunk() * (kOfALoad + c.vector);
  }

  DirectConfig config_;
  int unit_ = 1;
};

DirectConfig facts_of(const Tensor& x, const Tensor& y, std::int64_t group) {
  const auto vector = static_cast<u8>(std::max<std::int64_t>(group, x.shape.back() % 4 == 0 ? 4 : 1));
  const int bytes = std::min(vector * bytes_of(x.type), 16);
  return {.type = x.type,
          .group = static_cast<u8>(group),
          .vector = vector,
          .aligned = std::min(widest_access(x), widest_access(y)) >= bytes};
}

DirectAxis axis_of(const Slide& slide, std::int64_t x_step, std::int64_t y_step) {
  return {Divisor::of(narrow(slide.windows())),
          Divisor::of(narrow(slide.size)),
          narrow(slide.extent),
          narrow(-slide.before),
          narrow(slide.stride),
          narrow(slide.dilation),
          x_step,
          y_step};
}

DirectArguments arguments_for(const Design& design, const Tensor& x, const Slides& slides, const Tensor& y) {
  const std::size_t dims = slides.size();
  const auto first_line = [dims](const Tensor& t) {
    return StridedArray{t.data, narrow(t.shape[dims]), narrow(t.shape.back()), t.strides[dims], 1};
  };
  const DirectConfig& c = design.config();
  DirectArguments a{};
  a.x = first_line(x);
  a.y = first_line(y);
  a.line = axis_of(slides.back(), 0, 0);
  a.line.windows = Divisor::of(narrow(ceil_div<std::int64_t>(a.y.rows, c.strip)));
  a.line.taps = Divisor::of(a.line.taps.value / c.taps);
  for (std::size_t i = 0; i + 1 < dims; ++i)
    a.outer[i] = axis_of(slides[dims - 2 - i], x.strides[dims - 1 - i], y.strides[dims - 1 - i]);
  a.outer[DirectArguments::kOuterAxes - 1] = axis_of({x.shape[0]}, x.strides[0], y.strides[0]);
  a.unit = design.unit();
  a.vectors = Divisor::of(a.x.cols / c.vector);
  a.chunks = Divisor::of(a.line.taps.value * a.outer[0].taps.value * a.outer[1].taps.value);
  a.strips = a.line.windows.value;
  for (const DirectAxis& axis : a.outer) a.strips *= axis.windows.value;
  return a;
}

LaunchShape shape_for(std::int64_t items, const DirectArguments& a) {
  return {.blocks = ceil_div<std::int64_t>(items * a.vectors.value, DirectArguments::kThreads),
          .threads = DirectArguments::kThreads,
          .overlap = true};
}

/// Gives [taps..., inputs, groups, outputs] of [groups, outputs, taps..., inputs].
Tensor by_taps(const Tensor& filters) {
  const std::size_t last = filters.rank() - 1;
  return with_dim_moved(with_dim_moved(filters, 0, last), 0, last);
}

/// Gives the pixels of y that a single phase writes.
Tensor phase_of(Tensor y, const Slides& scatter) {
  for (std::size_t i = 0; i < scatter.size(); ++i) {
    y.data = advanced(y.data, -scatter[i].before * y.strides[1 + i], y.type);
    y.shape[1 + i] = scatter[i].windows();
    y.strides[1 + i] *= scatter[i].stride;
  }
  return y;
}

}  // namespace

bool suits_direct_kernels(std::int64_t groups, std::int64_t inputs, std::int64_t outputs, std::int64_t taps) {
  constexpr std::int64_t kMostWeights = 1 << 24;
  return groups > 1 && inputs == outputs && inputs > 0 && 8 % inputs == 0 &&
         groups * inputs * inputs <= kMostWeights / taps;
}

void launch_directly(StepLauncher& steps, const Correlation& call) {
  const Tensor y = phase_of(call.y, call.scatter);
  DirectConfig facts = facts_of(call.x, y, call.filters.shape.back());
  facts.activation = call.activation;
  // A batch-invariant call's chunks may differ too, as a window's taps are summed in their order whatever those are.
  const std::int64_t lines_of_vectors = count_elements(y.shape) / call.gather.back().windows() / facts.vector;
  const Design design(facts, call.gather.back(), static_cast<double>(lines_of_vectors), steps.main.hardware());
  DirectArguments arguments = arguments_for(design, call.x, call.gather, y);
  const int dims = static_cast<int>(call.gather.size());
  Tensor filters = call.filters;
  for (Extents* values : {&filters.shape, &filters.strides}) {
    for (int dim = 0; dim < dims; ++dim) values->erase(values->begin() + 1);
  }
  TensorDescriptor view(by_taps(filters));
  arguments.filters = strided(densify(steps, view.merge(dims + 1).merge(0, dims + 1), filters, Type::fp32, 4));
  if (call.bias != nullptr) arguments.bias = {strided(as_row(as_vector(*call.bias))), call.bias->type};
  steps.others.launch(steps.others.plan<DirectKernels<false>>(design.config()), shape_for(arguments.strips, arguments),
                      arguments);
}

void launch_directly(StepLauncher& steps, const WeightGradient& call) {
  const Hardware& hardware = steps.main.hardware();
  const Design design(facts_of(call.x, call.y, call.filters.shape.back()), call.gather.back(), 0, hardware);
  DirectArguments arguments = arguments_for(design, call.x, call.gather, call.y);
  const std::int64_t threads_of_a_part = std::int64_t{arguments.vectors.value} * arguments.chunks.value;
  const std::int64_t most_parts = std::max<std::int64_t>(hardware.sm_count * kThreadsOfAnSm / threads_of_a_part, 1);
  arguments.strips_of_a_part = narrow(ceil_div<std::int64_t>(arguments.strips, most_parts));
  const Tensor out = by_taps(call.filters);
  Extents shape{ceil_div<std::int64_t>(arguments.strips, arguments.strips_of_a_part)};
  for (const std::int64_t extent : out.shape) shape.push_back(extent);
  const Tensor parts = steps.take(Type::fp32, out.device, shape);
  arguments.filters = {parts.data, narrow(count_elements(shape) / arguments.x.cols), arguments.x.cols, arguments.x.cols,
                       1};
  steps.others.launch(steps.others.plan<DirectKernels<true>>(design.config()),
                      shape_for(shape[0] * arguments.chunks.value, arguments), arguments);
  launch_reduction(RowOp::sum, parts, DimSet{1}, out, steps.others);
}

}  // namespace kachel::detail::op
