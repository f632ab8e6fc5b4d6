#include "formats/vllm/join.h"

#include <algorithm>

#include "base/text.h"
#include "containers/held_pieces.h"

namespace reshard::vllm {
namespace {

/// vLLM pads the vocabulary to a multiple of this, and then cuts it.
constexpr int64_t kVocabularyMultiple = 64;

class Joiner {
 public:
  Joiner(const std::string& name, std::span<const Share> shares)
      : name_(name), shares_(shares), files_(mapped(shares, &Share::file)) {
    for (const Share& share : shares) {
      if (!share.tensor.has_type_of(shares[0].tensor) || share.tensor.rank() == 0)
        throw Malformed("'{}' is {} in {}", name, share.tensor.describe(), share.file.filename());
    }
  }

  int64_t ranks() const { return std::ssize(shares_); }
  int64_t rows() const { return shares_[0].tensor.shape()[0]; }

  void require_rows(int64_t expected) const {
    if (rows() == expected) return;
    throw Malformed("'{}' has {} rows on each of {}, and config.json implies {}", name_, rows(),
                    counted(ranks(), "rank"), expected);
  }

  /// Joins `length` positions of each share along `axis`, from `begin` on. If there are fewer
  /// `parts` than ranks, then neighbouring ranks have copies of one part.
  Tensor joined(size_t axis, int64_t begin, int64_t length, int64_t parts) const {
    if (axis >= shares_[0].tensor.rank()) throw Malformed("'{}' is not a matrix", name_);
    std::vector<HeldPiece> pieces;
    for (int64_t rank = 0; rank < ranks(); ++rank) {
      Dims origin(shares_[0].tensor.rank(), 0);
      origin[axis] = rank / (ranks() / parts) * length;
      pieces.push_back(
          {static_cast<size_t>(rank), {origin, shares_[rank].tensor.narrow(axis, begin, length)}});
    }
    Dims shape = shares_[0].tensor.shape();
    shape[axis] = checked_multiply(length, parts);
    return join_pieces(shares_[0].tensor.dtype(), shape, std::move(pieces), files_,
                       /*copies_must_match=*/true);
  }

  /// The name of a part of a fused layer, whose module `fused` gives way to `part`.
  NamedTensor part(std::string_view fused, std::string_view part, int64_t begin, int64_t length,
                   int64_t parts) const {
    return {replaced(name_, fused, part), joined(0, begin, length, parts)};
  }

 private:
  const std::string& name_;
  std::span<const Share> shares_;
  std::vector<Location> files_;
};

/// Each rank has its query heads, then its key heads, then its value heads.
std::vector<NamedTensor> split_qkv(const Joiner& joiner, const Architecture& model) {
  const int64_t ranks = joiner.ranks();
  const int64_t kv_parts = std::min(ranks, model.query_groups);
  if (model.heads % ranks != 0 || std::max(ranks, model.query_groups) % kv_parts != 0)
    throw Malformed("{} cannot share the heads of config.json", counted(ranks, "rank"));
  const int64_t queries = model.heads / ranks * model.head_size;
  const int64_t keys = model.query_groups / kv_parts * model.head_size;
  joiner.require_rows(checked_add(queries, checked_multiply(2, keys)));
  return {joiner.part("qkv_proj", "q_proj", 0, queries, ranks),
          joiner.part("qkv_proj", "k_proj", queries, keys, kv_parts),
          joiner.part("qkv_proj", "v_proj", queries + keys, keys, kv_parts)};
}

}  // namespace

std::vector<NamedTensor> join_shares(const std::string& name, std::span<const Share> shares,
                                     const Architecture& model) {
  const std::vector<std::string> path = split(name, '.');
  if (path.size() < 2 || !is_one_of(path.back(), {"weight", "bias"})) return {};
  const std::string& module = path.end()[-2];
  const Joiner joiner(name, shares);
  const int64_t ranks = joiner.ranks();
  const int64_t rows = joiner.rows();
  const bool cuts_columns = is_one_of(module, {"o_proj", "down_proj"});

  if (module == "qkv_proj") return split_qkv(joiner, model);
  if (module == "gate_up_proj") {
    joiner.require_rows(2 * divide_up(model.mlp_width, ranks));
    return {joiner.part(module, "gate_proj", 0, rows / 2, ranks),
            joiner.part(module, "up_proj", rows / 2, rows / 2, ranks)};
  }
  if (is_one_of(module, {"embed_tokens", "lm_head"})) {
    const int64_t tokens = model.vocabulary.value_or(0);
    if (checked_multiply(rows, ranks) != tokens)
      joiner.require_rows(divide_up(tokens, kVocabularyMultiple) * kVocabularyMultiple / ranks);
    return {{name, joiner.joined(0, 0, rows, ranks).narrow(0, 0, tokens)}};
  }
  if (cuts_columns && path.back() == "weight")
    return {{name, joiner.joined(1, 0, shares[0].tensor.shape().back(), ranks)}};
  if (cuts_columns || module.ends_with("norm")) return {{name, joiner.joined(0, 0, rows, 1)}};
  return {};
}

}  // namespace reshard::vllm
