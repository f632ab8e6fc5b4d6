#include "containers/dcp/safetensors_shards.h"

#include <unordered_map>

#include "containers/dcp/items.h"
#include "containers/held_pieces.h"
#include "core/text.h"
#include "engine/input_file.h"

namespace reshard {
namespace {

Origin find_shards(const fs::path& folder, const std::vector<std::string>& names) {
  constexpr int64_t kMostFiles = int64_t{1} << 20;
  Origin origin;
  std::optional<int64_t> groups;
  for (const std::string& name : names) {
    const auto numbers = match_numbered(kSafetensorsShardPattern, name);
    if (!numbers) continue;
    if (groups.value_or((*numbers)[2]) != (*numbers)[2] ||
        (*numbers)[2] > kMostFiles / std::max<int64_t>((*numbers)[0], 1)) {
      throw damaged("{}: its numbers do not fit those of the other shards",
                    (folder / name).string())
          .with_hint(kMixedHint);
    }
    origin.ranks = std::max(origin.ranks, (*numbers)[0]);
    groups = (*numbers)[2];
  }
  for (int64_t rank = 1; rank <= origin.ranks; ++rank) {
    for (int64_t group = 1; group <= groups; ++group) {
      origin.files.push_back(folder / formatted("shard-{:05}-model-{:05}-of-{:05}.safetensors",
                                                rank, group, groups.value_or(0)));
    }
  }
  require_files(origin.files, folder.string());
  return origin;
}

/// No file records the full shape: it is as far as the chunks reach.
Tensor join(std::vector<HeldPiece> pieces, std::span<const fs::path> files) {
  const Tensor first = pieces[0].piece.tensor;
  Dims shape(first.rank(), 0);
  for (const auto& [file, piece] : pieces) {
    if (piece.origin.size() != shape.size() || piece.tensor.rank() != shape.size()) {
      throw Malformed("its chunk in {} has another rank", files[file].filename().string());
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] =
          std::max(shape[axis], checked_add(piece.origin[axis], piece.tensor.shape()[axis]));
    }
  }
  return join_pieces(first.dtype(), shape, std::move(pieces), files, /*copies_must_match=*/true);
}

}  // namespace

DcpContents read_safetensors_shards(const fs::path& folder, const std::vector<std::string>& names) {
  DcpContents contents{.origin = find_shards(folder, names)};
  const std::vector<fs::path>& files = contents.origin.files;
  std::vector<std::string> order;
  std::unordered_map<std::string, std::vector<HeldPiece>> pieces;
  for (size_t file = 0; file < files.size(); ++file) {
    for (auto& [name, piece] : read_safetensors_chunks(open_file(files[file]))) {
      if (!pieces.contains(name)) order.push_back(name);
      pieces[name].push_back({file, std::move(piece)});
    }
  }
  for (const std::string& name : order) {
    contents.leaves.push_back({{{name}}, reading(formatted("{}: '{}'", folder.string(), name), [&] {
                                 return join(std::move(pieces.at(name)), files);
                               })});
  }
  contents.notes.push_back(formatted(
      "found the files of {}; this format does not record how many there were, so check that",
      counted(contents.origin.ranks, "rank")));
  return contents;
}

}  // namespace reshard
