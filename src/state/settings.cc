#include "state/settings.h"

#include "containers/json.h"

namespace reshard {

using Kind = Value::Kind;

Settings Settings::from_json(const Location& path) {
  Document document = read_json(path);
  if (!document.root.is_mapping()) throw damaged("{}: it is not a JSON object", path);
  // Each look-up goes through all keys, and some jobs make a few for each tensor.
  constexpr size_t kMostKeys = 10'000;
  if (document.root.pairs().size() > kMostKeys)
    throw unsupported("{}: it has more than the limit of {} settings", path, kMostKeys);
  return {std::move(document), path.string()};
}

bool is_truthy(Value value) {
  if (value.is(Kind::kBool)) return value.boolean();
  if (value.is(Kind::kInteger) || value.is(Kind::kFloat)) return value.real() != 0;
  if (value.is(Kind::kString)) return !value.text().empty();
  return value.is_sequence() ? !value.items().empty() : !value.is_none();
}

std::optional<int64_t> Settings::count(std::string_view key) const {
  const Value value = get(key);
  if (value.is_none()) return std::nullopt;
  if (!value.is(Kind::kInteger) || value.integer() < 1 || value.integer() > INT32_MAX)
    throw damaged("{}: {} should be a whole number from 1", where_, key);
  return value.integer();
}

int64_t Settings::required_count(std::string_view key) const {
  if (const std::optional<int64_t> value = count(key)) return *value;
  throw damaged("{}: it has no {}", where_, key);
}

std::optional<double> Settings::number(std::string_view key) const {
  const Value value = get(key);
  if (value.is_none()) return std::nullopt;
  if (!value.is(Kind::kInteger) && !value.is(Kind::kFloat))
    throw damaged("{}: {} should be a number, and is {}", where_, key, value.describe());
  return value.real();
}

std::string_view Settings::text(std::string_view key) const {
  const Value value = get(key);
  return value.is(Kind::kString) ? value.text() : "";
}

Settings json_beside(const Checkpoint& checkpoint, std::string_view name) {
  const std::optional<Location> path = checkpoint.side_file(name);
  if (name == "config.json" && checkpoint.config)
    return {*checkpoint.config, path ? path->string() : std::string(name)};
  return path ? Settings::from_json(*path) : Settings({}, "");
}

}  // namespace reshard
