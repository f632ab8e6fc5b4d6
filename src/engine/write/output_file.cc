#include "engine/write/output_file.h"

#include <bit>

#include "engine/read/batches.h"
#include "engine/read/tiling.h"
#include "kernels/crc.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

/// A flush is started each time that this much more has been written to a file.
constexpr int64_t kWritebackBytes = int64_t{8} << 20;
/// After this many flushes, what has reached the disk is dropped from the page cache.
constexpr int64_t kWritebacksPerDrop = 8;

bool holds_fields(const Patches& patches, Store::File& file) {
  return std::ranges::all_of(patches, [&](const auto& patch) {
    CrcField held{};
    file.read(patch.first, held);
    return held == patch.second;
  });
}

/// Writes the CRC fields. Close ones are written in one block, with the bytes between them.
void write_fields(const Patches& patches, Store::File& file) {
  std::string block;
  for (auto first = patches.begin(); first != patches.end();) {
    const int64_t begin = first->first;
    auto last = first;
    while (last + 1 != patches.end() && last[1].first - last->first <= kLargestSkippedGap &&
           last[1].first - begin <= kWindowBytes)
      ++last;
    block.resize(last->first - begin + sizeof(CrcField));
    if (last != first) file.read(begin, block);
    for (; first <= last; ++first) std::ranges::copy(first->second, &block[first->first - begin]);
    file.write(begin, block);
  }
}

}  // namespace

void apply_patches(const Patches& patches, int64_t offset, Bytes bytes) {
  const int64_t end = offset + std::ssize(bytes);
  auto patch = std::ranges::upper_bound(patches, offset - std::ssize(CrcField()), {},
                                        &Patches::value_type::first);
  for (; patch != patches.end() && patch->first < end; ++patch) {
    const auto& [start, crc] = *patch;
    for (int64_t at = std::max(start, offset); at < std::min(start + std::ssize(crc), end); ++at)
      bytes[at - offset] = crc[at - start];
  }
}

Store::File& Worker::file(const Location& path, Store::Mode mode) {
  const auto open = std::ranges::find_if(
      files_, [&](const auto& file) { return file.first.path().native() == path.path().native(); });
  if (open != files_.end()) {
    files_.splice(files_.begin(), files_, open);
  } else {
    if (std::ssize(files_) == most_open_files_) {
      files_.back().second->close();
      files_.pop_back();
    }
    files_.emplace_front(path, open_handle(path, mode));
  }
  return *files_.front().second;
}

void Worker::close_files() {
  for (; !files_.empty(); files_.pop_back()) files_.back().second->close();
}

OutputFile::OutputFile(Location path, Layout layout, Options options)
    : path_(std::move(path)),
      layout_(std::move(layout)),
      options_(options),
      states_(entries().size()) {}

bool OutputFile::create() {
  is_reused_ = options_.only_compares || is_present(path_);
  if (is_reused_) {
    blank_fields_ = patches();  // No CRC has been summed yet, so all are zero.
    return false;
  }
  fields_ = crc_places();
  const FileHandle file = create_empty();
  file->allocate(size_bytes());
  file->close();
  return true;
}

CrcPlaces OutputFile::crc_places() const {
  CrcPlaces places;
  for (size_t i = 0; i < entries().size(); ++i) {
    for (const int64_t field : entries()[i].crc_fields) places.emplace_back(field, i);
  }
  std::ranges::sort(places);
  return places;
}

FileHandle OutputFile::create_empty() const {
  make_folder(path_.parent_path());
  // A private file must be private from the start, but this job has to read and write it.
  constexpr uint32_t kOwnerReadsAndWrites = 0600;
  const uint32_t permissions = options_.most_permissions.value_or(kUsualPermissions);
  return open_handle(path_, Store::Mode::kCreate,
                     (permissions & kUsualPermissions) | kOwnerReadsAndWrites);
}

size_t OutputFile::entry_at(int64_t offset) const {
  return std::ranges::upper_bound(entries(), offset, {}, &Entry::end) - entries().begin();
}

int64_t OutputFile::element_start(int64_t offset) const {
  if (offset >= size_bytes()) return size_bytes();
  const Entry& entry = entries()[entry_at(offset)];
  return offset - ((offset - entry.offset) % width_of(entry.tensor.dtype()));
}

std::pair<int64_t, int64_t> OutputFile::skipped_in(size_t entry) const {
  const Entry& one = entries()[entry];
  if (states_[entry].are_pages_taken)
    return {round_up(one.offset, page_bytes()), one.end() / page_bytes() * page_bytes()};
  return {one.offset, states_[entry].is_tiled ? one.end() : one.offset};
}

