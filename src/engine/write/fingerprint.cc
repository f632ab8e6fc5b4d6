#include <algorithm>

#include "engine/read/gather.h"
#include "engine/write/executor.h"
#include "kernels/crc.h"

namespace reshard {
namespace {

constexpr int64_t kSamples = 1024;
constexpr int64_t kSampledElements = 256;

/// The first elements of a tensor. CRCs are left to the job, which may have been told to skip them.
std::string sample_of(const Tensor& tensor) {
  const int64_t count = std::min(kSampledElements, tensor.numel());
  std::string bytes(count * width_of(tensor.dtype()), '\0');
  Gatherer(nullptr).gather_range(tensor, 0, count, bytes.data());
  return bytes;
}

}  // namespace

std::string fingerprint_of(const Plan& plan) {
  const int64_t samples_per_file =
      divide_up(kSamples, std::max<int64_t>(std::ssize(plan.outputs), 1));
  uint32_t of_layouts = 0;
  uint32_t of_samples = 0;
  int64_t files = 0;
  for (const Output& output : plan.outputs) {
    of_layouts = crc_of(output.name, of_layouts);
    const Layout layout = output.lay_out();
    std::vector<Tensor> tensors;
    for (const auto& [offset, tensor, name, crc_fields] : layout.entries()) {
      of_layouts = crc_of(formatted("{} {} {}", offset, tensor.describe(), name), of_layouts);
      if (!name.empty()) tensors.push_back(tensor);
    }
    // The files of a sharded output list the same tensors, so each starts at another.
    const int64_t step = std::max<int64_t>(std::ssize(tensors) / samples_per_file, 1);
    for (int64_t i = files++ % step; i < std::ssize(tensors); i += step)
      of_samples = crc_of(sample_of(tensors[i]), of_samples);
  }
  return formatted("{} {:08x} {:08x}", plan.size_bytes(), of_layouts, of_samples);
}

}  // namespace reshard
