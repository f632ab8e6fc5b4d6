#include <yaml.h>

#include <cmath>

#include "base/text.h"
#include "containers/yaml.h"

namespace reshard {
namespace {

/// PyYAML takes a number for a float only if it has a point.
std::string yaml_float(double number) {
  if (std::isnan(number)) return ".nan";
  if (std::isinf(number)) return number > 0 ? ".inf" : "-.inf";
  std::string text = formatted("{}", number);
  if (!contains(text, ".")) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

/// Whether a key needs no quotes, since no reader would take it for anything but this text.
bool is_plain_key(std::string_view key) {
  const std::string word = lowercase(key);
  return word.find_first_of("_abcdefghijklmnopqrstuvwxyz") == 0 &&
         !is_one_of(word, {"null", "true", "yes", "on", "false", "no", "off"});
}

class YamlBuilder {
 public:
  YamlBuilder() {
    yaml_document_initialize(&document_, nullptr, nullptr, nullptr, 1, 1);
    yaml_emitter_initialize(&emitter_);
  }
  YamlBuilder(const YamlBuilder&) = delete;
  YamlBuilder& operator=(const YamlBuilder&) = delete;
  ~YamlBuilder() {
    yaml_document_delete(&document_);
    yaml_emitter_delete(&emitter_);
  }

  std::string text_of(Value root) {
    add(root, 0);
    std::string text;
    const auto take = [](void* target, unsigned char* bytes, size_t size) {
      auto& so_far = *static_cast<std::string*>(target);
      so_far.append(bytes, bytes + size);
      return std::ssize(so_far) <= kLargestYaml ? 1 : 0;
    };
    yaml_emitter_set_output(&emitter_, take, &text);
    if (yaml_emitter_dump(&emitter_, &document_) != 0 && yaml_emitter_close(&emitter_) != 0)
      return text;
    if (std::ssize(text) > kLargestYaml)
      throw Malformed("as YAML it would exceed the limit of {}", human_bytes(kLargestYaml));
    throw Malformed("it cannot be written as YAML: {}", emitter_.problem);
  }

 private:
  int add_scalar(std::string_view text, yaml_scalar_style_t style = YAML_PLAIN_SCALAR_STYLE) {
    const std::string valid = valid_utf8(text);
    return yaml_document_add_scalar(&document_, nullptr,
                                    reinterpret_cast<const yaml_char_t*>(valid.c_str()),
                                    static_cast<int>(valid.size()), style);
  }

  int add(Value value, int depth) {
    if (depth > kDeepestYaml) throw Malformed("YAML is nested more than {} deep", kDeepestYaml);
    if (++values_ > kMostYamlValues)
      throw Malformed("as YAML it would exceed the limit of {} values", kMostYamlValues);
    if (value.is_none()) return add_scalar("null");
    if (value.is(Value::Kind::kBool)) return add_scalar(value.boolean() ? "true" : "false");
    if (value.is(Value::Kind::kInteger)) return add_scalar(std::to_string(value.integer()));
    if (value.is(Value::Kind::kFloat)) return add_scalar(yaml_float(value.real()));
    if (value.is(Value::Kind::kString))
      return add_scalar(value.text(), YAML_SINGLE_QUOTED_SCALAR_STYLE);
    if (value.is_sequence()) {
      const int list = yaml_document_add_sequence(&document_, nullptr, YAML_ANY_SEQUENCE_STYLE);
      for (const Value item : value.items())
        yaml_document_append_sequence_item(&document_, list, add(item, depth + 1));
      return list;
    }
    const int dict = yaml_document_add_mapping(&document_, nullptr, YAML_ANY_MAPPING_STYLE);
    for (const auto& [key, item] : value.pairs()) {
      const bool is_plain = key.is(Value::Kind::kString) && is_plain_key(key.text());
      const int name = is_plain ? add_scalar(key.text()) : add(key, depth + 1);
      yaml_document_append_mapping_pair(&document_, dict, name, add(item, depth + 1));
    }
    return dict;
  }

  yaml_document_t document_{};
  yaml_emitter_t emitter_{};
  int64_t values_ = 0;
};

}  // namespace

std::string to_yaml(Value value) { return YamlBuilder().text_of(value); }

}  // namespace reshard
