// What PyTorch's wrappers and peft do to the names of parameters.
#pragma once

#include <string>
#include <string_view>

namespace reshard {

/// Without the parts that torch.compile, activation checkpointing and FSDP put anywhere in a name.
std::string without_wrappers(std::string_view name);

/// peft saves "lora_A.weight" for the parameter that its optimizer calls "lora_A.default.weight".
std::string without_adapter_name(std::string_view name);

/// Whether it names one of FSDP1's buffers, which hold many parameters end to end.
bool is_flat_buffer(std::string_view name);

}  // namespace reshard
