#include "containers/dcp/read.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "containers/dcp/items.h"
#include "containers/dcp/safetensors_shards.h"
#include "containers/held_pieces.h"
#include "core/text.h"
#include "engine/input_file.h"

namespace reshard {
namespace {

constexpr std::string_view kMetadata = ".metadata";
constexpr std::string_view kRankMetadataPattern = "__#.metadata";
constexpr std::string_view kDataPattern = "__#_#.distcp";
constexpr int64_t kMostRanks = int64_t{1} << 20;

/// One more than the highest rank in the names that match.
int64_t ranks_in(std::span<const std::string> names, std::string_view pattern) {
  int64_t ranks = 0;
  for (const std::string& name : names) {
    const auto numbers = match_numbered(pattern, name);
    if (numbers && numbers->front() < kMostRanks) ranks = std::max(ranks, numbers->front() + 1);
  }
  return ranks;
}

/// Without a coordinator each rank writes its own, with only its own chunks.
std::vector<fs::path> metadata_files(const fs::path& folder,
                                     const std::vector<std::string>& names) {
  if (is_present(folder / kMetadata)) return {folder / kMetadata};
  if (ranks_in(names, kRankMetadataPattern) == 0) {
    throw not_found("{}: it is missing, and only it says what the .distcp files hold",
                    (folder / kMetadata).string())
        .with_hint("the save did not finish, or a copy such as `cp *` skipped this hidden file");
  }
  std::vector<fs::path> files(
      std::max(ranks_in(names, kRankMetadataPattern), ranks_in(names, kDataPattern)));
  for (size_t rank = 0; rank < files.size(); ++rank) {
    files[rank] = folder / formatted("__{}.metadata", rank);
  }
  require_files(files, folder.string());
  return files;
}

/// Adds another rank's chunks to `all`.
void unite(DcpMetadata& all, DcpMetadata more, const fs::path& more_path) {
  const size_t first_file = all.files.size();
  all.globals.merge(more.globals);
  std::ranges::move(more.files, std::back_inserter(all.files));
  std::unordered_map<std::string, size_t> positions;
  for (const DcpMetadata::Entry& entry : all.entries)
    positions.emplace(entry.key, positions.size());
  for (DcpMetadata::Entry& entry : more.entries) {
    for (DcpMetadata::Chunk& chunk : entry.chunks) chunk.place.file += first_file;
    const auto position = positions.find(entry.key);
    if (position == positions.end()) {
      all.entries.push_back(std::move(entry));
      continue;
    }
    DcpMetadata::Entry& known = all.entries[position->second];
    if (known.dtype != entry.dtype || known.shape != entry.shape) {
      throw damaged("{}: its '{}' has another dtype or shape than the other ranks'",
                    more_path.string(), entry.key)
          .with_hint(kMixedHint);
    }
    std::ranges::move(entry.chunks, std::back_inserter(known.chunks));
  }
}

class Reader {
 public:
  /// With `problems`, errors go there as far as possible, and all items are opened at once.
  Reader(const fs::path& folder, const std::vector<std::string>& names,
         std::vector<Error>* problems = nullptr)
      : problems_(problems),
        metadata_paths_(metadata_files(folder, names)),
        metadata_(std::make_shared<DcpMetadata>(read_dcp_metadata(metadata_paths_[0], problems))) {
    for (const fs::path& path : std::span(metadata_paths_).subspan(1)) {
      attempt([&] { unite(*metadata_, read_dcp_metadata(path, problems), path); });
    }
    for (const DcpMetadata::File& file : metadata_->files) {
      paths_.push_back(path_inside(folder, file.name, metadata_paths_[0].string()));
    }
    attempt([&] { open_data_files(folder); });
  }

  const std::set<std::string>& globals() const { return metadata_->globals; }

  DcpContents contents(bool with_tensors = true) const {
    DcpContents contents{.origin = origin()};
    for (const DcpMetadata::Entry& entry : metadata_->entries) {
      if (entry.dtype && with_tensors) {
        const std::string where = formatted("{}: '{}'", metadata_paths_[0].string(), entry.key);
        attempt([&] {
          contents.leaves.push_back(
              {entry.path, reading(where, [&] { return tensor_of(entry, *entry.dtype); })});
        });
      } else if (!entry.dtype && is_there(entry.chunks[0].place)) {
        const ItemPlace place = entry.chunks[0].place;
        contents.leaves.push_back({entry.path, [file = files_[place.file], key = entry.key, place] {
                                     return file->load_value(key, place);
                                   }});
      }
    }
    return contents;
  }

 private:
  void attempt(const std::function<void()>& action) const {
    try {
      action();
    } catch (const Error& error) {
      if (problems_ == nullptr) throw;
      problems_->push_back(error);
    }
  }

  bool is_there(const ItemPlace& place) const {
    return files_[place.file] && files_[place.file]->holds(place);
  }

