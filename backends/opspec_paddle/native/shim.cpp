// Paddle operators that call opspec's kernels, for static programs. native_shim.py builds this
// against the installed Paddle on first use.
//
// An operator has six inputs and four outputs whatever the kernel; an absent one is a placeholder.
// None is in place, as Paddle's in-place map gives wrong static gradients.
#include <algorithm>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "opspec_abi.h"
#include "paddle/common/enforce.h"
#include "paddle/extension.h"

namespace {

using paddle::DataType;
using paddle::Tensor;
using Ints = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

// Indexed by OpspecDtype.
const DataType kDtypes[] = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16,
                            DataType::FLOAT32, DataType::FLOAT64, DataType::UINT8,
                            DataType::INT32};
constexpr int kGradients = 3;

const OpspecApi* api = nullptr;

// Not PD_CHECK, whose exception aborts the process when a Program's executor meets it.
void require(bool holds, const char* message) {
  if (!holds) PADDLE_THROW(common::errors::InvalidArgument("%s", message));
}

// The one attribute is text, which Paddle neither rounds nor mistakes for a shape: the kernel,
// `skip`, lists of integers and floats, then a dtype and a shape for each input and each output as
// known when tracing. A list is its length and its items.
struct Attributes {
  explicit Attributes(const std::string& text) {
    std::istringstream in(text);
    in.imbue(std::locale::classic());
    const auto list = [&in] {
      size_t size = 0;
      in >> size;
      Ints items(size);
      for (int64_t& item : items) in >> item;
      return items;
    };
    in >> kernel >> skip;
    ints = list();
    for (const int64_t bits : list()) std::memcpy(&floats.emplace_back(), &bits, sizeof bits);
    for (int slot = 0; slot < OPSPEC_MAX_INPUTS + OPSPEC_MAX_OUTPUTS; ++slot) {
      size_t code = 0;
      in >> code;
      require(in && code < std::size(kDtypes), "another release of opspec made this program");
      present.push_back(code != OPSPEC_ABSENT);
      dtypes.push_back(kDtypes[code]);
      shapes.push_back(list());
    }
  }

  std::string kernel;
  int64_t skip = 0;
  Ints ints;
  std::vector<double> floats;
  std::vector<bool> present;
  std::vector<DataType> dtypes;
  std::vector<Ints> shapes;
};

template <class Item>
std::vector<Item> of_outputs(const std::vector<Item>& items) {
  return {items.begin() + OPSPEC_MAX_INPUTS, items.end()};
}

template <class Item>
std::vector<Item> of_gradients(const std::vector<Item>& items) {
  return {items.begin(), items.begin() + kGradients};
}

Tensors launch(const Attributes& a, const std::vector<const Tensor*>& inputs, int output_count) {
  require(api, "load this library through opspec.load('paddle-native')");
  OpspecCall call{a.kernel.c_str(),         a.ints.data(), int64_t(a.ints.size()), a.floats.data(),
                  int64_t(a.floats.size()), a.skip};
  const auto place = inputs[0]->place();
  call.device_index = -1;
#ifdef PADDLE_WITH_CUDA
  if (inputs[0]->is_gpu()) {
    call.device = OPSPEC_CUDA;
    call.device_index = place.GetDeviceId();
    call.stream = inputs[0]->stream();
  }
#endif
  require(call.device != OPSPEC_CPU || inputs[0]->is_cpu(), "no native kernels for this device");
  Tensors dense(inputs.size()), outputs;
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (!inputs[slot]) continue;
    dense[slot] = Tensor(*inputs[slot]).contiguous();
    const auto found = std::find(kDtypes + 1, std::end(kDtypes), dense[slot].dtype());
    require(found != std::end(kDtypes), "a tensor's dtype has no native kernel");
    require(dense[slot].place() == place, "the tensors of a native kernel must be on one device");
    const Ints shape = dense[slot].shape();
    OpspecTensor& input = call.inputs[slot];
    input.data = dense[slot].numel() ? dense[slot].data() : nullptr;
    input.dtype = OpspecDtype(found - kDtypes);
    input.rank = shape.size();
    std::copy(shape.begin(), shape.end(), input.shape);
  }
  require(api->describe(&call) == OPSPEC_OK, call.message);
  for (int slot = 0; slot < output_count; ++slot) {
    OpspecTensor& output = call.outputs[slot];
    if (output.dtype == OPSPEC_ABSENT) {
      outputs.push_back(paddle::zeros({1}, kDtypes[OPSPEC_ABSENT], place));
      continue;
    }
    const Ints shape(output.shape, output.shape + output.rank);
    outputs.push_back(paddle::empty(shape, kDtypes[output.dtype], place));
    output.data = outputs.back().numel() ? outputs.back().data() : nullptr;
  }
  Tensor scratch;
  if (call.scratch_bytes) {
    scratch = paddle::empty({call.scratch_bytes}, DataType::UINT8, place);
    call.scratch = scratch.data();
  }
  require(api->run(&call) == OPSPEC_OK, call.message);
  return outputs;
}

