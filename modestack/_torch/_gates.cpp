// Takes a torch call past the mode stack when no entry wants it, without leaving C.
//
// Torch hands each call to the top mode, in Python. A mode that does not want the call makes it
// again while torch holds that mode off the stack, and so on down. A *gate* stands before one of
// torch's entry points, and gets to the same place at once: if every entry would only pass the call
// on, it pops them all, calls the original and pushes them back. In any doubt it just calls the
// original, which is always right.
//
// No rule is written here. Python says what a mode is shown for each entry point (entry_points.py),
// and what each kind of entry does with a call (`Rules`, in gates.py).
//
// It needs no header of torch's. It runs under the GIL, and never frees a gate, so `turn_off` is
// safe while other threads are inside one.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <cstdint>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#ifdef Py_GIL_DISABLED
#error "The gates rely on the GIL."
#endif

namespace {

// ---- Torch's stack -------------------------------------------------------------------------------

// These mirror c10::SafePyObject and at::impl::PythonTorchFunctionTLS. `find_stack` checks them.
struct Entry {
  PyObject* mode;
};
using Stack = std::vector<std::shared_ptr<Entry>>;
struct ThreadState {
  uint64_t flags;
  Stack stack;

  // The flags are read as one number, so that one that a later torch adds makes the gates stand
  // aside. 1 is `DisableTorchFunctionSubclass`. `DisableTorchFunction` and `redispatch_function`
  // give more.
  bool modes_apply() const { return flags <= 1; }
};

ThreadState& (*thread_state)();  // libtorch exports this.

thread_local int calls_holding_entries = 0;

// Keeps every entry off the stack for as long as it lives.
class Popped {
 public:
  explicit Popped(Stack& stack) : stack_(stack), count_(calls_holding_entries) {
    entries_.swap(stack_);
    ++count_;
  }
  Popped(const Popped&) = delete;

  ~Popped() {
    --count_;
    if (stack_.empty()) {
      stack_.swap(entries_);
    } else {  // A hook has left a mode on. Torch, too, would push the entries on top of it.
      std::move(entries_.begin(), entries_.end(), std::back_inserter(stack_));
    }
  }

  PyObject* as_list() const {
    PyObject* list = PyList_New(Py_ssize_t(entries_.size()));
    for (Py_ssize_t i = 0; list && i < Py_ssize_t(entries_.size()); ++i) {
      PyList_SET_ITEM(list, i, Py_NewRef(entries_[i]->mode));
    }
    return list;
  }

 private:
  Stack& stack_;
  int& count_;
  Stack entries_;
};

// ---- Does any entry want this call? --------------------------------------------------------------

// The fields of `Rules`, borrowed from `tuple`.
struct {
  PyObject* tuple;
  PyMemberDescrObject* unwanted;
  PyObject *device_handler, *watched, *factories, *factory_keywords, *to_device, *on_error;
  PyObject *plain_types, *size_type;
} rules;

PyObject* torch_function_name;

// What a mode would be shown for a call.
struct Function {
  PyObject* shown;
  bool watched = true;           // A device entry has a rule for it.
  bool factory = false;          // That rule only adds keywords.
  PyObject* last_set = nullptr;  // The set `unwanted` that it was last found in.

  void read_rules() {
    if (!shown || PyErr_Occurred()) return;
    watched = PySequence_Contains(rules.watched, shown) != 0;
    factory = !PyErr_Occurred() && PySequence_Contains(rules.factories, shown) == 1;
  }
};

// Torch finds the function to show by name, at each call. If a program has rebound that name, a mode
// is shown, and goes on to call, something else.
struct Name {
  PyObject *owner, *name, *value;

