#include "jobs/merge_weights.h"

#include <algorithm>

#include "containers/dcp/read.h"
#include "containers/torch/save.h"
#include "core/text.h"
#include "engine/input_file.h"
#include "jobs/merge.h"
#include "models/names.h"

namespace reshard {
namespace {

struct Merged {
  Plan plan;
  int64_t tensors = 0;
  /// Whether the output holds all that the given folder's checkpoint does.
  bool is_everything = false;
};

/// accelerate saves a DCP's whole tree, less its top level if that has one key. Unset where the
/// format cannot hold that, and accelerate fails.
std::optional<Merged> merge_whole_tree(const StateDict& leaves, WeightsFormat format) {
  const auto is_flat = [](const Leaf& leaf) { return is_flat_buffer(leaf.path.back().text); };
  if (leaves.empty() || std::ranges::any_of(leaves, is_flat)) return std::nullopt;
  const bool has_one_key = std::ranges::all_of(leaves, [&](const Leaf& leaf) {
    return leaf.path.size() > 1 && leaf.path[0] == leaves[0].path[0];
  });
  const size_t skipped_keys = has_one_key ? 1 : 0;
  Merged merged{.tensors = count_tensors(leaves), .is_everything = true};
  if (format == WeightsFormat::kTorch) {
    TorchSaver saver;
    merged.plan.outputs.push_back(
        Output::of(model_file_name(format), saver.lay_out(saver.tree_of(leaves, skipped_keys))));
    return merged;
  }
  std::vector<NamedTensor> tensors;
  for (const Leaf& leaf : leaves) {
    if (leaf.tensor() == nullptr || leaf.path.size() != skipped_keys + 1) return std::nullopt;
    tensors.push_back({leaf.path.back().text, *leaf.tensor()});
  }
  merged.plan = plan_weight_files(tensors, format, model_file_name(format), INT64_MAX);
  return merged;
}

Merged merge_any(const fs::path& checkpoint, WeightsFormat format, Job& job) {
  if (is_file(checkpoint / ".metadata") &&
      is_one_of(locate(checkpoint, {}).candidate.format, {"dcp", "fsdp"})) {
    DcpContents contents = read_dcp(checkpoint);
    if (std::optional<Merged> merged = merge_whole_tree(contents.leaves, format)) {
      contents.origin.format = "dcp";
      contents.origin.detail = "PyTorch distributed checkpoint";
      contents.origin.path = checkpoint;
      job.introduce({.origin = std::move(contents.origin), .notes = std::move(contents.notes)});
      return std::move(*merged);
    }
  }
  const Checkpoint source = open_checkpoint(checkpoint, {}, {});
  job.introduce(source);
  const std::vector<NamedTensor> tensors =
      select_tensors(source, Part::kModel, {.keep_wrappers = true}, job);
  note_what_is_left_out(source, job);
  return {plan_weight_files(tensors, format, model_file_name(format), INT64_MAX),
          std::ssize(tensors)};
}

/// The usual hints name options that this command does not have.
Merged merge_or_explain(const fs::path& checkpoint, WeightsFormat format, Job& job) {
  try {
    return reading(checkpoint.string(), [&] { return merge_any(checkpoint, format, job); });
  } catch (const Error& error) {
    if (contains(error.hint(), "--part optimizer")) {
      throw error.with_hint(
          "safetensors cannot hold an optimizer's state dict: pass --unsafe_serialization");
    }
    if (!contains(error.what(), "--")) throw;
    throw error.with_hint("use `reshard merge`, and " + error.hint());
  }
}

void check_removable(const fs::path& checkpoint, const fs::path& out, const Merged& merged) {
  const auto refusal = [&](std::string_view reason) {
    return usage_error("{}: it cannot be removed, since {}", checkpoint.string(), reason)
        .with_hint("nothing was written or removed");
  };
  // The output may also be reached through a link inside it, which would go too.
  for (fs::path way = fs::absolute(out).lexically_normal(); way.has_relative_path();
       way = way.parent_path()) {
    if (is_within(way, checkpoint) || is_within(out, checkpoint))
      throw refusal("the output is inside it");
  }
  if (!merged.is_everything) throw refusal("it holds more than the output would");
  if (fs::is_symlink(checkpoint.has_filename() ? checkpoint : checkpoint.parent_path())) {
    throw refusal("it is a link");
  }
  std::vector<std::string> others = Folder::list(checkpoint).names;
  std::erase_if(others, is_dcp_file);
  if (!others.empty()) throw refusal("it also holds " + abridged(others));
}

}  // namespace

JobReport merge_weights(const fs::path& checkpoint, const fs::path& out,
                        const MergeWeightsOptions& options, JobSettings settings) {
  settings.force = true;
  settings.checksums = settings.checksums || options.remove_checkpoint_dir;
  Job job(settings);
  const WeightsFormat format =
      options.safe_serialization ? WeightsFormat::kSafetensors : WeightsFormat::kTorch;
  const Merged merged = merge_or_explain(checkpoint, format, job);
  if (options.remove_checkpoint_dir) check_removable(checkpoint, out, merged);

  // Like accelerate, this touches only the one file.
  const std::string name = model_file_name(format);
  const fs::path folder = resolved_output(out);
  std::vector<std::string> others = weights_destination(folder, name).displaced;
  std::erase(others, name);
  if (!others.empty()) {
    job.warn(formatted("{} also holds {}; transformers loads only one of them", out.string(),
                       abridged(others)));
  }
  job.write(merged.plan, [&] {
    Destination destination = weights_destination(folder, name);
    std::erase_if(destination.displaced, [&](const std::string& other) { return other != name; });
    destination.is_only_copy = options.remove_checkpoint_dir;
    return destination;
  });

  if (options.remove_checkpoint_dir) {
    if (!settings.dry_run) {
      close_idle_files();  // NFS cannot remove a folder while a file in it is open.
      remove_tree(fs::canonical(checkpoint));
    }
    job.note(
        formatted("{} {}", settings.dry_run ? "would remove" : "removed", checkpoint.string()));
  }
  return std::move(job).finish(merged.tensors);
}

}  // namespace reshard
