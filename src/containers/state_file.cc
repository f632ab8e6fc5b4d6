#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "containers/dcp/items.h"
#include "containers/stored_files.h"
#include "containers/torch/load.h"
#include "containers/torch/rank_files.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

constexpr int64_t kSniffedBytes = 512;
constexpr size_t kTarMagicAt = 257;

/// Whether some chunk starts off the origin. DCP records origins in files of whole tensors too.
bool holds_chunks(const SourcePtr& source) {
  return std::ranges::any_of(read_safetensors_chunks(source), [](const auto& chunk) {
    return !std::ranges::all_of(chunk.second.origin, std::logical_not());
  });
}

StateFile read_whole_tensors(const SourcePtr& source) {
  SafetensorsFile file = read_safetensors(source);
  if (file.metadata.contains(kShardingInfoKey) && holds_chunks(source)) {
    throw unsupported("{}: it holds one rank's chunks, not whole tensors", source->name())
        .with_hint("put it beside the other ranks' files, all under the names that DCP gave them");
  }
  // safetensors' save_model stores a tied weight once, and records {dropped name: kept name}.
  std::unordered_map<std::string, Tensor> stored;
  for (const auto& [name, tensor] : file.tensors) stored.emplace(name, tensor);
  SafetensorsMetadata metadata;
  for (const auto& [key, text] : file.metadata) {
    if (contains(key, ".") && stored.contains(text) && !stored.contains(key)) {
      file.tensors.push_back({key, stored.at(text)});
    } else if (!key.starts_with("DCP_") && (key != "format" || text != "pt")) {
      metadata.emplace(key, text);
    }
  }
  return {"safetensors", state_dict_of(file.tensors), std::move(metadata)};
}

std::string_view guess_at(std::string_view head) {
  if (head.empty()) return "it is empty";
  if (head.find_first_not_of('\0') == std::string_view::npos) return "it starts with zeros";
  if (head.size() > kTarMagicAt && head.substr(kTarMagicAt).starts_with("ustar")) {
    return "it is a tar archive";
  }
  if (head.starts_with("\x1F\x8B")) return "it is compressed with gzip";
  if (head.starts_with("GGUF")) return "it is a GGUF file";
  if (head.starts_with('\x80'))
    return "it is a plain pickle, which torch.load does not take either";
  if (trimmed(head).starts_with('<')) return "it is a web page, perhaps from a failed download";
  return "its first bytes are those of neither";
}

}  // namespace

StateFile read_state_file(const Location& path) {
  const SourcePtr file = open_file(path);
  const std::string head = file->read(0, std::min(kSniffedBytes, file->size_bytes()));
  if (starts_like_safetensors(head)) return read_whole_tensors(file);
  if (starts_like_torch_save(head)) return {"torch", RankFiles(path).join_all()};
  throw damaged("{}: not a torch.save or safetensors file: {}", path, guess_at(head));
}

}  // namespace reshard
