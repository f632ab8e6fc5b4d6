#include "models/megatron/dist_marks.h"

#include <algorithm>

#include "base/error.h"
#include "models/megatron/args.h"
#include "storage/files.h"

namespace reshard {

void require_megatron_metadata(const Location& folder, std::span<const Leaf> leaves) {
  const auto is_common_state = [](const Leaf& leaf) {
    return !leaf.path.empty() && leaf.path[0].text.starts_with("common_state/shard_");
  };
  if (is_present(folder / "metadata.json") ||
      !(is_present(folder / "common.pt") || std::ranges::any_of(leaves, is_common_state)))
    return;
  throw not_found("{}: it is missing, and every finished save of Megatron has it",
                  (folder / "metadata.json"))
      .with_cause(Cause::kInterruptedSave);
}

void refuse_megatron_fsdp(const Checkpoint& checkpoint) {
  if (!checkpoint.origin.format.is_one_tree ||
      args_of(checkpoint).text("ckpt_format") != "fsdp_dtensor")
    return;
  throw unsupported(
      "{}: it is in Megatron's fsdp_dtensor format, whose tensors are not named and fused as the "
      "model's are",
      checkpoint.origin.path)
      .with_hint(message("`merge` with {} writes them as they are saved", option::kKey("model")));
}

}  // namespace reshard
