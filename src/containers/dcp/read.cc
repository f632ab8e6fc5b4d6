#include "containers/dcp/read.h"

#include <algorithm>
#include <unordered_map>

#include "base/prefetcher.h"
#include "base/text.h"
#include "containers/dcp/items.h"
#include "containers/dcp/small_items.h"
#include "engine/read/batches.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

constexpr std::string_view kMetadata = ".metadata";
constexpr std::string_view kRankMetadataPattern = "__#.metadata";
constexpr std::string_view kDataPattern = "__#_#.distcp";

/// One more than the highest rank in the names that match.
int64_t ranks_in(std::span<const std::string> names, std::string_view pattern) {
  int64_t ranks = 0;
  for (const std::string& name : names) {
    const auto numbers = match_numbered(pattern, name);
    if (numbers && numbers->front() < kMaxWorldSize) ranks = std::max(ranks, numbers->front() + 1);
  }
  return ranks;
}

bool has_only_safetensors(std::span<const std::string> names) {
  return ranks_in(names, kSafetensorsShardPattern) > 0 && ranks_in(names, kDataPattern) == 0;
}

/// The .metadata file. Without a coordinator there is one for each rank, with that rank's chunks.
std::vector<Location> metadata_files(const Location& folder,
                                     const std::vector<std::string>& names) {
  if (is_present(folder / kMetadata)) return {folder / kMetadata};
  if (ranks_in(names, kRankMetadataPattern) == 0) {
    throw not_found("{}: it is missing, and only it says what the .distcp files hold",
                    folder / kMetadata)
        .with_hint("the save did not finish, or a copy such as `cp *` skipped this hidden file");
  }
  std::vector<Location> files(
      std::max(ranks_in(names, kRankMetadataPattern), ranks_in(names, kDataPattern)));
  for (size_t rank = 0; rank < files.size(); ++rank) {
    files[rank] = folder / formatted("__{}.metadata", rank);
  }
  require_files(files, folder.string());
  return files;
}

using Positions = std::unordered_map<std::string, size_t>;

/// Adds another rank's chunks to `all`. `positions` indexes its entries, and is kept between calls.
void merge_metadata(DcpMetadata& all, Positions& positions, DcpMetadata more,
                    const Location& more_path) {
  const size_t first_file = all.files.size();
  all.globals.merge(more.globals);
  append(all.files, std::move(more.files));
  for (size_t i = positions.size(); i < all.entries.size(); ++i) positions[all.entries[i].key] = i;
  for (const DcpMetadata::Entry& entry : more.entries) {
    const auto [position, is_new] = positions.try_emplace(entry.key, all.entries.size());
    if (is_new) all.entries.push_back({entry.key, entry.path, entry.dtype, entry.shape});
    DcpMetadata::Entry& known = all.entries[position->second];
    if (known.dtype != entry.dtype || known.shape != entry.shape) {
      throw damaged("{}: its '{}' has another dtype or shape than the other ranks'", more_path,
                    entry.key)
          .with_cause(Cause::kMixedSaves);
    }
    for (size_t i = 0; i < entry.chunks.size(); ++i) {
      auto [box, place] = entry.chunks[i];
      place.file += static_cast<uint32_t>(first_file);
      known.chunks.add(box, place);
    }
  }
}

class Reader {
 public:
  /// With `problems`, errors are collected there where possible, and all items are opened at once.
  Reader(const Location& folder, const std::vector<std::string>& names,
         std::vector<Error>* problems = nullptr)
      : context_(folder.context()),
        problems_(problems),
        metadata_paths_(metadata_files(folder, names)) {
    // `inspect` and `verify` take a DCP first as a model and then as files. While the model lives,
    // the second look need not parse a million chunks again.
    const FileStatus status = status_of(metadata_paths_[0]);
    const std::string key = formatted("DCP metadata {} {} {}", status.size_bytes, status.version,
                                      absolute(metadata_paths_[0]).lexically_normal());
    if (problems_ != nullptr)
      metadata_ = std::static_pointer_cast<const DcpMetadata>(context_.recall(key));
    if (!metadata_) metadata_ = std::make_shared<DcpMetadata>(read_metadata());
    if (problems_ == nullptr) context_.remember(key, metadata_);
    for (const DcpMetadata::File& file : metadata_->files) {
      paths_.push_back(path_inside(folder, file.name, metadata_paths_[0].string()));
    }
    const std::vector<std::shared_ptr<DistcpFile>> files = open_data_files(folder);
    chunks_ = std::make_shared<DcpChunks>(metadata_, paths_, files);
    small_items_ = std::make_shared<SmallItems>(metadata_, files);
  }

  const std::set<std::string>& globals() const { return metadata_->globals; }

