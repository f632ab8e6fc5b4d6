#pragma once

#include "reshard/reshard.h"
#include "support/memory_store.h"

namespace reshard {

/// A store that has a Llama of two layers as a Hugging Face folder, at "mem://llama".
class TinyLlama {
 public:
  static constexpr const char* kPath = "mem://llama";

  explicit TinyLlama(Store::Abilities abilities = {});

  MemoryStore& store() const { return *store_; }
  JobSettings settings() const { return {.threads = 2, .stores = {{"mem", store_}}}; }

 private:
  std::shared_ptr<MemoryStore> store_;
};

/// Options that cut the model for several ranks, as far as the format has any.
ConvertOptions sharded_as(Format format);

}  // namespace reshard
