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
      static_cast<std::string*>(target)->append(bytes, bytes + size);
      return 1;
    };
    yaml_emitter_set_output(&emitter_, take, &text);
    if (yaml_emitter_dump(&emitter_, &document_) == 0 || yaml_emitter_close(&emitter_) == 0)
      throw Malformed("it cannot be written as YAML: {}", emitter_.problem);
    return text;
  }

 private:
  int add_scalar(std::string_view text, yaml_scalar_style_t style = YAML_PLAIN_SCALAR_STYLE) {
    const std::string valid = valid_utf8(text);
    return yaml_document_add_scalar(&document_, nullptr,
                                    reinterpret_cast<const yaml_char_t*>(valid.c_str()),
                                    static_cast<int>(valid.size()), style);
  }

  int add(Value value, int depth) {
    // A few aliases can stand for very many values.
    constexpr int kDeepest = 64;
    constexpr int64_t kMostValues = 1 << 20;
    if (depth > kDeepest || ++values_ > kMostValues) throw Malformed("it is too large for YAML");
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
      const int name = key.is(Value::Kind::kString) ? add_scalar(key.text()) : add(key, depth + 1);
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
