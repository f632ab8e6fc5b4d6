#include "containers/dcp/item_form.h"

#include <algorithm>

#include "base/text.h"
#include "containers/binary.h"
#include "containers/torch/load.h"
#include "containers/torch/rebuild.h"
#include "containers/zip/format.h"
#include "containers/zip/reader.h"

namespace reshard {
namespace {

bool is_its_whole_storage(const Tensor& tensor) {
  bool is_whole = false;
  tensor.visit_all([&](Run run) {
    run.simplify(&Run::Axis::source_stride);
    is_whole = run.steps.empty() && run.source->size_bytes() == tensor.size_bytes() &&
               run.axes.size() == 1 && run.axes[0].count == tensor.numel() &&
               run.axes[0].source_stride == run.source_width();
  });
  return is_whole;
}

bool is_storage_record(const ZipRecord& record) { return contains(record.name, "/data/"); }

/// Whether loading a tensor never looks into this record. The serialization id differs by item.
bool is_never_read(const ZipRecord& record) {
  return record.name.ends_with("/version") || record.name.ends_with("/.data/serialization_id");
}

}  // namespace

std::optional<ItemForm> ItemForm::of(std::string_view item, DType dtype, const Dims& shape) {
  if (!item.starts_with(zip::kLocalMagic)) return std::nullopt;
  try {
    const Document document = load_torch(borrowed_source(item));
    if (!is_tensor_call(document.root)) return std::nullopt;
    const Tensor tensor = TensorRebuilder("").rebuild(document.root, "");
    if (tensor.dtype() != dtype || tensor.shape() != shape || !is_its_whole_storage(tensor))
      return std::nullopt;
    return of_zip(item);
  } catch (const Error&) {
    return std::nullopt;
  } catch (const Malformed&) {
    return std::nullopt;
  }
}

std::optional<ItemForm> ItemForm::of_zip(std::string_view item) {
  const ZipReader archive(borrowed_source(item));
  const std::vector<ZipRecord>& records = archive.records();
  if (std::ranges::count_if(records, is_storage_record) != 1) return std::nullopt;
  const auto data_offset_of = [&](const ZipRecord& record) {
    const size_t header = std::min<size_t>(record.header_offset, item.size());
    return record.header_offset + local_header_bytes(item.substr(header));
  };
  const auto storage = std::ranges::find_if(records, is_storage_record);
  const auto lies_in_front = [&](const ZipRecord& record) {
    return data_offset_of(record) + record.stored_bytes <= storage->header_offset;
  };
  const int64_t directory = records[0].entry_offset;
  if (storage->method != zip::kStored ||
      data_offset_of(*storage) + storage->size_bytes > directory ||
      !std::all_of(records.begin(), storage, lies_in_front) ||
      !std::all_of(storage + 1, records.end(), is_never_read))
    return std::nullopt;

  ItemForm form;
  form.item_bytes_ = item.size();
  form.data_offset_ = data_offset_of(*storage);
  form.data_bytes_ = storage->size_bytes;
  form.crc_offset_ = storage->entry_offset + zip::kEntryCrcAt;
  size_t position = 0;
  const auto leave_free = [&](size_t begin, size_t end) {
    form.fixed_.emplace_back(position, item.substr(position, begin - position));
    position = end;
  };
  const auto leave_crc_free = [&](size_t field) { leave_free(field, field + sizeof(uint32_t)); };
  leave_crc_free(storage->header_offset + zip::kLocalCrcAt);
  leave_free(form.data_offset_, directory);
  for (auto record = storage; record != records.end(); ++record)
    leave_crc_free(record->entry_offset + zip::kEntryCrcAt);
  leave_free(item.size(), item.size());
  return form;
}

std::optional<ItemForm::Contents> ItemForm::match(std::string_view item) const {
  const auto is_there = [&](const auto& fixed) {
    return item.substr(fixed.first).starts_with(fixed.second);
  };
  if (item.size() != item_bytes_ || !std::ranges::all_of(fixed_, is_there)) return std::nullopt;
  return Contents{item.substr(data_offset_, data_bytes_), field_at<uint32_t>(item, crc_offset_)};
}

}  // namespace reshard
