// One class of transformers with one config, and the submodels that the two give it.
#pragma once

#include "models/transformers/table.h"
#include "state/settings.h"

namespace reshard::transformers {

/// The model itself or one of its submodels.
struct Scope {
  ClassFacts facts;
  /// What the live names of its tensors start with. It ends in a dot, or is empty.
  std::string prefix;
  /// The path of its section in the config, in the same form.
  std::string section;

  /// A live name without the prefix, or nothing if the tensor lies outside.
  std::optional<std::string_view> inner(std::string_view name) const;
};

class Model {
 public:
  /// `where` names the checkpoint in messages.
  Model(ClassFacts facts, Settings config, std::string where);

  const ClassFacts& facts() const { return scopes_.front().facts; }
  /// Each scope comes before those that lie within it.
  const std::vector<Scope>& scopes() const { return scopes_; }
  const Settings& config() const { return config_; }
  const std::string& where() const { return where_; }

  /// A scope's setting, which is None if the config lacks it. `path` may have dots.
  Value setting(const Scope& scope, std::string_view path) const;
  /// A setting that is a whole number, if the config has one there.
  std::optional<int64_t> number(const Scope& scope, std::string_view path) const;
  /// The length that the config gives a list. `numbers` are those in the path of the list.
  std::optional<int64_t> length_of(const Scope& scope, const CountedList& list,
                                   std::span<const std::string_view> numbers) const;

  /// Whether the class has a module or a tensor in its outline that covers this live name.
  bool outlines(std::string_view name) const;
  /// Whether the class lists a live name among those that loading passes over.
  bool ignores(const std::string& name) const;
  /// Whether a live name lies in a list, at a place that the config does not give it.
  bool is_beyond_lists(std::string_view name) const;
  /// Whether either of those holds.
  bool never_loads(const std::string& name) const;

 private:
  /// The innermost member of a counted list that holds a tensor, and whether the model has it.
  struct Member {
    std::string path;
    bool exists = true;
  };

  void add_scope(Scope scope);
  std::optional<Member> member_with(std::string_view name) const;

  std::vector<Scope> scopes_;
  Settings config_;
  std::string where_;
};

/// The value at a dotted path in a config, or None.
Value setting_at(Value config, std::string_view path);

}  // namespace reshard::transformers