  static Name as_now(PyObject* owner, PyObject* name) {
    Name found{Py_NewRef(owner), Py_NewRef(name), nullptr};
    found.value = Py_XNewRef(found.look_up());
    return found;
  }
  PyObject* look_up() const {
    return PyType_Check(owner) ? _PyType_Lookup((PyTypeObject*)owner, name)
                               : PyDict_GetItem(PyModule_GetDict(owner), name);
  }
  bool is_unchanged() const { return look_up() == value; }
};

bool all_plain(PyObject* const* values, Py_ssize_t count, int depth = 0);

// Torch parses the arguments before it asks a mode, and so with the entries still on. That must run
// no code of the user's, such as an `__index__`. Tensor subclasses are not plain either.
bool is_plain(PyObject* value, int depth = 0) {
  PyObject* type = (PyObject*)Py_TYPE(value);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rules.plain_types); ++i) {
    if (type == PyTuple_GET_ITEM(rules.plain_types, i)) return true;
  }
  if (depth == 3) return false;  // A list can contain itself.
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value) || type == rules.size_type) {
    return all_plain(PySequence_Fast_ITEMS(value), Py_SIZE(value), depth + 1);
  }
  if (!PySlice_Check(value)) return false;
  auto* slice = (PySliceObject*)value;
  PyObject* parts[] = {slice->start, slice->stop, slice->step};
  return all_plain(parts, 3, depth + 1);
}

bool all_plain(PyObject* const* values, Py_ssize_t count, int depth) {
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!is_plain(values[i], depth)) return false;
  }
  return true;
}

bool all_plain(PyObject* args, PyObject* kwargs) {
  PyObject* value;
  for (Py_ssize_t i = 0; kwargs && PyDict_Next(kwargs, &i, nullptr, &value);) {
    if (!is_plain(value)) return false;
  }
  return is_plain(args, -1);
}

bool all_plain(PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  return all_plain(args, positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
}

// The group adds to this set in Python, so the first call of each function takes the long way.
// Nothing is ever taken out: the group starts a new set instead.
bool group_passes(PyObject* group, Function& function) {
  PyObject* unwanted = *(PyObject**)((char*)group + rules.unwanted->d_member->offset);
  if (!unwanted) return false;
  if (unwanted == function.last_set) return true;
  Py_INCREF(unwanted);
  bool found = PySet_Contains(unwanted, function.shown) == 1;
  if (found) std::swap(unwanted, function.last_set);
  Py_XDECREF(unwanted);
  return found;
}

PyInterpreterState* interpreter;
PyObject* dynamo_callback;  // Torch's function that returns this thread's, or None.

// Our entries hide from Dynamo the Python code that a call runs, such as its hooks. Without them
// that code would be compiled, and a backend need not give the same numbers as eager mode.
bool dynamo_watches_frames() {
  if (_PyInterpreterState_GetEvalFrameFunc(interpreter) == _PyEval_EvalFrameDefault) return false;
  PyObject* callback = PyObject_CallNoArgs(dynamo_callback);
  bool watches = callback != Py_None;
  if (!callback) PyErr_Clear();  // At the recursion limit, the original is as likely to raise.
  Py_XDECREF(callback);
  return watches;
}

// The stack, if the call would reach it and each entry would pass the call on as it is. A caller that
// can apply a device's rule passes `device`, which gets the topmost entry with a rule for the call.
Stack* idle_stack(Function& function, PyObject** device = nullptr) {
  ThreadState& state = thread_state();
  if (state.stack.empty() || !state.modes_apply() || dynamo_watches_frames()) return nullptr;
  for (size_t i = 0; i < state.stack.size(); ++i) {
    PyObject* mode = state.stack[i]->mode;
    if (Py_IS_TYPE(mode, PyDescr_TYPE(rules.unwanted))) {
      if (!group_passes(mode, function)) return nullptr;
    } else if (_PyType_Lookup(Py_TYPE(mode), torch_function_name) != rules.device_handler) {
      return nullptr;
    } else if (function.watched) {
      if (!device) return nullptr;
      *device = mode;
    }
  }
  return &state.stack;
}

// ---- Making the call -----------------------------------------------------------------------------

// Lets Python do to the present error what the entries would have done. It may raise another.
void report(const Popped& popped, PyObject* factory = nullptr, PyObject* args = nullptr,
            PyObject* kwargs = nullptr) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  if (!type) return;
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);  // `on_error` may raise it again.
  PyObject* entries = popped.as_list();
  PyObject* done = entries ? PyObject_CallFunctionObjArgs(rules.on_error, error, entries, factory,
                                                          args, kwargs, nullptr)
                           : nullptr;
  Py_XDECREF(entries);
  if (done) {
    Py_DECREF(done);
    PyErr_Restore(type, error, traceback);
  } else {
    Py_DECREF(type);
    Py_DECREF(error);
    Py_XDECREF(traceback);
  }
}

