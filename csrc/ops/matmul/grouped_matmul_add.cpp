// Accumulates the gradients of the experts' weights: self[g] += x[span g].T @ weight[span g].
// x is [k, m], weight is [k, n], and self is [groups, m, n] or [groups * m, n].
#include <ATen/MemoryOverlap.h>

#include "ops/matmul/groups.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

struct Problem {
  Problem(const char* op, const Tensor& self, const Tensor& x, const Tensor& weight, const Tensor& group_list,
          bool transpose_x, bool transpose_weight, int64_t group_type, std::optional<int64_t> list_type)
      : op(op), list{group_list, {}, list_type.value_or(0)} {
    TORCH_CHECK(group_type == 2, op, ": group_type only supports 2, but got ", group_type);
    check_rank(op, "x", x, 2);
    check_rank(op, "weight", weight, 2);
    check_floating(op, "x", x);
    check_floating(op, "input", self);
    TORCH_CHECK(weight.scalar_type() == x.scalar_type(), op, ": expected weight to be ", x.scalar_type(),
                " like x, but got ", weight.scalar_type());
    TORCH_CHECK(self.scalar_type() == compute_dtype(x) || self.scalar_type() == x.scalar_type(), op,
                ": expected input to be ", compute_dtype(x), " or of x's dtype, but got ", self.scalar_type());
    a = transpose_x ? x.t() : x;
    b = transpose_weight ? weight.t() : weight;
    TORCH_CHECK(a.sym_size(1) == b.sym_size(0), op, ": expected x and weight to share the grouped dimension, but got ",
                a.sym_sizes(), " and ", b.sym_sizes(), " after transposing");
    check_choice(op, "group_list_type", list.type, GroupList::kEnds, GroupList::kSizes);
    check_rank(op, "group_list", group_list, 1);
    list.check(op, list.length());
    if (self.dim() == 2) {
      check_shape(op, "input", self, {list.length() * a.sym_size(0), b.sym_size(1)});
    } else {
      check_shape(op, "input", self, {list.length(), a.sym_size(0), b.sym_size(1)});
    }
  }

  void add_to(Path path, const Tensor& contiguous) const {
    const int64_t groups = list.tensor.size(0);
    const std::vector<Span> spans = list.read(op, groups, b.size(0));
    const Tensor out = contiguous.view({groups, a.size(0), b.size(1)});
    std::vector<Product> products;
    for (int64_t g = 0; g < groups; ++g) {
      if (const auto [begin, size] = spans[g]; size > 0) {
        products.push_back({a.narrow(1, begin, size), b.narrow(0, begin, size), {}, out[g]});
      }
    }
    multiply_groups(path, products, /*accumulate=*/true);
  }

  const char* op;
  GroupList list;
  Tensor a;  // [m, k]
  Tensor b;  // [k, n]
};

// The functions below take the schema's arguments after `self` as they come.
template <class... Rest>
struct Functions {
  static constexpr const char* kOp = "npu_grouped_matmul_add";
  static constexpr const char* kInPlace = "npu_grouped_matmul_add_";

  static Tensor output(const Tensor& self, Rest... rest) {
    [[maybe_unused]] const Problem checked(kOp, self, rest...);
    return new_output(self, self.sym_sizes());
  }

  template <Path kPath>
  static Tensor compute(const Tensor& self, Rest... rest) {
    const Problem problem(kOp, self, rest...);
    Tensor out = self.clone(at::MemoryFormat::Contiguous);
    problem.add_to(kPath, out);
    return out;
  }

  static Tensor& check(Tensor& self, Rest... rest) {
    [[maybe_unused]] const Problem checked(kInPlace, self, rest...);
    return self;
  }

  template <Path kPath>
  static Tensor& update(Tensor& self, Rest... rest) {
    const Problem problem(kInPlace, self, rest...);
    at::assert_no_internal_overlap(self);
    at::assert_no_overlap(self, problem.a);
    at::assert_no_overlap(self, problem.b);
    const Tensor out = self.contiguous();
    problem.add_to(kPath, out);
    return self.is_contiguous() ? self : self.copy_(out);
  }
};

using Add = Functions<const Tensor&, const Tensor&, const Tensor&, bool, bool, int64_t, std::optional<int64_t>>;

const std::string kRest =
    "Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, bool transpose_weight=False, "
    "int group_type=2, int? group_list_type=0)";

const bool registered = Operator("npu::npu_grouped_matmul_add(Tensor self, " + kRest + " -> Tensor")
                            .shapes<Add::output>()
                            .plain<Add::compute<Path::kPlain>>()
                            .cpu<Add::compute<Path::kTuned>>()
                            .cuda<Add::compute<Path::kTuned>>()
                            .done();

const bool registered_in_place = Operator("npu::npu_grouped_matmul_add_(Tensor(a!) self, " + kRest + " -> Tensor(a!)")
                                     .shapes<Add::check>()
                                     .plain<Add::update<Path::kPlain>>()
                                     .cpu<Add::update<Path::kTuned>>()
                                     .cuda<Add::update<Path::kTuned>>()
                                     .done();

}  // namespace
}  // namespace torch_npu::ops::this_file
