// What PyTorch's wrappers and peft do to the names of parameters.
#pragma once

#include <string>
#include <string_view>

namespace reshard {

/// Removes the parts that torch.compile, activation checkpointing and FSDP insert into a name.
std::string without_wrappers(std::string_view name);

/// Removes those, and each "module." that DistributedDataParallel and DeepSpeed put before a name.
std::string plain_name(std::string_view name);

/// Removes the name of a peft adapter: "lora_A.default.weight" becomes "lora_A.weight".
std::string without_adapter_name(std::string_view name);

/// Whether `name` is that of an FSDP1 buffer, which holds many parameters end to end.
bool is_flat_buffer(std::string_view name);

}  // namespace reshard
