#include "models/megatron/dist_marks.h"

#include <algorithm>

#include "base/error.h"
#include "models/megatron/args.h"
#include "storage/files.h"

namespace reshard {

void require_megatron_metadata(const fs::path& folder, std::span<const Leaf> leaves) {
  const auto is_common_state = [](const Leaf& leaf) {
    return !leaf.path.empty() && leaf.path[0].text.starts_with("common_state/shard_");
  };
  if (is_present(folder / "metadata.json") ||
      !(is_present(folder / "common.pt") || std::ranges::any_of(leaves, is_common_state)))
    return;
  throw not_found("{}: it is missing, and every finished save of Megatron has it",
                  (folder / "metadata.json").string())
      .with_hint(kInterruptedHint);
}

void refuse_megatron_fsdp(const Checkpoint& checkpoint) {
  if (checkpoint.origin.format != "dcp" ||
      args_of(checkpoint).text("ckpt_format") != "fsdp_dtensor")
    return;
  throw unsupported(
      "{}: it is in Megatron's fsdp_dtensor format, whose tensors are not named and fused as the "
      "model's are",
      checkpoint.origin.path.string())
      .with_hint("`reshard merge --key model` writes them as they are saved");
}

}  // namespace reshard
