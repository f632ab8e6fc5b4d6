#include "core/tensor.h"

#include <map>

#include "core/computation.h"
#include "engine/read/gather.h"
#include "kernels/elementwise.h"
#include "support/failures.h"
#include "support/model.h"

namespace reshard {
namespace {

using enum DType;

void follow(const Run& run, std::map<int64_t, std::string>& elements);

/// Fetches each operand's element by following its runs.
class PlainOperands final : public Operands {
 public:
  explicit PlainOperands(const Computation& computation) : computation_(computation) {}

  void read_into(size_t /*operand*/, int64_t /*begin*/, int64_t /*end*/,
                 void* /*target*/) override {
    ADD_FAILURE() << "an elementwise formula only calls `read`";
  }

 private:
  const void* read_bytes(size_t operand, int64_t begin, int64_t end) override {
    const auto place = static_cast<int64_t>(operand);
    computation_.operands[operand].visit_range(begin, end, place,
                                               [&](const Run& inner) { follow(inner, elements_); });
    return elements_.at(place).data();
  }
  const void* cached_bytes(size_t operand, int64_t begin, int64_t end) override {
    return read_bytes(operand, begin, end);
  }

  const Computation& computation_;
  std::map<int64_t, std::string> elements_;
};

std::string element_at(const Run& run, int64_t offset) {
  const Computation* computation = run.source->computation();
  if (computation == nullptr) return run.source->read(offset, run.source_width());
  const int64_t position = offset / run.source_width();
  PlainOperands operands(*computation);
  std::string element(run.source_width(), '\0');
  computation->formula(operands, position, position + 1, element.data());
  return element;
}

/// Does what a run says in the plainest way, and refuses to fill a place twice.
void follow(const Run& run, std::map<int64_t, std::string>& elements) {
  Dims counts;
  Dims source_strides;
  Dims target_strides;
  for (const Run::Axis& axis : run.axes) {
    counts.push_back(axis.count);
    source_strides.push_back(axis.source_stride);
    target_strides.push_back(axis.target_stride);
  }
  for_each_index(counts, [&](const Dims& index) {
    std::string element = element_at(run, run.source_offset + dot(index, source_strides));
    for (const Step& step : run.steps) {
      std::string next(width_of(step.to), '\0');
      apply(step, element.data(), next.data(), 1);
      element = next;
    }
    EXPECT_TRUE(elements.emplace(run.target_offset + dot(index, target_strides), element).second);
  });
}

Placement random_placement(Random& random, const Dims& shape, int64_t width) {
  Placement placement{.offset = random.between(0, 7), .strides = dense_strides(shape, width)};
  if (random.one_in(2)) return placement;
  int64_t next = width;
  for (const size_t axis : random.order(shape.size())) {
    placement.strides[axis] = next;
    next *= shape[axis] + random.between(0, 1);
  }
  return placement;
}

int count_runs(const Tensor& tensor, int64_t begin, int64_t end) {
  int runs = 0;
  tensor.visit_range(begin, end, 0, [&](const Run& /*run*/) { ++runs; });
  return runs;
}

Piece piece_at(const Box& box) { return {box.origin, Tensor::zeros(kUInt8, box.shape)}; }

Tensor tensor_of_pieces(const Dims& shape, const std::vector<Box>& boxes) {
  std::vector<Piece> pieces;
  pieces.reserve(boxes.size());
  for (const Box& box : boxes) pieces.push_back(piece_at(box));
  return Tensor::from_pieces(kUInt8, shape, pieces);
}

TEST(Tensor, AnyChainOfRecipesFillsAnyBoxExactlyOnce) {
  for (int seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Model model = random_model(random, 6);
    const Box box = random.box_in(model.tensor.shape());
    const Placement placement = random_placement(random, box.shape, width_of(model.tensor.dtype()));

    std::map<int64_t, std::string> elements;
    model.tensor.visit_runs(box, placement,
                            [&](const reshard::Run& run) { follow(run, elements); });
    ASSERT_EQ(std::ssize(elements), box.numel());
    std::string bytes;
    for_each_index(box.shape, [&](const Dims& index) {
      bytes += elements[placement.offset + dot(index, placement.strides)];
    });
    ASSERT_EQ(bytes, elements_in(model, box));
  }
}

TEST(Tensor, AnyRangeIsGatheredWhateverTheScratchSize) {
  for (int seed = 0; seed < 500; ++seed) {
    Random random(seed);
    const Model model = random_model(random, 5);
    const int64_t width = width_of(model.tensor.dtype());
    const int64_t begin = random.between(0, model.tensor.numel());
    const int64_t end = random.between(begin, model.tensor.numel());
    std::string bytes((end - begin) * width, '\0');
    ChecksumTracker tracker;
    Gatherer(&tracker, random.pick({16, 17, 100, 4096}))
        .gather_range(model.tensor, begin, end, bytes.data());
    ASSERT_EQ(bytes, model.bytes.substr(begin * width, bytes.size())) << "seed " << seed;
  }
}

TEST(Tensor, AFlatViewOfColumnShardsStaysAFewRuns) {
  const std::vector<Tensor> shards(4, Tensor::zeros(kFloat32, {100000, 8}));
  const Tensor flat = Tensor::concatenate(shards, 1).flatten();
  EXPECT_LE(count_runs(flat, 5, flat.numel() - 5), 12);
}

TEST(Tensor, AViewCannotLeaveItsSource) {
  const SourcePtr source = memory_source(std::string(24, 'x'));
  EXPECT_NO_THROW(Tensor::stored(source, kFloat32, {2, 3}, 0, {1, 2}));
  EXPECT_NO_THROW(Tensor::stored(source, kFloat32, {0, 3}, 1000, {3, 1}));
  EXPECT_THROW(Tensor::stored(source, kFloat32, {2, 3}, 1, {3, 1}), Malformed);
  EXPECT_THROW(Tensor::stored(source, kFloat32, {2}, -4, {1}), Malformed);
  EXPECT_THROW(Tensor::stored(source, kFloat32, {2}, 8, {-1}), Malformed);
  EXPECT_THROW(Tensor::stored(source, kFloat32, {5}, 0, {int64_t{1} << 60}), Malformed);
  EXPECT_THROW(Tensor::stored(source, kFloat32, {2, 3}, 0, {1}), Malformed);
}

TEST(Tensor, ImpossibleViewsAreRefused) {
  const Tensor tensor = Tensor::zeros(kInt32, {2, 3});
  EXPECT_THROW(tensor.narrow(1, 2, 2), Malformed);
  EXPECT_THROW(tensor.narrow(2, 0, 1), Malformed);
  EXPECT_THROW(tensor.reshape({7}), Malformed);
  EXPECT_THROW(tensor.reshape({-2, -3}), Malformed);
  EXPECT_THROW(tensor.cast(kFloat32), Malformed);
  EXPECT_THROW(Tensor::zeros(kBool, {1}).negated(), Malformed);
}

TEST(Tensor, ADeferredOneOpensOnceAndOnlyIfNeeded) {
  int opened = 0;
  const Tensor late = Tensor::deferred(kUInt8, {2}, [&] {
    ++opened;
    return Tensor::literal(kUInt8, {2}, "cd");
  });
  const Tensor both = Tensor::concatenate(std::vector{Tensor::literal(kUInt8, {2}, "ab"), late}, 0);
  EXPECT_EQ(read_bytes(both.narrow(0, 0, 2)), "ab");
  EXPECT_EQ(opened, 0);
  EXPECT_EQ(read_bytes(both) + read_bytes(late), "abcdcd");
  EXPECT_EQ(opened, 1);
}

TEST(Tensor, ViewsOfAnUnreadableOneAreUnreadable) {
  const Tensor view = Tensor::unreadable(kFloat32, {4}, unsupported("sparse")).cast(kFloat16);
  EXPECT_NE(view.reshape({2, 2}).problem(), nullptr);
  EXPECT_TRUE(fails(ErrorKind::kUnsupported, "sparse", [&] { read_bytes(view); }));
}

TEST(FromPieces, AMissingPieceIsAGapAndARepeatedOneAnOverlap) {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const Dims shape = random.shape();
    if (shape.empty()) continue;
    std::vector<Box> boxes = random.partition(shape);
    ASSERT_NO_THROW(tensor_of_pieces(shape, boxes));
    boxes.push_back(random.box_in(shape));
    ASSERT_TRUE(is_malformed("overlap", [&] { tensor_of_pieces(shape, boxes); }));
    boxes.resize(boxes.size() - 2);
    ASSERT_TRUE(is_malformed("gap", [&] { tensor_of_pieces(shape, boxes); }));
  }
}

TEST(FromPieces, AnOverlapCannotMakeUpForAGap) {
  EXPECT_TRUE(is_malformed("overlap", [] { tensor_of_pieces({6}, {{{0}, {3}}, {{2}, {3}}}); }));
}

TEST(FromPieces, EmptyPiecesMayLieAnywhere) {
  EXPECT_NO_THROW(tensor_of_pieces({4}, {{{0}, {2}}, {{9}, {0}}, {{2}, {2}}}));
  EXPECT_EQ(read_bytes(tensor_of_pieces({0, 3}, {})), "");
}

TEST(FromPieces, PiecesMustFitInShapeAndType) {
  EXPECT_TRUE(
      is_malformed("does not fit", [] { tensor_of_pieces({4}, {{{0}, {2}}, {{3}, {2}}}); }));
  EXPECT_TRUE(is_malformed("does not fit", [] { tensor_of_pieces({4}, {{{0, 0}, {2, 2}}}); }));
  EXPECT_TRUE(is_malformed("does not fit",
                           [] { Tensor::from_pieces(kInt8, {4}, {piece_at({{0}, {4}})}); }));
  EXPECT_TRUE(is_malformed("scalar", [] { tensor_of_pieces({}, {{}, {}}); }));
}

}  // namespace
}  // namespace reshard
