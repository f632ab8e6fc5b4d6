#include "models/blocks/architecture.h"

#include <cmath>

namespace reshard {

void Architecture::normalize() {
  if (window == 0) windowed_layers.clear();
  if (window && windowed_layers.empty()) window = 0;
  if (groups_per_token >= expert_groups || groups_per_token == 0)
    expert_groups = groups_per_token = scores_per_group = 1;
  // The scalar may have been worked out from its root.
  const double scalar = query_scalar.value_or(0);
  if (std::abs(scalar - std::round(scalar)) <= 1e-9 * scalar) query_scalar = std::round(scalar);
  if (query_scalar == static_cast<double>(head_size + rotary_head_size)) query_scalar = 0;
}

Dims layers_where(int64_t layers, const std::function<bool(int64_t)>& is_wanted) {
  if (layers > kMostLayers) throw Malformed("{} layers are more than {}", layers, kMostLayers);
  Dims numbers;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (is_wanted(layer)) numbers.push_back(layer);
  }
  return numbers;
}

bool are_windows_alike(Value windows, int64_t window) {
  return windows.is_none() || std::ranges::all_of(windows.items(), [&](Value own) {
           return own.is_none() || own.integer() == 0 || own.integer() == window;
         });
}

Dims layer_flags(const Dims& list, int64_t layers) {
  Dims flags(layers, 0);
  for (const int64_t layer : list) flags.at(layer) = 1;
  return flags;
}

}  // namespace reshard
