// Usage: first_rows CHECKPOINT OUT
// Reads the first two rows of each matrix of a checkpoint, and writes them as a DCP for two ranks.
#include <reshard/reshard.h>

#include <algorithm>
#include <iostream>
#include <list>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: first_rows CHECKPOINT OUT");
  const reshard::CheckpointReader checkpoint(argv[1]);
  reshard::CheckpointBuilder builder;
  std::list<std::vector<std::byte>> buffers;

  for (reshard::TensorInfo tensor : checkpoint.list()) {
    if (tensor.shape.size() != 2) continue;
    tensor.shape[0] = std::min<int64_t>(tensor.shape[0], 2);
    auto& rows = buffers.emplace_back(tensor.shape[0] * tensor.shape[1] * width_of(tensor.dtype));
    checkpoint.read(reshard::Part::kModel, tensor.name, {0, 0}, tensor.shape, rows);
    builder.add_weight(tensor, rows);
  }

  const reshard::JobReport report = builder.write(argv[2], {.to = reshard::Format::kDcp, .dp = 2});
  std::cout << "wrote " << report.tensors << " tensors\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
