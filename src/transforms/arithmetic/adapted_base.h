// The weights of a base model while an adapter is merged into them: their names, their ties and
// their vocabulary.
#pragma once

#include <unordered_map>

#include "state/settings.h"

namespace reshard {

class AdaptedBase {
 public:
  /// `respelled` has the same tensors under the model's other names, live or in files. It may be
  /// empty, and so may `config`.
  AdaptedBase(std::vector<Parameter> parameters, std::span<const Parameter> respelled,
              Settings config);

  const Settings& config() const { return config_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }

  /// The base's name for a tensor that an adapter names. An adapter may have been trained under
  /// another release of transformers, and on a class with or without a head.
  std::optional<std::string> find(const std::string& name) const;
  Tensor& weight(const std::string& name) { return parameters_[places_.at(name)].weight.value(); }
  /// The other names of a weight that was tied before the merge.
  std::vector<std::string> twins_of(const std::string& name) const;

  /// Puts a trained tensor in the place of the base's. Throws Malformed if it has another shape,
  /// unless it has other tokens, or `may_resize` allows it other rows.
  void replace(const std::string& name, const Tensor& tensor, bool may_resize);
  void add(const std::string& name, const Tensor& tensor);
  /// If tensors were added for a new head, makes the model one of the class whose name has this
  /// `ending`. `prefix` is the path of the model below its old head, and may be empty.
  void change_head(std::string_view prefix, std::string_view ending, Notes& notes);

  /// Gives `model` the weights, and a config that agrees with their ties and their vocabulary.
  void finish(Checkpoint& model) &&;

 private:
  void add_aliases(std::span<const Parameter> respelled);
  void find_ties();
  /// Shares each tied weight again if its names still agree. Returns whether all do.
  bool restore_ties();

  std::vector<Parameter> parameters_;
  Settings config_;
  std::unordered_map<std::string, size_t> places_;
  std::unordered_map<std::string, std::string> aliases_;
  /// The prefixes that this model's classes with heads give to the model below them.
  std::set<std::string> prefixes_;
  std::vector<std::vector<std::string>> ties_;
  std::set<std::string> trained_;
  std::set<std::string> new_head_;
  /// The class for a new head, and the names that change with it.
  std::string new_class_;
  std::unordered_map<std::string, std::string> new_names_;
  /// The number of tokens in the base, and in the adapter if that differs.
  std::optional<int64_t> old_tokens_;
  std::optional<int64_t> new_tokens_;
};

}  // namespace reshard