bool failed(PyObject* result) { return result == nullptr; }
bool failed(int result) { return result < 0; }

template <typename Original>
auto with_entries_popped(Stack* stack, Original original) {
  Popped popped(*stack);
  auto result = original();
  if (failed(result)) report(popped);
  return result;
}

ternaryfunc call_builtin;  // The interpreter's own.

PyObject* call_factory(Stack* stack, PyObject* device, PyObject* factory, PyObject* args,
                       PyObject* kwargs) {
  {
    Popped popped(*stack);
    PyObject* given[] = {device, kwargs ? kwargs : Py_None};
    PyObject* keywords = PyObject_Vectorcall(rules.factory_keywords, given, 2, nullptr);
    if (keywords != Py_None) {
      // The rule, too, may fail on arguments that torch's parser would have refused first.
      PyObject* result = keywords ? call_builtin(factory, args, keywords) : nullptr;
      Py_XDECREF(keywords);
      if (!result) report(popped, factory, args, kwargs);
      return result;
    }
    Py_DECREF(keywords);
  }
  return call_builtin(factory, args, kwargs);
}

// ---- The gates: one kind for each way in ---------------------------------------------------------

// A builtin function, or a method of Tensor. The object is pointed at a copy of its definition, and
// that leads back to the gate. The copy names the same C function, because a builtin hashes by it.
struct MethodGate {
  PyMethodDef copy;
  PyMethodDef* original;
  PyObject* target;
  vectorcallfunc vectorcall;  // The target's own. Most builtins have none.
  Function function;
  Name name;
};
MethodGate methods[4096];
size_t method_count = 0;

bool is_method(PyObject* target) { return Py_IS_TYPE(target, &PyMethodDescr_Type); }

PyMethodDef*& definition_of(PyObject* target) {
  return is_method(target) ? ((PyMethodDescrObject*)target)->d_method
                           : ((PyCFunctionObject*)target)->m_ml;
}

vectorcallfunc& vectorcall_of(PyObject* target) {
  return is_method(target) ? ((PyMethodDescrObject*)target)->vectorcall
                           : ((PyCFunctionObject*)target)->vectorcall;
}

// The definition of a function that has no gate lies outside the table.
MethodGate* gate_of(PyMethodDef* definition) {
  bool inside = uintptr_t(definition) - uintptr_t(methods) < sizeof methods;
  return inside ? (MethodGate*)definition : nullptr;
}

// `x.add(y)` and `x + y`.
PyObject* vectorcall_gate(PyObject* target, PyObject* const* args, size_t count,
                          PyObject* keywords) {
  MethodGate* gate = gate_of(definition_of(target));
  // The caller may have read the slot just before another thread turned the gates off.
  if (!gate) return vectorcall_of(target)(target, args, count, keywords);
  auto original = [&] { return gate->vectorcall(target, args, count, keywords); };
  Stack* stack = idle_stack(gate->function);
  bool passes =
      stack && gate->name.is_unchanged() && all_plain(args, PyVectorcall_NARGS(count), keywords);
  return passes ? with_entries_popped(stack, original) : original();
}