  DcpContents contents(bool with_tensors = true) const {
    DcpContents contents{.origin = origin()};
    const bool is_lenient = problems_ != nullptr && with_tensors;
    std::map<size_t, Tensor> of_small_items;
    if (with_tensors) of_small_items = tensors_of_small_items();
    std::vector<std::vector<HeldPiece>> opened;
    if (is_lenient) opened = open_other_pieces(of_small_items);
    for (size_t i = 0; i < metadata_->entries.size(); ++i) {
      const DcpMetadata::Entry& entry = metadata_->entries[i];
      if (of_small_items.contains(i)) {
        contents.leaves.push_back({entry.path, of_small_items.at(i)});
      } else if (entry.dtype && with_tensors) {
        const auto make = [&] {
          return is_lenient ? chunks_->join(entry, std::move(opened[i]))
                            : chunks_->tensor_of(entry);
        };
        const std::string where = formatted("{}: '{}'", metadata_paths_[0], entry.key);
        attempt([&] { contents.leaves.push_back({entry.path, reading(where, make)}); });
      } else if (!entry.dtype && chunks_->is_there(entry.chunks.place(0))) {
        contents.leaves.push_back(chunks_->value_of(entry));
      }
    }
    return contents;
  }

 private:
  bool attempt(const std::function<void()>& action) const {
    try {
      action();
      return true;
    } catch (const Error& error) {
      if (problems_ == nullptr) throw;
      problems_->push_back(error);
      return false;
    }
  }

  DcpMetadata read_metadata() const {
    std::vector<std::vector<Error>> gaps(metadata_paths_.size());
    Prefetcher<DcpMetadata> ranks(context_, metadata_paths_.size(), [&](size_t rank) {
      return read_dcp_metadata(metadata_paths_[rank], problems_ != nullptr ? &gaps[rank] : nullptr);
    });
    DcpMetadata all = ranks.next();
    Positions positions;
    for (const Location& path : std::span(metadata_paths_).subspan(1))
      attempt([&] { merge_metadata(all, positions, ranks.next(), path); });
    for (const std::vector<Error>& some : gaps) {
      for (const Error& gap : some) problems_->push_back(gap);
    }
    return all;
  }

  std::vector<std::shared_ptr<DistcpFile>> open_data_files(const Location& folder) const {
    attempt([&] { require_files(paths_, folder.string()); });
    Prefetcher<SourcePtr> opened(context_, paths_.size(), [&](size_t i) {
      return problems_ == nullptr || is_file(paths_[i]) ? open_file(paths_[i]) : nullptr;
    });
    std::vector<std::shared_ptr<DistcpFile>> files(paths_.size());
    std::vector<std::string> short_files;
    for (size_t i = 0; i < paths_.size(); ++i) {
      SourcePtr file;
      attempt([&] { file = opened.next(); });
      if (!file) continue;
      if (file->size_bytes() < metadata_->files[i].least_bytes) {
        short_files.push_back(formatted("{} has {} bytes of {}", file->name(), file->size_bytes(),
                                        metadata_->files[i].least_bytes));
      }
      files[i] = std::make_shared<DistcpFile>(std::move(file));
    }
    attempt([&] {
      if (short_files.empty()) return;
      throw damaged("{}: truncated: data files are shorter than the metadata say:", folder)
          .with_details(short_files)
          .with_hint(message("{}, or {}", hint_for(Cause::kInterruptedSave),
                             hint_for(Cause::kMixedSaves)));
    });
    return files;
  }

  /// The tensors by the number of their entry. Where problems are collected, one with a damaged
  /// item is left to the caller, who finds the problem piece by piece.
  std::map<size_t, Tensor> tensors_of_small_items() const {
    std::map<size_t, Tensor> tensors;
    std::vector<size_t> entries;
    for (size_t i = 0; i < metadata_->entries.size(); ++i) {
      if (std::optional<Tensor> tensor = small_items_->tensor_of(i)) {
        tensors.emplace(i, std::move(*tensor));
        entries.push_back(i);
      }
    }
    if (problems_ != nullptr && !entries.empty()) {
      for (const size_t entry : small_items_->find_damaged(entries, context_)) tensors.erase(entry);
    }
    return tensors;
  }

  /// Opens the pieces of each entry that is not among `done`. A piece that fails to open is
  /// replaced by zeros.
  std::vector<std::vector<HeldPiece>> open_other_pieces(
      const std::map<size_t, Tensor>& done) const {
    std::vector<std::vector<HeldPiece>> all;
    std::vector<Tensor> tensors;
    for (const DcpMetadata::Entry& entry : metadata_->entries) {
      const bool is_wanted = entry.dtype && !done.contains(all.size());
      all.push_back(is_wanted ? chunks_->pieces_of(entry) : std::vector<HeldPiece>());
      for (const HeldPiece& held : all.back()) tensors.push_back(held.piece.tensor);
    }
    WorkerPool pool(context_);
    open_items(tensors, pool, [&](const Error& error) { problems_->push_back(error); });
    for (std::vector<HeldPiece>& pieces : all) {
      for (HeldPiece& held : pieces) {
        Tensor& tensor = held.piece.tensor;
        if (!attempt([&] { tensor.recipe().open(); }))
          tensor = Tensor::zeros(tensor.dtype(), tensor.shape());
      }
    }
    return all;
  }