  void open_data_files(const fs::path& folder) {
    attempt([&] { require_files(paths_, folder.string()); });
    files_.resize(paths_.size());
    std::vector<std::string> short_files;
    for (size_t i = 0; i < paths_.size(); ++i) {
      SourcePtr file;
      if (problems_ == nullptr || is_file(paths_[i])) attempt([&] { file = open_file(paths_[i]); });
      if (!file) continue;
      if (file->size_bytes() < metadata_->files[i].least_bytes) {
        short_files.push_back(formatted("{} has {} bytes of {}", file->name(), file->size_bytes(),
                                        metadata_->files[i].least_bytes));
      }
      files_[i] = std::make_shared<DistcpFile>(std::move(file));
    }
    if (short_files.empty()) return;
    throw damaged("{}: truncated: data files are shorter than the metadata say:", folder.string())
        .with_details(std::move(short_files))
        .with_hint(formatted("{}, or {}", kInterruptedHint, kMixedHint));
  }

  Tensor tensor_of(const DcpMetadata::Entry& entry, DType dtype) const {
    std::vector<HeldPiece> pieces;
    pieces.reserve(entry.chunks.size());
    for (const DcpMetadata::Chunk& chunk : entry.chunks) {
      auto open = [keep_alive = metadata_, file = files_[chunk.place.file], &entry, &chunk, dtype] {
        return file->open_chunk(entry.key, dtype, chunk);
      };
      std::optional<Tensor> piece;
      if (problems_ == nullptr) {
        piece = Tensor::deferred(dtype, chunk.box.shape, std::move(open));
      } else if (is_there(chunk.place)) {
        attempt([&] { piece = open(); });
      }
      pieces.push_back(
          {chunk.place.file,
           {chunk.box.origin, piece ? *piece : Tensor::zeros(dtype, chunk.box.shape)}});
    }
    // A whole tensor on every rank may be a buffer, which each rank updates in its own way.
    const bool may_be_buffer = entry.path.back().text != "step" && !entry.chunks.empty() &&
                               entry.chunks[0].box.shape == entry.shape;
    return join_pieces(dtype, entry.shape, std::move(pieces), paths_, !may_be_buffer);
  }

  /// DCP records no degrees. Cuts along rows alone are those of data parallelism.
  Origin origin() const {
    std::vector<std::string> names;
    names.reserve(metadata_->files.size());
    for (const DcpMetadata::File& file : metadata_->files) names.push_back(file.name);
    Origin origin{.ranks = std::max(ranks_in(names, kDataPattern), std::ssize(metadata_paths_)),
                  .files = metadata_paths_};
    origin.files.insert(origin.files.end(), paths_.begin(), paths_.end());
    const bool is_cut_by_rows = std::ranges::all_of(metadata_->entries, [](const auto& entry) {
      return std::ranges::all_of(entry.chunks, [](const DcpMetadata::Chunk& chunk) {
        const Dims& at = chunk.box.origin;
        return at.empty() || std::all_of(at.begin() + 1, at.end(), std::logical_not());
      });
    });
    if (is_cut_by_rows) origin.degrees = {.dp = origin.ranks, .tp = 1};
    return origin;
  }

  std::vector<Error>* problems_;
  std::vector<fs::path> metadata_paths_;
  std::shared_ptr<DcpMetadata> metadata_;
  std::vector<fs::path> paths_;
  std::vector<std::shared_ptr<DistcpFile>> files_;
};

/// A folder that was saved into twice can hold files that the metadata no longer name.
std::vector<std::string> stale_files(const std::vector<std::string>& names,
                                     const DcpContents& contents) {
  std::set<std::string> used;
  for (const fs::path& file : contents.origin.files) used.insert(file.filename());
  std::vector<std::string> stale;
  std::ranges::copy_if(names, std::back_inserter(stale), [&](const std::string& name) {
    return is_dcp_file(name) && !used.contains(name);
  });
  return stale;
}

}  // namespace

bool is_dcp_file(std::string_view name) {
  return name == kMetadata || match_numbered(kDataPattern, name) ||
         match_numbered(kRankMetadataPattern, name) ||
         match_numbered(kSafetensorsShardPattern, name);
}

DcpContents read_dcp(const fs::path& folder) {
  const std::vector<std::string> names = list_folder(folder);
  if (ranks_in(names, kSafetensorsShardPattern) > 0 && ranks_in(names, kDataPattern) == 0) {
    return read_safetensors_shards(folder, names);
  }
  DcpContents contents = Reader(folder, names).contents();
  if (const std::vector<std::string> stale = stale_files(names, contents); !stale.empty())
    contents.notes.push_back("left out, as no metadata name them: " + abridged(stale));
  return contents;
}

DcpSalvage salvage_dcp(const fs::path& folder, bool with_items) {
  const std::vector<std::string> names = list_folder(folder);
  DcpSalvage salvage;
  if (ranks_in(names, kSafetensorsShardPattern) > 0 && ranks_in(names, kDataPattern) == 0)
    return salvage;
  const Reader reader(folder, names, &salvage.problems);
  DcpContents contents = reader.contents(with_items);
  for (const std::string& name : stale_files(names, contents))
    salvage.surplus.push_back(folder / name);
  salvage.leaves = std::move(contents.leaves);
  salvage.globals = reader.globals();
  return salvage;
}

}  // namespace reshard
