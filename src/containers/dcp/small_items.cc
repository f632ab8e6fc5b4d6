#include "containers/dcp/small_items.h"

#include <algorithm>

#include "containers/dcp/item_form.h"
#include "engine/read/batches.h"
#include "engine/read/gather.h"
#include "kernels/crc.h"

namespace reshard {
namespace {

constexpr int64_t kLargestSmallItem = int64_t{32} << 10;
/// A tensor with fewer chunks opens each of them once, and keeps it.
constexpr size_t kManyChunks = 16;
/// The limit on the number of entries, and on that of one entry's chunks, which addresses can hold.
constexpr size_t kMostIndices = size_t{1} << 23;

/// One chunk of one entry. In a source of small items, its elements start at `address()`.
struct ChunkIndex {
  uint32_t entry = 0;
  uint32_t chunk = 0;

  static ChunkIndex at(int64_t address) {
    const size_t slot = address / kLargestSmallItem;
    return {static_cast<uint32_t>(slot / kMostIndices), static_cast<uint32_t>(slot % kMostIndices)};
  }
  int64_t address() const {
    return static_cast<int64_t>((entry * kMostIndices) + chunk) * kLargestSmallItem;
  }
  bool operator==(const ChunkIndex&) const = default;
};

/// The form of the first item that was read for each dtype, shape and size. Threads share it.
class ItemForms {
 public:
  /// Returns null if there is no such form.
  const ItemForm* find(std::string_view item, DType dtype, std::span<const int64_t> shape) {
    constexpr size_t kMostForms = 4096;
    const std::tuple key(item.size(), dtype, Dims(shape.begin(), shape.end()));
    const std::scoped_lock lock(mutex_);
    auto known = forms_.find(key);
    if (known == forms_.end()) {
      if (forms_.size() == kMostForms) return nullptr;
      known = forms_.emplace(key, ItemForm::of(item, dtype, std::get<Dims>(key))).first;
    }
    const std::optional<ItemForm>& form = known->second;
    return form ? &*form : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<std::tuple<size_t, DType, Dims>, std::optional<ItemForm>> forms_;
};

/// The row-major elements of each small item in one file, at the addresses of ChunkIndex.
class ItemsOfFile final : public Source {
 public:
  ItemsOfFile(std::shared_ptr<const DcpMetadata> metadata, std::shared_ptr<DistcpFile> file,
              std::shared_ptr<ItemForms> forms)
      : metadata_(std::move(metadata)), file_(std::move(file)), forms_(std::move(forms)) {}

  std::unique_ptr<Reader> open() const override { return std::make_unique<ItemReader>(*this); }
  std::string name() const override { return file_->source().name(); }
  int64_t size_bytes() const override { return ChunkIndex{kMostIndices, 0}.address(); }
  FilePosition file_position() const override { return file_->source().file_position(); }
  Extent item_at(int64_t address) const override {
    const ChunkIndex index = ChunkIndex::at(address);
    return file_->extent_of(metadata_->entries[index.entry].chunks.place(index.chunk));
  }

 private:
  class ItemReader final : public Reader {
   public:
    explicit ItemReader(const ItemsOfFile& items)
        : items_(items), file_(items.file_->source().open()) {}

    void read(int64_t address, Bytes into) override {
      const ChunkIndex index = ChunkIndex::at(address);
      if (loaded_ != index) {
        loaded_.reset();
        mismatch_.reset();
        const DcpMetadata::Entry& entry = items_.metadata_->entries[index.entry];
        if (!load_by_form(entry, index.chunk)) load_by_parsing(entry, index.chunk);
        loaded_ = index;
      }
      data_.copy(into.data(), into.size(), address - index.address());
    }
    std::optional<ItemCheck> last_check() const override {
      return ItemCheck{has_crc_, mismatch_ ? &*mismatch_ : nullptr};
    }

   private:
    bool load_by_form(const DcpMetadata::Entry& entry, size_t chunk) {
      const ItemPlace& place = entry.chunks.place(chunk);
      bytes_.resize(place.size_bytes);
      file_->read(place.offset, bytes_);
      const std::span<const int64_t> shape = entry.chunks.shape(chunk);
      if (form_ == nullptr || form_dtype_ != entry.dtype ||
          !std::ranges::equal(form_shape_, shape)) {
        form_ = items_.forms_->find(bytes_, entry.dtype.value(), shape);
        form_dtype_ = entry.dtype;
        form_shape_ = shape;
      }
      const auto contents = form_ != nullptr ? form_->match(bytes_) : std::nullopt;
      if (!contents || (contents->crc != 0 && crc_of(contents->data) != contents->crc))
        return false;
      data_ = contents->data;
      has_crc_ = contents->crc != 0;
      return true;
    }

    /// Takes any item, and says what is wrong with a damaged one.
    void load_by_parsing(const DcpMetadata::Entry& entry, size_t chunk) {
      const Tensor tensor =
          items_.file_->open_chunk(entry.key, entry.dtype.value(), entry.chunks[chunk]);
      ChecksumTracker tracker([&](const Error& error) { mismatch_ = error; });
      Gatherer gatherer(&tracker);
      bytes_.resize(tensor.size_bytes());
      gatherer.gather_range(tensor, 0, tensor.numel(), bytes_.data());
      for (const Source* storage : tracker.unfinished())
        gatherer.sum(*storage, 0, storage->size_bytes());
      data_ = bytes_;
      has_crc_ = tracker.unchecked_bytes() == 0;
      form_ = nullptr;
    }

