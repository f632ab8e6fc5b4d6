#include "transforms/arithmetic/adapted_base.h"

#include "base/text.h"
#include "engine/read/replicas.h"
#include "models/transformers/config_edits.h"
#include "models/transformers/live_model.h"
#include "models/transformers/patterns.h"
#include "models/transformers/table.h"
#include "state/parameters.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

bool has_row_for_each_token(std::string_view name) {
  return may_be_tied(name) || contains(name, "embed_in") || contains(name, "embed_out") ||
         ends_in_component(name, "shared.weight") || contains(name, "predictions.bias") ||
         contains(name, "proj_out") || ends_in_component(name, "embeddings.weight") ||
         ends_in_component(name, "tok_embeddings.weight") ||
         is_one_of(name, {"decoder.weight", "decoder.bias"});
}

/// Resizes BART's row of biases as `resize_token_embeddings` does. peft does not save that buffer.
Tensor with_columns(const Tensor& row, int64_t columns) {
  if (row.rank() != 2) return row;
  const int64_t kept = std::min(columns, row.shape()[1]);
  return Tensor::concatenate(
      std::array{row.narrow(1, 0, kept),
                 Tensor::zeros(row.dtype(), {row.shape()[0], columns - kept})},
      1);
}

}  // namespace

AdaptedBase::AdaptedBase(std::vector<Parameter> parameters, std::span<const Parameter> respelled,
                         Settings config)
    : parameters_(std::move(parameters)), config_(std::move(config)) {
  old_tokens_ = transformers::vocabulary_size_in(config_);
  for (const Parameter& one : parameters_) {
    places_.emplace(one.name, &one - parameters_.data());
    if (is_input_embedding(one.name) && shape_of(one).size() == 2 && !old_tokens_)
      old_tokens_ = shape_of(one)[0];
  }
  for (const transformers::ClassFacts& facts :
       transformers::classes_of(config_.text("model_type"))) {
    if (!facts.base.empty()) prefixes_.insert(formatted("{}.", facts.base));
  }
  add_aliases(respelled);
  find_ties();
}

/// A renaming keeps a tensor's identity, which shows the two names that belong together.
void AdaptedBase::add_aliases(std::span<const Parameter> respelled) {
  std::set<std::string_view> other_names;
  for (const Parameter& one : respelled) other_names.insert(one.name);
  std::unordered_multimap<const void*, std::string> renamed;
  for (const Parameter& one : parameters_) {
    if (!other_names.contains(one.name)) renamed.emplace(one.weight.value().identity(), one.name);
  }
  for (const Parameter& one : respelled) {
    const auto [first, last] = renamed.equal_range(one.weight.value().identity());
    for (auto own = first; own != last; ++own) {
      const bool is_alike = is_input_embedding(own->second) == is_input_embedding(one.name);
      if (is_alike || std::next(first) == last) aliases_.emplace(one.name, own->second);
    }
  }
}

void AdaptedBase::find_ties() {
  // A sharded save has a copy of a tied head, where other files have one tensor.
  const auto head = std::ranges::find_if(parameters_, is_head, &Parameter::name);
  const auto embedding = std::ranges::find_if(parameters_, is_input_embedding, &Parameter::name);
  if (head != parameters_.end() && embedding != parameters_.end() &&
      ties_head(config_.document().root) &&
      are_identical(weight(head->name), weight(embedding->name)))
    head->weight = embedding->weight;
  std::map<const void*, std::vector<std::string>> names;
  for (const Parameter& one : parameters_) names[one.weight.value().identity()].push_back(one.name);
  for (auto& [identity, group] : names) {
    if (group.size() > 1) ties_.push_back(std::move(group));
  }
}

std::optional<std::string> AdaptedBase::find(const std::string& name) const {
  std::vector<std::string> forms{name};
  for (const std::string& prefix : prefixes_) {
    forms.push_back(prefix + name);
    if (!name.starts_with(prefix)) continue;
    const std::string inner = name.substr(prefix.size());
    // The class for text alone loads the language model of a multimodal one.
    forms.insert(forms.end(), {inner, formatted("{}language_model.{}", prefix, inner)});
  }
  for (const std::string& form : forms) {
    if (places_.contains(form)) return form;
    if (aliases_.contains(form)) return aliases_.at(form);
  }
  return std::nullopt;
}

std::vector<std::string> AdaptedBase::twins_of(const std::string& name) const {
  for (std::vector<std::string> group : ties_) {
    if (std::erase(group, name) > 0) return group;
  }
  return {};
}