  /// DCP records no degrees. Cuts along rows alone are those of data parallelism.
  Origin origin() const {
    const auto names = mapped(metadata_->files, &DcpMetadata::File::name);
    Origin origin{.ranks = std::max(ranks_in(names, kDataPattern), std::ssize(metadata_paths_)),
                  .files = metadata_paths_};
    origin.files.insert(origin.files.end(), paths_.begin(), paths_.end());
    if (std::ranges::all_of(metadata_->entries, is_cut_by_rows))
      origin.degrees = {.dp = origin.ranks, .tp = 1};
    return origin;
  }

  static bool is_cut_by_rows(const DcpMetadata::Entry& entry) {
    for (size_t i = 0; i < entry.chunks.size() && !entry.shape.empty(); ++i) {
      if (!std::ranges::all_of(entry.chunks.origin(i).subspan(1), std::logical_not())) return false;
    }
    return true;
  }

  Context& context_;
  std::vector<Error>* problems_;
  std::vector<Location> metadata_paths_;
  std::shared_ptr<const DcpMetadata> metadata_;
  std::vector<Location> paths_;
  std::shared_ptr<const DcpChunks> chunks_;
  std::shared_ptr<const SmallItems> small_items_;
};

/// Sorts out the files that the metadata do not name. torch leaves an empty one for each rank or
/// thread that had nothing to write, and those join the origin. The others are returned. They are
/// left from an earlier save into the same folder.
std::vector<std::string> sort_out_unnamed_files(const Location& folder,
                                                const std::vector<std::string>& names,
                                                Origin& origin) {
  std::set<std::string> named;
  for (const Location& file : origin.files) named.insert(file.filename());
  std::vector<std::string> unnamed;
  std::ranges::copy_if(names, std::back_inserter(unnamed), [&](const std::string& name) {
    return is_dcp_file(name) && !named.contains(name);
  });
  const std::vector<Location> paths =
      mapped(unnamed, [&](const std::string& name) { return folder / name; });
  const std::vector<FileStamp> stamps = stamps_of(paths);
  std::vector<std::string> stale;
  for (size_t i = 0; i < unnamed.size(); ++i) {
    if (stamps[i].size_bytes == 0 && match_numbered(kDataPattern, unnamed[i])) {
      origin.files.push_back(paths[i]);
    } else {
      stale.push_back(unnamed[i]);
    }
  }
  // Beside stale files, the empty ones may be of the earlier save too, and say nothing of this one.
  if (stale.empty()) origin.ranks = std::max(origin.ranks, ranks_in(unnamed, kDataPattern));
  if (origin.degrees.dp) origin.degrees.dp = origin.ranks;
  return stale;
}

}  // namespace

bool is_dcp_file(std::string_view name) {
  return name == kMetadata || match_numbered(kDataPattern, name) ||
         match_numbered(kRankMetadataPattern, name) ||
         match_numbered(kSafetensorsShardPattern, name);
}

DcpContents read_dcp(const Location& folder) {
  const std::vector<std::string> names = list_folder(folder);
  if (has_only_safetensors(names)) return read_safetensors_shards(folder, names);
  DcpContents contents = Reader(folder, names).contents();
  contents.notes.list("left out, as no metadata name them",
                      sort_out_unnamed_files(folder, names, contents.origin));
  return contents;
}

void read_dcp_leniently(StoredFile& stored, bool with_items) {
  const std::vector<std::string> names = list_folder(stored.path);
  if (has_only_safetensors(names)) return;
  std::vector<Error> problems;
  const Reader reader(stored.path, names, &problems);
  DcpContents contents = reader.contents(with_items);
  for (const std::string& name : sort_out_unnamed_files(stored.path, names, contents.origin))
    stored.surplus.push_back(stored.path / name);
  stored.leaves = std::move(contents.leaves);
  stored.globals = reader.globals();
  stored.problems = std::move(problems);
}

void require_megatron_metadata(const Location& folder, std::span<const Leaf> leaves) {
  const auto is_common_state = [](const Leaf& leaf) {
    return !leaf.path.empty() && leaf.path[0].text.starts_with("common_state/shard_");
  };
  if (is_present(folder / "metadata.json") ||
      !(is_present(folder / "common.pt") || std::ranges::any_of(leaves, is_common_state)))
    return;
  throw not_found("{}: it is missing, and every finished save of Megatron has it",
                  (folder / "metadata.json"))
      .with_cause(Cause::kInterruptedSave);
}

}  // namespace reshard