int64_t OutputFile::write_window(int64_t begin, int64_t end, Worker& worker) {
  end = std::min(end, size_bytes());
  int64_t written = 0;
  for (size_t i = entry_at(begin); i < entries().size() && entries()[i].offset < end; ++i) {
    const auto [first, last] = skipped_in(i);
    if (first >= last) continue;
    written += write_range(begin, std::min(first, end), worker);
    begin = std::max(begin, last);
  }
  return written + write_range(begin, end, worker);
}

int64_t OutputFile::write_range(int64_t begin, int64_t end, Worker& worker) {
  if (begin >= end || (options_.only_compares && had_wrong_bytes_)) return 0;
  // Elements are gathered whole. If the first one is cut, it starts just before a page of memory.
  constexpr int64_t kLargestPage = 65536;
  const int64_t first = element_start(begin);
  const int64_t last =
      element_start(end - 1) + width_of(entries()[entry_at(end - 1)].tensor.dtype());
  const int64_t lead = first < begin ? kLargestPage : 0;
  const Bytes buffer = worker.buffer(lead + last - begin);
  gather(first, buffer.subspan(lead - (begin - first)), worker);
  const Bytes window = buffer.subspan(lead, end - begin);
  add_to_sums(begin, {window.data(), window.size()}, worker.gatherer());
  fill_known_fields(begin, window);
  put(begin, {window.data(), window.size()}, worker);
  return end - begin;
}

/// A field follows its entry, so the CRC is mostly known by now. That saves writing the page again.
void OutputFile::fill_known_fields(int64_t begin, Bytes window) {
  const int64_t last = begin + std::ssize(window) - std::ssize(CrcField());
  for (auto field = std::ranges::lower_bound(fields_, std::pair(begin, size_t{0}));
       field != fields_.end() && field->first <= last; ++field) {
    const auto [offset, entry] = *field;
    if (states_[entry].summed_bytes < entries()[entry].tensor.size_bytes()) continue;
    std::ranges::copy(crc_of_entry(entry), &window[offset - begin]);
    ++states_[entry].filled_fields;
  }
}

void OutputFile::fill(int64_t begin, Bytes into, Worker& worker) {
  gather(begin, into, worker);
  add_to_sums(begin, {into.data(), into.size()}, worker.gatherer());
}

void OutputFile::gather(int64_t begin, Bytes into, Worker& worker) const {
  const int64_t end = begin + std::ssize(into);
  std::vector<Run> runs;
  for (size_t i = entry_at(begin), last = entry_at(end - 1); i <= last; ++i) {
    const Entry& entry = entries()[i];
    const int64_t width = width_of(entry.tensor.dtype());
    const int64_t from = std::max(begin, entry.offset);
    entry.tensor.visit_range((from - entry.offset) / width,
                             (std::min(end, entry.end()) - entry.offset) / width, from - begin,
                             [&](Run run) { runs.push_back(std::move(run)); });
  }
  worker.gatherer().gather_all(std::move(runs), into.data());
}

void OutputFile::add_to_sums(int64_t begin, std::string_view bytes, const Gatherer& gatherer) {
  const int64_t end = begin + std::ssize(bytes);
  for (size_t i = entry_at(begin); i < entries().size() && entries()[i].offset < end; ++i) {
    const int64_t from = std::max(begin, entries()[i].offset);
    add_to_sum(i, from, bytes.substr(from - begin, entries()[i].end() - from), &gatherer);
  }
}

int64_t OutputFile::write_tile(size_t entry, Run tile, Worker& worker) {
  return fill_tile(entry, std::move(tile), worker,
                   [&](int64_t offset, std::string_view bytes) { put(offset, bytes, worker); });
}

int64_t OutputFile::fill_tile(size_t entry, Run tile, Worker& worker,
                              const std::function<void(int64_t, std::string_view)>& place) {
  const PackedTile packed(std::move(tile));
  const Bytes buffer = worker.buffer(packed.size_bytes());
  worker.gatherer().gather(packed.run(), buffer.data());
  packed.scatter({buffer.data(), buffer.size()}, [&](int64_t offset, std::string_view bytes) {
    add_to_sum(entry, offset, bytes);
    place(offset, bytes);
  });
  return packed.size_bytes();
}

void OutputFile::write_part(size_t entry, int64_t offset, std::string_view bytes, Worker& worker) {
  add_to_sum(entry, entries()[entry].offset + offset, bytes);
  put(entries()[entry].offset + offset, bytes, worker);
}

Store::Mode OutputFile::mode() const {
  if (options_.only_compares) return Store::Mode::kRead;
  return is_reused_ ? Store::Mode::kUpdate : Store::Mode::kWrite;
}

