// The optimizer in one rank's files of the `torch` format.
//
//   plain:        optimizer: {optimizer: {state, param_groups}, fp32_from_fp16_params}, or in
//                 float32 only the inner dict
//   distributed:  optimizer: {optimizer: {param_groups}}, and distrib_optim.pt with
//                 {<buffer>: {<key>: {param, <slots>, numel_unpadded}}}
//
// That key is (dtype, gradients' dtype) up to checkpoint_version 3.0, and from 3.1 on a text such
// as "param_torch:bfloat16".
#pragma once

#include "containers/torch/file.h"
#include "containers/torch/save.h"
#include "formats/megatron/buffers.h"

namespace reshard {

/// These give the parameters in `chunks` their state, from a rank's file or its distrib_optim.pt.
void read_plain_optimizer(TorchFile& file, const Settings& args, Chunks& chunks);
void read_buffers(TorchFile& file, const Settings& args, EmbeddingRepeat repeat, Chunks& chunks);

/// Makes the value of the "optimizer" key in a rank's file.
Value optimizer_value(const Checkpoint& checkpoint, const Chunks& chunks, TorchSaver& saver);
/// Makes the contents of a rank's distrib_optim.pt.
Value buffers_value(const Checkpoint& checkpoint, const Grid::Rank& rank, EmbeddingRepeat repeat,
                    Chunks& chunks, TorchSaver& saver);

}  // namespace reshard