// `torch.add(x, y)`, and a bound method, as in `x.view(*shape)`. These have no slot of their own, so
// this stands in the one that all builtins share. To give them a `vectorcall` would not do: a mode
// could then no longer tell `f(x, **{})` from `f(x)`.
PyObject* builtin_gate(PyObject* builtin, PyObject* args, PyObject* kwargs) {
  auto original = [&] { return call_builtin(builtin, args, kwargs); };
  auto* object = (PyCFunctionObject*)builtin;
  MethodGate* gate = gate_of(object->m_ml);
  if (!gate) return original();
  PyObject* device = nullptr;
  Stack* stack = idle_stack(gate->function, gate->function.factory ? &device : nullptr);
  // A member of `torch.ops` is hashed in Python, where an interrupt may come.
  if (!stack) return PyErr_Occurred() ? nullptr : original();
  bool passes = gate->name.is_unchanged() && all_plain(args, kwargs) &&
                (builtin == gate->target || is_plain(object->m_self));
  if (passes && device) return call_factory(stack, device, builtin, args, kwargs);
  return passes ? with_entries_popped(stack, original) : original();
}

// `x.shape` and `x.grad = None`.
struct PropertyGate {
  PyGetSetDef copy;
  PyGetSetDef* original;
  PyObject* target;
  Function get, set;
  Name name;
};
PropertyGate properties[128];
size_t property_count = 0;

PyObject* getter_gate(PyObject* self, void* closure) {
  auto& gate = *(PropertyGate*)closure;
  auto original = [&] { return gate.original->get(self, gate.original->closure); };
  Stack* stack = idle_stack(gate.get);
  bool passes = stack && gate.name.is_unchanged() && is_plain(self);
  return passes ? with_entries_popped(stack, original) : original();
}

int setter_gate(PyObject* self, PyObject* value, void* closure) {
  auto& gate = *(PropertyGate*)closure;
  auto original = [&] { return gate.original->set(self, value, gate.original->closure); };
  Stack* stack = value && gate.set.shown ? idle_stack(gate.set) : nullptr;
  bool passes = stack && gate.name.is_unchanged() && is_plain(self) && is_plain(value);
  return passes ? with_entries_popped(stack, original) : original();
}

// `x[i]` and `x[i] = y`. Python rewrites a class's slots if one of these methods is rebound.
struct {
  PyObject* classes;
  PyMappingMethods original;
  Function get, set;
} items;

PyObject* getitem_gate(PyObject* self, PyObject* index) {
  auto original = [&] { return items.original.mp_subscript(self, index); };
  Stack* stack = idle_stack(items.get);
  bool passes = stack && is_plain(self) && is_plain(index);
  return passes ? with_entries_popped(stack, original) : original();
}

int setitem_gate(PyObject* self, PyObject* index, PyObject* value) {
  auto original = [&] { return items.original.mp_ass_subscript(self, index, value); };
  Stack* stack = value ? idle_stack(items.set) : nullptr;  // No value means `del x[i]`.
  bool passes = stack && is_plain(self) && is_plain(index) && is_plain(value);
  return passes ? with_entries_popped(stack, original) : original();
}

// Torch's Python functions call `handle_torch_function(themselves, tensors, *args, **kwargs)`.
// `original` is torch's function of that name.
PyObject* python_gate(PyObject* original, PyObject* const* args, Py_ssize_t count,
                      PyObject* keywords) {
  auto call = [&](PyObject* callable, Py_ssize_t skip) {
    return PyObject_Vectorcall(callable, args + skip, count - skip, keywords);
  };
  if (count < 2 || !PyFunction_Check(args[0])) return call(original, 0);
  Function function{args[0], PySequence_Contains(rules.watched, args[0]) == 1};
  PyObject* device = nullptr;
  Stack* stack = idle_stack(function, &device);
  Py_XDECREF(function.last_set);
  if (!stack || !all_plain(args + 1, count - 1, keywords)) return call(original, 0);
  if (device) {  // `backward` is the case that counts. In slot 0, the device is the last to be asked.
    if (device != stack->front()->mode) return call(original, 0);
    Popped popped(*stack);
    PyObject* to_device = PyMethod_New(rules.to_device, device);
    PyObject* result = to_device ? call(to_device, 0) : nullptr;
    Py_XDECREF(to_device);
    return result;
  }
  PyObject* result = with_entries_popped(stack, [&] { return call(args[0], 2); });
  if (result != Py_NotImplemented) return result;
  Py_DECREF(result);  // To torch this means that the mode has declined, and it has more to try.
  return call(original, 0);
}