void OutputFile::put(int64_t offset, std::string_view bytes, Worker& worker) {
  if (is_direct() && !is_reused_) {
    Store::File& file = worker.file(path_, mode());
    file.write_direct(offset, bytes);
    // A store without direct I/O has put the bytes into its cache.
    return flush_now_and_then(file, std::ssize(bytes));
  }
  // Calls that fill aligned blocks let the page cache use its large pages.
  while (!bytes.empty()) {
    const std::string_view block = bytes.substr(0, kWindowBytes - (offset % kWindowBytes));
    if (!is_reused_ || !holds(offset, block, worker)) {
      if (is_reused_) had_wrong_bytes_ = true;
      if (options_.only_compares) return;
      Store::File& file = worker.file(path_, mode());
      file.write(offset, block);
      if (options_.syncs) flush_now_and_then(file, std::ssize(block));
    }
    offset += std::ssize(block);
    bytes.remove_prefix(block.size());
  }
}

void OutputFile::flush_now_and_then(Store::File& file, int64_t new_bytes) {
  const int64_t before = written_bytes_.fetch_add(new_bytes);
  if ((before % kWritebackBytes) + new_bytes < kWritebackBytes) return;
  file.start_writeback();
  if ((before / kWritebackBytes + 1) % kWritebacksPerDrop == 0) file.drop_cache();
}

bool OutputFile::holds(int64_t offset, std::string_view bytes, Worker& worker) const {
  const Bytes held = worker.spare_buffer(std::ssize(bytes));
  const Store::File& file = worker.file(path_, mode());
  options_.syncs ? file.read_direct(offset, held) : file.read(offset, held);
  // `bytes` has zeros where `finish` puts the CRCs.
  apply_patches(blank_fields_, offset, held);
  return bytes == std::string_view(held.data(), held.size());
}

void OutputFile::add_to_sum(size_t entry, int64_t offset, std::string_view bytes,
                            const Gatherer* gatherer) {
  if (!options_.sums_everything && entries()[entry].crc_fields.empty()) return;
  const uint32_t crc = gatherer != nullptr ? gatherer->crc_of_gathered(bytes) : crc_of(bytes);
  states_[entry].crc ^= crc_share(crc, entries()[entry].end() - offset - std::ssize(bytes));
  states_[entry].summed_bytes += std::ssize(bytes);
}

CrcField OutputFile::crc_of_entry(size_t entry) const {
  return std::bit_cast<CrcField>(states_[entry].crc.load());
}

Patches OutputFile::patches() const {
  Patches patches;
  for (size_t i = 0; i < entries().size(); ++i) {
    const auto crc = crc_of_entry(i);
    const bool is_filled =
        crc == CrcField() || states_[i].filled_fields == entries()[i].crc_fields.size();
    if (is_filled && !is_reused_) continue;
    for (const int64_t field : entries()[i].crc_fields) patches.emplace_back(field, crc);
  }
  std::ranges::sort(patches);
  return patches;
}

void OutputFile::finish() {
  const FileHandle file =
      open_handle(path_, options_.only_compares ? Store::Mode::kRead : Store::Mode::kUpdate);
  if (options_.only_compares) {
    if (!had_wrong_bytes_ && !holds_fields(patches(), *file)) had_wrong_bytes_ = true;
  } else {
    write_fields(patches(), *file);
    if (options_.most_permissions) file->restrict_to(*options_.most_permissions);
  }
  if (options_.syncs) {
    file->sync();
    if (size_bytes() >= kLeastDirectBytes) file->drop_cache();
  }
  file->close();
}

void OutputFile::read_back(Worker& worker, const std::function<void()>& between_reads) const {
  // Headers were summed while their CRC fields were still zero, so the fields' shares are added.
  std::vector<uint32_t> expected(entries().size());
  for (size_t i = 0; i < entries().size(); ++i) {
    expected[i] ^= states_[i].crc;
    const auto crc = crc_of_entry(i);
    for (const int64_t field : entries()[i].crc_fields) {
      const size_t header = entry_at(field);
      const int64_t after = entries()[header].end() - field - std::ssize(crc);
      expected[header] ^=
          crc_share({crc.data(), crc.size()}, after) ^ crc_share({"\0\0\0\0", crc.size()}, after);
    }
  }

  open_handle(path_, Store::Mode::kRead)->drop_cache();
  const std::unique_ptr<Source::Reader> file = open_file(path_)->open();
  for (size_t i = 0; i < entries().size(); ++i) {
    const Entry& entry = entries()[i];
    uint32_t crc = 0;
    for (int64_t offset = entry.offset; offset < entry.end(); offset += kWindowBytes) {
      between_reads();
      const Bytes block = worker.buffer(std::min(kWindowBytes, entry.end() - offset));
      file->read(offset, block);
      crc = crc_of({block.data(), block.size()}, crc);
    }
    if (crc != expected[i]) {
      throw system_failure("{}: bytes {} to {} did not read back as they were written", path_,
                           entry.offset, entry.end());
    }
  }
}

}  // namespace reshard
