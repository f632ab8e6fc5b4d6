// config.json, brought into line with the weights that go beside it.
#pragma once

#include "core/plan.h"
#include "state/settings.h"

namespace reshard {

class ModelConfig {
 public:
  explicit ModelConfig(Location path);
  /// Takes a generated config. `original` is the file that it was made from, and may be empty.
  ModelConfig(const Document& generated, Location original, std::string name = "config.json")
      : path_(std::move(original)), name_(std::move(name)), root_(arena_->retain(generated)) {}

  Value root() const { return root_; }
  Settings settings() const { return {{arena_, root_}, path_.empty() ? name_ : path_.string()}; }

  /// Records the weights' dtype. transformers casts them to the config's dtype when it loads.
  void set_dtype(DType dtype);
  /// Sets `tie_word_embeddings` to false. `section` is a path that ends in a dot, or is empty.
  void untie(std::string_view section);
  void set_class(std::string_view name);
  /// Gives a head this many labels. Returns false, and keeps their names, if it already has as
  /// many.
  bool set_labels(int64_t count);
  /// Sets the language model's `vocab_size`, and its copies that are `old_size`. Returns whether
  /// the config has changed.
  bool set_vocabulary(int64_t old_size, int64_t new_size);
  /// Takes "FSDP" off the class names. FSDP2 renames a model's class, and save_pretrained then
  /// records a class that does not exist.
  void restore_class_names();

  /// The config as an output. It is a copy of the original file if nothing has changed.
  Output output() const;

 private:
  Value with_dtype(Value config, std::string_view dtype, bool is_root);

  Location path_;
  /// The name to write it under if it has no original.
  std::string name_;
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  Value original_;
  Value root_;
};

}  // namespace reshard
