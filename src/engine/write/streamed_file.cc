#include "engine/write/streamed_file.h"

#include "storage/input_file.h"
#include "storage/local_store.h"

namespace reshard {

void Counter::add(int64_t count) {
  const std::scoped_lock lock(mutex_);
  count_ += count;
  changed_.notify_all();
}

void Counter::wait_for(int64_t count, const WorkerPool& pool) {
  constexpr std::chrono::milliseconds kBetweenChecks{20};
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kBetweenChecks, [&] { return count_ >= count; }))
    pool.throw_if_stopping();
}

StreamedFile::StreamedFile(OutputFile& file, const WorkerPool& pool,
                           std::function<void(const Location&)> before_closing)
    : file_(file),
      pool_(pool),
      before_closing_(std::move(before_closing)),
      fields_(file.crc_places()) {
  for (size_t i = 0; i < file.entries().size(); ++i) {
    if (file.is_tiled(i)) spools_.try_emplace(i);
  }
  for (const auto& [field, entry] : fields_) {
    if (field < file.entries()[entry].end()) throw std::logic_error("a CRC lies before its data");
  }
  if (file.options().only_compares) existing_ = open_file(file.path());
}

void StreamedFile::write_tile(size_t entry, Run tile, Worker& worker) {
  Spool& spool = spools_.at(entry);
  std::call_once(spool.is_open, [&] { spool.file = open_temporary_file(); });
  const auto to_spool = [&](int64_t offset, std::string_view bytes) {
    spool.file->write(offset - file_.entries()[entry].offset, bytes);
  };
  spool.written_bytes.add(file_.fill_tile(entry, std::move(tile), worker, to_spool));
}

void StreamedFile::fill(int64_t begin, Bytes into, Worker& worker) {
  const int64_t end = begin + std::ssize(into);
  int64_t at = begin;
  for (auto one = spools_.lower_bound(file_.entry_at(begin)); one != spools_.end(); ++one) {
    const Entry& entry = file_.entries()[one->first];
    if (entry.offset >= end) break;
    const int64_t from = std::max(at, entry.offset);
    if (at < from) file_.fill(at, into.subspan(at - begin, from - at), worker);
    at = std::min(end, entry.end());
    one->second.written_bytes.wait_for(entry.tensor.size_bytes(), pool_);
    one->second.file->read(from - entry.offset, into.subspan(from - begin, at - from));
  }
  if (at < end) file_.fill(at, into.subspan(at - begin), worker);
}

int64_t StreamedFile::write_window(int64_t index, int64_t begin, int64_t end, Worker& worker) {
  begin = file_.element_start(begin);
  end = file_.element_start(end);
  const Bytes bytes = worker.buffer(end - begin);
  fill(begin, bytes, worker);
  // All earlier bytes are summed by then, so the CRCs that follow them are known.
  passed_windows_.wait_for(index, pool_);
  set_crc_fields(begin, bytes);
  pass_on(begin, bytes, worker);
  for (auto one = spools_.lower_bound(file_.entry_at(begin));
       one != spools_.end() && file_.entries()[one->first].end() <= end; ++one)
    one->second.file.reset();
  passed_windows_.add(1);
  return end - begin;
}

void StreamedFile::set_crc_fields(int64_t begin, Bytes bytes) const {
  Patches patches;
  for (auto field =
           std::ranges::lower_bound(fields_, std::pair(begin - std::ssize(CrcField()), size_t{0}));
       field != fields_.end() && field->first < begin + std::ssize(bytes); ++field)
    patches.emplace_back(field->first, file_.crc_of_entry(field->second));
  apply_patches(patches, begin, bytes);
}

void StreamedFile::pass_on(int64_t begin, Bytes bytes, Worker& worker) {
  if (existing_) {
    const Bytes held = worker.spare_buffer(std::ssize(bytes));
    existing_->open()->read(begin, held);
    differs_ = differs_ || !std::ranges::equal(held, bytes);
    return;
  }
  if (!handle_) {
    handle_ = file_.create_empty();
    handle_->allocate(file_.size_bytes());
  }
  handle_->write(begin, {bytes.data(), bytes.size()});
}

void StreamedFile::close() {
  if (existing_) return file_.set_kept(!differs_);
  if (file_.options().most_permissions) handle_->restrict_to(*file_.options().most_permissions);
  if (file_.options().syncs) handle_->sync();
  before_closing_(file_.path());
  std::exchange(handle_, nullptr)->close();
}

}  // namespace reshard
