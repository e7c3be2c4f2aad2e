#include "array.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "nybble/error.hpp"
#include "protocols.hpp"

namespace nybble::python {
namespace {

using nb::dlpack::dtype_code;

struct Element {
  const char* name;
  nb::dlpack::dtype dlpack;
};

constexpr Element element(const char* name, dtype_code code, std::uint8_t bits) {
  return {name, {static_cast<std::uint8_t>(code), bits, 1}};
}

/// In the order of `ElementType`.
constexpr std::array kElements = {
    element("float32", dtype_code::Float, 32),
    element("float16", dtype_code::Float, 16),
    element("bfloat16", dtype_code::Bfloat, 16),
    element("float64", dtype_code::Float, 64),
    element("uint8", dtype_code::UInt, 8),
    element("int8", dtype_code::Int, 8),
    element("uint16", dtype_code::UInt, 16),
    element("int16", dtype_code::Int, 16),
    element("uint32", dtype_code::UInt, 32),
    element("int32", dtype_code::Int, 32),
    element("uint64", dtype_code::UInt, 64),
    element("int64", dtype_code::Int, 64),
    element("float8_e4m3fn", dtype_code::Float8_E4M3FN, 8),
    element("float8_e5m2", dtype_code::Float8_E5M2, 8),
    element("float8_e8m0fnu", dtype_code::Float8_E8M0FNU, 8),
    element("bool", dtype_code::Bool, 8),
};
static_assert(kElements.size() == 1 + static_cast<std::size_t>(ElementType::boolean));

constexpr nb::dlpack::dtype kPairOfE2M1 = {static_cast<std::uint8_t>(dtype_code::Float4_E2M1FN), 4,
                                           2};

const Element& element_of(ElementType type) { return kElements.at(std::to_underlying(type)); }

/// Of no known type if the element is not one of ours.
nb::dlpack::dtype numpy_dtype(nb::handle array, const ArrayInterface& interface) {
  if ((interface.flags & ArrayInterface::kNativeByteOrder) == 0) return {};
  const auto bits = static_cast<std::uint8_t>(8 * interface.element_bytes);
  if (interface.kind == 'i') return element("", dtype_code::Int, bits).dlpack;
  if (interface.kind == 'u') return element("", dtype_code::UInt, bits).dlpack;
  if (interface.kind == 'b') return element("", dtype_code::Bool, bits).dlpack;
  if (interface.kind == 'f' && interface.element_bytes > 1) {
    return element("", dtype_code::Float, bits).dlpack;
  }
  // The types of ml_dtypes can be told apart only by name.
  const nb::object scalar = array.attr("dtype").attr("type");
  const nb::str name = scalar.attr("__name__");
  const auto* found = std::ranges::find(kElements, std::string_view(name.c_str()), &Element::name);
  return found != kElements.end() ? found->dlpack : nb::dlpack::dtype{};
}

const ExchangeApi* exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), ExchangeApi::kCapsuleName) == 0) return nullptr;
  const auto* api =
      static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), ExchangeApi::kCapsuleName));
  return api->major_version == nb::dlpack::major_version && api->view != nullptr ? api : nullptr;
}

/// Looked up once for each type, which is then kept alive. The GIL guards the table.
const ArrayType& array_type(nb::handle type) {
  static std::map<const PyObject*, ArrayType> known;
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const auto method = [&](const char* name) {
    return nb::hasattr(type, name) ? nb::getattr(type, name).release() : nb::handle();
  };
  const ArrayType described = {PyObject_IsSubclass(type.ptr(), hooks().ndarray.ptr()) == 1,
                               exchange_api(type), method("new_empty"), method("is_neg")};
  return known[type.inc_ref().ptr()] = described;
}

/// DLPack's `kDLExtDev`. It stands for Xe, as no other library can use our OpenCL context's memory.
constexpr std::int32_t kOwnDevice = 12;

std::optional<Device> device_of(nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return Device{};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Device{DeviceKind::cuda, device.device_id};
    case kOwnDevice: return Device{DeviceKind::xe, device.device_id};
    default: return std::nullopt;
  }
}

nb::dlpack::device dlpack_device(Device device) {
  if (device.kind == DeviceKind::xe) return {kOwnDevice, device.index};
  return {device == Device{} ? nb::device::cpu::value : nb::device::cuda::value, device.index};
}

std::string attribute_text(nb::handle object, const char* attribute) {
  return nb::str(nb::getattr(object, attribute, nb::str("unknown"))).c_str();
}

}  // namespace

void refuse(const std::string& message) { throw Error(ErrorKind::invalid_argument, message); }

nb::tuple tuple_of(Shape shape) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(shape)));
  for (Py_ssize_t i = 0; i < std::ssize(shape); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, nb::int_(shape[i]).release().ptr());
  }
  return tuple;
}

std::string text_of(Shape shape) { return nb::repr(tuple_of(shape)).c_str(); }

