// A short way from Python to the dispatcher. It takes only plain tensors and plain Python values,
// with no torch function mode on, and leaves every other call, and so its errors, to torch.ops.
// Autograd, autocast, torch.func and dispatch modes lie behind the dispatcher, so they see both.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>
#include <span>

namespace seqfuse::bindings {

inline std::optional<at::Tensor> plain_tensor(PyObject* value) {
  if (!THPVariable_CheckExact(value)) return {};
  return THPVariable_Unpack(value);
}

inline std::optional<int64_t> plain_integer(PyObject* value) {
  if (!PyLong_CheckExact(value)) return {};
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow == 0 ? std::optional(integer) : std::nullopt;
}

template <class Element>
std::optional<c10::List<Element>> plain_list(PyObject* value,
                                             std::optional<Element> (*convert)(PyObject*)) {
  if (!PyTuple_CheckExact(value) && !PyList_CheckExact(value)) return {};
  const std::span items(PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value));
  c10::List<Element> list;
  list.reserve(items.size());
  for (PyObject* item : items) {
    std::optional<Element> element = convert(item);
    if (!element) return {};
    list.push_back(std::move(*element));
  }
  return list;
}

// Whether `value` was a plain one of that type, and is now on the stack.
inline bool push_plain(torch::jit::Stack& stack, const c10::Type& type, PyObject* value) {
  using enum c10::TypeKind;
  const auto push = [&](auto converted) {
    stack.emplace_back(std::move(converted));
    return true;
  };
  const auto push_any = [&](auto maybe) { return maybe && push(std::move(*maybe)); };
  switch (type.kind()) {
    case TensorType:
      return push_any(plain_tensor(value));
    case IntType:
    case SymIntType:
      return push_any(plain_integer(value));
    case FloatType:
      return PyFloat_CheckExact(value) ? push(PyFloat_AS_DOUBLE(value))
                                       : push_any(std::optional<double>(plain_integer(value)));
    case BoolType:
      return PyBool_Check(value) && push(value == Py_True);
    case StringType:
      return PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value) &&
             push(std::string(PyUnicode_AsUTF8(value), PyUnicode_GET_LENGTH(value)));
    case ScalarTypeType:
      return THPDtype_Check(value) && push(reinterpret_cast<THPDtype*>(value)->scalar_type);
    case OptionalType:
      return value == Py_None ? push(c10::IValue())
                              : push_plain(stack, *type.containedTypes()[0], value);
    case ListType: {
      const c10::TypeKind kind = type.containedTypes()[0]->kind();
      if (kind == TensorType) return push_any(plain_list(value, plain_tensor));
      return (kind == IntType || kind == SymIntType) && push_any(plain_list(value, plain_integer));
    }
    default:
      return false;
  }
}

struct DirectCall {
  c10::OperatorHandle handle;
  pybind11::object general;

  PyObject* operator()(std::span<PyObject* const> values) const {
    const std::vector<c10::Argument>& arguments = handle.schema().arguments();
    torch::jit::Stack stack;
    stack.reserve(arguments.size());
    bool is_plain = values.size() == arguments.size() && !at::impl::torch_function_mode_enabled();
    for (size_t i = 0; is_plain && i < values.size(); ++i) {
      is_plain = push_plain(stack, *arguments[i].real_type(), values[i]);
    }
    if (!is_plain) return PyObject_Vectorcall(general.ptr(), values.data(), values.size(), nullptr);
    {
      const pybind11::gil_scoped_release no_gil;
      handle.callBoxed(stack);
    }
    if (stack.size() == 1) return THPVariable_Wrap(stack[0].toTensor());
    pybind11::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) results[i] = stack[i].toTensor();
    return results.release().ptr();
  }
};

// A function like `general`, the torch.ops overload of an operator that returns tensors.
inline pybind11::object direct_call(const char* name, pybind11::object general) {
  // Not one of pybind11's, whose own overhead is a third of what there is to save.
  const auto call = +[](PyObject* self, PyObject* const* values, Py_ssize_t count) -> PyObject* {
    HANDLE_TH_ERRORS
    const auto& direct = *static_cast<const DirectCall*>(PyCapsule_GetPointer(self, nullptr));
    return direct({values, static_cast<size_t>(count)});
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef method{"direct_call",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                            METH_FASTCALL, nullptr};
  const pybind11::capsule self(
      new DirectCall{c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), std::move(general)},
      [](void* direct) { delete static_cast<DirectCall*>(direct); });
  return pybind11::reinterpret_steal<pybind11::object>(PyCFunction_New(&method, self.ptr()));
}

}  // namespace seqfuse::bindings
