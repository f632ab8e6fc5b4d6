// Typed access to a config.json, a params.json or Megatron's args, in which None means absent.
#pragma once

#include <optional>

#include "base/location.h"
#include "core/checkpoint.h"
#include "core/value.h"

namespace reshard {

/// A wrong type, and a missing setting that is required, are errors that name `where` and the key.
class Settings {
 public:
  Settings(Document document, std::string where)
      : document_(std::move(document)), where_(std::move(where)) {}
  static Settings from_json(const Location& path);

  const std::string& where() const { return where_; }
  const Document& document() const { return document_; }
  Value get(std::string_view key) const { return document_.root.get(key); }
  bool has(std::string_view key) const { return !get(key).is_none(); }
  /// Empty if it is absent.
  Settings section(std::string_view key) const { return {{document_.arena, get(key)}, where_}; }

  /// As Python would take it in a condition.
  bool is_set(std::string_view key) const;
  /// A whole number from 1, below 2^31.
  std::optional<int64_t> count(std::string_view key) const;
  int64_t required_count(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  /// Empty if it is absent or no string.
  std::string_view text(std::string_view key) const;

 private:
  Document document_;
  std::string where_;
};

/// One of a checkpoint's side files. Empty if it has none of that name.
Settings json_beside(const Checkpoint& checkpoint, std::string_view name);

}  // namespace reshard
