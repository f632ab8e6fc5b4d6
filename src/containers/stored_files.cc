#include "containers/stored_files.h"

#include <algorithm>

#include "base/text.h"
#include "containers/dcp/read.h"
#include "containers/json.h"
#include "containers/pickle/pickle.h"
#include "containers/safetensors.h"
#include "containers/torch/file.h"
#include "containers/torch/load.h"
#include "containers/zip/format.h"
#include "containers/zip/reader.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

void attempt(StoredFile& stored, const std::function<void()>& action) {
  try {
    reading(stored.path, action);
  } catch (const Error& error) {
    stored.problems.push_back(error);
  }
}

/// Keeps the tensors that have elements, and the integers. Any other value would hold its file's
/// whole tree in memory, and there may be ten thousand files.
StateDict worth_checking(StateDict leaves) {
  StateDict kept;
  for (Leaf& leaf : leaves) {
    if (const Tensor* tensor = leaf.tensor()) {
      if (tensor->numel() > 0) kept.push_back(std::move(leaf));
    } else if (const Value value = leaf.value().root; value.is(Value::Kind::kInteger)) {
      kept.push_back({std::move(leaf.path), [number = value.integer()] {
                        const auto arena = std::make_shared<Arena>();
                        return Document{arena, arena->integer(number)};
                      }});
    }
  }
  kept.shrink_to_fit();
  return kept;
}

void add_torch_file(const SourcePtr& file, std::string_view head, StoredFile& stored) {
  attempt(stored, [&] {
    TorchFile torch(stored.path, TorchFile::Root::kAny);
    stored.globals = global_names(*torch.keep(torch.root()).arena);
    stored.leaves = worth_checking(torch.leaves_in(torch.root()));
  });
  if (!head.starts_with(zip::kLocalMagic)) return;
  const ZipReader archive(file);
  for (const ZipRecord& record : archive.records()) {
    attempt(stored, [&] {
      constexpr int64_t kLargestNote = 256;
      SourcePtr source = archive.open(record);
      if (!source->has_crc()) return;
      // Each zip has some notes, such as its version. To check one costs less than to keep it.
      if (record.size_bytes <= kLargestNote && !contains(record.name, "/data/")) {
        archive.read(record, kLargestNote);
      } else {
        stored.records.push_back(std::move(source));
      }
    });
    if (contains(record.name, "/data/") && record.crc != 0)
      stored.storage_crcs.push_back(record.crc);
  }
}

void add_file(StoredFile& stored) {
  constexpr int64_t kHeadBytes = 32;
  const SourcePtr file = open_file(stored.path);
  const std::string head = file->read(0, std::min(kHeadBytes, file->size_bytes()));
  const std::string extension = stored.path.extension();
  if (extension == ".json") {
    check_json(stored.path);
  } else if (starts_like_safetensors(head)) {
    stored.leaves = state_dict_of(read_safetensors(file).tensors);
  } else if (starts_like_torch_save(head)) {
    add_torch_file(file, head, stored);
  } else if (head.starts_with('\x80')) {
    Arena arena;
    const std::string bytes = read_file(stored.path, kLargestPickle);
    std::string_view rest = bytes;
    unpickle(rest, arena);
    stored.globals = global_names(arena);
  } else {
    read_state_file(stored.path);  // Says what it is instead.
  }
}

void add_dcp(StoredFile& stored, bool with_items) {
  read_dcp_leniently(stored, with_items);
  for (Leaf& leaf : std::exchange(stored.leaves, {})) {
    if (leaf.tensor() != nullptr) {
      stored.leaves.push_back(std::move(leaf));
    } else {
      attempt(stored, [&] { stored.globals.merge(global_names(*leaf.value().arena)); });
    }
  }
}

}  // namespace

bool may_hold_state(const Location& path) {
  return is_one_of(path.extension(),
                   {".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar", ".safetensors", ".json"});
}

std::vector<StoredFile> read_stored_files(std::span<const Location> paths, bool with_items) {
  std::set<Location> dcp_folders;
  if (paths.empty()) return {};
  for (const Location& path : paths) {
    if (path.extension() == ".distcp" || path.filename().ends_with(".metadata"))
      dcp_folders.insert(parent_of(path));
  }
  std::vector<StoredFile> all;
  for (const Location& folder : dcp_folders) all.push_back({folder});
  for (const Location& path : paths) {
    if (may_hold_state(path) || (paths.size() == 1 && dcp_folders.empty())) all.push_back({path});
  }
  const auto read_one = [&](int64_t i, int /*worker*/) {
    const bool is_dcp = i < std::ssize(dcp_folders);
    attempt(all[i], [&] { is_dcp ? add_dcp(all[i], with_items) : add_file(all[i]); });
  };
  WorkerPool(paths[0].context()).run({std::ssize(all), read_one});
  return all;
}

}  // namespace reshard
