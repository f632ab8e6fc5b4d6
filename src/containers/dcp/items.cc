#include "containers/dcp/items.h"

#include <algorithm>
#include <unordered_map>

#include "containers/json.h"
#include "containers/torch/load.h"
#include "containers/torch/rebuild.h"

namespace reshard {
namespace {

/// Whether the chunks are consecutive rows, as FSDP cuts. Those have no gap or replica to look for.
bool is_rows_in_order(const DcpMetadata::Entry& entry) {
  if (entry.shape.empty()) return false;
  int64_t next_row = 0;
  for (size_t i = 0; i < entry.chunks.size(); ++i) {
    const std::span<const int64_t> shape = entry.chunks.shape(i);
    if (entry.chunks.origin(i)[0] != next_row ||
        !std::ranges::equal(shape.subspan(1), std::span(entry.shape).subspan(1)))
      return false;
    next_row += shape[0];
  }
  return next_row == entry.shape[0];
}

}  // namespace

std::vector<std::pair<std::string, Piece>> read_safetensors_chunks(const SourcePtr& source) {
  SafetensorsFile file = read_safetensors(source);
  return reading(source->name(), [&] {
    if (!file.metadata.contains(kShardingInfoKey))
      throw Malformed("it has no {}", kShardingInfoKey);
    const Document sharding = parse_json(file.metadata.at(kShardingInfoKey));
    std::unordered_map<std::string_view, Value> places;
    for (const auto& [name, place] : sharding.root.pairs()) places.emplace(name.text(), place);

    std::vector<std::pair<std::string, Piece>> chunks;
    for (auto& [name, tensor] : file.tensors) {
      if (!places.contains(name)) throw Malformed("it does not say where '{}' belongs", name);
      Dims origin = places.at(name).at("saved_offsets").dims();
      chunks.emplace_back(std::move(name), Piece{std::move(origin), std::move(tensor)});
    }
    return chunks;
  });
}

SourcePtr DistcpFile::item(const std::string& key, const ItemPlace& place) const {
  return range_of(file_, place.offset, place.size_bytes, formatted("'{}'", key));
}

Tensor DistcpFile::open_chunk(const std::string& key, DType dtype,
                              const DcpMetadata::Chunk& chunk) {
  const SourcePtr source = item(key, chunk.place);
  const auto from_torch_save = [&] {
    const Document document = chunk.place.is_zstd ? load_zstd_tensor(source) : load_torch(source);
    if (!is_tensor_call(document.root)) {
      throw Malformed("expected a tensor, found {}", document.root.describe());
    }
    return TensorRebuilder(file_->name()).rebuild(document.root, key);
  };
  // Only the safetensors variant gives the bare size of the data as an item's length.
  const bool is_safetensors =
      !chunk.place.is_zstd && chunk.place.size_bytes == chunk.box.numel() * width_of(dtype);
  try {
    Tensor tensor =
        is_safetensors ? safetensors_chunk(key, chunk) : reading(source->name(), from_torch_save);
    if (const Error* problem = tensor.problem()) throw Error(*problem);
    if (tensor.dtype() != dtype || tensor.shape() != chunk.box.shape) {
      throw damaged("{}: the metadata say {}{}, but the item is {}", source->name(), name_of(dtype),
                    to_string(chunk.box.shape), tensor.describe());
    }
    return tensor;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kDamaged) throw;
    throw error.with_hint(message("the file is corrupt, or {}", hint_for(Cause::kMixedSaves)));
  }
}

Tensor DistcpFile::safetensors_chunk(const std::string& key, const DcpMetadata::Chunk& chunk) {
  const std::scoped_lock lock(mutex_);
  if (safetensors_chunks_.empty()) {
    const int64_t offset = chunk.place.offset;
    for (auto& [name, piece] : read_safetensors_chunks(
             range_of(file_, offset, file_->size_bytes() - offset, "safetensors part"))) {
      safetensors_chunks_.emplace(std::move(name), std::move(piece));
    }
  }
  const auto found = safetensors_chunks_.find(key);
  if (found == safetensors_chunks_.end() || found->second.origin != chunk.box.origin) {
    throw damaged("{}: it lacks the chunk {} of '{}'", file_->name(), to_string(chunk.box), key);
  }
  return found->second.tensor;
}

Document DistcpFile::load_value(const std::string& key, const ItemPlace& place) const {
  const SourcePtr source = item(key, place);
  return place.is_zstd ? load_zstd_value(source) : load_torch(source);
}

Tensor DcpChunks::tensor_of(const DcpMetadata::Entry& entry) const {
  const auto make = [self = shared_from_this(), &entry] {
    return self->join(entry, self->pieces_of(entry));
  };
  return entry.chunks.size() > 1 && is_rows_in_order(entry)
             ? Tensor::deferred(*entry.dtype, entry.shape, make)
             : make();
}

Leaf DcpChunks::value_of(const DcpMetadata::Entry& entry) const {
  const ItemPlace& place = entry.chunks.place(0);
  return {entry.path, [file = files_[place.file], key = entry.key, place] {
            return file->load_value(key, place);
          }};
}

std::vector<HeldPiece> DcpChunks::pieces_of(const DcpMetadata::Entry& entry) const {
  std::vector<HeldPiece> pieces;
  pieces.reserve(entry.chunks.size());
  for (size_t i = 0; i < entry.chunks.size(); ++i) {
    auto [box, place] = entry.chunks[i];
    const auto open = [self = shared_from_this(), &entry, i] {
      return self->files_[entry.chunks.place(i).file]->open_chunk(entry.key, *entry.dtype,
                                                                  entry.chunks[i]);
    };
    Tensor tensor = is_there(place) ? Tensor::deferred(*entry.dtype, std::move(box.shape), open,
                                                       files_[place.file]->extent_of(place))
                                    : Tensor::zeros(*entry.dtype, std::move(box.shape));
    pieces.push_back({place.file, {std::move(box.origin), std::move(tensor)}});
  }
  return pieces;
}

Tensor DcpChunks::join(const DcpMetadata::Entry& entry, std::vector<HeldPiece> pieces) const {
  // A whole tensor on every rank may be a buffer, which each rank updates in its own way.
  const bool may_be_buffer = may_differ_by_rank(entry.key, *entry.dtype, entry.shape) &&
                             !pieces.empty() && pieces[0].piece.tensor.shape() == entry.shape;
  return join_pieces(*entry.dtype, entry.shape, std::move(pieces), paths_, !may_be_buffer);
}

}  // namespace reshard
