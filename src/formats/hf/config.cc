#include "formats/hf/config.h"

#include "containers/json.h"
#include "models/transformers/config_edits.h"
#include "storage/input_file.h"
#include "transforms/side_files.h"

namespace reshard {

ModelConfig::ModelConfig(Location path) : path_(std::move(path)) {
  original_ = root_ = arena_->retain(Settings::from_json(path_).document());
}

void ModelConfig::untie(std::string_view section) {
  root_ = transformers::with_untied_head(*arena_, root_, section,
                                         path_.empty() ? name_ : path_.string());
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
  root_ = transformers::with_vocabulary(*arena_, root_, old_size, new_size);
  return root_.identity() != before.identity();
}

void ModelConfig::set_dtype(DType dtype) { root_ = with_dtype(root_, name_of(dtype), true); }

/// transformers 5 reads "dtype", and transformers 4 reads "torch_dtype".
Value ModelConfig::with_dtype(Value config, std::string_view dtype, bool is_root) {
  Value result = arena_->dict();
  for (const auto& [key, value] : config.pairs()) {
    const bool is_section = value.is_mapping() && key.text().ends_with("config") &&
                            !key.is_string("quantization_config");
    arena_->insert(result, key, is_section ? with_dtype(value, dtype, false) : value);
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