const char* python_name(ElementType type) { return element_of(type).name; }

const Hooks& hooks() {
  // Never released, since this outlives the interpreter.
  static const Hooks functions = [] {
    const nb::module_ module = nb::module_::import_("nybble._arrays");
    const auto find = [&](const char* name) { return nb::getattr(module, name).release(); };
    return Hooks{find("ndarray"),    find("numpy_dtype"), find("torch_dtype"),     find("adopt"),
                 find("contiguous"), find("capsule"),     find("may_be_capturing")};
  }();
  return functions;
}

Array::Array(nb::handle object, const char* name, Access access)
    : object_(nb::borrow(object)), name_(name), access_(access), kind_(&array_type(object.type())) {
  if (kind_->is_numpy) {
    read_numpy();
    return;
  }
  try {
    kind_->exchange != nullptr ? read_exchanged() : read_capsule();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string reason = nb::str(error.value()).c_str();
    refuse(std::string(name) + " cannot be read: " + reason.substr(0, reason.find('\n')));
  }
}

void Array::read_numpy() {
  const nb::capsule capsule = object_.attr("__array_struct__");
  const auto& interface = *static_cast<const ArrayInterface*>(capsule.data());
  if (access_ == Access::write && (interface.flags & ArrayInterface::kWritable) == 0) {
    refuse(std::string(name_) + " is read-only");
  }
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};
  const int element_bytes = std::max(interface.element_bytes, 1);
  for (int i = 0; i < std::min(interface.rank, kMaxRank); ++i) {
    shape.at(i) = interface.shape[i];
    strides.at(i) = interface.byte_strides[i] / element_bytes;
  }
  needs_copy_ = (interface.flags & ArrayInterface::kAligned) == 0;
  describe({interface.data, dlpack_device({}), interface.rank, numpy_dtype(object_, interface),
            shape.data(), strides.data()});
}

void Array::read_exchanged() {
  nb::dlpack::dltensor tensor;
  if (kind_->exchange->view(object_.ptr(), &tensor) != 0) throw nb::python_error();
  describe(tensor);
  // torch may negate a tensor by a flag alone, which DLPack does not carry.
  needs_copy_ = access_ != Access::fresh && kind_->is_neg && nb::cast<bool>(kind_->is_neg(object_));
}

void Array::read_capsule() {
  if (!nb::hasattr(object_, "__dlpack__")) {
    refuse(std::string(name_) + " is of type " + nb::inst_name(object_).c_str() +
           "; expected a NumPy, torch or other DLPack array");
  }
  const nb::object capsule = hooks().capsule(object_);
  if (access_ == Access::write) {
    nb::ndarray<> writable;
    if (!nb::try_cast(capsule, writable, false)) refuse(std::string(name_) + " is read-only");
    imported_ = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(capsule, imported_, false)) {
    refuse(std::string(name_) + " exports no DLPack tensor of version 1 or older");
  }
  describe({const_cast<void*>(imported_.data()),
            {imported_.device_type(), imported_.device_id()},
            static_cast<std::int32_t>(imported_.ndim()),
            imported_.dtype(),
            const_cast<std::int64_t*>(imported_.shape_ptr()),
            const_cast<std::int64_t*>(imported_.stride_ptr())});
  // Its values are ready on the default stream, and the call may run on another.
  if (device_ != Device{}) {
    const nb::gil_scoped_release unlocked;
    synchronize(device_);
  }
}

void Array::describe(const nb::dlpack::dltensor& tensor) {
  const auto device = device_of(tensor.device);
  if (!device) {
    refuse(std::string(name_) + " is on device " + attribute_text(object_, "device") +
           "; expected the CPU or a CUDA GPU");
  }
  const auto* found = std::ranges::find(
      kElements, tensor.dtype == kPairOfE2M1 ? element_of(ElementType::u8).dlpack : tensor.dtype,
      &Element::dlpack);
  if (found == kElements.end()) {
    refuse(std::string(name_) + " holds " + attribute_text(object_, "dtype") +
           ", which nybble does not read");
  }
  if (tensor.ndim > kMaxRank) {
    refuse(std::string(name_) + " has " + std::to_string(tensor.ndim) +
           " dimensions; expected at most " + std::to_string(kMaxRank));
  }
  data_ = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  device_ = *device;
  type_ = static_cast<ElementType>(found - kElements.begin());
  rank_ = tensor.ndim;
  std::int64_t dense_stride = 1;
  for (std::size_t i = rank_; i-- > 0; dense_stride *= shape_.at(i)) {
    shape_.at(i) = tensor.shape[i];
    strides_.at(i) = tensor.strides != nullptr ? tensor.strides[i] : dense_stride;
  }
}

std::int64_t Array::size() const {
  return std::accumulate(shape().begin(), shape().end(), std::int64_t{1}, std::multiplies());
}

