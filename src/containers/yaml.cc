#include "containers/yaml.h"

#include <yaml.h>

#include <charconv>
#include <limits>

#include "base/text.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

constexpr int kDeepestYaml = 200;
constexpr int64_t kLargestYaml = int64_t{16} << 20;

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), number);
  return problem == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// libyaml leaves the meaning of an unquoted scalar to its caller. This follows the core schema,
/// with decimal numbers only.
Value plain_scalar(std::string_view text, Arena& arena) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::string word = lowercase(text);
  if (is_one_of(word, {"", "~", "null"})) return {};
  if (is_one_of(word, {"true", "false"})) return Arena::boolean(word == "true");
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

 private:
  yaml_event_type_t advance() {
    yaml_event_delete(&event_);
    if (yaml_parser_parse(&parser_, &event_) == 0) {
      throw Malformed("not valid YAML at line {}: {}", parser_.problem_mark.line + 1,
                      parser_.problem != nullptr ? parser_.problem : "it cannot be parsed");
    }
    return event_.type;
  }

  /// The node that starts with the current event.
  Value node(int depth) {
    if (depth > kDeepestYaml) throw Malformed("YAML is nested more than {} deep", kDeepestYaml);
    if (event_.type == YAML_ALIAS_EVENT) return anchored(text_of(event_.data.alias.anchor));
    if (event_.type == YAML_SCALAR_EVENT)
      return remember(text_of(event_.data.scalar.anchor), scalar());

    const bool is_mapping = event_.type == YAML_MAPPING_START_EVENT;
    const std::string anchor =
        text_of(is_mapping ? event_.data.mapping_start.anchor : event_.data.sequence_start.anchor);
    std::vector<Value> members;
    while (advance() != (is_mapping ? YAML_MAPPING_END_EVENT : YAML_SEQUENCE_END_EVENT))
      members.push_back(node(depth + 1));
    if (!is_mapping) return remember(anchor, arena_.list(members));
    const Value mapping = arena_.dict();
    arena_.extend(mapping, members);
    return remember(anchor, mapping);
  }

  Value scalar() {
    const auto& scalar = event_.data.scalar;
    const std::string_view text(reinterpret_cast<const char*>(scalar.value), scalar.length);
    return scalar.plain_implicit != 0 ? plain_scalar(text, arena_) : arena_.string(text);
  }

  Value remember(const std::string& anchor, Value value) {
    if (!anchor.empty()) anchors_[anchor] = value;
    return value;
  }

  Value anchored(const std::string& anchor) const {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw Malformed("the alias *{} names no earlier value", anchor);
    return found->second;
  }

  Arena& arena_;
  yaml_parser_t parser_{};
  yaml_event_t event_{};
  std::map<std::string, Value> anchors_;
};

}  // namespace

Document parse_yaml(std::string_view text) {
  const auto arena = std::make_shared<Arena>();
  return {arena, text.empty() ? Value() : Parser(text, *arena).first_document()};
}

Document read_yaml(const Location& path) {
  return reading(path, [&] { return parse_yaml(read_file(path, kLargestYaml)); });
}

}  // namespace reshard
