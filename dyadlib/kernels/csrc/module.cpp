// The Python module `_native`. It takes addresses and sizes as integers, so that it links against
// neither torch nor one version of Python. native.py checks them first.
#include <Python.h>

#include <new>

#include "runtime.h"

#define DYAD_DECLARE(isa)         \
  namespace dyad::isa {           \
  extern const Kernels kernels;   \
  }
DYAD_DECLARE(avx512_bf16)
DYAD_DECLARE(avx512_vnni)
DYAD_DECLARE(avx512)
DYAD_DECLARE(avx2_vnni)
DYAD_DECLARE(avx2)
DYAD_DECLARE(neon)
DYAD_DECLARE(portable)

namespace dyad {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

InstructionSet usable[6];  // the best first
int usable_count = 0;

void find_instruction_sets() {
  usable_count = 0;
#if defined(__x86_64__)
  // These also check that the operating system saves the registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  (void)avx512;
#endif
#ifdef DYAD_HAS_avx512_bf16
  if (avx512 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16"))
    usable[usable_count++] = {"avx512_bf16", &avx512_bf16::kernels};
#endif
#ifdef DYAD_HAS_avx512_vnni
  if (avx512 && __builtin_cpu_supports("avx512vnni"))
    usable[usable_count++] = {"avx512_vnni", &avx512_vnni::kernels};
#endif
#ifdef DYAD_HAS_avx512
  if (avx512) usable[usable_count++] = {"avx512", &avx512::kernels};
#endif
#ifdef DYAD_HAS_avx2_vnni
  if (avx2 && __builtin_cpu_supports("avxvnni"))
    usable[usable_count++] = {"avx2_vnni", &avx2_vnni::kernels};
#endif
#ifdef DYAD_HAS_avx2
  if (avx2) usable[usable_count++] = {"avx2", &avx2::kernels};
#endif
#ifdef DYAD_HAS_neon
  usable[usable_count++] = {"neon", &neon::kernels};
#else
  usable[usable_count++] = {"portable", &portable::kernels};
#endif
}

// Reads the arguments in order. Braced lists, where it is used, are evaluated left to right.
class Arguments {
 public:
  Arguments(PyObject* const* values, Py_ssize_t count) : values(values), count(count) {}

  Index integer() { return next < count ? PyLong_AsLongLong(values[next++]) : ++next; }
  bool flag() { return integer() != 0; }
  void* address() { return reinterpret_cast<void*>(static_cast<std::uintptr_t>(integer())); }
  float* floats() { return static_cast<float*>(address()); }
  const Packed* packed() { return static_cast<const Packed*>(address()); }

  Call call() {
    instruction_set = integer();
    return {static_cast<Dtype>(integer()), static_cast<int>(integer()), integer()};
  }

  Layer layer() {
    return {address(), address(), integer(), integer(), integer(), flag(), flag(), flag()};
  }

  // Runs a kernel without the interpreter's lock.
  template <class Run>
  PyObject* run(const Call& call, Run kernel) const {
    if (PyErr_Occurred()) return nullptr;
    if (next != count || instruction_set < 0 || instruction_set >= usable_count) {
      PyErr_SetString(PyExc_TypeError, "wrong arguments for the native kernel: reinstall dyadlib");
      return nullptr;
    }
    bool out_of_memory = false;
    Py_BEGIN_ALLOW_THREADS;
    try {
      kernel(*usable[instruction_set].kernels);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    trim_scratch(call.threads);
    Py_END_ALLOW_THREADS;
    return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
  }

 private:
  PyObject* const* values;
  Py_ssize_t count, next = 0;
  Index instruction_set = -1;
};

PyObject* product(PyObject*, PyObject* const* values, Py_ssize_t count) {
  Arguments arguments(values, count);
  const Call call = arguments.call();
  const Layer layer = arguments.layer();
  void *x = arguments.address(), *y = arguments.address();
  return arguments.run(call, [&](const Kernels& kernels) { kernels.product(call, layer, x, y); });
}

PyObject* weight_grad(PyObject*, PyObject* const* values, Py_ssize_t count) {
  Arguments arguments(values, count);
  const Call call = arguments.call();
  const Layer layer = arguments.layer();
  void *x = arguments.address(), *dy = arguments.address();
  const Gradients gradients{arguments.floats(), arguments.floats(), arguments.flag()};
  return arguments.run(
      call, [&](const Kernels& kernels) { kernels.weight_grad(call, layer, x, dy, gradients); });
}

PyObject* mlp(PyObject*, PyObject* const* values, Py_ssize_t count) {
  Arguments arguments(values, count);
  const Call call = arguments.call();
  const Block block{arguments.layer(),   arguments.layer(),
                    arguments.layer(),   static_cast<Activation>(arguments.integer()),
                    arguments.address(), arguments.address()};
  void *x = arguments.address(), *y = arguments.address();
  return arguments.run(call, [&](const Kernels& kernels) { kernels.mlp(call, block, x, y); });
}

PyObject* frozen(PyObject*, PyObject* const* values, Py_ssize_t count) {
  Arguments arguments(values, count);
  const Call call = arguments.call();
  const PackedBlock block{arguments.packed(), arguments.packed(), arguments.packed(),
                          static_cast<Activation>(arguments.integer())};
  void *x = arguments.address(), *y = arguments.address();
  return arguments.run(call, [&](const Kernels& kernels) { kernels.frozen(call, block, x, y); });
}

// Each one's name, and then its TileShape.
PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* sets = PyTuple_New(usable_count);
  for (int i = 0; sets && i < usable_count; ++i) {
    const TileShape& tile = usable[i].kernels->tile;
    PyObject* set = Py_BuildValue("s(iiii)", usable[i].name, tile.lanes, tile.width,
                                  tile.bfloat16_terms, tile.int8_terms);
    if (!set || PyTuple_SetItem(sets, i, set) != 0) Py_CLEAR(sets);
  }
  return sets;
}

PyObject* borrow_openmp(PyObject*, PyObject* address) {
  void* parallel = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred()) return nullptr;
  use_openmp(reinterpret_cast<OpenMpParallel>(parallel));
  return Py_NewRef(Py_None);
}

template <class Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"product", as_method(product), METH_FASTCALL, nullptr},
    {"weight_grad", as_method(weight_grad), METH_FASTCALL, nullptr},
    {"mlp", as_method(mlp), METH_FASTCALL, nullptr},
    {"frozen", as_method(frozen), METH_FASTCALL, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"borrow_openmp", borrow_openmp, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace dyad

PyMODINIT_FUNC PyInit__native() {
  dyad::find_instruction_sets();
  return PyModule_Create(&dyad::definition);
}
