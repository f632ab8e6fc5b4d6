#include "containers/yaml.h"

#include <yaml.h>

#include <charconv>
#include <limits>

#include "base/text.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), number);
  return problem == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// libyaml leaves the meaning of an unquoted scalar to its caller. This follows the core schema,
/// with decimal numbers only, and adds the truth values of PyYAML, with which the frameworks read.
Value plain_scalar(std::string_view text, Arena& arena) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::string word = lowercase(text);
  if (is_one_of(word, {"", "~", "null"})) return {};
  if (is_one_of(word, {"true", "yes", "on"})) return Arena::boolean(true);
  if (is_one_of(word, {"false", "no", "off"})) return Arena::boolean(false);
  if (is_one_of(word, {".inf", "-.inf"}))
    return arena.real(word == ".inf" ? kInfinity : -kInfinity);
  if (word == ".nan") return arena.real(std::numeric_limits<double>::quiet_NaN());
  if (word.find_first_not_of("0123456789+-.e") == std::string::npos) {
    if (const auto integer = parse_number<int64_t>(word)) return arena.integer(*integer);
    if (const auto real = parse_number<double>(word)) return arena.real(*real);
  }
  return arena.string(text);
}

std::string text_of(const yaml_char_t* characters) {
  return characters != nullptr ? reinterpret_cast<const char*>(characters) : "";
}

/// Makes a dict of keys and values, given in turn, as PyYAML does. Of equal keys the last counts,
/// and the key "<<" adds the fields of other mappings unless this one has them too.
Value mapping_of(std::span<const Value> members, Arena& arena) {
  std::vector<Value> kept;
  std::map<std::string_view, size_t> places;
  const auto add = [&](Value key, Value value, bool replaces) {
    if (key.is(Value::Kind::kString)) {
      const auto [place, is_new] = places.emplace(key.text(), kept.size() + 1);
      if (!is_new && replaces) kept[place->second] = value;
      if (!is_new) return;
    }
    kept.insert(kept.end(), {key, value});
  };
  for (size_t i = 0; i + 1 < members.size(); i += 2) {
    const Value value = members[i + 1];
    if (!members[i].is_string("<<")) {
      add(members[i], value, /*replaces=*/true);
      continue;
    }
    for (const Value other : value.is_sequence() ? value.items() : std::span(&value, 1)) {
      for (const Pair& pair : other.pairs()) add(pair.key, pair.value, /*replaces=*/false);
    }
  }
  const Value mapping = arena.dict();
  arena.extend(mapping, kept);
  return mapping;
}

/// Builds values from libyaml's events. Its own loader has no limit on the depth.
class Parser {
 public:
  Parser(std::string_view text, Arena& arena) : arena_(arena) {
    if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
    yaml_parser_set_input_string(&parser_, reinterpret_cast<const yaml_char_t*>(text.data()),
                                 text.size());
  }
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;
  ~Parser() {
    yaml_event_delete(&event_);
    yaml_parser_delete(&parser_);
  }

  Value first_document() {
    advance();  // To the start of the stream.
    if (advance() != YAML_DOCUMENT_START_EVENT) return {};
    advance();
    return node(0);
  }

  /// Whether the text starts with a %TAG directive. Nothing else can be asked of the parser then.
  bool declares_tags() {
    yaml_token_type_t type = YAML_STREAM_START_TOKEN;
    while (type == YAML_STREAM_START_TOKEN || type == YAML_VERSION_DIRECTIVE_TOKEN) {
      yaml_token_t token{};
      if (yaml_parser_scan(&parser_, &token) == 0) throw syntax_error();
      type = token.type;
      yaml_token_delete(&token);
    }
    return type == YAML_TAG_DIRECTIVE_TOKEN;
  }

 private:
  /// How much a value holds, if each alias in it counts as a copy.
  struct Weight {
    int64_t values = 0;
    int64_t text_bytes = 0;
  };
  struct Anchored {
    Value value;
    Weight weight;
  };