    const ItemsOfFile& items_;
    std::unique_ptr<Reader> file_;
    std::optional<ChunkIndex> loaded_;
    std::string bytes_;
    std::string_view data_;
    bool has_crc_ = false;
    std::optional<Error> mismatch_;
    /// The last form that was used, and what it is for.
    const ItemForm* form_ = nullptr;
    std::optional<DType> form_dtype_;
    std::span<const int64_t> form_shape_;
  };

  std::shared_ptr<const DcpMetadata> metadata_;
  std::shared_ptr<DistcpFile> file_;
  std::shared_ptr<ItemForms> forms_;
};

}  // namespace

class SmallItems::Table final : public PieceTable {
 public:
  Table(std::shared_ptr<const SmallItems> items, size_t entry, DType dtype)
      : items_(std::move(items)),
        entry_(static_cast<uint32_t>(entry)),
        dtype_(dtype),
        chunks_(items_->metadata_->entries[entry].chunks) {}

  size_t size() const override { return chunks_.size(); }
  std::span<const int64_t> origin(size_t piece) const override { return chunks_.origin(piece); }
  std::span<const int64_t> shape(size_t piece) const override { return chunks_.shape(piece); }

  void visit_runs(size_t piece, const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    Run run{.source = items_->sources_[chunks_.place(piece).file].get(),
            .stored_dtype = dtype_,
            .source_offset = ChunkIndex{entry_, static_cast<uint32_t>(piece)}.address(),
            .target_offset = placement.offset,
            .axes = std::vector<Run::Axis>(box.rank()),
            .steps = placement.steps};
    int64_t stride = width_of(dtype_);
    for (size_t axis = box.rank(); axis-- > 0;) {
      run.axes[axis] = {box.shape[axis], stride, placement.strides[axis]};
      run.source_offset += box.origin[axis] * stride;
      stride *= shape(piece)[axis];
    }
    visit(std::move(run));
  }

 private:
  std::shared_ptr<const SmallItems> items_;
  uint32_t entry_;
  DType dtype_;
  const DcpMetadata::Chunks& chunks_;
};

SmallItems::SmallItems(const std::shared_ptr<const DcpMetadata>& metadata,
                       std::span<const std::shared_ptr<DistcpFile>> files)
    : metadata_(metadata), sources_(files.size()) {
  const auto forms = std::make_shared<ItemForms>();
  for (size_t i = 0; i < files.size(); ++i) {
    if (files[i] && files[i]->source().size_bytes() >= metadata->files[i].least_bytes)
      sources_[i] = std::make_shared<ItemsOfFile>(metadata, files[i], forms);
  }
}

std::optional<Tensor> SmallItems::tensor_of(size_t entry) const {
  const auto& [key, path, dtype, shape, chunks] = metadata_->entries[entry];
  if (!dtype || shape.empty() || chunks.size() < kManyChunks ||
      std::max(entry, chunks.size()) >= kMostIndices)
    return std::nullopt;
  for (size_t i = 0; i < chunks.size(); ++i) {
    const ItemPlace& place = chunks.place(i);
    // A zip is longer than its data. An entry of a safetensors file is not.
    if (!sources_[place.file] || place.is_zstd || place.size_bytes > kLargestSmallItem ||
        place.size_bytes <= numel_of(chunks.shape(i)) * width_of(*dtype))
      return std::nullopt;
  }
  try {
    return Tensor::from_table(*dtype, shape,
                              std::make_unique<Table>(shared_from_this(), entry, *dtype));
  } catch (const Malformed&) {
    return std::nullopt;  // The chunks may be replicas.
  }
}

std::set<size_t> SmallItems::find_damaged(std::span<const size_t> entries,
                                          const Context& context) const {
  std::vector<std::vector<ChunkIndex>> by_file(sources_.size());
  for (const size_t entry : entries) {
    const DcpMetadata::Chunks& chunks = metadata_->entries[entry].chunks;
    for (uint32_t i = 0; i < chunks.size(); ++i)
      by_file[chunks.place(i).file].push_back({static_cast<uint32_t>(entry), i});
  }
  std::set<size_t> damaged_entries;
  std::mutex mutex;
  const auto open_all_in = [&](int64_t file, int /*worker*/) {
    std::vector<ChunkIndex>& indices = by_file[file];
    if (indices.empty()) return;
    const auto item_of = [&](ChunkIndex index) { return sources_[file]->item_at(index.address()); };
    std::ranges::sort(indices, {}, item_of);
    const std::unique_ptr<Source::Reader> reader = sources_[file]->open();
    const auto attempt = [&](std::span<const ChunkIndex> concerned, const auto& action) {
      try {
        action();
      } catch (const Error&) {
        const std::scoped_lock lock(mutex);
        for (const ChunkIndex index : concerned) damaged_entries.insert(index.entry);
      }
    };
    const auto open_one = [&](size_t i) {
      attempt({&indices[i], 1}, [&] { reader->read(indices[i].address(), {}); });
    };
    Buffer buffer;
    attempt(indices, [&] { read_in_batches(mapped(indices, item_of), buffer, open_one); });
  };
  WorkerPool(context).run({std::ssize(by_file), open_all_in});
  return damaged_entries;
}

}  // namespace reshard