// ---- What Python calls. _gates.pyi describes each. -----------------------------------------------

PyObject* find_stack(PyObject*, PyObject* args) {
  unsigned long long state, length, at;
  PyObject* expected;
  if (!PyArg_ParseTuple(args, "KKKO!", &state, &length, &at, &PyList_Type, &expected)) {
    return nullptr;
  }
  thread_state = (ThreadState & (*)()) state;
  auto stack_length = (int64_t(*)())length;
  auto stack_at = (const void* (*)(int64_t))at;
  // No pointer is followed until torch's own functions have agreed with it.
  const Stack& stack = thread_state().stack;
  Py_ssize_t count = PyList_GET_SIZE(expected);
  bool agrees = count > 1 && stack_length() == count && Py_ssize_t(stack.size()) == count;
  for (Py_ssize_t i = 0; agrees && i < count; ++i) {
    agrees = stack_at(i) == &stack[i] && stack[i]->mode == PyList_GET_ITEM(expected, i);
  }
  return PyBool_FromLong(agrees && thread_state().modes_apply());
}

PyObject* cannot_gate(PyObject* target) {
  return PyErr_Format(PyExc_TypeError, "cannot put a gate before %R", target);
}

PyObject* add_function(PyObject*, PyObject* args) {
  PyObject *target, *shown, *owner, *name;
  if (!PyArg_ParseTuple(args, "OOOU", &target, &shown, &owner, &name)) return nullptr;
  bool fits = (is_method(target) || PyCFunction_CheckExact(target)) &&
              (PyType_Check(owner) || PyModule_Check(owner));
  // A second import of modestack would otherwise take the first one's gate for the original.
  if (PyCFunction_Type.tp_call != call_builtin) {
    return PyErr_Format(PyExc_RuntimeError, "other code has replaced the call slot of builtins");
  }
  if (!fits || method_count == std::size(methods)) return cannot_gate(target);
  MethodGate& gate = methods[method_count++];
  gate = {*definition_of(target), definition_of(target), Py_NewRef(target),
          vectorcall_of(target),  {Py_NewRef(shown)},    Name::as_now(owner, name)};
  // In a hot loop, the interpreter runs the C function of `x.dim()` without reading the slot, if the
  // flags are exactly those that it expects. This one means nothing once a class has been made.
  if (gate.vectorcall) gate.copy.ml_flags |= METH_COEXIST;
  Py_RETURN_NONE;
}

PyObject* add_property(PyObject*, PyObject* args) {
  PyObject *target, *get, *set, *owner;
  if (!PyArg_ParseTuple(args, "O!OOO!", &PyGetSetDescr_Type, &target, &get, &set, &PyType_Type,
                        &owner)) {
    return nullptr;
  }
  PyGetSetDef* original = ((PyGetSetDescrObject*)target)->d_getset;
  if (property_count == std::size(properties) || !original->get) return cannot_gate(target);
  PropertyGate& gate = properties[property_count++];
  gate = {{original->name, getter_gate, original->set ? setter_gate : nullptr, original->doc, &gate},
          original,
          Py_NewRef(target),
          {Py_NewRef(get)},
          {set == Py_None ? nullptr : Py_NewRef(set)},
          Name::as_now(owner, PyDescr_NAME(target))};
  Py_RETURN_NONE;
}

PyObject* add_items(PyObject*, PyObject* args) {
  PyTypeObject* base;
  PyObject *classes, *get, *set;
  if (!PyArg_ParseTuple(args, "O!O!OO", &PyType_Type, &base, &PyTuple_Type, &classes, &get, &set)) {
    return nullptr;
  }
  if (!base->tp_as_mapping) return cannot_gate((PyObject*)base);
  items = {Py_NewRef(classes),
           *base->tp_as_mapping,
           {Py_NewRef(get)},
           {Py_NewRef(set)}};
  Py_RETURN_NONE;
}

PyObject* wrap_handle_torch_function(PyObject*, PyObject* original) {
  static PyMethodDef definition = {"handle_torch_function", (PyCFunction)(void (*)())python_gate,
                                   METH_FASTCALL | METH_KEYWORDS, nullptr};
  return PyCFunction_New(&definition, original);
}

