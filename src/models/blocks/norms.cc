#include "models/blocks/norms.h"

#include <cstring>

#include "base/text.h"
#include "models/blocks/blocks.h"

namespace reshard {
namespace {

bool is_norm_weight(std::string_view name) {
  static const std::vector<std::string> endings = [] {
    std::vector<std::string> names;
    for (const Block& block : all_blocks()) {
      for (const Module& module : block.modules) {
        if (module.is_norm)
          names.push_back(replaced(block.common_name(module.projections[0].name), "@", "weight"));
      }
    }
    return names;
  }();
  return std::ranges::any_of(endings, std::bind_front(ends_in_component, name));
}

bool is_centred(std::string_view name, Centring centring) {
  return centring == Centring::kAll ||
         (centring == Centring::kAllButDeltaNet && !contains(name, ".linear_attn."));
}

}  // namespace

Tensor plus(const Tensor& tensor, float addend) {
  return Tensor::computed(
      DType::kFloat32, {tensor.cast(DType::kFloat32)},
      [addend](std::span<const char* const> operands, char* result, int64_t count) {
        for (int64_t i = 0; i < count; ++i) {
          float number = 0;
          std::memcpy(&number, operands[0] + (i * sizeof(number)), sizeof(number));
          number += addend;
          std::memcpy(result + (i * sizeof(number)), &number, sizeof(number));
        }
      });
}

std::map<std::string, float> recentre_norms(std::vector<Parameter>& parameters, Centring from,
                                            Centring to) {
  std::map<std::string, float> moved;
  for (Parameter& parameter : parameters) {
    const bool was_centred = is_centred(parameter.name, from);
    if (was_centred == is_centred(parameter.name, to) || !is_norm_weight(parameter.name)) continue;
    const float addend = was_centred ? 1 : -1;
    // The gradient stays the same, and so does the optimizer's state.
    for (std::optional<Tensor>* tensor : {&parameter.weight, &parameter.master}) {
      if (*tensor) *tensor = plus(**tensor, addend);
    }
    moved[parameter.name] = addend;
  }
  return moved;
}

}  // namespace reshard
