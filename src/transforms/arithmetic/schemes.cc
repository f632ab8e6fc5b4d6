#include "transforms/arithmetic/schemes.h"

#include <cstring>

#include "base/text.h"
#include "containers/json.h"
#include "engine/read/gather.h"

namespace reshard {
namespace {

/// The settings for weights in each group of a config of compressed-tensors.
std::vector<Settings> weight_groups_in(const Settings& settings) {
  constexpr size_t kMostGroups = 100'000;
  const std::span<const Pair> listed = settings.get("config_groups").fields();
  if (listed.size() > kMostGroups)
    throw unsupported("{}: it has more than the limit of {} config_groups", settings.where(),
                      kMostGroups);
  std::vector<Settings> groups;
  for (const auto& [name, group] : listed) {
    if (const Value weights = group.get("weights"); !weights.is_none())
      groups.emplace_back(Document{settings.document().arena, weights}, settings.where());
  }
  return groups;
}

/// The blocks that a config names for the scales of its weights, each of them once.
std::vector<BlockShape> stated_blocks(const Settings& settings) {
  std::vector<BlockShape> blocks;
  std::set<Dims> known;
  const auto add = [&](const Dims& dims) {
    if (dims.size() != 2 || dims[0] <= 0 || dims[1] <= 0 || !known.insert(dims).second) return;
    if (std::max(dims[0], dims[1]) > INT32_MAX)
      throw Malformed("a block of {} is larger than any weight", to_string(dims));
    // Each weight tries all of them.
    constexpr size_t kMostBlocks = 1000;
    if (known.size() > kMostBlocks)
      throw Malformed("it has more than the limit of {} sizes of blocks", kMostBlocks);
    blocks.push_back({dims[0], dims[1]});
  };
  const auto add_listed = [&](Value sizes) { add(sizes.is_sequence() ? sizes.dims() : Dims()); };
  add_listed(settings.get("weight_block_size"));
  for (const Settings& group : weight_groups_in(settings)) {
    add_listed(group.get("block_structure"));
    if (group.number("group_size") > 0) add({1, group.required_count("group_size")});
  }
  return blocks;
}

/// Whether a config says that each weight in integers has zero points.
bool demands_zero_points(const Settings& settings) {
  return settings.has("config_groups") &&
         std::ranges::all_of(weight_groups_in(settings), [](const Settings& group) {
           return group.has("symmetric") && !group.is_set("symmetric");
         });
}

/// The size of a block on one axis, if the number of blocks leaves no doubt about it.
std::optional<int64_t> evident_block(int64_t size, int64_t blocks, bool may_be_power_of_two) {
  constexpr int64_t kSmallestBlock = 16;
  if (blocks == 1) return std::max<int64_t>(size, 1);
  if (blocks == size) return 1;
  const int64_t block = blocks > 0 && size % blocks == 0 ? size / blocks : 0;
  if (may_be_power_of_two && block >= kSmallestBlock && std::has_single_bit<uint64_t>(block))
    return block;
  return std::nullopt;
}

/// Scales that are bytes are exponents, as in the MX formats.
Tensor as_factors(const Tensor& scales) {
  if (scales.dtype() != DType::kUInt8) return scales;
  return Tensor::computed(DType::kFloat8E8M0, {scales},
                          [](std::span<const char* const> bytes, char* result, int64_t count) {
                            std::memcpy(result, bytes[0], count);
                          });
}

/// Unpacks the int32 words of compressed-tensors along the last axis, to `count` values.
Tensor unpacked_int4(const Tensor& packed, int64_t count) {
  constexpr std::array<float, 16> kValues{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  Dims shape = packed.shape();
  shape.back() *= 8;
  return looked_up(packed, Packing::kLowNibbleFirst, numel_of(shape), float32_literal(kValues))
      .reshape(shape)
      .narrow(shape.size() - 1, 0, count);
}

/// Multiplies each run of `size` values of a vector by the next of `scales`.
Tensor times_runs(const Tensor& values, const Tensor& scales, int64_t size) {
  return by_blocks(BlockOperation::kMultiply, values.reshape({1, values.numel()}),
                   scales.reshape({1, scales.numel()}), {1, size});
}

}  // namespace

bool is_known_scheme(const Settings& settings) {
  const std::string_view method = settings.text("quant_method");
  if (method != "compressed-tensors")
    return is_one_of(method, {"", "fp8", "fbgemm_fp8", "mxfp4", "bitsandbytes"});
  // Rotations and packed sparsity change what the codes mean.
  const std::string_view sparsity = settings.section("sparsity_config").text("format");
  return !settings.is_set("transform_config") && is_one_of(sparsity, {"", "dense"}) &&
         std::ranges::all_of(weight_groups_in(settings), [](const Settings& group) {
           return group.count("num_bits") == (group.text("type") == "float" ? 8 : 4);
         });
}

std::string scheme_name(const Settings& settings) {
  const std::string_view method = settings.text("quant_method");
  const std::string_view format = settings.text("format");
  if (method.empty()) return "an unnamed method";
  return format.empty() ? std::string(method) : formatted("{} ({})", method, format);
}

QuantizedWeights::QuantizedWeights(std::span<const NamedTensor> weights, const Settings& settings)
    : is_known_(is_known_scheme(settings)),
      is_fbgemm_(settings.text("quant_method") == "fbgemm_fp8"),
      needs_zeros_(demands_zero_points(settings)) {
  if (is_known_) stated_ = reading(settings.where(), [&] { return stated_blocks(settings); });
  for (const auto& [name, tensor] : weights) tensors_.emplace(name, tensor);
}

const Tensor* QuantizedWeights::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found != tensors_.end() ? &found->second : nullptr;
}

Tensor QuantizedWeights::take(const std::string& name) {
  if (find(name) == nullptr) throw Malformed("'{}' is missing", name);
  used_.insert(name);
  return *find(name);
}

BlockShape QuantizedWeights::block_for(const std::string& name, const Dims& shape,
                                       const Dims& grid) const {
  for (const BlockShape& block : stated_) {
    if (block.grid_for(shape) == grid) return block;
  }
  const size_t rank = shape.size();
  if (grid.size() == rank) {
    const auto rows = evident_block(shape[rank - 2], grid[rank - 2], stated_.empty());
    const auto columns = evident_block(shape[rank - 1], grid[rank - 1], stated_.empty());
    if (rows && columns) return {*rows, *columns};
  }
  if (!stated_.empty() || grid.size() != rank)
    throw Malformed("scales of the shape {} do not fit {}", to_string(grid), to_string(shape));
  throw ambiguous("the shapes do not tell the size of the blocks in which '{}' is quantized", name)
      .with_hint("put the model's config.json, with its quantization_config, beside the weights");
}

std::optional<NamedTensor> QuantizedWeights::decode(const std::string& name) {
  const Tensor& codes = tensors_.at(name);
  if (!is_known_ || codes.problem() != nullptr) return std::nullopt;
  for (const std::string_view type : {"nf4", "fp4"}) {
    const std::string state = formatted("{}.quant_state.bitsandbytes__{}", name, type);
    if (find(state) != nullptr) return {{name, decode_bitsandbytes(name, codes, take(state))}};
  }
  if (name.ends_with("_blocks") && codes.dtype() == DType::kUInt8 && codes.rank() == 4) {
    const std::string plain = name.substr(0, name.rfind('_'));
    const Tensor exponents = take(plain + "_scales");
    if (exponents.dtype() != DType::kUInt8) throw Malformed("its scales are no exponents");
    return {{plain, decoded_mxfp4(codes, exponents)}};
  }
  if (codes.rank() < 2) return std::nullopt;
  if (name.ends_with("weight_packed") && codes.dtype() == DType::kInt32)
    return decode_int4(name.substr(0, name.rfind('_')), codes);
  if (is_floating(codes.dtype()) && width_of(codes.dtype()) == 1) return decode_fp8(name, codes);
  return std::nullopt;
}

std::optional<NamedTensor> QuantizedWeights::decode_fp8(const std::string& name,
                                                        const Tensor& codes) {
  // Despite its name, "scale_inv" is multiplied too. It is the inverse of what was applied.
  std::vector<std::string> names{name + "_scale_inv", name + "_scale"};
  if (ends_in_component(name, "weight")) {
    const std::string module = name.substr(0, name.rfind("weight"));
    append(names, {module + "scale", module + "scale_weight"});
  }
  std::erase_if(names, [&](const std::string& one) { return find(one) == nullptr; });
  // FBGEMM scales stacked experts along axes of its own.
  if (names.size() != 1 || (codes.rank() > 2 && is_fbgemm_)) return std::nullopt;
  if (const Tensor* zeros = find(name + "_zero_point")) {
    if (std::ranges::count(read_numbers(*zeros), 0) != zeros->numel()) return std::nullopt;
    take(name + "_zero_point");
  }
  Tensor scales = as_factors(take(names[0]));
  if (scales.numel() == 1) {
    const Tensor row = codes.reshape({1, codes.numel()});
    return {
        {name, times_runs(row, scales, std::max<int64_t>(1, row.numel())).reshape(codes.shape())}};
  }
  Dims grid = scales.shape();
  if (grid.size() < codes.rank()) grid.resize(codes.rank(), 1);
  return {{name, by_blocks(BlockOperation::kMultiply, codes, scales.reshape(grid),
                           block_for(name, codes.shape(), grid))}};
}

std::optional<NamedTensor> QuantizedWeights::decode_int4(const std::string& name,
                                                         const Tensor& packed) {
  // With g_idx, the columns of a group are scattered over the row.
  if (find(name + "_shape") == nullptr || find(name + "_g_idx") != nullptr) return std::nullopt;
  const std::vector<double> sizes = read_numbers(tensors_.at(name + "_shape"));
  const bool is_shape =
      sizes.size() == packed.rank() && sizes.back() > 0 && sizes.back() < INT32_MAX;
  if (!is_shape) throw Malformed("'{}_shape' is not its shape", name);
  const auto columns = static_cast<int64_t>(sizes.back());
  if (divide_up(columns, 8) != packed.shape().back()) return std::nullopt;
  take(name + "_shape");

  Tensor values = unpacked_int4(packed, columns);
  Tensor scales = take(name + "_scale");
  if (scales.numel() == 1) scales = scales.reshape(Dims(packed.rank(), 1));
  const BlockShape block = block_for(name, values.shape(), scales.shape());
  if (find(name + "_zero_point") != nullptr || needs_zeros_) {
    const Tensor zeros = take(name + "_zero_point");
    const int64_t rows = scales.shape()[0];
    if (zeros.dtype() != DType::kInt32 || zeros.rank() != 2)
      throw unsupported("the zero points of '{}' are not packed as compressed-tensors does", name);
    // Zero points are packed along the rows.
    values = by_blocks(BlockOperation::kSubtract, values,
                       unpacked_int4(zeros.permute({1, 0}), rows).permute({1, 0}), block);
  }
  return {{name, by_blocks(BlockOperation::kMultiply, values, scales, block)}};
}

Tensor QuantizedWeights::decode_bitsandbytes(const std::string& name, const Tensor& packed,
                                             const Tensor& state) {
  constexpr int64_t kLargestState = int64_t{64} << 10;
  if (state.size_bytes() > kLargestState)
    throw Malformed("its quant_state has more than the limit of {}", human_bytes(kLargestState));
  const Settings facts(parse_json(read_bytes(state)), formatted("the state of '{}'", name));
  const Dims shape = facts.get("shape").dims();
  Tensor scales = take(name + ".absmax");
  // With double quantization, the scales are codes themselves.
  if (facts.has("nested_blocksize")) {
    if (facts.text("nested_dtype") != "float32" || scales.dtype() != DType::kUInt8)
      throw Malformed("its scales are not float32 values in 8-bit codes");
    const int64_t count = scales.numel();
    const auto offset = static_cast<float>(facts.get("nested_offset").real());
    scales = looked_up(scales, Packing::kBytes, count, take(name + ".nested_quant_map"));
    scales =
        times_runs(scales, take(name + ".nested_absmax"), facts.required_count("nested_blocksize"));
    scales = by_blocks(BlockOperation::kSubtract, scales,
                       float32_literal(std::array{-offset}).reshape({1, 1}),
                       {1, std::max<int64_t>(1, count)});
  }
  const Tensor values =
      looked_up(packed, Packing::kHighNibbleFirst, checked_numel(shape), take(name + ".quant_map"));
  return times_runs(values, scales, facts.required_count("blocksize")).reshape(shape);
}

}  // namespace reshard
