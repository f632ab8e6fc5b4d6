#include "jobs/locate/read.h"

#include <algorithm>

#include "formats/registry.h"
#include "jobs/check/damage.h"
#include "models/megatron/args.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

/// Calls the candidate's reader. If that cannot pick a subtree by its key, but the model is one
/// torch.save file, the file is read on its own.
Checkpoint read_candidate(const Candidate& candidate, const ReadOptions& options) {
  const std::string where = candidate.path.string();
  if (!options.shapes.empty() && !candidate.takes_shapes)
    throw usage_error("{}: {} applies only to the flat buffers of FSDP's LOCAL_STATE_DICT", where,
                      option::kShapes);
  const std::string& key = options.parts.key;
  if (key.empty() || candidate.takes_key) return candidate.read(options);
  const Location file =
      candidate.read({.rules = options.rules, .ignored_settings = options.ignored_settings})
          .origin.tree_file;
  if (file.empty()) {
    throw usage_error("{}: {} cannot pick '{}', since its weights are joined from several files",
                      where, option::kKey, key)
        .with_hint("to take a subtree of one file, give a copy of that file under another name");
  }
  return lone_file(file).read(options);
}

/// No output may replace any part of a checkpoint, not even one that its job does not read.
void list_unread_files(const Located& located, Origin& origin) {
  if (!origin.pointer.empty()) origin.unread_files.push_back(origin.pointer);
  std::vector<Candidate> parts{located.candidate};
  if (located.candidate.priority == Candidate::Priority::kTraining) {
    std::ranges::copy_if(detect_all(Folder::list(located.folder)), std::back_inserter(parts),
                         [&](const Candidate& other) {
                           return other.priority == Candidate::Priority::kTraining &&
                                  other.members != located.candidate.members;
                         });
  }
  for (const Candidate& part : parts) {
    for (const std::string& name : own_files(part, located.folder))
      origin.unread_files.push_back(located.folder / name);
  }
}

}  // namespace

ReadOptions read_options(Context& context, const SourceOptions& options, PartsToRead parts) {
  parts.key = options.key;
  if (options.optimizer_order == OptimizerOrder::kModel) parts.order = PartsToRead::Order::kModel;
  return {std::move(parts), absolute(context.locate(options.shapes)),
          options.rules.empty() ? RulesFile() : read_rules_file(context.locate(options.rules)),
          options.source_ranks, options.ignored_settings};
}

Checkpoint read_located(const Located& located, const ReadOptions& options) {
  Checkpoint checkpoint =
      reading(located.candidate.path, [&] { return read_candidate(located.candidate, options); });
  if (checkpoint.rules.empty()) checkpoint.rules = options.rules.rules;
  Origin& origin = checkpoint.origin;
  origin.model_index = located.candidate.model_index;
  if (origin.format.name.empty()) origin.format = located.candidate.format;
  if (origin.detail.empty()) origin.detail = located.candidate.detail;
  origin.path = located.candidate.path;
  origin.home = located.candidate.home;
  origin.pointer = located.candidate.pointer;
  list_unread_files(located, origin);
  checkpoint.side_files = located.side_files;
  checkpoint.side_folders = located.side_folders;
  refuse_ungathered_weights(checkpoint);
  checkpoint.notes.add(located.notes);
  checkpoint.ignored_settings = options.ignored_settings;
  std::vector<std::string> ignored = options.ignored_settings;
  std::erase_if(ignored, [&](const std::string& name) { return !args_of(checkpoint).has(name); });
  checkpoint.notes.list("as asked, these settings are not checked", ignored);
  return checkpoint;
}

Checkpoint read_checked(const Located& located, const ReadOptions& options) {
  if (const std::optional<Error> unfinished = unfinished_commit_in(located))
    throw Error(*unfinished);
  Checkpoint checkpoint = read_located(located, options);
  require_undamaged(checkpoint, options.source_ranks);
  if (!options.keeps_stored_names) restore_tied_head(checkpoint);
  return checkpoint;
}

Checkpoint open_checkpoint(const Location& path, const SourceOptions& options, PartsToRead parts) {
  const Located located = locate(path, options);
  return read_checked(located, read_options(path.context(), options, std::move(parts)));
}

Checkpoint open_for_comparing(const Location& path, const SourceOptions& options,
                              std::optional<Part> part, PartsToRead::Order order) {
  if (part && part != Part::kOptimizer)
    return open_checkpoint(path, options, {.master = part == Part::kMaster});
  try {
    return open_checkpoint(path, options, {.optimizer = PartsToRead::Need::kYes, .order = order});
  } catch (const Error& error) {
    if (part || (error.kind() != ErrorKind::kAmbiguous && error.kind() != ErrorKind::kUnsupported))
      throw;
    Checkpoint model = open_checkpoint(path, options, {});
    model.notes.warn("left out the optimizer: " + error.parts().message);
    return model;
  }
}

}  // namespace reshard
