#include "formats/hf/config.h"

#include "containers/json.h"
#include "models/transformers/model.h"
#include "storage/input_file.h"
#include "transforms/side_files.h"

namespace reshard {

ModelConfig::ModelConfig(Location path) : path_(std::move(path)) {
  original_ = root_ = arena_->retain(Settings::from_json(path_).document());
}

Value ModelConfig::with_setting(Value config, std::string_view path, Value value) {
  const size_t dot = path.find('.');
  if (dot == std::string_view::npos) return arena_->with(config, path, value);
  const std::string_view section = path.substr(0, dot);
  return arena_->with(config, section,
                      with_setting(config.get(section), path.substr(dot + 1), value));
}

void ModelConfig::untie(std::string_view section) {
  root_ = with_setting(root_, formatted("{}tie_word_embeddings", section), Arena::boolean(false));
  // Many multimodal models also tie their head if their language model's config says so.
  const std::string of_text = formatted("{}text_config.tie_word_embeddings", section);
  if (is_truthy(transformers::setting_at(root_, of_text)))
    root_ = with_setting(root_, of_text, Arena::boolean(false));
}

void ModelConfig::set_class(std::string_view name) {
  root_ = arena_->with(root_, "architectures", arena_->list({arena_->string(name)}));
}

bool ModelConfig::set_labels(int64_t count) {
  constexpr int64_t kDefaultLabels = 2;
  const Value names = root_.get("id2label");
  const int64_t stated =
      settings()
          .count("num_labels")
          .value_or(names.is_mapping() ? std::ssize(names.pairs()) : kDefaultLabels);
  if (stated == count) return false;
  const Value by_number = arena_->dict();
  const Value by_name = arena_->dict();
  for (int64_t label = 0; label < count; ++label) {
    arena_->insert(by_number, std::to_string(label), arena_->string(formatted("LABEL_{}", label)));
    arena_->insert(by_name, formatted("LABEL_{}", label), arena_->integer(label));
  }
  // transformers works out the kind of problem anew, and refuses one that the count rules out.
  root_ = arena_->without(arena_->without(root_, "num_labels"), "problem_type");
  root_ = arena_->with(root_, "id2label", by_number);
  root_ = arena_->with(root_, "label2id", by_name);
  return true;
}

bool ModelConfig::set_vocabulary(int64_t old_size, int64_t new_size) {
  const Value before = root_;
  const std::string_view main =
      root_.get("text_config").is_mapping() ? "text_config.vocab_size" : "vocab_size";
  for (const std::string_view path :
       {"vocab_size", "decoder_vocab_size", "text_config.vocab_size"}) {
    const Value size = transformers::setting_at(root_, path);
    const auto is = [&](int64_t number) {
      return size.is(Value::Kind::kInteger) && size.integer() == number;
    };
    if (path == main ? !is(new_size) : is(old_size))
      root_ = with_setting(root_, path, arena_->integer(new_size));
  }
  return root_.identity() != before.identity();
}

void ModelConfig::set_dtype(DType dtype) { root_ = with_dtype(root_, name_of(dtype), true); }

/// transformers 5 reads "dtype", and transformers 4 reads "torch_dtype".
Value ModelConfig::with_dtype(Value config, std::string_view dtype, bool is_root) {
  Value result = config;
  for (const auto& [key, value] : config.pairs()) {
    if (value.is_mapping() && key.text().ends_with("config") &&
        !key.is_string("quantization_config")) {
      result = arena_->with(result, key.text(), with_dtype(value, dtype, false));
    }
  }
  const Value current = config.get("dtype");
  const Value former = config.get("torch_dtype");
  const auto is_wrong = [&](Value stated) { return !stated.is_none() && !stated.is_string(dtype); };
  if (is_wrong(current) || is_wrong(former) || (is_root && current.is_none() && former.is_none())) {
    result = arena_->with(result, "dtype", arena_->string(dtype));
    result = arena_->with(result, "torch_dtype", arena_->string(dtype));
  }
  return result;
}

void ModelConfig::restore_class_names() {
  constexpr std::string_view kAdded = "FSDP";
  const Value names = root_.get("architectures");
  if (!names.is_sequence()) return;
  const Value restored = arena_->list();
  for (const Value name : names.items()) {
    const bool is_renamed = name.is(Value::Kind::kString) && name.text().starts_with(kAdded);
    arena_->append(restored, is_renamed ? arena_->string(name.text().substr(kAdded.size())) : name);
  }
  root_ = arena_->with(root_, "architectures", restored);
}

Output ModelConfig::output() const {
  std::string json = to_json(root_, JsonStyle::kIndented);
  if (path_.empty()) return Output::of_text(name_, std::move(json));
  // Python's json refuses a byte-order mark.
  const bool is_plain = read_file(path_, INT64_MAX).starts_with('{');
  if (is_plain && json == to_json(original_, JsonStyle::kIndented)) return copy_of(path_);
  return edited_copy_of(path_, std::move(json));
}

}  // namespace reshard
