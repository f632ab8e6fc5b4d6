#include "models/transformers/config_edits.h"

#include "models/transformers/model.h"

namespace reshard::transformers {
namespace {

/// A copy of `config` in which the setting at a dotted path has `value`.
Value with_setting(Arena& arena, Value config, std::string_view path, Value value) {
  const size_t dot = path.find('.');
  if (dot == std::string_view::npos) return arena.with(config, path, value);
  const std::string_view section = path.substr(0, dot);
  return arena.with(config, section,
                    with_setting(arena, config.get(section), path.substr(dot + 1), value));
}

}  // namespace

Value with_untied_head(Arena& arena, Value config, std::string_view section,
                       std::string_view where) {
  const auto setting = [&](std::string_view key) {
    return setting_at(config, formatted("{}{}", section, key));
  };
  // T5 scales its last states only if it is tied, unless its config says so separately.
  const Value is_tied = setting("tie_word_embeddings");
  if (!setting("relative_attention_num_buckets").is_none() && !setting("d_kv").is_none() &&
      setting("scale_decoder_outputs").is_none() && (is_tied.is_none() || is_truthy(is_tied))) {
    throw unsupported(
        "{}: the head differs from the embedding, and untying it would change what T5 computes",
        where)
        .with_hint("set tie_word_embeddings in config.json to what the run had");
  }
  const auto untie = [&](std::string_view key) {
    config = with_setting(arena, config, formatted("{}{}", section, key), Arena::boolean(false));
  };
  untie("tie_word_embeddings");
  // Many multimodal models also tie their head if their language model's config says so.
  if (is_truthy(setting("text_config.tie_word_embeddings")))
    untie("text_config.tie_word_embeddings");
  return config;
}

Value with_vocabulary(Arena& arena, Value config, int64_t old_size, int64_t new_size) {
  const std::string_view main =
      config.get("text_config").is_mapping() ? "text_config.vocab_size" : "vocab_size";
  for (const std::string_view path :
       {"vocab_size", "decoder_vocab_size", "text_config.vocab_size"}) {
    const Value size = setting_at(config, path);
    const auto is = [&](int64_t number) {
      return size.is(Value::Kind::kInteger) && size.integer() == number;
    };
    if (path == main ? !is(new_size) : is(old_size))
      config = with_setting(arena, config, path, arena.integer(new_size));
  }
  return config;
}

}  // namespace reshard::transformers
