#include "compat/merge_weights.h"

#include <algorithm>

#include "base/text.h"
#include "containers/dcp/read.h"
#include "containers/torch/save.h"
#include "formats/dcp/driver.h"
#include "jobs/check/damage.h"
#include "jobs/convert/merge.h"
#include "state/names.h"

namespace reshard {
namespace {

struct Merged {
  Plan plan;
  int64_t tensors = 0;
  /// The source's files, if the output holds all that they do.
  std::vector<Location> superseded;
};

/// Plans the file that accelerate writes: a DCP's whole tree, less its top level if that has one
/// key. Unset if the format cannot hold that tree, in which case accelerate fails.
std::optional<Merged> merge_whole_tree(const StateDict& leaves, WeightsFormat format) {
  const auto is_flat = [](const Leaf& leaf) { return is_flat_buffer(leaf.path.back().text); };
  if (leaves.empty() || std::ranges::any_of(leaves, is_flat)) return std::nullopt;
  const bool has_one_key = std::ranges::all_of(leaves, [&](const Leaf& leaf) {
    return leaf.path.size() > 1 && leaf.path[0] == leaves[0].path[0];
  });
  const size_t skipped_keys = has_one_key ? 1 : 0;
  Merged merged{.tensors = count_tensors(leaves)};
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

/// Every tensor of the tree goes into the output, so all of them count as the model's.
void require_undamaged_tree(Checkpoint tree, const StateDict& leaves) {
  std::map<std::string, std::vector<Tensor>> counters;
  for (const Leaf& leaf : leaves) {
    if (leaf.tensor() == nullptr) continue;
    tree.parameters.push_back({.name = dotted(leaf.path), .weight = *leaf.tensor()});
    if (leaf.path.back().text == "step") counters[leaf.path[0].text].push_back(*leaf.tensor());
  }
  for (auto& [root, of_optimizer] : counters) tree.step_counters.push_back(std::move(of_optimizer));
  require_undamaged(tree, std::nullopt);
}

Merged merge_any(const Location& checkpoint, WeightsFormat format, Job& job) {
  const Located located = locate(checkpoint, {});
  if (is_file(checkpoint / ".metadata") &&
      located.candidate.format.framework == Framework::kPyTorch) {
    DcpContents contents = read_dcp(checkpoint);
    require_megatron_metadata(checkpoint, contents.leaves);
    if (std::optional<Merged> merged = merge_whole_tree(contents.leaves, format)) {
      Checkpoint tree{.origin = std::move(contents.origin), .notes = std::move(contents.notes)};
      tree.origin.format = kDcpFormat;
      tree.origin.detail = "PyTorch distributed checkpoint";
      tree.origin.path = checkpoint;
      require_undamaged_tree(tree, contents.leaves);
      job.add_source(tree);
      merged->superseded = tree.origin.files;
      return std::move(*merged);
    }
  }
  Checkpoint source = read_checked(located, {.keeps_stored_names = true});
  job.add_source(source);
  const std::vector<NamedTensor> tensors =
      select_tensors(source, Part::kModel, {.keep_wrappers = true}, source.notes);
  note_what_is_left_out(source, format, source.notes);
  job.report(source.notes);
  return {plan_weight_files(tensors, format, model_file_name(format), INT64_MAX, source.metadata),
          std::ssize(tensors)};
}

/// Calls `merge_any`, and replaces hints that name options which this command does not have.
Merged merge_or_explain(const Location& checkpoint, WeightsFormat format, Job& job) {
  try {
    return reading(checkpoint, [&] { return merge_any(checkpoint, format, job); });
  } catch (const Error& error) {
    if (error.cause() == Cause::kNoWeights) {
      throw error.with_hint(message("safetensors cannot hold an optimizer's state dict: pass {}",
                                    option::kSafeSerialization(false)));
    }
    if (error.options().empty()) throw;
    throw error.with_hint("use `reshard merge`, and " + error.parts().hint);
  }
}

void check_removable(const Location& checkpoint, const Location& out, const Merged& merged) {
  const auto refusal = [&](std::string_view reason) {
    return usage_error("{}: it cannot be removed, since {}", checkpoint, reason)
        .with_hint("nothing was written or removed");
  };
  // The output may also be reached through a link inside it, which would go too.
  for (Location way = absolute(out).lexically_normal(); way.path().has_relative_path();
       way = way.parent_path()) {
    if (is_within(way, checkpoint) || is_within(out, checkpoint))
      throw refusal("the output is inside it");
  }
  if (merged.superseded.empty()) throw refusal("it holds more than the output would");
  if (is_link(checkpoint.path().has_filename() ? checkpoint : checkpoint.parent_path())) {
    throw refusal("it is a link");
  }
  std::vector<std::string> others = list_folder(checkpoint);
  const std::vector<std::string> names = file_names(merged.superseded);
  const std::set<std::string> superseded(names.begin(), names.end());
  std::erase_if(others, [&](const std::string& name) { return superseded.contains(name); });
  if (!others.empty()) throw refusal("it also holds:").with_details(others);
}

/// Removes the files one by one, so that anything that has appeared among them stays.
void remove_source(const Location& checkpoint, std::vector<Location> files) {
  // NFS cannot remove a folder while a file in it is open.
  checkpoint.context().open_files().close_all();
  const Location folder = canonical(checkpoint);
  std::ranges::stable_partition(files, is_index_file, &Location::path);
  for (const Location& file : files) remove_tree(folder / file.filename());
  if (list_folder(folder).empty()) remove_tree(folder);
}

}  // namespace

JobReport merge_weights(const Location& checkpoint, const Location& out,
                        const MergeWeightsOptions& options) {
  const WeightsFormat format =
      options.safe_serialization ? WeightsFormat::kSafetensors : WeightsFormat::kTorch;
  const Location folder = resolved_output(out);
  Job job(folder);
  const Merged merged = merge_or_explain(checkpoint, format, job);
  if (options.remove_checkpoint_dir) check_removable(checkpoint, out, merged);

  // Like accelerate, this touches only the one file.
  const std::string name = model_file_name(format);
  std::vector<std::string> others = weights_destination(folder, name).displaced;
  std::erase(others, name);
  warn_of_other_weights(others, job);
  job.execute(merged.plan, [&] {
    Destination destination = weights_destination(folder, name);
    std::erase_if(destination.displaced, [&](const std::string& other) { return other != name; });
    destination.is_forced = true;
    destination.is_only_copy = options.remove_checkpoint_dir;
    return destination;
  });

  JobReport report = job.commit(merged.tensors);
  if (!options.remove_checkpoint_dir) return report;
  if (!report.is_dry_run) remove_source(checkpoint, merged.superseded);
  report.notes.push_back(
      formatted("{} {}", report.is_dry_run ? "would remove" : "removed", checkpoint));
  if (const auto& on_note = out.context().settings().on_note) on_note(report.notes.back());
  for (const Location& file : merged.superseded) report.removed.emplace_back(file.string());
  return report;
}

}  // namespace reshard