  yaml_event_type_t advance() {
    yaml_event_delete(&event_);
    if (yaml_parser_parse(&parser_, &event_) == 0) throw syntax_error();
    return event_.type;
  }

  Malformed syntax_error() const {
    const char* problem = parser_.problem != nullptr ? parser_.problem : "it cannot be parsed";
    if (parser_.error == YAML_READER_ERROR)
      return Malformed("not text in UTF-8 or UTF-16 at byte {}: {}", parser_.problem_offset,
                       problem);
    // libyaml calls a tab only "a character", and no editor shows it.
    const bool is_at_tab = parser_.error == YAML_SCANNER_ERROR && parser_.unread > 0 &&
                           *parser_.buffer.pointer == '\t';
    return Malformed("not valid YAML at line {}: {}", parser_.problem_mark.line + 1,
                     is_at_tab ? "it has a tab where YAML takes only spaces" : problem);
  }

  /// The node that starts with the current event.
  Value node(int depth) {
    if (depth > kDeepestYaml) throw Malformed("YAML is nested more than {} deep", kDeepestYaml);
    if (event_.type == YAML_ALIAS_EVENT) return anchored(text_of(event_.data.alias.anchor));
    const bool is_scalar = event_.type == YAML_SCALAR_EVENT;
    const bool is_mapping = event_.type == YAML_MAPPING_START_EVENT;
    const std::string anchor = text_of(is_scalar    ? event_.data.scalar.anchor
                                       : is_mapping ? event_.data.mapping_start.anchor
                                                    : event_.data.sequence_start.anchor);
    const Weight before = total_;
    count({.values = 1});
    const Value value = is_scalar ? scalar() : collection(is_mapping, depth);
    if (!anchor.empty())
      anchors_[anchor] = {value,
                          {total_.values - before.values, total_.text_bytes - before.text_bytes}};
    return value;
  }

  Value collection(bool is_mapping, int depth) {
    std::vector<Value> members;
    while (advance() != (is_mapping ? YAML_MAPPING_END_EVENT : YAML_SEQUENCE_END_EVENT))
      members.push_back(node(depth + 1));
    return is_mapping ? mapping_of(members, arena_) : arena_.list(members);
  }

  Value scalar() {
    const auto& scalar = event_.data.scalar;
    const std::string_view text(reinterpret_cast<const char*>(scalar.value), scalar.length);
    count({.text_bytes = std::ssize(text)});
    return scalar.plain_implicit != 0 ? plain_scalar(text, arena_) : arena_.string(text);
  }

  Value anchored(const std::string& anchor) {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw Malformed("the alias *{} names no earlier value", anchor);
    count(found->second.weight);
    return found->second.value;
  }

  void count(const Weight& weight) {
    total_ = {total_.values + weight.values, total_.text_bytes + weight.text_bytes};
    if (total_.values > kMostYamlValues)
      throw Malformed("with its aliases, it has more than the limit of {} values", kMostYamlValues);
    if (total_.text_bytes > kLargestYaml) {
      throw Malformed("with its aliases, it has more than the limit of {} of text",
                      human_bytes(kLargestYaml));
    }
  }

  Arena& arena_;
  yaml_parser_t parser_{};
  yaml_event_t event_{};
  std::map<std::string, Anchored> anchors_;
  Weight total_;
};

}  // namespace

Document parse_yaml(std::string_view text) {
  const auto arena = std::make_shared<Arena>();
  if (text.empty()) return {arena, Value()};
  // libyaml takes quadratic time over these directives, and no framework writes any.
  if (Parser(text, *arena).declares_tags()) throw Malformed("a %TAG directive is not read");
  return {arena, Parser(text, *arena).first_document()};
}

Document read_yaml(const Location& path) {
  return reading(path, [&] { return parse_yaml(read_file(path, kLargestYaml)); });
}

}  // namespace reshard
