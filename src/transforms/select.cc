#include "transforms/select.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "state/names.h"
#include "state/parameters.h"
#include "transforms/name_patterns.h"

namespace reshard {
namespace {

std::vector<NamedTensor> master_weights(const Checkpoint& checkpoint, Notes& notes) {
  std::vector<NamedTensor> weights = checkpoint.master_weights();
  if (!weights.empty()) return weights;
  weights = checkpoint.weights();
  for (const auto& [name, tensor] : weights) {
    if (is_narrow_float(tensor)) {
      throw not_found("{}: it has no float32 master weights, and '{}' is {}",
                      checkpoint.origin.path, name, name_of(tensor.dtype()))
          .with_hint(message("{} with {} widens the weights as they are", option::kPart("model"),
                             option::kDtype("float32")));
    }
  }
  notes.add("there is no separate master copy; the model's weights are the float32 ones");
  return weights;
}

/// The checkpoint with only the tensors of one part. Master weights stand in the weights' place.
Checkpoint only_part(const Checkpoint& checkpoint, Part part, Notes& notes) {
  Checkpoint kept{.side_files = checkpoint.side_files, .origin = checkpoint.origin};
  const std::string where = checkpoint.origin.path.string();
  if (part == Part::kOptimizer) {
    for (const Parameter& one : checkpoint.parameters) {
      if (!one.slots.empty())
        kept.parameters.push_back({.optimizer_name = one.optimizer_name, .slots = one.slots});
    }
    if (!kept.parameters.empty()) return kept;
    if (!checkpoint.optimizer)
      throw not_found("{}: there is no optimizer state in it or beside it", where);
    throw not_found("{}: its optimizer keeps no state, or has not taken a step", where);
  }
  for (auto& [name, tensor] :
       part == Part::kMaster ? master_weights(checkpoint, notes) : checkpoint.weights()) {
    kept.parameters.push_back({.name = std::move(name), .weight = std::move(tensor)});
  }
  if (!kept.parameters.empty()) return kept;
  throw not_found("{}: there are no weights in it", where).with_cause(Cause::kNoWeights);
}

std::string_view as_view(const std::string& text) { return text; }

class Selector {
 public:
  Selector(const Selection& selection, const Checkpoint& checkpoint)
      : selection_(selection),
        final_names_(checkpoint.final_names),
        include_(option::kInclude, mapped(selection.include, as_view), kGlobSpecials),
        exclude_(option::kExclude, mapped(selection.exclude, as_view), kGlobSpecials),
        renamings_(
            option::kRename,
            mapped(selection.renamings, [](const Renaming& one) { return as_view(one.from); }),
            "*") {
    std::ranges::for_each(selection.renamings, require_sound);
  }

  void cast(Checkpoint& checkpoint, const CastPolicy& policy) {
    cast_checkpoint(checkpoint, selection_, policy, std::bind_front(&Selector::renamed, this));
  }

  /// The name to write a weight or one of its slots under. Unset if the filters leave it out.
  std::optional<std::string> output_name(const std::string& stored_parameter,
                                         const std::string& slot) {
    const auto name_for = [&](const std::string& owner) {
      return slot.empty() ? owner : slot_name(owner, slot);
    };
    const std::string parameter = renamed(stored_parameter);
    const std::string stored_name = name_for(stored_parameter);
    std::string name = name_for(parameter);
    const std::array names{stored_name, name, stored_parameter, parameter};
    const bool is_included =
        matches(selection_.include, include_, names) || selection_.include.empty();
    if (matches(selection_.exclude, exclude_, names) || !is_included) {
      left_out_.push_back(std::move(name));
      return std::nullopt;
    }
    if (const auto [first, is_new] = stored_names_.emplace(name, stored_name); !is_new) {
      throw ambiguous("names collide: '{}' and '{}' would both be written as '{}'", first->second,
                      stored_name, name)
          .with_hint(message("pass {}, change {} or {}, or leave one out with {}",
                             option::kKeepWrappers(true), option::kStripPrefix, option::kRename,
                             option::kExclude));
    }
    return name;
  }

  bool has_changed_names() const { return !left_out_.empty() || is_renaming_; }

  void finish(Notes& notes) const {
    if (stored_names_.empty()) {
      throw usage_error("{} and {} leave no tensor; the names are:", option::kInclude,
                        option::kExclude)
          .with_details(left_out_);
    }
    const auto warn_of_unused = [&](OptionName option, const std::vector<std::string>& patterns) {
      for (const std::string& pattern : patterns) {
        if (!used_.contains(&pattern))
          notes.warn(message("{} '{}' matched no name", option, pattern));
      }
    };
    warn_of_unused(option::kInclude, selection_.include);
    warn_of_unused(option::kExclude, selection_.exclude);
    warn_of_unused(option::kStripPrefix, selection_.strip_prefixes);
    for (const Renaming& renaming : selection_.renamings) {
      if (!used_.contains(&renaming.from))
        notes.warn(message("{} '{}' matched no name", option::kRename, renaming.from));
    }
    if (!unwrapped_.empty())
      notes.add_routine(formatted("removed wrappers such as _orig_mod. from {}",
                                  counted(std::ssize(unwrapped_), "name")));
    notes.list(formatted("left out {} as asked", counted(std::ssize(left_out_), "tensor")),
               left_out_);
  }