// Changes a slot only if it holds what is expected: other code may have put its own there.
template <typename T>
void exchange(T& slot, T original, T gate, bool on) {
  if (slot == (on ? original : gate)) slot = on ? gate : original;
}

void write_slots(bool on) {
  exchange(PyCFunction_Type.tp_call, call_builtin, builtin_gate, on);
  for (size_t i = 0; i < method_count; ++i) {
    MethodGate& gate = methods[i];
    // `vectorcall_gate` finds the gate through the definition, so these two change together.
    definition_of(gate.target) = on ? &gate.copy : gate.original;
    if (gate.vectorcall) vectorcall_of(gate.target) = on ? vectorcall_gate : gate.vectorcall;
  }
  for (size_t i = 0; i < property_count; ++i) {
    PropertyGate& gate = properties[i];
    exchange(((PyGetSetDescrObject*)gate.target)->d_getset, gate.original, &gate.copy, on);
  }
  for (Py_ssize_t i = 0; items.classes && i < PyTuple_GET_SIZE(items.classes); ++i) {
    auto* slots = ((PyTypeObject*)PyTuple_GET_ITEM(items.classes, i))->tp_as_mapping;
    exchange(slots->mp_subscript, items.original.mp_subscript, getitem_gate, on);
    exchange(slots->mp_ass_subscript, items.original.mp_ass_subscript, setitem_gate, on);
  }
}

PyObject* turn_on(PyObject*, PyObject* given) {
  decltype(rules) read{};
  if (!thread_state) return PyErr_Format(PyExc_RuntimeError, "call find_stack first");
  if (!PyArg_ParseTuple(given, "O!OOOOOOO!O", &PyMemberDescr_Type, &read.unwanted,
                        &read.device_handler, &read.watched, &read.factories,
                        &read.factory_keywords, &read.to_device, &read.on_error, &PyTuple_Type,
                        &read.plain_types, &read.size_type)) {
    return nullptr;
  }
  PyObject* old = rules.tuple;
  rules = read;
  rules.tuple = Py_NewRef(given);
  for (size_t i = 0; i < method_count; ++i) methods[i].function.read_rules();
  for (size_t i = 0; i < property_count; ++i) {
    properties[i].get.read_rules();
    properties[i].set.read_rules();
  }
  items.get.read_rules();
  items.set.read_rules();
  Py_XDECREF(old);
  if (PyErr_Occurred()) return nullptr;
  write_slots(true);
  Py_RETURN_NONE;
}

PyObject* turn_off(PyObject*, PyObject*) {
  write_slots(false);
  Py_RETURN_NONE;
}

PyObject* holds_entries(PyObject*, PyObject*) { return PyBool_FromLong(calls_holding_entries); }

PyMethodDef functions[] = {
    {"find_stack", find_stack, METH_VARARGS, nullptr},
    {"add_function", add_function, METH_VARARGS, nullptr},
    {"add_property", add_property, METH_VARARGS, nullptr},
    {"add_items", add_items, METH_VARARGS, nullptr},
    {"wrap_handle_torch_function", wrap_handle_torch_function, METH_O, nullptr},
    {"turn_on", turn_on, METH_O, nullptr},
    {"turn_off", turn_off, METH_NOARGS, nullptr},
    {"holds_entries", holds_entries, METH_NOARGS, nullptr},
    {},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "modestack._torch._gates", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__gates() {
  call_builtin = PyCMethod_Type.tp_call;  // This subtype keeps the original, whoever came first.
  interpreter = PyInterpreterState_Get();
  PyObject* frames = PyImport_ImportModule("torch._C._dynamo.eval_frame");
  dynamo_callback = frames ? PyObject_GetAttrString(frames, "get_eval_frame_callback") : nullptr;
  Py_XDECREF(frames);
  if (!dynamo_callback) return nullptr;
  torch_function_name = PyUnicode_InternFromString("__torch_function__");
  return torch_function_name ? PyModule_Create(&module) : nullptr;
}
