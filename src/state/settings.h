// Typed access to a config.json, a params.json or Megatron's args, in which None means absent.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Whether Python would take the value as true in a condition.
bool is_truthy(Value value);

/// A setting of the wrong type, or a required one that is absent, is an error that names `where`
/// and the key.
class Settings {
 public:
  Settings(Document document, std::string where)
      : document_(std::move(document)), where_(std::move(where)) {}
  static Settings from_json(const Location& path);

  const std::string& where() const { return where_; }
  const Document& document() const { return document_; }
  Value get(std::string_view key) const { return document_.root.get(key); }
  bool has(std::string_view key) const { return !get(key).is_none(); }
  /// The nested settings under `key`. They are empty if the key is absent.
  Settings section(std::string_view key) const { return {{document_.arena, get(key)}, where_}; }

  bool is_set(std::string_view key) const { return is_truthy(get(key)); }
  /// A setting that must be a whole number from 1 and below 2^31.
  std::optional<int64_t> count(std::string_view key) const;
  int64_t required_count(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  /// A setting's text, or "" if the setting is absent or is not a string.
  std::string_view text(std::string_view key) const;

 private:
  Document document_;
  std::string where_;
};

/// Reads the checkpoint's JSON side file called `name`. The settings are empty if there is none.
Settings json_beside(const Checkpoint& checkpoint, std::string_view name);

}  // namespace reshard