void AdaptedBase::replace(const std::string& name, const Tensor& tensor, bool may_resize) {
  const Tensor old = weight(name);
  if (old.shape() != tensor.shape()) {
    const bool has_other_rows =
        old.rank() > 0 && old.rank() == tensor.rank() &&
        std::ranges::equal(std::span(old.shape()).subspan(1), std::span(tensor.shape()).subspan(1));
    const bool are_tokens = has_other_rows && has_row_for_each_token(name) &&
                            (old.shape()[0] == old_tokens_ || is_input_embedding(name));
    if (!are_tokens && (!has_other_rows || !may_resize)) {
      throw Malformed("its shape is {}, but the base has {}", to_string(tensor.shape()),
                      to_string(old.shape()));
    }
    if (are_tokens) new_tokens_ = tensor.shape()[0];
  }
  const bool are_floats = is_floating(old.dtype()) && is_floating(tensor.dtype());
  weight(name) = are_floats ? tensor.rounded(old.dtype(), name) : tensor;
  trained_.insert(name);
}

void AdaptedBase::add(const std::string& name, const Tensor& tensor) {
  places_.emplace(name, parameters_.size());
  parameters_.push_back({.name = name, .weight = tensor});
  trained_.insert(name);
  new_head_.insert(name);
}

void AdaptedBase::change_head(std::string_view prefix, std::string_view ending, Notes& notes) {
  if (new_head_.empty()) return;
  const std::vector<transformers::ClassFacts> classes =
      transformers::classes_of(config_.text("model_type"));
  const auto wanted =
      std::ranges::find_if(classes, [&](const auto& one) { return one.name.ends_with(ending); });
  std::set<std::string_view> unfilled;
  if (wanted != classes.end()) {
    new_class_ = wanted->name;
    unfilled.insert(wanted->outline.begin(), wanted->outline.end());
  }
  const auto has_place = [&](const std::string& name) {
    if (wanted == classes.end()) return !is_head(name);
    std::string moved = name;
    if (!new_head_.contains(name) && (prefix.empty() || transformers::is_within(name, prefix))) {
      moved.erase(0, prefix.empty() ? 0 : prefix.size() + 1);
      if (!wanted->base.empty()) moved = formatted("{}.{}", wanted->base, moved);
    }
    new_names_[name] = moved;
    const auto holds_it = std::bind_front(transformers::is_within, std::string_view(moved));
    std::erase_if(unfilled, holds_it);
    return std::ranges::any_of(wanted->outline, holds_it);
  };
  std::vector<std::string> dropped;
  std::erase_if(parameters_, [&](const Parameter& one) {
    if (has_place(one.name) || trained_.contains(one.name)) return false;
    dropped.push_back(one.name);
    return true;
  });
  places_.clear();
  for (const Parameter& one : parameters_) places_.emplace(one.name, &one - parameters_.data());
  for (std::vector<std::string>& group : ties_)
    std::erase_if(group, [&](const std::string& name) { return !places_.contains(name); });
  notes.list("the adapter has a head of its own, so left out the base's", dropped);
  for (const std::string_view module : unfilled) {
    if (!module.ends_with("pooler")) continue;
    throw not_found("the run was a {}, whose '{}' is in neither the base nor the adapter",
                    new_class_, module)
        .with_hint("it had random weights, and peft saves those only for modules_to_save");
  }
}

bool AdaptedBase::restore_ties() {
  bool are_all_tied = true;
  for (const std::vector<std::string>& group : ties_) {
    for (const std::string& name : group) {
      if (are_identical(weight(group[0]), weight(name))) {
        weight(name) = weight(group[0]);
      } else {
        are_all_tied = false;
      }
    }
  }
  return are_all_tied;
}

void AdaptedBase::finish(Checkpoint& model) && {
  const Location& path = model.origin.path;
  for (Parameter& one : parameters_) {
    if (new_tokens_ && ends_in_component(one.name, "final_logits_bias"))
      one.weight = with_columns(one.weight.value(), *new_tokens_);
    if (new_tokens_ && has_row_for_each_token(one.name) && !shape_of(one).empty() &&
        shape_of(one)[0] == old_tokens_ && old_tokens_ != new_tokens_)
      throw usage_error("{}: the adapter has {} tokens, but lacks '{}' for them", path,
                        *new_tokens_, one.name);
  }
  const bool are_all_tied = restore_ties();
  for (Parameter& one : parameters_) {
    if (new_names_.contains(one.name)) one.name = new_names_.at(one.name);
  }
  model.parameters = std::move(parameters_);
  model.origin.has_restored_head = false;
  if (!config_.document().root.is_mapping() || (are_all_tied && !new_tokens_ && new_class_.empty()))
    return;

  const auto arena = std::make_shared<Arena>();
  Value root = arena->retain(config_.document());
  if (!new_class_.empty())
    root = arena->with(root, "architectures", arena->list({arena->string(new_class_)}));
  if (!are_all_tied) {
    root = transformers::with_untied_head(*arena, root, "", path.string());
    model.notes.add("the adapter changes the embedding and the head apart, so they are untied");
  }
  if (new_tokens_) {
    root = transformers::with_vocabulary(*arena, root, old_tokens_.value_or(0), *new_tokens_);
    model.notes.add(
        formatted("the adapter has {} tokens: set vocab_size in config.json", *new_tokens_));
  }
  model.config = {arena, root};
}

}  // namespace reshard
