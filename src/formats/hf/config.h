// config.json, brought into line with the weights that go beside it.
#pragma once

#include "core/plan.h"
#include "state/settings.h"

namespace reshard {

class ModelConfig {
 public:
  explicit ModelConfig(Location path);
  /// Takes a generated config. `original` is the file that it was made from, and may be empty.
  ModelConfig(const Document& generated, Location original)
      : path_(std::move(original)), root_(arena_->retain(generated)) {}

  Value root() const { return root_; }
  Settings settings() const { return {{arena_, root_}, path_.filename()}; }

  /// Records the weights' dtype. transformers casts them to the config's dtype when it loads.
  void set_dtype(DType dtype);
  void untie_head() { root_ = arena_->with(root_, "tie_word_embeddings", Arena::boolean(false)); }
  /// Takes "FSDP" off the class names. FSDP2 renames a model's class, and save_pretrained then
  /// records a class that does not exist.
  void restore_class_names();

  /// The config as an output. It is a copy of the original file if nothing has changed.
  Output output() const;

 private:
  Value with_dtype(Value config, std::string_view dtype, bool is_root);

  Location path_;
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  Value original_;
  Value root_;
};

}  // namespace reshard
