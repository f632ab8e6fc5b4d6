// Fuzzes the files that hold tensors.
#include "containers/pickle/pickle.h"
#include "containers/safetensors.h"
#include "containers/stored_files.h"
#include "containers/torch/load.h"
#include "containers/torch/rebuild.h"
#include "containers/torch/shards.h"
#include "containers/torch/tree.h"
#include "containers/zip/reader.h"
#include "fuzz/targets.h"

namespace reshard {
namespace {

/// Takes a pickle without the zip around it, whose CRC would turn nearly every change away.
void fuzz_pickle(std::string_view bytes) {
  static const SourcePtr zeros = memory_source(std::string(kMostBytesRead, '\0'));
  Arena arena;
  StorageTable storages(arena);
  const Value root = unpickle(bytes, arena, std::ref(storages));
  for (const auto& [key, wanted] : storages.by_key())
    StorageTable::attach(wanted, range_of(zeros, 0, wanted.size_bytes, key));
  TensorRebuilder rebuilder("input");
  for (const TreeLeaf& leaf : flatten_tree(root)) {
    if (!is_tensor_call(leaf.value)) continue;
    if (const auto wrapper = wrapper_of(leaf.value)) local_shards(*wrapper, rebuilder, "");
    read_start_of(rebuilder.rebuild(leaf.value, ""));
  }
  pickle(root, [](const Storage&) { return Value(); });
}

void fuzz_zip(std::string_view bytes) {
  if (bytes.starts_with("PK")) {
    const ZipReader archive(borrowed_source(bytes));
    for (const ZipRecord& record : archive.records()) {
      archive.open(record)->read(0, std::min(record.size_bytes, kMostBytesRead));
    }
  }
  for (const Leaf& leaf : read_state_file(as_file(bytes)).leaves) {
    if (leaf.tensor() != nullptr) read_start_of(*leaf.tensor());
  }
}

void fuzz_safetensors(std::string_view bytes) {
  for (const auto& [name, tensor] : read_safetensors(borrowed_source(bytes)).tensors)
    read_start_of(tensor);
  read_state_file(as_file(bytes));
}

}  // namespace

void fuzz_tensor_file(std::string_view bytes) {
  if (starts_like_torch_save(bytes)) return fuzz_zip(bytes);
  if (starts_like_safetensors(bytes)) return fuzz_safetensors(bytes);
  fuzz_pickle(bytes);
}

}  // namespace reshard
