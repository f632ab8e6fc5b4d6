#include "base/text.h"
#include "formats/deepspeed/fields.h"

namespace reshard::deepspeed {
namespace {

Value without_auto(Value value, Arena& arena) {
  if (!value.is_mapping()) return value;
  const Value kept = arena.dict();
  for (const auto& [key, inner] : value.pairs())
    arena.insert(kept, key, inner.is_string("auto") ? Value() : without_auto(inner, arena));
  return kept;
}

}  // namespace

Settings read_config(const Location& path) {
  const Settings file = Settings::from_json(path);
  if (!file.has("zero_optimization") && !file.has("train_batch_size") &&
      !file.has("train_micro_batch_size_per_gpu"))
    throw usage_error(
        "{}: it is no DeepSpeed config, since it has neither zero_optimization nor a batch size",
        path);
  const auto arena = std::make_shared<Arena>();
  return {{arena, without_auto(arena->retain(file.document()), *arena)}, file.where()};
}

std::optional<DType> dtype_in_config(const Settings& config) {
  bool is_auto = false;
  for (const auto& [key, dtype] : {std::pair("bf16", DType::kBFloat16),
                                   {"bfloat16", DType::kBFloat16},
                                   {"fp16", DType::kFloat16}}) {
    if (config.section(key).is_set("enabled")) return dtype;
    const std::optional<Value> enabled = config.get(key).find("enabled");
    is_auto = is_auto || (enabled && enabled->is_none());
  }
  return is_auto ? std::nullopt : std::optional(DType::kFloat32);
}

bool offloads(const Settings& zero, std::string_view key) {
  return !is_one_of(zero.section(key).text("device"), {"", "none"});
}

bool picks_bf16_optimizer(const Settings& config) {
  const Settings zero = config.section("zero_optimization");
  return zero.number("stage") == 1 && dtype_in_config(config) == DType::kBFloat16 &&
         config.section("data_types").text("grad_accum_dtype") == "fp32" &&
         !offloads(zero, "offload_optimizer");
}

}  // namespace reshard::deepspeed
