// Reads the variant of DCP that has only safetensors files.
#include <algorithm>
#include <unordered_map>

#include "base/prefetcher.h"
#include "base/text.h"
#include "containers/dcp/items.h"
#include "containers/dcp/read.h"
#include "containers/held_pieces.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

/// The names that there would be if every rank had something for every group, by group.
std::vector<std::vector<Location>> possible_files(const Location& folder,
                                                  const std::vector<std::string>& names) {
  constexpr int64_t kMostFiles = int64_t{1} << 20;
  int64_t ranks = 1;
  int64_t groups = 0;
  for (const std::string& name : names) {
    const auto numbers = match_numbered(kSafetensorsShardPattern, name);
    if (!numbers) continue;
    ranks = std::max(ranks, (*numbers)[0]);
    if (groups == 0) groups = (*numbers)[2];
    const bool is_in_range = (*numbers)[0] >= 1 && (*numbers)[1] >= 1 && (*numbers)[1] <= groups;
    if (groups != (*numbers)[2] || !is_in_range || groups > kMostFiles / ranks) {
      throw damaged("{}: its numbers do not fit those of the other shards", folder / name)
          .with_cause(Cause::kMixedSaves);
    }
  }
  std::vector<std::vector<Location>> files(groups);
  for (int64_t group = 1; group <= groups; ++group) {
    for (int64_t rank = 1; rank <= ranks; ++rank) {
      files[group - 1].push_back(
          folder / formatted("shard-{:05}-model-{:05}-of-{:05}.safetensors", rank, group, groups));
    }
  }
  return files;
}

/// Whether a group may rightly lack some ranks' files. A rank writes no file for a group in which
/// it has nothing. Each rank has a chunk of every parameter, so such a group holds only buffers.
bool may_lack_ranks(std::span<const Location> group) {
  bool has_any = false;
  for (const Location& file : group) {
    if (!is_file(file)) continue;
    has_any = true;
    for (const auto& [name, piece] : read_safetensors_chunks(open_file(file))) {
      if (ends_in_component(name, "weight") || ends_in_component(name, "bias") ||
          !std::ranges::all_of(piece.origin, std::logical_not())) {
        return false;
      }
    }
  }
  return has_any;
}

Origin find_shards(const Location& folder, const std::vector<std::string>& names) {
  const std::vector<std::vector<Location>> groups = possible_files(folder, names);
  Origin origin{.ranks = std::ssize(groups.front())};
  for (std::vector<Location> group : groups) {
    if (groups.size() > 1 && !std::ranges::all_of(group, is_present) && may_lack_ranks(group)) {
      std::erase_if(group, std::not_fn(is_present));
    }
    append(origin.files, std::move(group));
  }
  require_files(origin.files, folder.string());
  return origin;
}

/// Whether a tensor's chunks show that there was no further rank. torch.chunk gives each of W ranks
/// ceil(n / W) rows until they run out. So a short last chunk tells n, and n may then tell W.
bool proves_all_ranks(std::span<const HeldPiece> pieces, int64_t ranks) {
  if (std::ssize(pieces) != ranks || pieces[0].piece.tensor.rank() == 0) return false;
  const int64_t share = pieces[0].piece.tensor.shape()[0];
  int64_t rows = 0;
  for (const auto& [file, piece] : pieces) {
    if (piece.tensor.rank() == 0 || piece.origin.empty()) return false;
    const int64_t own = piece.tensor.shape()[0];
    if (own > share || (own > 0 && piece.origin[0] != rows)) return false;
    rows = checked_add(rows, own);
  }
  return pieces.back().piece.tensor.shape()[0] < share && divide_up(rows, ranks + 1) < share;
}

/// Joins a tensor's chunks. No file records the full shape, so it is as far as the chunks reach.
Tensor join(std::vector<HeldPiece> pieces, std::span<const Location> files) {
  const Tensor first = pieces[0].piece.tensor;
  Dims shape(first.rank(), 0);
  for (const auto& [file, piece] : pieces) {
    if (piece.origin.size() != shape.size() || piece.tensor.rank() != shape.size()) {
      throw Malformed("its chunk in {} has another rank", files[file].filename());
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] =
          std::max(shape[axis], checked_add(piece.origin[axis], piece.tensor.shape()[axis]));
    }
  }
  return join_pieces(first.dtype(), shape, std::move(pieces), files, /*copies_must_match=*/true);
}

}  // namespace

DcpContents read_safetensors_shards(const Location& folder, const std::vector<std::string>& names) {
  DcpContents contents{.origin = find_shards(folder, names)};
  const std::vector<Location>& files = contents.origin.files;
  std::vector<std::string> order;
  std::unordered_map<std::string, std::vector<HeldPiece>> pieces;
  Prefetcher<std::vector<std::pair<std::string, Piece>>> chunks(
      folder.context(), files.size(),
      [&](size_t file) { return read_safetensors_chunks(open_file(files[file])); });
  for (size_t file = 0; file < files.size(); ++file) {
    for (auto& [name, piece] : chunks.next()) {
      if (!pieces.contains(name)) order.push_back(name);
      pieces[name].push_back({file, std::move(piece)});
    }
  }
  contents.origin.may_lack_ranks = std::ranges::none_of(order, [&](const std::string& name) {
    return proves_all_ranks(pieces.at(name), contents.origin.ranks);
  });
  for (const std::string& name : order) {
    contents.leaves.push_back({{{name}}, reading(formatted("{}: '{}'", folder, name), [&] {
                                 return join(std::move(pieces.at(name)), files);
                               })});
  }
  return contents;
}

}  // namespace reshard