Tensors forward(const Tensor& x0, const Tensor& x1, const Tensor& x2, const Tensor& x3,
                const Tensor& x4, const Tensor& x5, const std::string& text) {
  const Attributes a(text);
  std::vector<const Tensor*> inputs;
  for (const Tensor* x : {&x0, &x1, &x2, &x3, &x4, &x5}) {
    inputs.push_back(a.present[inputs.size()] ? x : nullptr);
  }
  return launch(a, inputs, OPSPEC_MAX_OUTPUTS);
}

// `kept` is x, y or the pool's index. The order of a kernel's inputs follows `calls.kept`.
Tensors backward(const Tensor& grad, const Tensor& kept, const Tensor& x1, const Tensor& x2,
                 const Tensor& stats, const std::string& text) {
  Attributes a(text);
  std::vector<const Tensor*> inputs{&grad, &kept, a.present[1] ? &x1 : nullptr,
                                    a.present[2] ? &x2 : nullptr, &stats};
  inputs.resize(a.kernel == "norm" ? 5 : a.kernel == "conv2d" ? 3 : a.kernel == "pad" ? 1 : 2);
  a.kernel += "_grad";
  a.skip = a.present[2] ? 0 : 1 << 2;
  return launch(a, inputs, kGradients);
}

// Stands where a gradient reaches a backward kernel: see second_derivative.py.
Tensors refuse(const Tensor& is_reached) {
  require(!is_reached.copy_to(paddle::CPUPlace(), true).data<bool>()[0],
          "this Program takes a second derivative, and opspec's native kernels have first "
          "derivatives in reverse mode only; use Paddle's own layers, or the backend without "
          "-native");
  return {paddle::zeros(is_reached.shape(), DataType::BOOL, is_reached.place())};
}

using Shape = const Ints&;

std::vector<Ints> forward_shapes(Shape, Shape, Shape, Shape, Shape, Shape,
                                 const std::string& text) {
  return of_outputs(Attributes(text).shapes);
}

std::vector<DataType> forward_dtypes(DataType, DataType, DataType, DataType, DataType, DataType,
                                     const std::string& text) {
  return of_outputs(Attributes(text).dtypes);
}

std::vector<Ints> backward_shapes(Shape, Shape, Shape, Shape, Shape, const std::string& text) {
  return of_gradients(Attributes(text).shapes);
}

std::vector<DataType> backward_dtypes(DataType, DataType, DataType, DataType, DataType,
                                      const std::string& text) {
  return of_gradients(Attributes(text).dtypes);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void opspec_connect(const OpspecApi* table) {
  api = table;
}

#define OPSPEC_OPERATOR(name, kept)                                          \
  PD_BUILD_OP(name)                                                          \
      .Inputs({"X0", "X1", "X2", "X3", "X4", "X5"})                          \
      .Outputs({"Out0", "Out1", "Out2", "Out3"})                             \
      .Attrs({"call: std::string"})                                          \
      .SetKernelFn(PD_KERNEL(forward))                                       \
      .SetInferShapeFn(PD_INFER_SHAPE(forward_shapes))                       \
      .SetInferDtypeFn(PD_INFER_DTYPE(forward_dtypes));                      \
  PD_BUILD_GRAD_OP(name)                                                     \
      .Inputs({paddle::Grad("Out0"), kept, "X1", "X2", "Out3"})              \
      .Outputs({paddle::Grad("X0"), paddle::Grad("X1"), paddle::Grad("X2")}) \
      .Attrs({"call: std::string"})                                          \
      .SetKernelFn(PD_KERNEL(backward))                                      \
      .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes))                      \
      .SetInferDtypeFn(PD_INFER_DTYPE(backward_dtypes))

OPSPEC_OPERATOR(opspec_keep_input, "X0");
OPSPEC_OPERATOR(opspec_keep_output, "Out0");
OPSPEC_OPERATOR(opspec_keep_index, "Out1");

PD_BUILD_OP(opspec_refuse).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(refuse));
