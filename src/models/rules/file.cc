#include "models/rules/file.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "containers/json.h"

namespace reshard {
namespace {

using Kind = Value::Kind;

constexpr int64_t kVersion = 1;
constexpr int64_t kMostSections = 1024;

void require_keys(Value object, std::initializer_list<std::string_view> known) {
  if (!object.is_mapping()) throw Malformed("expected an object, found {}", object.describe());
  std::set<std::string_view> seen;
  for (const Pair& pair : object.pairs()) {
    const std::string_view key = pair.key.text();
    if (!seen.insert(key).second) throw Malformed("the key \"{}\" is there twice", key);
    if (is_one_of(key, known)) continue;
    throw Malformed("the key \"{}\" is not one of {}", key,
                    join(std::vector<std::string>(known.begin(), known.end()), ", "));
  }
}

int64_t number_in(Value value, std::string_view key, int64_t least, int64_t most) {
  if (!value.is(Kind::kInteger) || value.integer() < least || value.integer() > most)
    throw Malformed("\"{}\" takes a whole number from {} to {}", key, least, most);
  return value.integer();
}

bool flag_in(Value object, std::string_view key) {
  const Value value = object.get(key);
  if (!value.is_none() && !value.is(Kind::kBool))
    throw Malformed("\"{}\" takes true or false", key);
  return !value.is_none() && value.boolean();
}

std::vector<std::string> patterns_in(Value match) {
  std::vector<std::string> patterns;
  for (const Value one : match.is_sequence() ? match.items() : std::span(&match, 1)) {
    patterns.emplace_back(one.is(Kind::kString) ? one.text() : "");
  }
  if (patterns.empty() || std::ranges::any_of(patterns, &std::string::empty))
    throw Malformed("\"match\" takes a glob or a list of globs");
  return patterns;
}

Dims sections_in(Value value) {
  if (value.is_none()) return {1};
  if (!value.is_sequence() || value.items().empty()) {
    Dims equal(number_in(value, "sections", 1, kMostSections), 1);
    return equal;
  }
  return mapped(value.items(),
                [](const Value item) { return number_in(item, "sections", 1, INT32_MAX); });
}

Rule rule_in(Value object) {
  require_keys(object, {"match", "axis", "sections", "vocabulary", "replicated"});
  Rule rule{.patterns = patterns_in(object.get("match")),
            .cut = {.sections = sections_in(object.get("sections"))},
            .is_vocabulary = flag_in(object, "vocabulary")};
  if (const std::optional<Value> axis = object.find("axis"))
    rule.cut.axis = number_in(*axis, "axis", 0, kMaxRank - 1);
  if (rule.cut.axis.has_value() == flag_in(object, "replicated"))
    throw Malformed(R"(it needs either "axis" or "replicated": true)");
  if (!rule.cut.axis && object.find("sections")) throw Malformed(R"("sections" needs an "axis")");
  if (rule.is_vocabulary && (rule.cut.axis != 0 || rule.cut.sections.size() > 1))
    throw Malformed(R"("vocabulary" needs "axis": 0, and no "sections")");
  return rule;
}

RulesFile parse(Value root) {
  require_keys(root, {"version", "rules", "tensor_ranks", "unmatched"});
  const Value version = root.get("version");
  if (!version.is(Kind::kInteger) || version.integer() != kVersion)
    throw Malformed("\"version\" must be {} for this release", kVersion);
  if (!root.get("rules").is_sequence()) throw Malformed("\"rules\" takes a list");
  RulesFile file;
  if (const std::optional<Value> ranks = root.find("tensor_ranks"))
    file.tensor_ranks = number_in(*ranks, "tensor_ranks", 1, UINT16_MAX);
  for (const Value rule : root.at("rules").items()) {
    try {
      file.rules.push_back(rule_in(rule));
    } catch (const Malformed& problem) {
      throw Malformed("rule {}: {}", file.rules.size() + 1, problem.what());
    }
  }
  return file;
}

Value value_of(const Rule& rule, std::span<const std::string> patterns, Arena& arena) {
  const Value object = arena.dict({{"match", arena.strings(patterns)}});
  if (rule.cut.axis) {
    arena.insert(object, "axis", arena.integer(static_cast<int64_t>(*rule.cut.axis)));
  } else {
    arena.insert(object, "replicated", Arena::boolean(true));
  }
  const Dims& sections = rule.cut.sections;
  if (sections.size() > 1) {
    const bool are_equal = std::ranges::count(sections, sections[0]) == std::ssize(sections);
    arena.insert(object, "sections",
                 are_equal ? arena.integer(std::ssize(sections)) : arena.integers(sections));
  }
  if (rule.is_vocabulary) arena.insert(object, "vocabulary", Arena::boolean(true));
  return object;
}

}  // namespace

RulesFile read_rules_file(const Location& path) {
  const Document document = read_json(path);
  try {
    return parse(document.root);
  } catch (const Malformed& problem) {
    throw usage_error("{}: {}", path, problem.what())
        .with_hint(
            message("`inspect` with {} gives a file to start from", option::kWithRules(true)));
  }
}

std::string rules_file_for(std::span<const Rule> rules, std::span<const std::string> names,
                           std::optional<int64_t> tensor_ranks) {
  Arena arena;
  const Value listed = arena.list();
  std::vector<std::string> unmatched(names.begin(), names.end());
  for (const Rule& rule : rules) {
    std::vector<std::string> used;
    for (const std::string& pattern : rule.patterns) {
      const auto matches = [&](const std::string& name) { return matches_glob(pattern, name); };
      if (std::erase_if(unmatched, matches) > 0) used.push_back(pattern);
    }
    if (!used.empty()) arena.append(listed, value_of(rule, used, arena));
  }
  const Value root = arena.dict({{"version", arena.integer(kVersion)}, {"rules", listed}});
  if (tensor_ranks) arena.insert(root, "tensor_ranks", arena.integer(*tensor_ranks));
  if (!unmatched.empty()) arena.insert(root, "unmatched", arena.strings(unmatched));
  return to_json(root, JsonStyle::kIndented);
}

}  // namespace reshard
