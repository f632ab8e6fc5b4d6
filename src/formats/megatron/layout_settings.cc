#include "formats/megatron/layout_settings.h"

#include "base/text.h"
#include "models/megatron/settings.h"

namespace reshard {
namespace {

/// With these, the rows of the gate and of the up projection alternate in blocks. The optimizer
/// saves them so, and whether the weights are saved so too depends on the release.
constexpr std::string_view kInterleavedExperts = "moe_mlp_glu_interleave_size";
constexpr std::string_view kInterleavedSharedExpert = "moe_shared_expert_glu_interleave_size";

}  // namespace

void require_known_weight_layout(const Checkpoint& checkpoint, const Grid& grid) {
  const Settings args = heeded_args(checkpoint);
  for (const char* key : {"gtp_weight_remat_size", "expert_gtp_weight_remat_size"}) {
    if (args.count(key) > 1) {
      throw unsupported(
          "{}: {} is above 1, which cuts and pads the weights in a way that is not known",
          args.where(), key)
          .with_hint("have Megatron load it and save it again without that setting");
    }
  }
  for (const auto& [key, ranks] :
       {std::pair(kInterleavedExperts, grid.etp), std::pair(kInterleavedSharedExpert, grid.tp)}) {
    if (args.is_set(key) && ranks > 1) {
      throw unsupported("{}: with {}, it is not known how linear_fc1 is cut over {} tensor ranks",
                        args.where(), key, ranks)
          .with_hint(ignore_setting_hint());
    }
  }
}

void require_known_optimizer_layout(const Checkpoint& checkpoint) {
  const Settings args = heeded_args(checkpoint);
  const auto refusal = [&](std::string_view setting) {
    return unsupported("{}: with {}, the optimizer's state is laid out in a way that is not known",
                       args.where(), setting)
        .with_cause(Cause::kUnreadableOptimizer);
  };
  for (const std::string_view key : std::to_array<std::string_view>(
           {kInterleavedExperts, kInterleavedSharedExpert, "use_layer_wise_distributed_optimizer",
            "overlap_param_gather_with_optimizer_step"})) {
    if (args.is_set(key)) throw refusal(key);
  }
  if (!is_one_of(args.text("optimizer"), {"", "adam", "sgd", "lion"}))
    throw refusal(formatted("optimizer = {}", args.text("optimizer")));
}

}  // namespace reshard