  std::string renamed(const std::string& stored) {
    if (final_names_.contains(stored)) return stored;
    std::string name = selection_.keep_wrappers ? stored : without_wrappers(stored);
    if (name != stored) unwrapped_.insert(stored);
    for (const std::string& given : selection_.strip_prefixes) {
      // "module" means "module.", and leaves "modules.0" alone.
      const bool is_whole_word =
          !given.empty() && std::isalnum(static_cast<uint8_t>(given.back())) != 0;
      const std::string prefix = is_whole_word ? given + "." : given;
      if (name.size() > prefix.size() && name.starts_with(prefix)) {
        name.erase(0, prefix.size());
        used_.insert(&given);
      }
    }
    for (const size_t position : renamings_.candidates_for(name)) {
      const Renaming& renaming = selection_.renamings[position];
      const std::optional<std::string> result =
          name.empty() ? std::nullopt : renamed_by(renaming, name);
      if (!result) continue;
      if (result->empty())
        throw usage_error("{} would leave '{}' no name", option::kRename, stored);
      name = *result;
      used_.insert(&renaming.from);
      break;
    }
    is_renaming_ = is_renaming_ || name != stored;
    return name;
  }

 private:
  bool matches(const std::vector<std::string>& globs, const PatternIndex& index,
               std::span<const std::string> names) {
    bool any = false;
    for (const std::string& name : names) {
      for (const size_t position : index.candidates_for(name)) {
        if (!matches_glob(globs[position], name)) continue;
        used_.insert(&globs[position]);
        any = true;
      }
    }
    return any;
  }

  const Selection& selection_;
  const std::set<std::string>& final_names_;
  PatternIndex include_;
  PatternIndex exclude_;
  PatternIndex renamings_;
  std::vector<std::string> left_out_;
  std::unordered_map<std::string, std::string> stored_names_;
  std::set<const std::string*> used_;
  std::set<std::string> unwrapped_;
  bool is_renaming_ = false;
};

}  // namespace

std::vector<NamedTensor> select_tensors(const Checkpoint& checkpoint, Part part,
                                        const Selection& selection, Notes& notes) {
  Selector selector(selection, checkpoint);
  Checkpoint source = only_part(checkpoint, part, notes);
  selector.cast(source, {});
  notes.add(source.notes);
  std::vector<NamedTensor> selected;
  const auto add = [&](const std::string& parameter, const std::string& slot,
                       const Tensor& tensor) {
    if (std::optional<std::string> name = selector.output_name(parameter, slot))
      selected.push_back({std::move(*name), tensor});
  };
  for (const Parameter& parameter : source.parameters) {
    if (parameter.weight) add(parameter.name, "", *parameter.weight);
    for (const auto& [slot, tensor] : parameter.slots) add(parameter.optimizer_name, slot, tensor);
  }
  selector.finish(notes);
  return selected;
}

Checkpoint select_parameters(Checkpoint checkpoint, const Selection& selection,
                             const CastPolicy& policy) {
  Selector selector(selection, checkpoint);
  selector.cast(checkpoint, policy);
  std::vector<Parameter> selected;
  std::set<std::string> left_out;
  const bool has_names = !checkpoint.optimizer || checkpoint.optimizer->has_names;
  for (Parameter& parameter : checkpoint.parameters) {
    const std::optional<std::string> name =
        selector.output_name(parameter.weight ? parameter.name : parameter.optimizer_name, "");
    if (!name) {
      left_out.insert(parameter.optimizer_name);
      if (parameter.weight)
        checkpoint.left_out.push_back({selector.renamed(parameter.name), *parameter.weight});
      continue;
    }
    if (parameter.weight) parameter.name = *name;
    if (has_names) parameter.optimizer_name = selector.renamed(parameter.optimizer_name);
    selected.push_back(std::move(parameter));
  }
  checkpoint.parameters = std::move(selected);
  checkpoint.origin.was_renamed |=
      !selection.strip_prefixes.empty() || !selection.renamings.empty();
  if (checkpoint.optimizer) {
    for (OptimizerGroup& group : checkpoint.optimizer->groups) {
      std::erase_if(group.members,
                    [&](const std::string& name) { return left_out.contains(name); });
      const auto renamed = [&](const std::string& name) { return selector.renamed(name); };
      if (has_names) group.members = mapped(group.members, renamed);
    }
    if (selector.has_changed_names()) checkpoint.optimizer->as_saved.clear();
  }
  selector.finish(checkpoint.notes);
  return checkpoint;
}

}  // namespace reshard
