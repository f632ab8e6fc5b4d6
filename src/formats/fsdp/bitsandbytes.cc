#include "formats/fsdp/bitsandbytes.h"

#include <algorithm>

namespace reshard {
namespace {

constexpr std::string_view kNested = "__bnb_optimizer_quant_state__.";

bool has_partial_moment(const Parameter& parameter) {
  return parameter.weight && std::ranges::any_of(parameter.slots, [&](const NamedTensor& slot) {
           return slot.name == formatted("{}state1", kNested) &&
                  slot.tensor.shape() != parameter.weight->shape();
         });
}

}  // namespace

void refuse_ungathered_state(Checkpoint& checkpoint, const Location& file) {
  if (!checkpoint.optimizer || std::ranges::none_of(checkpoint.parameters, has_partial_moment))
    return;
  checkpoint.optimizer->as_saved.clear();
  for (Parameter& parameter : checkpoint.parameters) {
    for (auto& [slot, tensor] : parameter.slots) {
      if (!slot.starts_with(kNested)) continue;
      tensor = Tensor::unreadable(
          tensor.dtype(), tensor.shape(),
          unsupported("{}: '{}' is one rank's share, since FSDP does not gather the state of "
                      "bitsandbytes' optimizers",
                      file, slot_name(parameter.optimizer_name, slot))
              .with_hint(message("pass {}", option::kOptimizer(false))));
    }
  }
}

void require_shardable_state(const Checkpoint& checkpoint) {
  for (const Parameter& parameter : checkpoint.parameters) {
    for (const auto& [slot, tensor] : parameter.slots) {
      // Older releases do not nest it, but their scales are still for blocks of the whole tensor.
      if (!slot.starts_with(kNested) && slot != "absmax1") continue;
      throw unsupported("{}: '{}' is state of a bitsandbytes optimizer, which FSDP cannot shard",
                        checkpoint.origin.path, slot_name(parameter.optimizer_name, slot))
          .with_hint(message("pass {}", option::kOptimizer(false)));
    }
  }
}

}  // namespace reshard
