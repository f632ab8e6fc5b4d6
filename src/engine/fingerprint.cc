#include "engine/fingerprint.h"

#include <algorithm>

#include "engine/crc.h"
#include "engine/gather.h"

namespace reshard {
namespace {

constexpr int64_t kSamples = 256;
constexpr int64_t kSampledElements = 256;

}  // namespace

std::string fingerprint_of(const Plan& plan) {
  const int64_t samples_per_file =
      divide_up(kSamples, std::max<int64_t>(std::ssize(plan.outputs), 1));
  uint32_t of_layouts = 0;
  uint32_t of_samples = 0;
  int64_t seen = 0;
  for (const Output& output : plan.outputs) {
    of_layouts = crc_of(output.name, of_layouts);
    const Layout layout = output.lay_out();
    // An odd step, since headers and tensors often take turns.
    const int64_t step = (std::ssize(layout.entries()) / samples_per_file) | 1;
    for (const auto& [offset, tensor, name, crc_fields] : layout.entries()) {
      of_layouts = crc_of(formatted("{} {} {}", offset, tensor.describe(), name), of_layouts);
      if (++seen % step != 0) continue;
      const int64_t count = std::min(kSampledElements, tensor.numel());
      of_samples = crc_of(read_bytes(tensor.flatten().narrow(0, 0, count)), of_samples);
    }
  }
  return formatted("{} {:08x} {:08x}", plan.size_bytes(), of_layouts, of_samples);
}

}  // namespace reshard