void Array::expect_device(Device device) const {
  if (device_ == device) return;
  refuse(std::string(name_) + " is on " + device_.name() + "; expected " + device.name() +
         ", the weights' device");
}

void Array::expect_shape(Shape shape) const {
  if (std::ranges::equal(shape, this->shape())) return;
  refuse(std::string(name_) + " has shape " + text_of(this->shape()) + "; expected " +
         text_of(shape));
}

/// The distance between rows, if all are equally far apart and each is contiguous.
std::optional<std::int64_t> Array::row_stride() const {
  if (needs_copy_) return std::nullopt;
  if (rank_ == 0) return 1;
  const std::int64_t cols = shape().back();
  if (size() == 0) return cols;
  if (cols > 1 && strides_.at(rank_ - 1) != 1) return std::nullopt;
  std::int64_t stride = cols;
  std::int64_t rows = 1;
  for (std::size_t i = rank_ - 1; i-- > 0; rows *= shape_.at(i)) {
    if (shape_.at(i) == 1) continue;
    if (rows == 1) stride = strides_.at(i);
    if (stride < 0 || strides_.at(i) != rows * stride) return std::nullopt;
  }
  return stride;
}

void Array::make_contiguous() {
  const nb::object copy = access_ == Access::read ? hooks().contiguous(object_) : nb::none();
  if (copy.is_none()) {
    refuse(std::string(name_) + " has strides " + text_of({strides_.data(), rank_}) +
           " in elements; expected a contiguous, aligned array");
  }
  *this = Array(copy, name_);
  is_copy_ = true;
}

MutableMatrixView Array::matrix() {
  if (type_ > ElementType::bf16) {
    refuse(std::string(name_) + " holds " + python_name(type_) +
           "; expected float32, float16 or bfloat16");
  }
  const auto [data, count, cols, stride] = rows();
  return {data, static_cast<DType>(type_), count, cols, stride};
}

Array::Rows Array::rows() {
  if (rank_ == 0) refuse(std::string(name_) + " has no dimensions; expected at least one");
  if (!row_stride()) make_contiguous();
  const std::int64_t cols = shape().back();
  return {data_, cols != 0 ? size() / cols : 0, cols, row_stride().value()};
}

std::span<std::byte> Array::bytes() {
  if (row_stride() != (rank_ != 0 ? shape().back() : 1)) make_contiguous();
  return {static_cast<std::byte*>(data_), static_cast<std::size_t>(size() * size_of(type_))};
}

nb::object Array::new_like(Shape shape, ElementType type) const {
  if (kind_->is_numpy) {
    return hooks().ndarray(tuple_of(shape), type == type_ ? nb::getattr(object_, "dtype")
                                                          : hooks().numpy_dtype(python_name(type)));
  }
  if (!kind_->new_empty) return nb::none();
  // torch parses separate extents a microsecond sooner than a tuple.
  const nb::tuple extents = shape.empty() ? nb::make_tuple(nb::tuple()) : tuple_of(shape);
  if (type == type_) return kind_->new_empty(object_, *extents);
  return kind_->new_empty(object_, *extents,
                          nb::arg("dtype") = hooks().torch_dtype(python_name(type)));
}

Context Array::context() const {
  Context context;
  if (device_ != Device{} && kind_->exchange != nullptr &&
      kind_->exchange->current_stream(nb::device::cuda::value, device_.index, &context.stream) !=
          0) {
    throw nb::python_error();
  }
  return context;
}

std::shared_ptr<std::byte> Array::scratch(std::size_t size) const {
  if (kind_->exchange == nullptr) return nullptr;
  auto length = static_cast<std::int64_t>(size);
  nb::dlpack::dltensor like = {nullptr, dlpack_device(device_), 1,
                               element_of(ElementType::u8).dlpack, &length};
  ManagedTensor* managed = nullptr;
  std::string reason;
  const auto report = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (kind_->exchange->allocate(&like, &managed, &reason, report) != 0) {
    throw Error(ErrorKind::out_of_memory, "cannot allocate a workspace: " + reason);
  }
  return {static_cast<std::byte*>(managed->tensor.data) + managed->tensor.byte_offset,
          [managed](std::byte*) { managed->deleter(managed); }};
}

nb::object new_dlpack_array(Device device, ElementType type, Shape shape) {
  const std::vector<std::size_t> extents(shape.begin(), shape.end());
  const std::size_t size = std::accumulate(
      extents.begin(), extents.end(), static_cast<std::size_t>(size_of(type)), std::multiplies());
  auto* buffer = new Buffer(device, size);
  const nb::capsule owner(buffer, [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return nb::ndarray<nb::array_api>(buffer->data(), extents.size(), extents.data(), owner, nullptr,
                                    element_of(type).dlpack, dlpack_device(device).device_type,
                                    device.index)
      .cast();
}

}  // namespace nybble::python
