// libFuzzer's entry to the parsers. FUZZ_TARGET picks one. Only an Error may come out of them.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "containers/dcp/metadata.h"
#include "containers/held_pieces.h"
#include "containers/pickle/pickle.h"
#include "containers/safetensors.h"
#include "containers/stored_files.h"
#include "containers/torch/load.h"
#include "containers/torch/rebuild.h"
#include "containers/torch/shards.h"
#include "containers/torch/tree.h"
#include "containers/yaml.h"
#include "containers/zip/reader.h"
#include "engine/read/gather.h"
#include "models/rules/file.h"
#include "storage/local_store.h"

namespace reshard {
namespace {

constexpr int64_t kMostBytesRead = 1 << 16;

Location as_file(std::string_view bytes) {
  static const int file = memfd_create("input", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, bytes.data(), bytes.size(), 0) < 0) std::abort();
  return make_context()->locate(formatted("/proc/self/fd/{}", file));
}

void read_start_of(const Tensor& tensor) {
  if (tensor.problem() != nullptr) return;
  const int64_t count = std::min(tensor.numel(), kMostBytesRead / width_of(tensor.dtype()));
  std::string bytes(count * width_of(tensor.dtype()), '\0');
  ChecksumTracker tracker;
  Gatherer(&tracker, 4096).gather_range(tensor, 0, count, bytes.data());
}

/// Without the zip around it, whose CRC would turn nearly every change away.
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

void fuzz_metadata(std::string_view bytes) {
  const DcpMetadata metadata = read_dcp_metadata(as_file(bytes));
  const std::vector<Location> files(metadata.files.size());
  for (const DcpMetadata::Entry& entry : metadata.entries) {
    if (!entry.dtype) continue;
    std::vector<HeldPiece> pieces;
    pieces.reserve(entry.chunks.size());
    for (size_t i = 0; i < entry.chunks.size(); ++i) {
      const auto [box, place] = entry.chunks[i];
      pieces.push_back({place.file, {box.origin, Tensor::zeros(*entry.dtype, box.shape)}});
    }
    read_start_of(join_pieces(*entry.dtype, entry.shape, std::move(pieces), files, true));
  }
}

void fuzz_rules(std::string_view bytes) {
  const RulesFile file = read_rules_file(as_file(bytes));
  const std::vector<std::string> names{"decoder.layers.0.mlp.linear_fc1.weight", "bias"};
  rules_file_for(file.rules, names, file.tensor_ranks);
  const Tensor whole = Tensor::zeros(DType::kFloat32, {24, 12});
  for (const Rule& rule : file.rules) {
    if (!rule.cut.axis || rule.cut.most_parts(whole.shape()) % 2 != 0) continue;
    const std::array parts{rule.cut.part_of(whole, 0, 2), rule.cut.part_of(whole, 1, 2)};
    if (!rule.cut.join(parts).has_type_of(whole)) std::abort();
  }
}

void fuzz(std::string_view bytes) {
  static const std::map<std::string_view, void (*)(std::string_view)> targets{
      {"pickle", fuzz_pickle},
      {"zip", fuzz_zip},
      {"safetensors", fuzz_safetensors},
      {"metadata", fuzz_metadata},
      {"rules", fuzz_rules},
      {"yaml", [](std::string_view text) { parse_yaml(text); }}};
  static const char* const name = std::getenv("FUZZ_TARGET");
  try {
    reading("input", [&] { targets.at(name != nullptr ? name : "")(bytes); });
  } catch (const Error&) {
    return;
  }
}

}  // namespace
}  // namespace reshard

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  reshard::fuzz({bytes, size});
  return 0;
}
